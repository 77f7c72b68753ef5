"""`inspect`: what a conversion would do, before any build."""

import shlex
import tempfile
from pathlib import Path

from typing_extensions import Unpack

from onnx2trt_plugins.api.draft import Draft, load_draft
from onnx2trt_plugins.api.keywords import RewriteKeywords, check_keywords, texts
from onnx2trt_plugins.api.outputs import PathLike
from onnx2trt_plugins.api.results import Report, reporting
from onnx2trt_plugins.backends import BACKENDS
from onnx2trt_plugins.engine import choice, probe, process
from onnx2trt_plugins.engine.profiles import shape_arguments
from onnx2trt_plugins.errors import Error
from onnx2trt_plugins.model import files

_REPEATED = {
    "require": "--require",
    "keep": "--keep",
    "settings": "--set",
    "max_lengths": "--max-length",
    "mappings": "--map",
}
_SWITCHES = ("only_needed", "static_outputs", "raw_masks", "fp16")


def inspect(model: PathLike, **keywords: Unpack[RewriteKeywords]) -> Report:
    """Rewrites the model in memory and asks TensorRT's parser about the result.

    What the parser refuses raises nothing: read `refusals`.
    """
    check_keywords(keywords, RewriteKeywords)
    with reporting(Report("inspect", str(model)), keywords.get("report")) as report:
        installed = next((b.name for b in BACKENDS.values() if choice.is_installed(b)), None)
        draft = load_draft(model, {**keywords, "backend": keywords.get("backend") or installed})
        report.convert_command = convert_command(draft, keywords)
        draft.rewrite(report)
        draft.finish(report)
        try:
            _ask_parser(draft, report)
        except Error as error:
            report.notes.append(f"TensorRT's parser was not asked: {error}")
    return report


def convert_command(draft: Draft, keywords: RewriteKeywords, output: PathLike | None = None) -> str:
    """The command line for these options, with blanks for the shapes that are still needed."""
    output = output or f"{draft.path.stem}.engine"
    words = ["onnx2trt-plugins", "convert", _as_argument(draft.path), "-o", _as_argument(output)]
    words += shape_arguments(draft.inputs, draft.profiles)
    given: dict = dict(keywords)
    if given.get("backend"):
        words += ["--backend", given["backend"]]
    words += [word for library in draft.own.libraries for word in ("--plugin-lib", str(library))]
    for keyword, flag in _REPEATED.items():
        words += [word for text in texts(given.get(keyword, ())) for word in (flag, text)]
    words += [f"--{switch.replace('_', '-')}" for switch in _SWITCHES if given.get(switch)]
    return shlex.join(words)


def _as_argument(path: PathLike) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _ask_parser(draft: Draft, report: Report) -> None:
    backend = choice.choose_backend(draft.options.backend)
    with tempfile.TemporaryDirectory(prefix="onnx2trt-") as folder:
        rewritten = Path(folder) / "model.onnx"
        files.save(draft.model, rewritten)
        libraries = draft.our_libraries + draft.own.libraries
        report.refusals = process.call(backend, probe.refusals, rewritten, libraries)
