"""Runs a model on the CPU with each 16-bit result rounded, as a GPU rounds it.

ONNX Runtime computes most fp16 nodes in fp32 and skips the rounding between them, which hides
overflow. So here every tensor is fp32, and a pair of Casts follows each node that should round.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.cpu_session import RunError, Session, one_line, runtime_session
from onnx2trt_plugins.model.graph import Node
from onnx2trt_plugins.model.io import onnx_file
from onnx2trt_plugins.model.io.exporter import onnx_dtype
from onnx2trt_plugins.model.io.opset_upgrade import inner_graphs
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.op_classes import RANDOM
from onnx2trt_plugins.model.query import RESHAPES

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision")
# Each value that these give is 0 or one that they were given.
_EXACT = RESHAPES | {
    *("Abs", "Clip", "Concat", "Expand", "Gather", "If", "Loop", "Max", "MaxPool", "Min", "Neg"),
    *("Pad", "Relu", "Slice", "Split", "Tile", "Transpose", "Where"),
}
_SAMPLES = 4096
_PREFIX = f"{g.PLUGIN_DOMAIN}.emulation"


@dataclass(frozen=True)
class Narrowed:
    """A node, and the positions of its inputs and outputs that become fp16."""

    node: Node
    inputs: list[int]
    outputs: list[int]


@dataclass(frozen=True)
class Probe:
    """What a run shows of a tensor, without holding it."""

    shape: tuple[int, ...]
    peak: float
    """The largest magnitude."""
    samples: np.ndarray
    """Evenly spaced values; all those of a small tensor, or of a tapped one, in its shape."""


def random_nodes(model: Model) -> list[Node]:
    found = [node for node in g.all_nodes(model.graph) if g.is_standard(node, *RANDOM)]
    return [node for node in found if node.op != "Dropout" or g.optional_input(node, 2)]


def noise_names(model: Model) -> list[str]:
    return [node.outputs[0].name for node in random_nodes(model)]


def needs_emulation(model: Model) -> bool:
    """Whether it has a 16-bit float anywhere, or draws random values."""
    nodes = g.all_nodes(model.graph)
    types = {tensor.dtype for node in nodes for tensor in (*node.inputs, *node.outputs)}
    codes = {onnx_dtype(dtype) for dtype in types if dtype is not None}
    codes |= {node.attrs["to"] for node in nodes if g.is_standard(node, "Cast")}
    return not codes.isdisjoint(_HALVES) or bool(random_nodes(model))


class Emulator:
    """Writes the weights into `folder` once, for any number of variants of the model."""

    def __init__(self, model: Model, folder: Path, noise: Sequence[str] = ()) -> None:
        """`noise` is another model's `noise_names`; this one then draws the same values."""
        self._path = folder / "emulated.onnx"
        onnx_file.save_for_parser(model, self._path)
        self._proto = onnx.load(self._path, load_external_data=False)
        facts, nodes = Facts(model), g.all_nodes(model.graph)
        tensors = [t for node in nodes for t in node.outputs if t.name] + list(model.graph.inputs)
        self._types = {t.name: dtype for t in tensors if (dtype := facts[t].dtype) is not None}
        ours = noise_names(model)
        self._seeds = {name: i for i, name in enumerate(noise if {*noise} == {*ours} else ours)}

    def variant(
        self,
        narrowed: Sequence[Narrowed] = (),
        probed: Collection[str] = (),
        edit: Callable[[onnx.GraphProto], None] | None = None,
        tapped: Collection[str] = (),
    ) -> Variant:
        """The model as if these nodes were fp16 too. Only the main graph's tensors are probed.

        A run gives the `tapped` floats whole, and may replace them.
        """
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        if edit:
            edit(proto.graph)
        codes = {name: onnx_dtype(dtype) for name, dtype in self._types.items()}
        rounded = {name: code for name, code in codes.items() if code in _HALVES}
        reads = {}
        for one in narrowed:
            names = [tensor.name for tensor in one.node.outputs]
            rounded |= {names[index]: TensorProto.FLOAT16 for index in one.outputs}
            reads[tuple(names)] = one.inputs
        numbers = {name for name in probed if name in codes and self._types[name].kind not in "OSU"}
        writer = _Writer(rounded, reads, self._seeds, numbers)
        inputs, outputs = _half_types(proto.graph.input), _half_types(proto.graph.output)
        writer.widen_model(proto)
        _tap(proto.graph, tapped)
        onnx.save(proto, self._path)
        return Variant(self._path, inputs, outputs, writer.probes, tapped)


class Variant:
    def __init__(
        self,
        path: Path,
        half_inputs: Mapping[str, np.dtype],
        half_outputs: Mapping[str, np.dtype],
        probes: Mapping[str, Sequence[str]],
        tapped: Collection[str],
    ) -> None:
        self._tapped = tapped
        self._half_inputs, self._half_outputs, self._probes = half_inputs, half_outputs, probes
        try:
            runtime = runtime_session(path, in_file_order=True)
        except Exception as error:  # its errors share no base class
            raise RunError(one_line(error)) from error
        self._runtime: Any = runtime
        self._reference: Session | None = None
        if runtime is None:
            proto = onnx.load(path)
            self._reference = Session(proto)
            self._names = [info.name for info in proto.graph.output]
        else:
            self._names = [output.name for output in runtime.get_outputs()]

    @property
    def in_onnx_runtime(self) -> bool:
        """Otherwise ONNX's reference runs it, which is far slower."""
        return self._reference is None

    def run(
        self, feeds: Mapping[str, np.ndarray], replaced: Mapping[str, np.ndarray] | None = None
    ) -> tuple[dict[str, Any], dict[str, Probe]]:
        """The outputs in their declared types, and the probes.

        The readers of a tapped tensor get its value in `replaced`; its probe has the model's own.
        """
        given, replaced = dict(feeds), replaced or {}
        for name in self._tapped:
            _, value, switch = _tap_names(name)
            given[value] = replaced.get(name, np.zeros((), np.float32))
            given[switch] = np.asarray(name in replaced)
        for name, dtype in self._half_inputs.items():
            given[name] = feeds[name].astype(dtype).astype(np.float32)
        try:
            values = (
                self._reference.run(given) if self._reference else self._runtime.run(None, given)
            )
        except Exception as error:
            raise RunError(one_line(error)) from error
        outputs = dict(zip(self._names, values, strict=True))
        probes = {}
        for name, parts in self._probes.items():
            shape, peak, samples = map(outputs.pop, parts)
            probes[name] = Probe(tuple(shape.tolist()), max(float(peak), 0.0), samples)
        for name in self._tapped:
            whole = outputs.pop(_tap_names(name)[0])
            probes[name] = Probe(whole.shape, float(np.abs(whole).max(initial=0)), whole)
        for name, dtype in self._half_outputs.items():
            outputs[name] = outputs[name].astype(dtype)
        return outputs, probes


def _tap_names(name: str) -> list[str]:
    return [f"{_PREFIX}.{role}.{name}" for role in ("own", "given", "switch")]


def _tap(graph: onnx.GraphProto, names: Collection[str]) -> None:
    for index in reversed(range(len(graph.node) if names else 0)):
        node = graph.node[index]
        if node.output and (name := node.output[0]) in names:
            own, given, switch = _tap_names(name)
            node.output[0] = own
            graph.node.insert(index + 1, helper.make_node("Where", [switch, given, own], [name]))
            graph.input.append(helper.make_tensor_value_info(given, TensorProto.FLOAT, None))
            graph.input.append(helper.make_tensor_value_info(switch, TensorProto.BOOL, []))
            graph.output.append(onnx.ValueInfoProto(name=own))


def _half_types(infos: Sequence[onnx.ValueInfoProto]) -> dict[str, np.dtype]:
    codes = {info.name: info.type.tensor_type.elem_type for info in infos}
    return {n: helper.tensor_dtype_to_np_dtype(c) for n, c in codes.items() if c in _HALVES}


class _Writer:
    """Edits the protobuf: the graph that passes work on must stay as it is."""

    def __init__(
        self,
        rounded: Mapping[str, int],
        reads: Mapping[tuple[str, ...], Sequence[int]],
        seeds: Mapping[str, int],
        probed: Collection[str],
    ) -> None:
        self._rounded, self._reads, self._seeds, self._probed = rounded, reads, seeds, probed
        self._count = 0
        self._nodes: list[onnx.NodeProto] = []
        self.probes: dict[str, list[str]] = {}
        """For each tensor, the outputs with its shape, its peak and its samples."""

    def widen_model(self, proto: onnx.ModelProto) -> None:
        self._widen(proto.graph, main=True)
        proto.graph.output.extend(
            onnx.ValueInfoProto(name=name) for names in self.probes.values() for name in names
        )
        self._rounded, self._reads, self._seeds = {}, {}, {}  # a function has names of its own
        for function in proto.functions:
            self._widen(function)

    def _widen(self, body: onnx.GraphProto | onnx.FunctionProto, main: bool = False) -> None:
        outer, self._nodes = self._nodes, []
        if isinstance(body, onnx.GraphProto):
            for info in (*body.input, *body.output, *body.value_info):
                _widen_type(info.type)
            for weight in body.initializer:
                if weight.data_type in _HALVES:
                    name, weight.name = weight.name, self._fresh()
                    self._add("Cast", weight.name, output=name, to=TensorProto.FLOAT)
        copies: dict[str, str] = {}
        for node in body.node:
            names = list(node.output)
            self._write(node, copies)
            if main:
                self.probes |= {name: self._probe(name) for name in names if name in self._probed}
        body.ClearField("node")
        body.node.extend(self._nodes)
        self._nodes = outer

    def _write(self, node: onnx.NodeProto, copies: dict[str, str]) -> None:
        """`copies` names the rounded copy of each fp32 tensor that this scope has made."""
        for inner in inner_graphs(node):
            self._widen(inner)
        for index in self._reads.get(tuple(node.output), ()):
            name = node.input[index]
            if name not in self._rounded and name not in copies:
                copies[name] = self._round(name, TensorProto.FLOAT16)
            node.input[index] = copies.get(name, name)
        self._nodes.append(node)
        if node.output and node.output[0] in self._seeds:
            _seed(node, self._seeds[node.output[0]])
        asked = None if node.domain else _widen_attributes(node)
        if node.op_type in _EXACT and not node.domain:
            return
        for index, name in enumerate(node.output):
            if name and (code := self._rounded.get(name, asked)):
                node.output[index] = self._fresh()
                self._round(node.output[index], code, name)

    def _round(self, name: str, code: int, output: str = "") -> str:
        narrow = self._add("Cast", name, to=code)
        return self._add("Cast", narrow, output=output, to=TensorProto.FLOAT)

    def _probe(self, name: str) -> list[str]:
        def ints(value: int) -> str:
            return self._add("Constant", value_ints=[value])

        wide = self._add("Cast", name, to=TensorProto.FLOAT)
        flat = self._add("Reshape", wide, ints(-1))
        size = self._add("Shape", flat)
        # An odd step does not stay in one column of a map whose sides are powers of two.
        half_step = self._add("Div", size, ints(2 * _SAMPLES))
        step = self._add("Add", self._add("Add", half_step, half_step), ints(1))
        return [
            self._add("Shape", name),
            self._add("ReduceMax", self._add("Abs", flat), keepdims=0),
            self._add("Slice", flat, ints(0), size, ints(0), step),
        ]

    def _add(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self._fresh()
        self._nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def _fresh(self) -> str:
        self._count += 1
        return f"{_PREFIX}.{self._count}"


def _seed(node: onnx.NodeProto, number: int) -> None:
    if all(attribute.name != "seed" for attribute in node.attribute):
        seed = 7919 * (number + 1)
        value = seed if node.op_type == "Dropout" else float(seed)
        node.attribute.append(helper.make_attribute("seed", value))


def _widen_type(kind: onnx.TypeProto) -> None:
    if kind.HasField("sequence_type"):
        _widen_type(kind.sequence_type.elem_type)
    elif kind.HasField("optional_type"):
        _widen_type(kind.optional_type.elem_type)
    elif kind.tensor_type.elem_type in _HALVES:
        kind.tensor_type.elem_type = TensorProto.FLOAT


def _widen_attributes(node: onnx.NodeProto) -> int | None:
    """Gives the 16-bit type that a Cast asked for."""
    asked = None
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _HALVES:
            asked, attribute.i = attribute.i, TensorProto.FLOAT
        elif attribute.t.data_type in _HALVES:
            values = numpy_helper.to_array(attribute.t).astype(np.float32)
            attribute.t.CopyFrom(numpy_helper.from_array(values))
    return asked if node.op_type == "Cast" else None
