"""The differential check, on a copy of the layer with few images, queries and cells.

An encoder's samples take gigabytes, and a static file has its sizes in every Reshape. So the copy
has the layer's own transposes, slices and arithmetic, and reshapes to the small sizes between them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model import query
from onnx2trt_plugins.model.analysis.symbols import Dim
from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.passes.check import check, close
from onnx2trt_plugins.passes.evidence import Checked
from onnx2trt_plugins.passes.fuse.attention import layout as lay
from onnx2trt_plugins.passes.fuse.attention.emit import Emitter, inputs_of
from onnx2trt_plugins.passes.fuse.attention.layout import Factor, View
from onnx2trt_plugins.passes.fuse.attention.locations import Locations
from onnx2trt_plugins.passes.fuse.attention.read import Layer
from onnx2trt_plugins.passes.fuse.attention.tracer import Tracer

_FLOAT = np.dtype(np.float32)
_ALL_DATA = ("Add", "Sub", "Mul", "Div", "Concat", "GridSample", "Einsum", "MatMul")
"""The other ops of a layer have one input of data, and then indices."""
_RANGES = ((0.0, 1.0), (-0.3, 1.3), (-1.0, 1.0))
"""Of each case's inputs: locations lie inside the maps, on their borders and outside."""
_TOLERANCE = 2e-4
_MAX_ELEMENTS = 1 << 24


class Checker:
    """Remembers what has passed, since most layers of a model are alike."""

    def __init__(self) -> None:
        self._passed: dict[tuple[bytes, bytes], Checked] = {}

    def check(self, tracer: Tracer, layer: Layer, locations: Locations) -> Checked:
        views = inputs_of(layer, locations)
        samples = lay.count(lay.flat(layer.result_axes)) * sum(v.points for v in layer.levels)
        if max(samples, lay.count(layer.values.layout)) > _MAX_ELEMENTS:
            raise Declined("it has too many heads, channels and points to be checked")
        original = _Copy(tracer, layer, locations).model()
        candidate = _SmallEmitter(tracer, layer, locations).model()
        key = original.SerializeToString(), candidate.SerializeToString()
        if key not in self._passed:
            rng = np.random.default_rng(0)
            cases = (
                {
                    f"input{index}": rng.uniform(*limits, lay.count(view.layout)).astype(_FLOAT)
                    for index, view in enumerate(views)
                }
                for limits in _RANGES
            )
            self._passed[key] = check(original, candidate, cases, close(_TOLERANCE, _TOLERANCE))
        return self._passed[key]


def _builder(tracer: Tracer, views: Sequence[View]) -> tuple[Builder, dict[str, Tensor]]:
    """For a new model, and the flat input that stands for each tensor."""
    inputs: dict[str, Tensor] = {
        view.tensor.name: gs.Variable(f"input{index}", _FLOAT, [lay.count(view.layout)])
        for index, view in enumerate(views)
    }
    model = Model(gs.Graph(inputs=list(inputs.values())), tracer.facts.model.opset)
    return Builder(model), inputs


def _finish(b: Builder, result: Tensor) -> onnx.ModelProto:
    return b.model.extract(b.nodes, b.model.graph.inputs, [result])


def _small_sides(layer: Layer) -> np.ndarray:
    return np.array([[level.width.small, level.height.small] for level in layer.levels], _FLOAT)


class _SmallEmitter(Emitter):
    def __init__(self, tracer: Tracer, layer: Layer, locations: Locations) -> None:
        b, inputs = _builder(tracer, inputs_of(layer, locations))
        super().__init__(b, tracer, layer, locations)
        self.inputs = inputs

    def model(self) -> onnx.ModelProto:
        return _finish(self.b, self.emit(_FLOAT))

    def size(self, factors: Sequence[Factor]) -> Dim:
        return lay.count(factors)

    def source(self, view: View) -> tuple[Tensor, Sequence[Dim]]:
        return self.inputs[view.tensor.name], [lay.count(view.layout)]

    def offsets(self) -> Tensor:
        """Where constants divide them by the true sizes, the op here divides by the small ones."""
        offsets, levels = super().offsets(), self.layer.levels
        if self.locations.reference != "point" or self.locations.level_sizes:
            return offsets
        true = np.array([[level.width.size, level.height.size] for level in levels], _FLOAT)
        ratios = np.repeat(_small_sides(self.layer) / true, [v.points for v in levels], axis=0)
        return self.b.Mul(offsets, ratios)


class _Copy:
    """The layer's nodes, in fp32."""

    def __init__(self, tracer: Tracer, layer: Layer, locations: Locations) -> None:
        b, inputs = _builder(tracer, inputs_of(layer, locations))
        self.b, self.copies, self.tracer, self.layer = b, inputs, tracer, layer
        if (divisor := locations.level_sizes) is not None:
            sides = _small_sides(layer)
            ordered = lay.is_in_order(divisor.layout, lay.REFERENCES)
            self.copies[divisor.tensor.name] = b.tensor(sides if ordered else sides.T.copy())
        if locations.joined:
            self._cut_grids(locations.view.tensor)
        self.cell_ranges: dict[str, tuple[int, int]] = {}
        start = 0
        for level in layer.levels:
            cut = level.cells.tensor
            while cut.name not in self.copies and cut.name not in tracer.cell_slices:
                cut = g.node_of(cut).inputs[0]
            end = start + level.height.small * level.width.small
            self.cell_ranges[cut.name], start = (start, end), end

    def _cut_grids(self, locations: Tensor) -> None:
        grids, start = self.b.Sub(self.b.Mul(self._shaped(locations), 2.0), 1.0), 0
        for level in self.layer.levels:
            end = start + level.points
            self.copies[level.grid.tensor.name] = self.b.Slice(grids, [start], [end], [2])
            start = end

    def model(self) -> onnx.ModelProto:
        query.bottom_up(self.layer.result, self.copies, self._data, self._copy)
        return _finish(self.b, self._shaped(self.layer.result))

    def _data(self, tensor: Tensor) -> Sequence[Tensor]:
        if self._constant(tensor) is not None:
            return []
        node = g.producer(tensor)
        if node is None:
            raise Declined(f"it also depends on {tensor.name!r}")
        return node.inputs[:] if node.op in _ALL_DATA else node.inputs[:1]

    def _constant(self, tensor: Tensor) -> np.ndarray | None:
        """A scale. Larger constants, such as an encoder's references, are inputs of the check."""
        fact = self.tracer.facts[tensor]
        points = sum(level.points for level in self.layer.levels)
        shape = self.tracer.small_shapes.get(tensor.name)
        if fact.size > 2 * points or (shape is not None and tuple(shape) != fact.shape):
            return None
        return fact.value

    def _shaped(self, tensor: Tensor) -> Tensor:
        shape, copy = self.tracer.small_shapes.get(tensor.name), self.copies[tensor.name]
        return copy if shape is None else self.b.Reshape(copy, np.array(shape, np.int64))

    def _copy(self, tensor: Tensor) -> Tensor:
        if (value := self._constant(tensor)) is not None:
            return self.b.tensor(value.astype(_FLOAT))
        node = g.node_of(tensor)
        if self.tracer.keeps_order(node):
            return self.copies[node.inputs[0].name]
        data = [self._shaped(each) for each in self._data(tensor)]
        if tensor.name in self.cell_ranges:
            start, end = self.cell_ranges[tensor.name]
            return self.b.Slice(data[0], [start], [end], [self.tracer.cell_slices[tensor.name]])
        if node.op in ("Expand", "Tile"):
            return self.b.Expand(data[0], self.tracer.small_shapes[tensor.name])
        indices = [self._indices(node, each) for each in node.inputs[len(data) :]]
        outputs = self.b.many(node.op, len(node.outputs), *data, *indices, **node.attrs)
        return outputs[[each.name for each in node.outputs].index(tensor.name)]

    def _indices(self, node: Node, tensor: Tensor) -> np.ndarray | None:
        if not tensor.name:
            return None
        if (value := self.tracer.facts[tensor].value) is None:
            raise Declined(f"the bounds of {node.op} node {g.label(node)!r} are not fixed")
        return value
