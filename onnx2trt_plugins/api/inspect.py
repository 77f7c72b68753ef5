"""`inspect`: what a conversion would do, before any build."""

import tempfile
from pathlib import Path

from typing_extensions import Unpack

from onnx2trt_plugins.api.command_line import convert_command
from onnx2trt_plugins.api.draft import Draft, load_draft
from onnx2trt_plugins.api.keywords import RewriteKeywords, check_keywords
from onnx2trt_plugins.api.outputs import PathLike
from onnx2trt_plugins.api.results import Report, reporting
from onnx2trt_plugins.backends import BACKENDS
from onnx2trt_plugins.engine import choice, probe, process
from onnx2trt_plugins.errors import Error
from onnx2trt_plugins.model import files


def inspect(model: PathLike, **keywords: Unpack[RewriteKeywords]) -> Report:
    """Rewrites the model in memory and asks TensorRT's parser about the result.

    What the parser refuses raises nothing: read `refusals`.
    """
    check_keywords(keywords, RewriteKeywords)
    with reporting(Report("inspect", str(model)), keywords.get("report")) as report:
        installed = next((b.name for b in BACKENDS.values() if choice.is_installed(b)), None)
        draft = load_draft(model, {**keywords, "backend": keywords.get("backend") or installed})
        engine = f"{draft.path.stem}.engine"
        report.convert_command = convert_command(draft, engine, {**keywords, "report": None})
        draft.rewrite(report)
        draft.finish(report)
        try:
            _ask_parser(draft, report)
        except Error as error:
            report.notes.append(f"TensorRT's parser was not asked: {error}")
    return report


def _ask_parser(draft: Draft, report: Report) -> None:
    backend = choice.choose_backend(draft.options.backend)
    with tempfile.TemporaryDirectory(prefix="onnx2trt-") as folder:
        rewritten = Path(folder) / "model.onnx"
        files.save(draft.model, rewritten)
        libraries = draft.our_libraries + draft.own.libraries
        report.refusals = process.call(backend, probe.refusals, rewritten, libraries)
