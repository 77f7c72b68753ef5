"""`bench`: time each plugin node of a model on the local GPU."""

from dataclasses import asdict, dataclass

from typing_extensions import Unpack

from onnx2trt_plugins.api.collector import rare_collections
from onnx2trt_plugins.api.input_data import files_read, input_data
from onnx2trt_plugins.api.job import load_job
from onnx2trt_plugins.api.keywords import read_keywords
from onnx2trt_plugins.api.options import BenchKeywords
from onnx2trt_plugins.api.paths import PathLike, check_outputs
from onnx2trt_plugins.api.results import Report
from onnx2trt_plugins.compare.feeds import cases
from onnx2trt_plugins.compare.host import cuda
from onnx2trt_plugins.compare.host.capture import capture, plugin_nodes
from onnx2trt_plugins.compare.host.node_times import CaseTimes, time_nodes
from onnx2trt_plugins.compare.host.timing import Stopwatch
from onnx2trt_plugins.compare.results import Case
from onnx2trt_plugins.engine.gpu import local_gpu
from onnx2trt_plugins.errors import ConversionError
from onnx2trt_plugins.report import write_report


@dataclass(frozen=True)
class Timings:
    model: str
    gpu: str
    launch_us: float
    """What an empty CUDA graph takes; every other time includes it once."""
    cases: list[CaseTimes]


@rare_collections()
def bench(model: PathLike, **keywords: Unpack[BenchKeywords]) -> Timings:
    """Rewrites the model in memory, runs it on the CPU, and times each plugin node on its inputs.

    Needs a GPU, but no TensorRT.
    """
    values = read_keywords(keywords, BenchKeywords)
    data, report = input_data(values), values["report"]
    check_outputs([report], files_read(data))
    job = load_job(model, values)
    if (gpu := local_gpu()) is None:
        raise ConversionError("bench runs the plugins on the local GPU, and none was found")
    findings = Report("bench", str(model))
    job.rewrite(findings)
    job.finish(findings)
    if not plugin_nodes(job.model.graph):
        raise ConversionError(f"{model} has no plugin node to time, nor gets one when rewritten")

    stream = cuda.Stream()
    watch = Stopwatch(stream.handle)
    timings = Timings(str(model), gpu.name, round(watch.launch_us, 2), [])
    for name, feeds in cases(job.inputs, job.profiles, data):
        title = Case(name, {key: value.shape for key, value in feeds.items()}, []).title
        timings.cases.append(CaseTimes(title, *time_nodes(capture(job.model, feeds), watch)))
    if report is not None:
        write_report(report, "bench", asdict(timings))
    return timings
