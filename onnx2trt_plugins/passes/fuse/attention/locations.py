"""Reads where a layer samples: locations, or offsets from reference points or boxes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_graphsurgeon as gs

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.symbols import Dim
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.passes.fuse.attention import layout as lay
from onnx2trt_plugins.passes.fuse.attention.layout import View
from onnx2trt_plugins.passes.fuse.attention.read import Level, common
from onnx2trt_plugins.passes.fuse.attention.tracer import Tracer

Affine = tuple[float, float]
"""A factor, and what is then added."""
_GRID_OF_LOCATIONS: Affine = (2.0, -1.0)
_MAX_OPERANDS = 16
_ROUNDING = 3e-7
"""Two float32 roundings, by which a reciprocal in a file may be off."""


@dataclass(frozen=True)
class Locations:
    view: View
    """The locations, or with `references` the offsets."""
    affine: Affine = (1.0, 0.0)
    """Makes locations of a tensor that is in other units."""
    reference: str = "none"
    references: View | None = None
    scales: tuple[float, ...] = ()
    units: np.ndarray | None = None
    """`[levels,2]`: the width and height of a box, where the references hold only its x, y."""
    level_sizes: View | None = None
    """The tensor that the offsets were divided by, if it is computed from the levels' sizes."""
    joined: bool = False
    """The view is of a new constant, made of the levels' constant grids."""


@dataclass
class _Product:
    constant: np.ndarray
    """For each point and coordinate."""
    factors: list[list[View]] = field(default_factory=list)
    """The sources of each."""
    divisors: list[View] = field(default_factory=list)


def read_locations(tracer: Tracer, levels: Sequence[Level]) -> list[Locations]:
    """The ways to give them to the op, the one that takes in the most arithmetic first."""
    starts = list(itertools.accumulate((level.points for level in levels), initial=0))
    chains, affines = [], []
    for level, start in zip(levels, starts, strict=False):
        steps = [(v, a) for v, a in _scaled_sources(tracer, level.grid) if v.first == start]
        chains.append([replace(view, first=0) for view, _ in steps])
        affines.append({view.tensor.name: affine for view, affine in steps})
    shared = [
        view
        for view in common(chains)
        if lay.count(lay.named(view.layout, lay.POINT)) == starts[-1]
        and len({each[view.tensor.name] for each in affines}) == 1
    ]
    if not shared:
        return [_joined(tracer, levels)]
    plain = [view for view in shared if affines[0][view.tensor.name] == _GRID_OF_LOCATIONS]
    if not plain:
        view = lay.best(shared, lay.LOCATIONS)
        scale, shift = affines[0][view.tensor.name]
        return [Locations(view, (scale / 2, (shift + 1) / 2))]
    found = _Offsets(tracer, levels, starts).read(plain[-1])
    return [*found, Locations(lay.best(plain, lay.LOCATIONS))]


def _joined(tracer: Tracer, levels: Sequence[Level]) -> Locations:
    """A first layer's queries may be learned constants, so that each level's grid is folded."""
    values = [tracer.facts[level.grid.tensor].value for level in levels]
    grids = [value for value in values if value is not None]
    if len(grids) < len(levels):
        raise Declined("its levels' grids are not consecutive parts of one tensor of locations")
    locations = (np.concatenate(grids, axis=2).astype(np.float32) + 1) / 2
    tensor = gs.Constant(tracer.facts.model.names.fresh("locations"), locations)
    maps, queries, _, xy = tracer.axes(levels[0].grid.tensor, levels[0].grid.layout)
    axes = tracer.record(tensor, [maps, queries, (lay.fixed(lay.POINT, locations.shape[2]),), xy])
    return Locations(View(tensor, lay.flat(axes)), joined=True)


def _scaled_sources(tracer: Tracer, view: View) -> Iterator[tuple[View, Affine]]:
    """Each tensor of which the grid is an affine function, up to the locations themselves."""
    scale, shift = 1.0, 0.0
    while True:
        views = list(tracer.sources(view, lay.POINT))
        yield from ((source, (scale, shift)) for source in views)
        view = views[-1]
        step = _affine_step(tracer, view.tensor)
        if step is None or (scale, shift) == _GRID_OF_LOCATIONS:
            return
        tensor, (factor, added) = step
        view, scale, shift = replace(view, tensor=tensor), scale * factor, shift + scale * added


def _affine_step(tracer: Tracer, tensor: Tensor) -> tuple[Tensor, Affine] | None:
    node = g.producer(tensor)
    if not g.is_standard(node, "Add", "Sub", "Mul", "Div"):
        return None
    for side in (1, 0):
        fact = tracer.facts[node.inputs[side]]
        if fact.size != 1 or fact.value is None:
            continue
        number = float(fact.value.item())
        steps = {"Add": (1.0, number), "Mul": (number, 0.0), "Sub": (-1.0, number)}
        if side == 1 and number:
            steps |= {"Sub": (1.0, -number), "Div": (1 / number, 0.0)}
        if number and np.isfinite(number) and node.op in steps:
            return node.inputs[1 - side], steps[node.op]
    return None


class _Offsets:
    """Reads `reference + offsets * ...`, with its products and quotients in any order."""

    def __init__(self, tracer: Tracer, levels: Sequence[Level], starts: Sequence[int]) -> None:
        self.tracer, self.levels, self.starts = tracer, levels, starts

    def read(self, locations: View) -> Iterator[Locations]:
        node = g.producer(locations.tensor)
        if not g.is_standard(node, "Add"):
            return
        for base, step in (node.inputs, node.inputs[::-1]):
            try:
                yield self._read(locations, base, step)
            except Declined:
                continue

    def _read(self, locations: View, base: Tensor, step: Tensor) -> Locations:
        bases = self.tracer.sources(self.tracer.operand(locations, base), lay.COORDINATE)
        centres = list(filter(self._is_reference, bases))
        product = self._product(self.tracer.operand(locations, step))
        full = lay.flat(lay.arranged(locations.layout, lay.LOCATIONS))
        product.factors.sort(key=lambda views: -lay.count(views[0].layout))
        if not product.factors or not centres:
            raise Declined("it has no reference")
        sources, *extents = product.factors
        whole = [v for v in sources if lay.flat(lay.arranged(v.layout, lay.LOCATIONS)) == full]
        if not whole or len(extents) + len(product.divisors) > 1:
            raise Declined("it has no offsets")
        offsets, units = lay.best(whole, lay.LOCATIONS), self._by_level(product.constant)
        if extents:
            boxes = [[v for v in centres if v.first == 0], [v for v in extents[0] if v.first == 2]]
            box = _with_coordinates(common(boxes), 4)
            return Locations(offsets, reference="box", references=box, scales=_scales(units))
        points = _with_coordinates([view for view in centres if view.first == 0], 2)
        found = Locations(offsets, reference="point", references=points)
        if product.divisors:
            divisor = self._level_sizes(product.divisors[0])
            return replace(found, scales=_scales(units), level_sizes=divisor)
        sides = self._sides()
        if all(isinstance(side, int) for pair in sides for side in pair):
            in_cells = units * np.array(sides)
            if np.allclose(in_cells[:, 0], in_cells[:, 1], _ROUNDING, 0):
                return replace(found, scales=tuple(in_cells[:, 0].astype(np.float32).tolist()))
        # Tracing freezes the sizes that the offsets are divided by, even where the levels' vary.
        return replace(found, reference="box", units=units)

    def _is_reference(self, view: View) -> bool:
        """One for all heads, and for all points or for those of each level."""
        points = lay.flat([lay.named(view.layout, lay.POINT)])
        each = {(lay.fixed(lay.POINT, len(self.levels), level.points),) for level in self.levels}
        return not lay.named(view.layout, lay.HEAD) and (not points or each == {points})

    def _product(self, view: View) -> _Product:
        product, pending = _Product(np.ones((self.starts[-1], 2))), [(view, 1)]
        for _ in range(_MAX_OPERANDS):
            if not pending:
                return product
            view, power = pending.pop()
            last = list(self.tracer.sources(view))[-1]
            node = g.producer(last.tensor)
            if (value := self._constant(view)) is not None:
                product.constant = product.constant * value**power
            elif g.is_standard(node, "Mul", "Div") and self._is_full(last):
                powers = power, power if node.op == "Mul" else -power
                operands = (self.tracer.operand(last, tensor) for tensor in node.inputs)
                pending += zip(operands, powers, strict=True)
            elif power == 1:
                product.factors.append(list(self.tracer.sources(view, lay.COORDINATE)))
            else:
                product.divisors.append(last)
        raise Declined("it has too many factors")

    def _is_full(self, view: View) -> bool:
        """Whether it is more than a reference: only then is taking its arithmetic in a gain."""
        return not self._is_reference(view) or self.starts[-1] == len(self.levels)

    def _constant(self, view: View) -> np.ndarray | None:
        if lay.without(view.layout, lay.POINT, lay.COORDINATE):
            return None
        value = self.tracer.facts[view.tensor].value
        if value is None or not (np.isfinite(value) & (value != 0)).all():
            return None
        return value.astype(np.float64).ravel()[self._indices(view)]

    def _indices(self, view: View) -> np.ndarray:
        """The element of a small tensor that each point and coordinate reads."""
        point, coordinate = np.indices((self.starts[-1], 2))
        index = np.zeros_like(point)
        for factor in view.layout:
            own = point if factor.name == lay.POINT else coordinate
            index = index * factor.small + own // factor.stride % factor.small
        return index

    def _by_level(self, table: np.ndarray) -> np.ndarray:
        firsts = table[list(self.starts[:-1])]
        if (np.repeat(firsts, np.diff(self.starts), axis=0) != table).any():
            raise Declined("the points of a level differ in their scale")
        return firsts

    def _level_sizes(self, view: View) -> View:
        """The divisor, which must hold each level's width and height."""
        node = g.producer(view.tensor)
        terms = self.tracer.sizes.elements(node.inputs[0]) if g.is_standard(node, "Cast") else None
        if not terms or lay.without(view.layout, lay.POINT, lay.COORDINATE):
            raise Declined("the offsets are divided by something that is no size")
        table = self._by_level(np.array(terms, object)[self._indices(view)])
        if table.tolist() != self._sides() or table.size != len(terms):
            raise Declined("the offsets are not divided by the levels' sizes")
        return view

    def _sides(self) -> list[list[Dim]]:
        return [[level.width.size, level.height.size] for level in self.levels]


def _with_coordinates(views: Sequence[View], count: int) -> View:
    fitting = [v for v in views if lay.count(lay.named(v.layout, lay.COORDINATE)) == count]
    if not fitting:
        raise Declined("the references are not one tensor of points or boxes")
    return lay.best(fitting, lay.REFERENCES)


def _scales(units: np.ndarray) -> tuple[float, ...]:
    if (units[:, 0] != units[:, 1]).any():
        raise Declined("x and y differ in their scale")
    return tuple(units[:, 0].tolist())
