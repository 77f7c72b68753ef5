"""Writes a layer as one DeformableAttention node, and the reshapes around it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.symbols import Dim
from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.model.op_classes import SHAPE_OPS
from onnx2trt_plugins.ops.deformable_attention import DeformableAttention
from onnx2trt_plugins.passes.fuse.attention import layout as lay
from onnx2trt_plugins.passes.fuse.attention.layout import Axes, Factor, Layout, Order, View
from onnx2trt_plugins.passes.fuse.attention.locations import Locations
from onnx2trt_plugins.passes.fuse.attention.read import Layer
from onnx2trt_plugins.passes.fuse.attention.tracer import Tracer


def inputs_of(layer: Layer, locations: Locations) -> list[View]:
    views = layer.values, layer.weights, locations.view, locations.references
    return [view for view in views if view is not None]


class Emitter:
    """For the model itself. The check overrides where sizes and inputs come from."""

    def __init__(self, b: Builder, tracer: Tracer, layer: Layer, locations: Locations) -> None:
        self.b, self.tracer, self.layer, self.locations = b, tracer, layer, locations

    def size(self, factors: Sequence[Factor]) -> Dim:
        return self.tracer.size(factors)

    def source(self, view: View) -> tuple[Tensor, Sequence[Dim]]:
        """The tensor to read, and its shape."""
        return view.tensor, self.tracer.sizes.shape(view.tensor)

    def offsets(self) -> Tensor:
        tensor = self.input(self.locations.view, lay.LOCATIONS)
        scale, shift = self.locations.affine
        if (scale, shift) == (1, 0):
            return tensor
        return self.b.Add(self.b.Mul(self.b.cast(tensor, np.float32), scale), shift)

    def emit(self, dtype: np.dtype) -> Tensor:
        b, layer, locations = self.b, self.layer, self.locations
        values = self.input(layer.values, lay.VALUES)
        if dtype == np.float32:  # the op rounds its result to the values' type
            values = b.cast(values, dtype)
        inputs = [values, self.offsets(), self.input(layer.weights, lay.WEIGHTS)]
        if locations.references is not None:
            inputs.append(self._references(locations.references))
        sides = [self.size([f]) for level in layer.levels for f in (level.height, level.width)]
        fixed = tuple(side for side in sides if isinstance(side, int))
        if len(fixed) < len(sides):
            inputs.append(b.Reshape(self._vector(sides), [-1, 2]))
            fixed = ()
        op = DeformableAttention(
            points=tuple(level.points for level in layer.levels),
            level_sizes=fixed,
            softmax=layer.softmax,
            reference=locations.reference,
            offset_scales=() if set(locations.scales) == {1} else locations.scales,
        )
        (result,) = op.add(b, *inputs)
        axes = lay.arranged(lay.flat(layer.result_axes), lay.RESULT)
        shape = [self.size(axis) for axis in axes]
        layout = tuple(factor for axis in axes for factor in axis)
        return b.cast(self._arrange(result, shape, layout, layer.result_axes), dtype)

    def input(self, view: View, order: Order) -> Tensor:
        """The tracing exporter leaves fixed references in float64, which TensorRT narrows too."""
        tensor, shape = self.source(view)
        if self.b.dtype(tensor) == np.float64:
            tensor = self.b.cast(tensor, np.float32)
        return self._arrange(tensor, shape, view.layout, lay.arranged(view.layout, order))

    def _references(self, view: View) -> Tensor:
        b, tensor = self.b, self.input(view, lay.REFERENCES)
        queries = self.size(lay.named(self.layer.weights.layout, lay.QUERY))
        if self.size(lay.named(view.layout, lay.QUERY)) != queries:
            tensor = b.Expand(tensor, self._vector([1, queries, 1, 1]))
        if (units := self.locations.units) is None:
            return tensor
        tensor = b.cast(tensor, np.float32)
        if not lay.named(view.layout, lay.POINT):
            tensor = b.Expand(tensor, [1, 1, len(units), 1])
        return b.Concat(tensor, b.Expand(units.astype(np.float32), b.Shape(tensor)), axis=3)

    def _arrange(self, tensor: Tensor, shape: Sequence[Dim], layout: Layout, axes: Axes) -> Tensor:
        if lay.flat(axes) != lay.flat([layout]):
            wanted = list(lay.flat(axes))
            factors = [p for whole in lay.flat([layout]) for p in _parts(whole, wanted)]
            wanted = [p for whole in wanted for p in _parts(whole, factors)]
            tensor = self._reshape(tensor, shape, [(factor,) for factor in factors])
            tensor = self.b.Transpose(tensor, perm=[factors.index(factor) for factor in wanted])
            shape = [self.size([factor]) for factor in wanted]
        return self._reshape(tensor, shape, axes)

    def _reshape(self, tensor: Tensor, shape: Sequence[Dim], axes: Axes) -> Tensor:
        """A -1 stands only among fixed sizes: beside a size of 0 it would be undefined."""
        b, wanted = self.b, [self.size(axis) for axis in axes]
        if list(shape) == wanted:
            return tensor
        varying = [axis for axis, dim in enumerate(wanted) if not isinstance(dim, int)]
        copied = all(wanted[axis] in shape[axis : axis + 1] for axis in varying)
        if copied or len(varying) == 1:
            placeholder = 0 if copied else -1
            return b.Reshape(tensor, [d if isinstance(d, int) else placeholder for d in wanted])
        return b.Reshape(tensor, b.Concat(*map(self._length, axes), axis=0), allowzero=1)

    def _length(self, axis: Layout) -> Tensor:
        if isinstance(size := self.size(axis), int):
            return self._vector([size])
        return functools.reduce(self.b.Mul, (self._vector([self.size([f])]) for f in axis))

    def _vector(self, dims: Sequence[Dim]) -> Tensor:
        if all(isinstance(dim, int) for dim in dims):
            return self.b.tensor(list(dims))
        parts = ([dim] if isinstance(dim, int) else self._measure(dim) for dim in dims)
        return self.b.Concat(*parts, axis=0)

    def _measure(self, dim: Dim) -> Tensor:
        """A size, from a tensor that stays in the model."""
        b, sizes = self.b, self.tracer.sizes
        for tensor in self._staying:
            fact = sizes.facts[tensor]
            if dim in (shape := [sizes.resolve(each) for each in fact.shape or ()]):
                return b.Shape(tensor, start=shape.index(dim), end=shape.index(dim) + 1)
            if fact.terms is not None and dim in (terms := sizes.elements(tensor) or []):
                return b.cast(b.Gather(b.Reshape(tensor, [-1]), [terms.index(dim)]), np.int64)
        raise Declined("one of its sizes is computed only inside the layer")

    @functools.cached_property
    def _staying(self) -> list[Tensor]:
        """What the layer is computed from, the earliest first."""
        inputs = {view.tensor.name for view in inputs_of(self.layer, self.locations)}
        nodes, tensors = g.upstream([self.layer.result])
        going: set[str] = set()
        for node in nodes:
            read = {tensor.name for tensor in g.reads(node)}
            if read & going or (read & inputs and node.op not in SHAPE_OPS):
                going.update({tensor.name for tensor in node.outputs} - inputs)
            tensors += [t for t in node.outputs if t.name and t.name not in going]
        return tensors


def _parts(whole: Factor, others: Sequence[Factor]) -> Layout:
    """The factor, split where the other layout has split it."""
    end = whole.stride * whole.small
    parts = [f for f in lay.named(others, whole.name) if whole.stride <= f.stride < end]
    return tuple(parts) if lay.count(parts) == whole.small else (whole,)
