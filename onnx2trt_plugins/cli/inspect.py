"""The `inspect` command."""

from pathlib import Path
from typing import Any

import click

from onnx2trt_plugins.api.options import RewriteKeywords
from onnx2trt_plugins.backends import BACKENDS
from onnx2trt_plugins.cli import options
from onnx2trt_plugins.cli.printing import progress_bar, say, table
from onnx2trt_plugins.cli.summary import print_rewrite


@options.declared(RewriteKeywords)
@click.command("inspect")
@options.file_argument("model", metavar="MODEL.onnx")
def command(model: Path, **keywords: Any) -> None:
    """Show what converting a model would do.

    Lists what would be replaced, what would be declined and why, what TensorRT's parser would
    still refuse, and the command line to convert.
    """
    from onnx2trt_plugins.api.inspect import inspect

    with progress_bar(keywords) as progress:
        report = inspect(model, **keywords, progress=progress)
    print_rewrite(report, every_finding=True)
    say(f"Size tensors, each a trip to the host: {report.size_tensors}")
    if report.refusals is not None:
        title = BACKENDS[str(report.backend)].title
        verdict = "would still refuse:" if report.refusals else "takes the rewritten model."
        say(f"The parser of {title} {verdict}")
        table((), [(refusal.op, refusal.node, refusal.reason) for refusal in report.refusals])
    say(f"To convert:\n  {report.convert_command}")
