"""The `rewrite` command."""

from pathlib import Path
from typing import Any

import click

from onnx2trt_plugins.api.options import OnnxOutput, RewriteKeywords
from onnx2trt_plugins.cli import options
from onnx2trt_plugins.cli.printing import progress_bar
from onnx2trt_plugins.cli.summary import print_rewrite


@options.declared(OnnxOutput, RewriteKeywords)
@click.command("rewrite")
@options.file_argument("model", metavar="MODEL.onnx")
def command(model: Path, output: Path, **keywords: Any) -> None:
    """Write an ONNX file with plugin nodes, and build nothing.

    It needs no TensorRT, and the file still runs in ONNX Runtime. Without --backend it suits both
    back ends.
    """
    from onnx2trt_plugins.api.rewrite import rewrite

    with progress_bar(keywords) as progress:
        report = rewrite(model, output, **keywords, progress=progress)
    print_rewrite(report)
