"""One side of a comparison: an ONNX file in ONNX Runtime, or an engine in TensorRT."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.datatype import DataType
from polygraphy.exception import PolygraphyException

from onnx2trt_plugins import scratch
from onnx2trt_plugins.backends import ENGINE_SUFFIXES
from onnx2trt_plugins.compare.criteria import DEFAULTS, coarsest
from onnx2trt_plugins.compare.feeds import Feeds
from onnx2trt_plugins.engine import child, trt_import
from onnx2trt_plugins.errors import ConversionError, UsageError
from onnx2trt_plugins.model.analysis.thresholds import thresholds
from onnx2trt_plugins.model.cpu_session import RunError, one_line, runtime_session
from onnx2trt_plugins.model.emulation import Emulator, Probe, Variant, needs_emulation, noise_names
from onnx2trt_plugins.model.graph import Graph, all_nodes, is_plugin, is_standard
from onnx2trt_plugins.model.io import onnx_file, profile_metadata
from onnx2trt_plugins.model.precision import precision_of
from onnx2trt_plugins.model.profiles import Input, Profile, Profiles, ShapeRange, graph_inputs
from onnx2trt_plugins.ops import op_of
from onnx2trt_plugins.passes.precision.heads import Heads, Place, Result, run_with, selects, tensors

_ENGINE_MAGIC = b"trt"  # after one letter, which differs between back ends
_BF16 = np.dtype(ml_dtypes.bfloat16)


def is_engine(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4)[1:] == _ENGINE_MAGIC or path.suffix.lower() in ENGINE_SUFFIXES
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def selects_boxes(graph: Graph) -> bool:
    """Whether it sorts or filters, so that a rounding error can reorder its outputs."""
    return any(map(selects, graph.nodes))


def iou_thresholds(graph: Graph) -> set[float]:
    ours = {op_of(node).iou_cutoff for node in filter(is_plugin, all_nodes(graph))}
    native = {t.value for t in thresholds(graph) if t.kind == "IoU"}
    return native | {value for value in ours if value is not None}


def score_thresholds(graph: Graph) -> set[float]:
    """The constants that it compares floats with, any of which may cut off scores."""
    values = set()
    for node in filter(is_plugin, all_nodes(graph)):
        if (cutoff := op_of(node).score_cutoff) is not None:
            values.add(cutoff)
            if any(is_standard(n, "Sigmoid") for t in node.outputs for n in t.outputs):
                values.add(float(1 + np.tanh(cutoff / 2)) / 2)  # it selects logits
    return values | {t.value for t in thresholds(graph) if t.kind in (">", ">=")}


class OnnxSide:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = onnx_file.load(path)
        self.inputs = graph_inputs(self.model.graph)
        self.precision = precision_of(self.model)
        shapes = profile_metadata.recorded(self.model)
        self.profiles = Profiles(shapes, [{} for _ in shapes])
        self.noise = noise_names(self.model)
        """The results of random nodes, in the order in which they get their seeds."""
        self.heads: dict[str, Place] = {}
        """The tensors that `run_with` shows and replaces, by their nodes' labels."""
        self._variant: Variant | None = None

    def __enter__(self) -> "OnnxSide":
        with ExitStack() as stack:
            try:
                self._run = self._start(stack)
            except Exception as error:  # the runtime's errors share no base class
                message = f"ONNX Runtime cannot load {self.path}: {one_line(error)}"
                raise UsageError(message) from error
            self._stack = stack.pop_all()
        return self

    def _start(self, stack: ExitStack) -> Callable[[Feeds], Mapping[str, Any]]:
        if not needs_emulation(self.model) and not self.heads:
            # It looks for external data beside the path that it is given.
            beside = self.model.storage.folder == self.path.parent
            if runtime := runtime_session(self.path if beside else self.path.resolve()):
                runner = stack.enter_context(OnnxrtRunner(runtime, name=str(self.path)))
                return lambda feeds: runner.infer(feeds, check_inputs=False)
        self._variant = variant = self._emulator(stack).variant(tapped=tensors(self.heads))
        return lambda feeds: variant.run(feeds)[0]

    def _emulator(self, stack: ExitStack) -> Emulator:
        return Emulator(self.model, stack.enter_context(scratch.folder()), self.noise)

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self._variant = None
        del self._run

    def run(self, feeds: Feeds) -> dict[str, Any]:
        try:
            return dict(self._run(typed(feeds, self.inputs)))
        except Exception as error:
            raise ConversionError(f"{self.path} does not run: {one_line(error)}") from error

    def run_with(self, feeds: Feeds, given: Heads) -> Result:
        """The outputs when these heads' readers get the given values, and the heads' own."""
        assert self._variant
        try:
            return run_with(self._variant, self.heads, typed(feeds, self.inputs), given)
        except RunError as error:
            raise ConversionError(f"{self.path} does not run: {error}") from error

    def probe(self, feeds: Feeds, names: Collection[str]) -> dict[str, Probe]:
        """Runs once more, to look at these tensors."""
        with ExitStack() as stack:
            return self._emulator(stack).variant(probed=names).run(typed(feeds, self.inputs))[1]


class EngineSide:
    """Needs the child process, with `trt_import.start` done."""

    def __init__(self, path: Path, trt: Any) -> None:
        from polygraphy.backend.trt import TrtRunner, engine_from_bytes

        self.path = path
        start = len(trt_import.messages)
        try:
            engine = engine_from_bytes(path.read_bytes())
        except PolygraphyException as error:
            raise UsageError(
                f"{child.backend().title} cannot load {path}: {_reason(error, start)}; an engine "
                "loads only in the back end and version that built it (see --backend)"
            ) from error
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.inputs: list[Input] = []
        self._output_types: dict[str, np.dtype] = {}
        for name in names:
            dtype = _numpy_type(engine.get_tensor_dtype(name))
            if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                shape = tuple(None if dim < 0 else dim for dim in engine.get_tensor_shape(name))
                self.inputs.append(Input(name, dtype, shape))
            else:
                self._output_types[name] = dtype
        self.profiles = _engine_profiles(engine, self.inputs)
        # `convert` ends the network's name with its precision; TF32 is TensorRT's default.
        tag = re.search(rf"\[({'|'.join(DEFAULTS)})\]$", engine.name)
        self.precision = coarsest("tf32", tag[1] if tag else "fp32")
        self._runner = TrtRunner(engine, name=str(path))

    def __enter__(self) -> "EngineSide":
        self._guarded(self._runner.activate)
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.deactivate()

    def run(self, feeds: Feeds) -> dict[str, Any]:
        self._guarded(self._runner.set_profile, self._profile_for(feeds))
        feeds = typed(feeds, self.inputs)
        if _BF16 in (*(entry.dtype for entry in self.inputs), *self._output_types.values()):
            return self._guarded(self._infer_bytes, feeds)
        return dict(self._guarded(self._runner.infer, feeds))

    def _infer_bytes(self, feeds: Feeds) -> dict[str, Any]:
        """Polygraphy knows no NumPy type for bf16, so it gets and gives the bare bits."""
        bits = {name: x.view(np.uint16) if x.dtype == _BF16 else x for name, x in feeds.items()}
        raw = self._runner.infer(bits, check_inputs=False, return_raw_buffers=True)
        return {
            name: raw[name].array.view(dtype).reshape(raw[name].shape)
            for name, dtype in self._output_types.items()
        }

    def _profile_for(self, feeds: Feeds) -> int:
        profiles = zip(self.profiles.shapes, self.profiles.values, strict=True)
        for index, (shapes, values) in enumerate(profiles):
            if all(_within(feeds[name].shape, ends) for name, ends in shapes.items()) and all(
                _within(tuple(feeds[name].ravel()), ends) for name, ends in values.items()
            ):
                return index
        taken = [{n: (e.min, e.max) for n, e in p.items()} for p in self.profiles.shapes]
        raise UsageError(
            f"the inputs are outside the profiles of {self.path}, {taken}; "
            "give other shapes, or --image-size"
        )

    def _guarded(self, function: Any, *arguments: Any) -> Any:
        start = len(trt_import.messages)
        try:
            return function(*arguments)
        except PolygraphyException as error:
            raise ConversionError(f"{self.path} does not run: {_reason(error, start)}") from error


def _numpy_type(trt_type: Any) -> np.dtype:
    dtype = DataType.from_dtype(trt_type, "tensorrt")
    return _BF16 if dtype == DataType.BFLOAT16 else np.dtype(dtype.numpy())


def _engine_profiles(engine: Any, inputs: list[Input]) -> Profiles:
    profiles = Profiles([], [])
    for index in range(engine.num_optimization_profiles):
        shapes: Profile = {}
        values: Profile = {}
        for entry in inputs:
            if engine.is_shape_inference_io(entry.name):
                ends = engine.get_tensor_profile_values(index, entry.name)
                values[entry.name] = ShapeRange(*map(tuple, ends))
            elif entry.is_dynamic:
                ends = engine.get_tensor_profile_shape(entry.name, index)
                shapes[entry.name] = ShapeRange(*map(tuple, ends))
        profiles.shapes.append(shapes)
        profiles.values.append(values)
    return profiles


def _within(sizes: tuple[int, ...], ends: ShapeRange) -> bool:
    triples = zip(ends.min, sizes, ends.max, strict=False)
    return len(sizes) == len(ends.min) and all(low <= size <= high for low, size, high in triples)


def typed(feeds: Feeds, inputs: list[Input]) -> Feeds:
    """The other side may take the same input in another precision."""
    return {entry.name: feeds[entry.name].astype(entry.dtype, copy=False) for entry in inputs}


def _reason(error: Exception, start: int) -> str:
    return trt_import.brief(next(iter(trt_import.errors(start)), str(error)))
