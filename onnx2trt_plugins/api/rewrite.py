"""`rewrite`: an ONNX file with plugin nodes, and no engine."""

from pathlib import Path

from typing_extensions import Unpack

from onnx2trt_plugins.api.collector import rare_collections
from onnx2trt_plugins.api.job import load_job
from onnx2trt_plugins.api.keywords import check_inputs_are_used, read_keywords
from onnx2trt_plugins.api.options import (
    RewriteKeywords,
)
from onnx2trt_plugins.api.paths import PathLike
from onnx2trt_plugins.api.results import Report, reporting
from onnx2trt_plugins.backends import ENGINE_SUFFIXES
from onnx2trt_plugins.errors import UsageError


@rare_collections()
def rewrite(model: PathLike, output: PathLike, **keywords: Unpack[RewriteKeywords]) -> Report:
    """Writes the model with plugin nodes. Without `backend` the file suits both back ends.

    Raises UsageError for a wrong call or an unreadable file, and ConversionError where the
    model cannot be converted.
    """
    values = read_keywords(keywords, RewriteKeywords)
    check_inputs_are_used(values)
    if Path(output).suffix.lower() in ENGINE_SUFFIXES:
        raise UsageError(f"-o {output}: `rewrite` writes an ONNX file; `convert` builds an engine")
    with reporting(Report("rewrite", str(model)), values["report"]) as report:
        job = load_job(model, values, [output])
        job.rewrite(report)
        job.finish(report)
        job.save(output, report)
    return report
