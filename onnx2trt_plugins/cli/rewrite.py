"""The `rewrite` command."""

from pathlib import Path
from typing import Any

import click

from onnx2trt_plugins.cli import options
from onnx2trt_plugins.cli.summary import print_rewrite


@click.command("rewrite")
@click.argument("model", type=options.PATH, metavar="MODEL.onnx")
@click.option(
    "-o", "--output", type=options.PATH, required=True, metavar="OUT.onnx", help="The new file."
)
@options.shape_options
@options.rewrite_options
@options.own_plugin_options
@options.backend_option
@options.report_option
def command(model: Path, output: Path, **keywords: Any) -> None:
    """Write an ONNX file with plugin nodes, and build nothing.

    It needs no TensorRT, and the file still runs in ONNX Runtime. Without --backend it suits both
    back ends.
    """
    from onnx2trt_plugins.api.rewrite import rewrite

    print_rewrite(rewrite(model, output, **keywords))
