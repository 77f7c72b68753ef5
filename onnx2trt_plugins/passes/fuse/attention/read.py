"""Reads one layer: its levels, values, weights and result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model import query
from onnx2trt_plugins.model.analysis.symbols import Dim
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.op_classes import MOVES, REARRANGING
from onnx2trt_plugins.ops.deformable_attention import MAX_LEVELS, MAX_POINTS
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.fuse.attention import layout as lay
from onnx2trt_plugins.passes.fuse.attention import sums
from onnx2trt_plugins.passes.fuse.attention.layout import Axes, Factor, Layout, View
from onnx2trt_plugins.passes.fuse.attention.tracer import Tracer

_SMALL_IMAGES, _SMALL_QUERIES = 3, 11
_MAX_DEPTH = 8
"""Of stacks within stacks."""
_OTHER_SUM = "the sum is not over the points of all levels, and those alone"


@dataclass(frozen=True)
class Level:
    node: Node
    cells: View
    grid: View
    height: Factor
    width: Factor
    points: int


@dataclass(frozen=True)
class Layer:
    levels: Sequence[Level]
    values: View
    weights: View
    softmax: bool
    result: Tensor
    result_axes: Axes


class Reader:
    """Starts at the GridSample nodes, where the meaning of each axis is certain."""

    def __init__(self, ctx: Context, tracer: Tracer) -> None:
        self.ctx, self.tracer, self.sizes = ctx, tracer, tracer.sizes
        self.levels: list[Level] = []
        self._shared: dict[str, Factor] = {}

    def read(self, found: sums.WeightedSum) -> Layer:
        for tensor in query.walk([found.samples], _joined_from):
            if g.is_standard(node := g.producer(tensor), "GridSample"):
                self.sizes.equate(*(self.sizes.shape(each)[0] for each in node.inputs))
        weights, product = self._product(found, self._samples(found.samples, 0))
        weights, softmax = self._weights(weights)
        result = self._result(self._summed(found, product))
        self._require_no_reader_in_branch(result.tensor, found.total)
        axes = self.tracer.axes(result.tensor, result.layout)
        return Layer(self.levels, self._values(), weights, softmax, result.tensor, axes)

    def _samples(self, tensor: Tensor, depth: int) -> Layout:
        """The layout of the stacked samples. Their points are numbered as `levels` lists them."""
        start = query.skip_back(tensor, sums.CARRYING)
        node = g.producer(start)
        if g.is_standard(node, "GridSample"):
            layout = self._level(node)
        elif g.is_standard(node, "Concat") and depth < _MAX_DEPTH:
            layout = self._stack(node, depth)
        else:
            raise Declined(f"{start.name!r} is summed with the samples, but is no GridSample's")
        return self._carry(start, tensor, layout)

    def _carry(self, start: Tensor, end: Tensor, layout: Layout) -> Layout:
        nodes = []
        while end is not start:
            nodes.append(g.node_of(end))
            end = nodes[-1].inputs[0]
        for node in reversed(nodes):
            layout = self.tracer.forward(node, layout)
        return layout

    def _level(self, node: Node) -> Layout:
        _require_plain_sampling(node)
        if len(self.levels) == MAX_LEVELS:
            raise Declined(f"it has more than the plugin's {MAX_LEVELS} levels")
        cells, grid = node.inputs
        if len(self.sizes.shape(cells)) != 4:
            raise Declined("it samples volumes, not images")
        maps, channels, height, width = self.sizes.shape(cells)
        _, queries, points, _ = self.sizes.shape(grid)
        if not isinstance(channels, int) or not isinstance(points, int):
            raise Declined("the width of a head or the number of points is not fixed")
        if points > MAX_POINTS or 0 in (maps, channels, height, width, queries, points):
            raise Declined(f"it is empty, or a level has more than {MAX_POINTS} points")
        if not self._shared:
            self._shared = self._factors(cells, maps, channels, queries)
        image, head, channel, query_ = self._shared.values()
        if (maps, queries) != (self.tracer.size([image, head]), query_.size):
            raise Declined("its levels may differ in their number of heads or queries")
        if channels != channel.size:
            raise Declined("its levels differ in their number of channels")
        index = len(self.levels)
        row = _shrunk(lay.ROW, height, 5 + index)
        column = _shrunk(lay.COLUMN, width, 13 + 2 * index)
        point, xy = lay.fixed(lay.POINT, points), lay.fixed(lay.COORDINATE, 2)
        cell_axes = self.tracer.record(cells, [(image, head), (channel,), (row,), (column,)])
        grid_axes = self.tracer.record(grid, [(image, head), (query_,), (point,), (xy,)])
        views = View(cells, lay.flat(cell_axes)), View(grid, lay.flat(grid_axes))
        self.levels.append(Level(node, *views, row, column, points))
        self.tracer.small_cells += row.small * column.small
        return lay.flat([(image, head, channel, query_, point)])

    def _factors(self, cells: Tensor, maps: Dim, channels: int, queries: Dim) -> dict[str, Factor]:
        """Any division of the maps into images and heads is right; the model's own saves copies."""
        heads = 1
        for tensor in query.walk([cells], _moved_from):
            shape = self.sizes.shape(tensor)
            quotient = self.sizes.symbols.quotient(maps, shape[0]) if len(shape) > 2 else None
            heads = quotient if isinstance(quotient, int) else heads
        images = self.sizes.symbols.quotient(maps, heads) or maps
        factors = (
            _shrunk(lay.IMAGE, images, _SMALL_IMAGES),
            lay.fixed(lay.HEAD, heads),
            lay.fixed(lay.CHANNEL, channels),
            _shrunk(lay.QUERY, queries, _SMALL_QUERIES),
        )
        return {factor.name: factor for factor in factors}

    def _stack(self, node: Node, depth: int) -> Layout:
        """Levels are joined along a new axis, or along the slowest part of the point's index."""
        layouts, points = [], 0
        axis = node.attrs["axis"]
        for tensor in node.inputs:
            axes = self.tracer.axes(tensor, self._samples(tensor, depth + 1))
            parts, own = lay.named((f for each in axes for f in each), lay.POINT), axes[axis]
            if own != parts[: len(own)]:
                raise Declined(f"{g.label(node)!r} does not join the levels' points")
            points += lay.count(own)
            axes[axis] = (lay.fixed(lay.POINT, 0, lay.count(parts[len(own) :])),)
            layouts.append(axes)
        axes = layouts[0]
        if any(other != axes for other in layouts):
            raise Declined(f"the levels that {g.label(node)!r} joins are laid out differently")
        axes[axis] = (lay.fixed(lay.POINT, points, axes[axis][0].stride),)
        return lay.flat(axes)

    def _product(self, found: sums.WeightedSum, layout: Layout) -> tuple[View, Layout]:
        """The weights, and the layout of the product."""
        full, shape = self.sizes.shape(found.samples), self.sizes.shape(found.weights)
        labels = found.labels(len(full), len(shape))
        if labels is None:
            raise Declined(f"the equation of {g.label(found.product)!r} does not fit its inputs")
        own, theirs, kept = labels
        places = [own.index(label) if label in own else None for label in theirs]
        for place, size in zip(places, shape, strict=True):
            dim = 1 if place is None else full[place]
            if size not in (1, dim) and not self.sizes.exceeds_one(dim):
                raise Declined("the samples may be repeated for several weights")
        weights = self.tracer.paired(View(found.samples, layout), found.weights, places)
        if weights.layout != lay.without(layout, lay.CHANNEL):
            raise Declined("there is not just one weight for each query, head and point")
        axes = dict(zip(own, self.tracer.axes(found.samples, layout), strict=True))
        _require_points([axes[label] for label in own if label not in kept])
        return weights, lay.flat(axes.get(label, ()) for label in kept)

    def _weights(self, weights: View) -> tuple[View, bool]:
        views = list(self.tracer.sources(weights))
        last = views[-1]
        if g.is_standard(node := g.producer(last.tensor), "Softmax") and self._takes_softmax(last):
            logits = replace(last, tensor=node.inputs[0])
            self.tracer.axes(logits.tensor, logits.layout)
            return lay.best(list(self.tracer.sources(logits)), lay.WEIGHTS), True
        return lay.best(views, lay.WEIGHTS), False

    def _takes_softmax(self, view: View) -> bool:
        """Whether it is over each head's points, and the user lets it go."""
        if "Softmax" in self.ctx.options.keep:
            return False
        try:
            axes = self.tracer.axes(view.tensor, view.layout)
        except Declined:
            return False
        return _holds_all_points([axes[g.node_of(view.tensor).attrs.get("axis", -1)]], view.layout)

    def _summed(self, found: sums.WeightedSum, layout: Layout) -> View:
        """Levels and their points may be summed one after the other."""
        total = found.total
        if total is not found.product:
            layout = self._reduced(found.product.outputs[0], total, layout)
        while lay.named(layout, lay.POINT):
            further = sums.next_sum(total.outputs[0])
            if further is None or self.ctx.scope(further) is not self.ctx.scope(total):
                raise Declined(_OTHER_SUM)
            layout, total = self._reduced(total.outputs[0], further, layout), further
        summed = sums.rounded(self.ctx, total)
        if self.sizes.facts[summed].dtype != self.tracer.dtype:
            raise Declined("its sums differ in their type")
        return View(summed, layout)

    def _reduced(self, start: Tensor, total: Node, layout: Layout) -> Layout:
        layout = self._carry(start, total.inputs[0], layout)
        axes, given = self.tracer.axes(total.inputs[0], layout), g.optional_input(total, 1)
        listed = self.sizes.facts[given].value if given else None
        if listed is None or not listed.size:
            raise Declined("the sum has no fixed axes")
        summed = {axis % len(axes) for axis in listed.ravel().tolist()}
        _require_points([axes[axis] for axis in summed])
        return lay.flat(factors for axis, factors in enumerate(axes) if axis not in summed)

    def _result(self, summed: View) -> View:
        """Goes on through the transposes that bring the sum into the op's own order."""
        views, layout, total = [summed], summed.layout, g.node_of(summed.tensor)
        while not self.ctx.is_output(tensor := views[-1].tensor):
            node, *others = query.value_readers(tensor) or [total]
            if others or not g.is_standard(node, *REARRANGING):
                break
            if self.ctx.scope(node) is not self.ctx.scope(total):
                break
            try:
                layout = self.tracer.forward(node, layout)
                self.tracer.axes(node.outputs[0], layout)
            except Declined:
                break
            views.append(View(node.outputs[0], layout))
        return lay.best(views, lay.RESULT)

    def _require_no_reader_in_branch(self, result: Tensor, total: Node) -> None:
        """Models have a projection in between, so little is lost."""
        for tensor in sums.carried(result, sums.CARRYING):
            for node in query.value_readers(tensor):
                if self.ctx.scope(node) is not self.ctx.scope(total) and not self.ctx.in_loop(node):
                    raise Declined("an If reads its result, on which TensorRT-RTX can fail")

    def _values(self) -> View:
        """The tensor that holds the cells of all levels, one level after another."""
        chains, start = [], self.sizes.product([0])
        for level in self.levels:
            views = self.tracer.sources(level.cells, lay.CELL)
            chains.append([replace(view, first=0) for view in views if view.first == start])
            start = self.sizes.symbols.sum([start, self.tracer.size([level.height, level.width])])
        shared = common(chains)
        if len(self.levels) > 1:
            shared = [view for view in shared if lay.named(view.layout, lay.CELL)]
        if not shared:
            raise Declined("its levels are not consecutive parts of one tensor of values")
        return lay.best(shared, lay.VALUES)


def common(chains: Sequence[Sequence[View]]) -> list[View]:
    """The views of the first chain whose tensor and layout are in every chain."""
    keys = [{(view.tensor.name, view.layout) for view in chain} for chain in chains]
    return [v for v in chains[0] if all((v.tensor.name, v.layout) in each for each in keys)]


def _require_plain_sampling(node: Node) -> None:
    mode, padding = node.attrs.get("mode", "linear"), node.attrs.get("padding_mode", "zeros")
    if mode not in ("linear", "bilinear"):
        raise Declined(f"it samples in mode {mode!r}, and the plugin is bilinear")
    if padding != "zeros":
        raise Declined(f"it pads in mode {padding!r}, and the plugin with zeros")
    if node.attrs.get("align_corners", 0):
        raise Declined("it samples with align_corners, and the plugin without")


def _shrunk(name: str, size: Dim, small: int) -> Factor:
    return Factor(name, size, 1 if size == 1 else small)


def _moved_from(tensor: Tensor) -> list[Tensor]:
    node = g.producer(tensor)
    return node.inputs[:1] if g.is_standard(node, *MOVES - {"Concat"}, "Cast") else []


def _joined_from(tensor: Tensor) -> list[Tensor]:
    node = g.producer(tensor)
    return node.inputs[:] if g.is_standard(node, "Concat") else _moved_from(tensor)


def _require_points(summed: Axes) -> None:
    if any(factor.name != lay.POINT for axis in summed for factor in axis):
        raise Declined(_OTHER_SUM)


def _holds_all_points(axes: Axes, layout: Layout) -> bool:
    factors = [factor for axis in axes for factor in axis]
    points = lay.count(lay.named(layout, lay.POINT))
    return {factor.name for factor in factors} <= {lay.POINT} and lay.count(factors) == points
