"""Symbolic sizes, sharper than the usual ones because no tensor of an attention layer is empty."""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.inference import Fact, Facts
from onnx2trt_plugins.model.analysis.symbols import Dim, source_of
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.op_classes import ELEMENTWISE


class Sizes:
    """Sizes that it gives are equal as symbols only if they are equal for every input."""

    def __init__(self, model: Model) -> None:
        self.facts = Facts(model, revise=self._sharpen)
        self.symbols = self.facts.symbols
        self._largest_of: dict[Dim, frozenset[Dim]] = {}
        self._equal: dict[str, Dim] = {}

    def shape(self, tensor: Tensor) -> tuple[Dim, ...]:
        fact = self.facts[tensor]
        if fact.shape is None:
            raise Declined(f"the rank of {tensor.name!r} is not known")
        if fact.data_dependent:
            raise Declined(f"the data decides the shape of {tensor.name!r}")
        return tuple(map(self.resolve, fact.shape))

    def elements(self, tensor: Tensor) -> list[Dim] | None:
        """The values of a small integer tensor."""
        elements = self.facts[tensor].elements()
        return None if elements is None else [self.resolve(element) for element in elements]

    def resolve(self, dim: Dim) -> Dim:
        """The one spelling of a size."""
        return self._spell(dim, ChainMap(self._equal, self.symbols.terms))

    def _spell(self, dim: Dim, equal: Mapping[str, Dim]) -> Dim:
        if isinstance(dim, int):
            return dim
        return self.symbols.sum(
            self.product([c, *(self._spell(equal[a], equal) if a in equal else a for a in atoms)])
            for atoms, c in self.symbols.expand(dim).items()
        )

    def _plain(self, dims: Iterable[Dim]) -> list[Dim]:
        """As `resolve`, with only what holds in the whole model."""
        return [self._spell(dim, self.symbols.terms) for dim in dims]

    def product(self, dims: Iterable[Dim]) -> Dim:
        return self.symbols.product(dims)

    def start_layer(self) -> None:
        """What one layer's nodes demand need not hold where they do not run."""
        self._equal = {}

    def equate(self, a: Dim, b: Dim) -> None:
        """Take note that a node fails unless the two are equal."""
        a, b = self.resolve(a), self.resolve(b)
        for one, other in ((a, b), (b, a)):
            (atoms, factor), *more = self.symbols.expand(one).items() or [((), 0)]
            value = self.symbols.quotient(other, factor)
            if more or len(atoms) != 1 or value is None:
                continue
            if not any(atoms[0] in product for product in self.symbols.expand(value)):
                self._equal[atoms[0]] = value
                return

    def exceeds_one(self, dim: Dim) -> bool:
        """Such a size does not broadcast."""
        terms = self.symbols.expand(dim)
        positive = all(c > 0 and all(map(self.symbols.is_size, t)) for t, c in terms.items())
        return self.symbols.at_least(dim, 2) or (positive and sum(terms.values()) > 1)

    def _sharpen(self, node: Node, inputs: Sequence[Fact | None], facts: list[Fact]) -> list[Fact]:
        given = [fact for fact in inputs if fact]
        if any(f.shape is None or f.data_dependent for f in (*given, *facts)):
            return facts
        if g.is_standard(node, "Reshape"):
            facts[0].shape = self._reshaped(given[0], given[1], facts[0])
        elif g.is_standard(node, "Split") and len(given) > 1:
            self._write_lengths(facts, given[1], node.attrs.get("axis", 0))
        elif g.is_standard(node, "ScatterND") and node.attrs.get("reduction", "none") == "none":
            _write_terms(facts[0], *given)
        elif g.is_standard(node, *ELEMENTWISE):
            facts[0].shape = self._broadcast_shape(given, facts[0])
        return facts

    def _write_lengths(self, parts: Sequence[Fact], lengths: Fact, axis: int) -> None:
        for fact, length in zip(parts, lengths.elements() or (), strict=False):
            dims = list(fact.shape or ())
            dims[axis] = self.symbols.as_dim(length)
            fact.shape = tuple(dims)

    def _broadcast_shape(self, operands: Sequence[Fact], result: Fact) -> tuple[Dim, ...]:
        shapes, dims = [fact.shape or () for fact in operands], result.shape or ()
        return tuple(
            self._broadcast(dim, {shape[axis] for shape in shapes if len(shape) >= -axis})
            for axis, dim in enumerate(dims, -len(dims))
        )

    def _reshaped(self, data: Fact, target: Fact, result: Fact) -> tuple[Dim, ...] | None:
        """A computed entry is not 0, so it is the size that it says."""
        entries = target.elements()
        if entries is None or result.shape is None or result.static_shape is not None:
            return result.shape
        dims = [
            self.symbols.as_dim(entry) if entry != 0 and self.symbols.at_least(entry, 0) else dim
            for entry, dim in zip(entries, result.shape, strict=True)
        ]
        if -1 in entries:
            axis = entries.index(-1)
            whole = Counter(self._plain(data.shape or ()))
            part = Counter(self._plain(dims[:axis] + dims[axis + 1 :]))
            products = (self.product(rest.elements()) for rest in (whole - part, part - whole))
            dims[axis] = self.symbols.quotient(*products) or dims[axis]
        return tuple(dims)

    def _broadcast(self, result: Dim, dims: set[Dim]) -> Dim:
        """The largest of the sizes, under one symbol however often they meet."""
        if result in dims:
            return result
        if len(sizes := set(self._plain(dims - {1}))) == 1:
            return self.symbols.as_dim(sizes.pop())
        if large := sorted(filter(self.exceeds_one, dims), key=str):
            return large[0]
        parts = frozenset().union(*(self._largest_of.get(dim, {dim}) for dim in dims - {1}))
        largest = self.symbols.dim(parts, source_of(parts))
        self._largest_of[largest] = parts
        return largest


def _write_terms(result: Fact, data: Fact, indices: Fact, updates: Fact) -> None:
    """RF-DETR fills its table of the levels' sizes one element at a time."""
    if result.terms is None or not indices.shape or indices.size != indices.shape[-1]:
        return
    before, at, written = data.elements(), indices.elements(), updates.elements()
    if before is None or written is None or at is None:
        return
    sides = result.static_shape or ()
    index = [i for i, side in zip(at, sides, strict=False) if isinstance(i, int) and 0 <= i < side]
    if len(index) == len(at):
        start = sum(i * math.prod(sides[axis + 1 :]) for axis, i in enumerate(index))
        before[start : start + len(written)] = written
        result.terms = np.array(before, object).reshape(sides)
