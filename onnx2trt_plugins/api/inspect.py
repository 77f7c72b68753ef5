"""`inspect`: what a conversion would do, before any build."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from typing_extensions import Unpack

from onnx2trt_plugins import scratch
from onnx2trt_plugins.api import parser_input
from onnx2trt_plugins.api.collector import rare_collections
from onnx2trt_plugins.api.command_line import convert_command
from onnx2trt_plugins.api.job import load_job
from onnx2trt_plugins.api.keywords import check_inputs_are_used, read_keywords
from onnx2trt_plugins.api.options import (
    RewriteKeywords,
)
from onnx2trt_plugins.api.paths import PathLike
from onnx2trt_plugins.api.results import Report, reporting
from onnx2trt_plugins.backends import BACKENDS
from onnx2trt_plugins.engine import backend_choice, probe, process
from onnx2trt_plugins.errors import Error


@rare_collections()
def inspect(model: PathLike, **keywords: Unpack[RewriteKeywords]) -> Report:
    """Rewrites the model in memory and asks TensorRT's parser about the result.

    What the parser refuses raises nothing: read `refusals`.
    """
    values = read_keywords(keywords, RewriteKeywords)
    check_inputs_are_used(values)
    with reporting(Report("inspect", str(model)), values["report"]) as report:
        installed = next(
            (b.name for b in BACKENDS.values() if backend_choice.is_installed(b)), None
        )
        job = load_job(model, {**values, "backend": values["backend"] or installed})
        engine, given = f"{job.path.stem}.engine", {**keywords, "report": None}
        report.convert_command = convert_command(job, engine, given)
        with scratch.folder() as folder, ExitStack() as stack:
            child = None
            with _noting(report):
                backend = backend_choice.choose_backend(job.options.backend)
                parser_input.suit_installed_version(job, backend)
                child = stack.enter_context(process.Child(backend, folder))
            job.rewrite(report)
            job.finish(report)
            if child:
                with _noting(report):
                    libraries = parser_input.write(job, path := folder / "model.onnx")
                    report.refusals, shaping = child.call(probe.ask_parser, path, libraries)
                    report.convert_command = convert_command(job, engine, given, shaping)
    return report


@contextmanager
def _noting(report: Report) -> Iterator[None]:
    try:
        yield
    except Error as error:
        report.notes.append(f"TensorRT's parser was not asked: {error}")
