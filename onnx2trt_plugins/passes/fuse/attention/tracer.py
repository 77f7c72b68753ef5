"""Follows a layout through the nodes that move elements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.symbols import Dim
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.op_classes import RESHAPES
from onnx2trt_plugins.passes.fuse.attention import layout as lay
from onnx2trt_plugins.passes.fuse.attention.layout import Axes, Factor, Layout, View
from onnx2trt_plugins.passes.fuse.attention.sizes import Sizes

FLOATS = (np.dtype(np.float16), np.dtype(np.float32))
_WIDE = (np.dtype(np.float32), np.dtype(np.float64))
_DIVISIBLE = (lay.HEAD, lay.CHANNEL, lay.POINT, lay.COORDINATE)
"""The factors that have their true size in the check."""


class Tracer:
    def __init__(self, sizes: Sizes, dtype: np.dtype) -> None:
        self.sizes, self.facts = sizes, sizes.facts
        self.dtype = dtype
        """Of the layer's result."""
        self.small_shapes: dict[str, list[int]] = {}
        """The shape in the check of each tensor whose axes matter."""
        self.small_cells = 0
        self.cell_slices: dict[str, int] = {}
        """The axis along which each of these tensors was cut from the cells of all levels."""

    def axes(self, tensor: Tensor, layout: Layout) -> Axes:
        """The factors on each axis. One axis may go unmatched: it has what the others leave."""
        shape = self.sizes.shape(tensor)
        front, rest = self._match(shape, layout, backwards=False)
        back, rest = self._match(shape[: len(front) : -1], rest[::-1], backwards=True)
        if len(front) + len(back) == len(shape) - 1:
            front, rest = [*front, rest[::-1], *(axis[::-1] for axis in back[::-1])], ()
        if rest or len(front) != len(shape):
            raise Declined(
                f"the axes of {tensor.name!r} do not keep images, heads, queries and points apart"
            )
        return self.record(tensor, front)

    def record(self, tensor: Tensor, axes: Axes) -> Axes:
        self.small_shapes[tensor.name] = [lay.count(axis) for axis in axes]
        return axes

    def _match(self, dims: Sequence[Dim], layout: Layout, backwards: bool) -> tuple[Axes, Layout]:
        """The factors of as many leading axes as match, and those that are left."""
        axes: Axes = []
        for dim in dims:
            taken: list[Factor] = []
            rest = list(layout)
            while (size := self.size(taken)) != dim:
                if not rest:
                    return axes, layout
                head, *tail = _split(rest[0], self.sizes.symbols.quotient(dim, size), backwards)
                taken.append(head)
                rest[:1] = tail
            axes.append(tuple(taken))
            layout = tuple(rest)
        return axes, layout

    def size(self, factors: Sequence[Factor]) -> Dim:
        return self.sizes.product(factor.size for factor in factors)

    def keeps_order(self, node: Node) -> bool:
        """A reshape, or a Cast that rounds no more than the layer's result is rounded."""
        if not g.is_standard(node, "Cast"):
            return g.is_standard(node, *RESHAPES)
        source, result = (self.facts[t].dtype for t in (node.inputs[0], node.outputs[0]))
        return source is not None and source in FLOATS and result in (*_WIDE, self.dtype)

    def forward(self, node: Node, layout: Layout) -> Layout:
        """The layout of a node's output, from that of its input."""
        if self.keeps_order(node):
            return layout
        if not g.is_standard(node, "Transpose"):
            raise Declined(f"{node.op} node {g.label(node)!r} changes the samples")
        axes = self.axes(node.inputs[0], layout)
        return lay.flat(axes[axis] for axis in _permutation(node, len(axes)))

    def sources(self, view: View, sliced: str = "") -> Iterator[View]:
        """The view, and the same elements in each tensor that they were moved from.

        Slices are followed only along the factor that `sliced` names. References, which are cut
        into coordinates, are also followed to before they were repeated.
        """
        while True:
            yield view
            try:
                view = self._back(view, sliced)
            except Declined:
                return

    def _back(self, view: View, sliced: str) -> View:
        node = g.producer(view.tensor)
        if node is not None and self.keeps_order(node):
            return replace(view, tensor=node.inputs[0])
        if g.is_standard(node, "Transpose"):
            axes = self.axes(view.tensor, view.layout)
            before = [axes[axis] for axis in np.argsort(_permutation(node, len(axes)))]
            return lay.moved(view, node.inputs[0], self.record(node.inputs[0], before))
        if sliced and g.is_standard(node, "Slice", "Split", "Gather"):
            return self._whole(node, view, sliced)
        if sliced == lay.COORDINATE and g.is_standard(node, "Expand", "Tile"):
            return self._before_repeats(node, view)
        raise Declined("it is computed")

    def _before_repeats(self, node: Node, view: View) -> View:
        shapes = (self.sizes.shape(tensor)[::-1] for tensor in (node.inputs[0], view.tensor))
        if any(size not in (1, repeated) for size, repeated in zip(*shapes, strict=False)):
            raise Declined("it may repeat whole runs")
        return self.operand(view, node.inputs[0])

    def _whole(self, node: Node, view: View, name: str) -> View:
        """The view of the tensor that this one is a range of."""
        shape, axes = self.sizes.shape(node.inputs[0]), self.axes(view.tensor, view.layout)
        axis, start = self._range(node, view.tensor, shape)
        if len(axes) < len(shape):
            axes.insert(axis, ())
        size = shape[axis]
        if name == lay.CELL:
            cells = lay.named(view.layout, lay.CELL, lay.ROW, lay.COLUMN)
            if axes[axis] != cells or lay.named(cells, lay.CELL):
                raise Declined("it cuts another axis")
            whole = Factor(name, size, self.small_cells)
            self.cell_slices[view.tensor.name] = axis
        else:
            # The axis must hold the slowest part of the index, or be a new part before it.
            parts, own = lay.named((f for each in axes for f in each), name), axes[axis]
            if own != parts[: len(own)] or not isinstance(size, int):
                raise Declined("it cuts another axis")
            stride = own[-1].stride if own else lay.count(parts)
            whole = lay.fixed(name, size, stride)
        axes[axis] = (whole,)
        first = self.sizes.symbols.sum([view.first, self.sizes.product([start, whole.stride])])
        return View(node.inputs[0], lay.flat(self.record(node.inputs[0], axes)), first)

    def _range(self, node: Node, output: Tensor, shape: Sequence[Dim]) -> tuple[int, Dim]:
        """The one axis that the node cuts, and where the output starts on it."""
        axis = node.attrs.get("axis", 0)
        if node.op == "Split":
            index = [tensor.name for tensor in node.outputs].index(output.name)
            given = g.optional_input(node, 1)
            lengths = self._integers(given) if given else self._lengths(node, axis)
            start = self.sizes.symbols.sum(lengths[:index])
        else:
            start, *more = self._integers(node.inputs[1])
            if node.op == "Slice":
                given, steps = g.optional_input(node, 3), g.optional_input(node, 4)
                axis = self._integers(given)[0] if given else 0
                more += [step for step in (self._integers(steps) if steps else []) if step != 1]
            if more or not isinstance(axis, int) or (self.facts[node.inputs[1]].rank or 0) > 1:
                raise Declined("it takes no single range")
        if isinstance(start, int) and start < 0:
            start = self.sizes.symbols.sum([shape[axis], start])
        if not self.sizes.symbols.at_least(start, 0):
            raise Declined("its start may count from the end")
        return axis % len(shape), start

    def _lengths(self, split: Node, axis: int) -> list[Dim]:
        return [self.sizes.shape(tensor)[axis] for tensor in split.outputs]

    def _integers(self, tensor: Tensor) -> list[Dim]:
        if not (elements := self.sizes.elements(tensor)):
            raise Declined("its bounds are not known")
        return elements

    def operand(self, view: View, tensor: Tensor) -> View:
        """The view of a tensor that is broadcast to the given one."""
        rank, own_rank = (len(self.sizes.shape(each)) for each in (view.tensor, tensor))
        return self.paired(view, tensor, range(rank - own_rank, rank))

    def paired(self, view: View, tensor: Tensor, places: Sequence[int | None]) -> View:
        """The view of a tensor whose axes meet these of the given one; None is for a size of 1."""
        axes, full = self.axes(view.tensor, view.layout), self.sizes.shape(view.tensor)
        own: Axes = []
        for axis, dim in zip(places, self.sizes.shape(tensor), strict=True):
            if dim == 1 or axis is None:
                own.append(())
            elif dim == full[axis] or self.sizes.exceeds_one(dim):
                own.append(axes[axis])
            elif [factor.name for factor in axes[axis]] in ([lay.IMAGE], [lay.QUERY]):
                own.append((replace(axes[axis][0], size=dim),))  # as many, or one for all
            else:
                raise Declined(f"it is not certain how {tensor.name!r} is broadcast")
        return lay.moved(view, tensor, self.record(tensor, own))


def _permutation(transpose: Node, rank: int) -> Sequence[int]:
    return transpose.attrs.get("perm") or range(rank)[::-1]


def _split(factor: Factor, size: Dim | None, backwards: bool) -> Sequence[Factor]:
    """A part of this size and the rest, if the factor spreads over several axes."""
    if factor.name not in _DIVISIBLE or not isinstance(size, int):
        return [factor]
    if not 1 < size < factor.small or factor.small % size:
        return [factor]
    rest = factor.small // size
    if backwards:
        return factor.resized(size, factor.stride), factor.resized(rest, factor.stride * size)
    return factor.resized(size, factor.stride * rest), factor.resized(rest, factor.stride)
