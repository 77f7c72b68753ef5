"""One plugin node, taken through the steps of a TensorRT build and execution context."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx

from onnx2trt_plugins.compare.host import binding
from onnx2trt_plugins.compare.host.binding import Dims, OutputInfo, PluginError, TensorDesc
from onnx2trt_plugins.compare.host.creators import creators
from onnx2trt_plugins.ops.base import SHAPE_INPUTS_ATTRIBUTE

# In the order of TensorRT's DataType.
_TYPES = [
    np.dtype(kind)
    for kind in (
        *(np.float32, np.float16, np.int8, np.int32, np.bool_, np.uint8),
        *(ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, np.int64),
    )
]


class Spec(NamedTuple):
    """A tensor without its data."""

    dtype: Any
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


Inputs = Sequence[np.ndarray | Spec]
"""One for each input of the node. Shape inputs must be arrays."""


class _Instance:
    """Owns one IPluginV3 object."""

    def __init__(self, handle: c_void_p) -> None:
        self._as_parameter_ = handle
        self.shapes: Any = None
        weakref.finalize(self, binding.function("Destroy"), handle)

    def derive(self, step: str) -> _Instance:
        made = c_void_p()
        binding.call(step, self, byref(made))
        return _Instance(made)


class Plugin:
    """Answers build-time questions from the node's attributes, and runs from their serialization.

    Like an execution context, it serves one thread at a time: give each thread a `clone`.
    """

    def __init__(self, node: onnx.NodeProto, library: Path | str | None = None) -> None:
        self.name = node.op_type
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        self.shape_inputs: list[int] = attributes.pop(SHAPE_INPUTS_ATTRIBUTE, [])
        for for_the_parser in ("plugin_version", "plugin_namespace"):
            attributes.pop(for_the_parser, None)
        available = creators(library)
        if self.name not in available:
            raise PluginError(f"the plugin library has no {self.name}")
        handle, self.output_count = available[self.name].create(attributes)
        self._built = _Instance(handle)
        if len(node.output) != self.output_count:
            raise PluginError(
                f"{self.name}: gives {self.output_count} outputs, not {len(node.output)}"
            )
        self._context = self._built.derive("Deploy")

    def clone(self) -> Plugin:
        """The same plugin in another execution context."""
        other = copy.copy(self)
        other._context = self._context.derive("Attach")
        return other

    def prepare(self, inputs: Inputs, largest: Inputs | None = None) -> Call:
        """A call at these shapes. The workspace is sized for `largest`, as for a profile's max."""
        return Call(self, inputs, largest or inputs)

    def device_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        return [x for index, x in enumerate(inputs) if index not in self.shape_inputs]

    def _descs(self, inputs: Inputs) -> list[TensorDesc]:
        descs = []
        for x in self.device_inputs(inputs):
            if np.dtype(x.dtype) not in _TYPES:
                raise PluginError(f"{self.name}: TensorRT has no type {np.dtype(x.dtype)}")
            descs.append(TensorDesc(Dims.of(x.shape), _TYPES.index(np.dtype(x.dtype)), 0, 1.0))
        return descs

    def _outputs(self, inputs: Inputs, sizes: Sequence[int] = ()) -> list[OutputInfo]:
        descs = self._descs(inputs)
        values = [Dims.of(np.ravel(inputs[index]).tolist()) for index in self.shape_inputs]
        outputs = (OutputInfo * self.output_count)()
        binding.call(
            "Outputs",
            self._built,
            *(binding.array(TensorDesc, descs), len(descs)),
            *(binding.array(Dims, values), len(values)),
            binding.array(c_int64, sizes) if sizes else None,
            outputs,
        )
        return list(outputs)

    def _workspace(self, inputs: Inputs) -> int:
        descs, outputs = self._descs(inputs), self._outputs(inputs)
        tensors = binding.array(TensorDesc, descs + [output.desc for output in outputs])
        largest = binding.array(Dims, [tensor.dims for tensor in (*descs, *outputs)])
        size = c_size_t()
        binding.call("Configure", self._built, tensors, largest, len(descs), byref(size))
        return size.value


class Call:
    """A plugin at one set of input shapes.

    Attributes:
        outputs: Each output's type, and its shape at its upper bound.
        size_tensors: The upper bound of each output that is a size tensor, by position.
        workspace_bytes: What the plugin asks for.
    """

    def __init__(self, plugin: Plugin, inputs: Inputs, largest: Inputs) -> None:
        self._plugin = plugin
        self._inputs = [
            x if index in plugin.shape_inputs else Spec(x.dtype, x.shape)
            for index, x in enumerate(inputs)
        ]
        descs, outputs = plugin._descs(inputs), plugin._outputs(inputs)
        self.outputs = [_spec(output) for output in outputs]
        self.size_tensors = {i: o.upper_bound for i, o in enumerate(outputs) if o.upper_bound >= 0}
        self.workspace_bytes = plugin._workspace(largest)
        self._input_count = len(descs)
        self._tensors = binding.array(TensorDesc, descs + [output.desc for output in outputs])
        self._memory: tuple[Any, c_void_p] | None = None

    def actual_outputs(self, sizes: Mapping[int, int]) -> list[Spec]:
        """The outputs' real shapes, given the value of each size tensor."""
        for index, bound in self.size_tensors.items():
            if not 0 <= sizes[index] <= bound:
                raise PluginError(
                    f"{self._plugin.name}: size tensor {index} is {sizes[index]}, "
                    f"outside its declared range of 0 to {bound}"
                )
        by_output = [sizes.get(index, 0) for index in range(len(self.outputs))]
        return [_spec(output) for output in self._plugin._outputs(self._inputs, by_output)]

    def bind(self, inputs: Sequence[int], outputs: Sequence[int], workspace: int) -> None:
        """Device addresses. Those of shape inputs may be left out, and are ignored if given."""
        if len(inputs) == len(self._inputs):
            inputs = self._plugin.device_inputs(inputs)
        if (len(inputs), len(outputs)) != (self._input_count, len(self.outputs)):
            raise ValueError("bind needs one address for each input and output")
        self._memory = binding.array(c_void_p, [*inputs, *outputs]), c_void_p(workspace)

    def enqueue(self, stream: int = 0) -> None:
        """Launches on a CUDA stream, given by its handle, and does not wait."""
        if self._memory is None:
            raise ValueError("bind must come before enqueue")
        context, tensors = self._plugin._context, self._tensors
        if context.shapes is not tensors:
            context.shapes = None
            binding.call("SetShapes", context, tensors, self._input_count)
            context.shapes = tensors
        handle = c_void_p(int(stream))
        binding.call("Enqueue", context, tensors, self._input_count, *self._memory, handle)


def _spec(output: OutputInfo) -> Spec:
    return Spec(_TYPES[output.desc.type], output.dims.shape())
