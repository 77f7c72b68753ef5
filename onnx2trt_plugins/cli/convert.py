"""The `convert` command."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from onnx2trt_plugins.api.keywords import nest_verify
from onnx2trt_plugins.api.options import ConfigKeywords, ConvertCommand
from onnx2trt_plugins.cli import options, report_failure
from onnx2trt_plugins.cli.printing import progress_bar, say, table
from onnx2trt_plugins.cli.summary import print_engine, print_rewrite
from onnx2trt_plugins.errors import UsageError


@options.declared(ConvertCommand, ConfigKeywords)
@click.command("convert")
@options.file_argument("model", metavar="MODEL.onnx", required=False)
def command(
    model: Path | None, config: Path | None = None, only: Sequence[str] = (), **arguments: Any
) -> None:
    """Rewrite an ONNX model and build its TensorRT engine.

    The plugin library is written beside the engine. A model with dynamic inputs needs
    --min-shapes, --opt-shapes and --max-shapes.
    """
    if model is not None:
        arguments["model"] = model
    if config is not None:
        sys.exit(_convert_many(config, only, arguments))
    if only:
        raise UsageError("--only picks a model of a --config file; give one")
    if model is None:
        raise UsageError("name a MODEL.onnx, or a file of models with --config")
    _convert(nest_verify(arguments))


def _convert(keywords: dict[str, Any]) -> Any:
    from onnx2trt_plugins.api.convert import convert

    with progress_bar(keywords, builds=True) as progress:
        report = convert(**keywords, progress=progress)
    print_rewrite(report)
    assert report.engine is not None
    print_engine(report.engine)
    return report


def _convert_many(config: Path, only: Sequence[str], arguments: dict[str, Any]) -> int:
    """Returns the highest exit code."""
    from onnx2trt_plugins.api.config import convert_all

    def convert_one(name: str, keywords: dict[str, Any]) -> Any:
        say(f"[{name}]")
        return _convert(keywords)

    def failed(name: str, error: Exception) -> None:
        codes.append(report_failure(error, name))

    codes = [0]
    results = convert_all(config, only, arguments, convert_one, failed)
    say(f"{sum(r['status'] == 'ok' for r in results.values())} of {len(results)} converted:")
    table((), [(result["status"], name) for name, result in results.items()])
    return max(codes)
