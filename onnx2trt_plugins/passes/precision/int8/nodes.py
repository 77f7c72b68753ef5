"""The QuantizeLinear and DequantizeLinear nodes: in a copy for a trial, and in the model itself."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.editor import Editor
from onnx2trt_plugins.passes.evidence import Requested
from onnx2trt_plugins.passes.precision.int8 import scales
from onnx2trt_plugins.passes.precision.int8.scales import Quantizer, Quantizers, Weights
from onnx2trt_plugins.passes.precision.int8.sites import Site, placed

INT8 = Requested("--int8")
_FIRST_OPSET_WITH_FP16_SCALES = 19

Write = Callable[..., Any]
"""Makes a node from its op, inputs and attributes, and gives its output."""


class Plan:
    """One set of quantizers, and the weights that go with it."""

    def __init__(self, quantizers: Quantizers) -> None:
        self.quantizers = quantizers
        self.smoothed = {name for name, one in quantizers.items() if not one.is_plain}
        self._weights: dict[int, Weights] = {}

    def add(self, ctx: Context, chosen: Sequence[Site]) -> None:
        sites = placed(chosen, self.smoothed)
        if any(
            self.quantizers[site.activations[0].name].scale.dtype == np.float16 for site in sites
        ):
            _allow_fp16_scales(ctx)
        editor, graph = Editor(ctx, INT8), ctx.model.graph
        made: dict[tuple[str, str], Any] = {}
        for site in sites:
            edit = Edit(ctx, "QuantizeLinear", site.node, graph)
            inputs = list(self._inputs(site, edit.one, made))
            editor.insert(edit.take_nodes(), graph)
            for slot, value in inputs:
                if slot < len(site.node.inputs):
                    editor.set_input(site.node, slot, edit.tensor(value))
                else:
                    editor.add_input(site.node, edit.tensor(value))

    def add_to_copy(self, chosen: Sequence[Site], graph: onnx.GraphProto) -> None:
        """For the emulator, which then computes what it would for the file that `add` gives."""
        sites = {site.node.outputs[0].name: site for site in placed(chosen, self.smoothed)}
        copy = _Copy()
        made: dict[tuple[str, str], Any] = {}
        for proto in graph.node:
            if site := sites.get(proto.output[0]):
                copy.half = self.quantizers[site.activations[0].name].scale.dtype == np.float16
                for slot, value in self._inputs(site, copy.write, made):
                    proto.input.extend([""] * (slot + 1 - len(proto.input)))
                    proto.input[slot] = copy.name(value)
            copy.protos.append(proto)
        graph.ClearField("node")
        graph.node.extend(copy.protos)

    def _inputs(
        self, site: Site, write: Write, made: dict[tuple[str, str], Any]
    ) -> Iterator[tuple[int, Any]]:
        """The site's new inputs, by slot. `made` has the nodes that sites share."""
        for slot, tensor in zip(site.slots, site.activations, strict=True):
            quantizer = self.quantizers[tensor.name]
            rounded, restored = (tensor.name, "rounded"), (tensor.name, "restored")
            if rounded not in made:
                made[rounded] = _rounded(write, tensor, quantizer)
            if not site.is_layer and restored not in made:
                made[restored] = _restored(write, made[rounded], quantizer)
            yield slot, made[rounded if site.is_layer else restored]
        if site.is_layer:
            if id(site.node) not in self._weights:
                quantizer = self.quantizers[site.activations[0].name]
                self._weights[id(site.node)] = scales.quantized_weights(site, quantizer)
            weights = self._weights[id(site.node)]
            zeros = np.zeros_like(weights.scales, np.int8)
            yield 1, write("DequantizeLinear", weights.steps, weights.scales, zeros, axis=site.axis)
            if weights.bias is not None:
                yield 2, weights.bias


def _rounded(write: Write, tensor: Tensor, quantizer: Quantizer) -> Any:
    if (quantizer.factors != 1).any():
        tensor = write("Mul", tensor, quantizer.factors)
    if quantizer.offsets.any():
        tensor = write("Sub", tensor, quantizer.offsets)
    parameters = quantizer.scale, np.zeros((), np.int8)
    return write("DequantizeLinear", write("QuantizeLinear", tensor, *parameters), *parameters)


def _restored(write: Write, tensor: Any, quantizer: Quantizer) -> Any:
    """A link has no weights to undo the smoothing."""
    if quantizer.offsets.any():
        tensor = write("Add", tensor, quantizer.offsets)
    if (quantizer.factors != 1).any():
        tensor = write("Mul", tensor, 1 / quantizer.factors)
    return tensor


class _Copy:
    def __init__(self) -> None:
        self.protos: list[onnx.NodeProto] = []
        self.half = False
        """Whether results are fp16, which the emulator learns from a Cast."""
        self._numbers = itertools.count()

    def write(self, op: str, *inputs: Any, **attributes: Any) -> str:
        result = self._node(op, [self.name(one) for one in inputs], **attributes)
        if self.half and op != "QuantizeLinear":
            return self._node("Cast", [result], to=TensorProto.FLOAT16)
        return result

    def name(self, value: Tensor | np.ndarray | str) -> str:
        if isinstance(value, np.ndarray):
            return self._node("Constant", [], value=numpy_helper.from_array(value))
        return value if isinstance(value, str) else value.name

    def _node(self, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        output = f"{g.PLUGIN_DOMAIN}.int8.{next(self._numbers)}"
        self.protos.append(helper.make_node(op, inputs, [output], **attributes))
        return output


def _allow_fp16_scales(ctx: Context) -> None:
    """A loaded model has opset 18 at least, and 19 changes the meaning of none of its ops."""
    model = ctx.model
    if model.opset >= _FIRST_OPSET_WITH_FP16_SCALES:
        return
    model.opset = _FIRST_OPSET_WITH_FP16_SCALES
    for key, shared in model.functions.items():
        function = model.functions[key] = onnx.FunctionProto()
        function.CopyFrom(shared)
        for entry in function.opset_import:
            if not entry.domain:
                entry.version = model.opset
