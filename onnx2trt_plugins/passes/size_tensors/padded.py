"""Fixed-size stand-ins for a scope's data-dependent tensors: the used rows, then unused ones."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.row_wise import row_axis
from onnx2trt_plugins.model.analysis.symbols import Dim, Source, source_of
from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Graph, Node, Tensor
from onnx2trt_plugins.model.op_classes import INT32_MAX, SHAPE_INPUTS
from onnx2trt_plugins.ops.padded_rows import fill_unused


@dataclass(frozen=True)
class Padded:
    """A fixed-size tensor whose first `size` slices along `axis` are the original.

    The other slices may hold anything. All padded tensors of one size have the same capacity.
    """

    tensor: Tensor
    axis: int
    size: Dim
    per_image: Dim | None = None
    """Set where the axis joins several images: each has this many used rows, then unused ones."""


def mixes_rows() -> Declined:
    return Declined("it does not treat each row alone")


class Padding:
    """The padded form of a scope, built node by node beside the original."""

    def __init__(self, b: Builder, required: bool, enters_ifs: bool = False) -> None:
        self.b, self.facts = b, b.facts
        self.required = required
        """No size tensor may stay, so a padded form is taken whatever it costs."""
        self.enters_ifs = enters_ifs or required
        """The branches of an If are padded too."""
        self.on_true_rows: set[int] = set()
        """The ids of nodes that are to have no padded form."""
        self.padded: MutableMapping[str, Padded] = {}
        self.at_capacity: MutableMapping[str, Tensor] = {}
        """Shape arithmetic redone on the padded tensors' shapes."""
        self.at_count: MutableMapping[str, Tensor] = {}
        """Shape arithmetic redone on the counts: true values, but not usable as shapes."""
        self.replacements: MutableMapping[str, tuple[Tensor, Tensor]] = {}
        """Originals, each with a tensor of the same value that needs no size tensor."""
        self._counts: MutableMapping[Dim, Tensor] = {}
        self._measured: MutableMapping[Dim, tuple[Tensor, int]] = {}

    def nested(self) -> Padding:
        """For a branch: it sees all that is padded here, and keeps its own nodes to itself."""
        inner = Padding(Builder(self.b.model, self.facts, self.b.prefix), self.required, True)
        inner.padded = ChainMap({}, self.padded)
        inner.at_capacity = ChainMap({}, self.at_capacity)
        inner.at_count = ChainMap({}, self.at_count)
        inner.replacements = ChainMap({}, self.replacements)
        inner._counts = ChainMap({}, self._counts)
        inner._measured = ChainMap({}, self._measured)
        return inner

    def measure(self, node: Node) -> None:
        """Note where the sizes that follow from shapes can be read."""
        for tensor in node.inputs:
            if tensor.name and not self.facts[tensor].data_dependent:
                for axis, dim in enumerate(self.facts[tensor].shape or ()):
                    self._measured.setdefault(dim, (tensor, axis))

    def covers(self, tensor: Tensor) -> bool:
        """Whether the tensor is padded, or computed from the shape of one that is."""
        return tensor.name in self.padded or tensor.name in self.at_capacity

    def is_counted(self, tensor: Tensor) -> bool:
        """Whether it is shape arithmetic whose value changes with a count."""
        return tensor.name in self.at_capacity and tensor.name not in self.replacements

    def count(self, size: Dim) -> Tensor:
        """A size as a 0-D int32. Only one that grows with the counts is largest at capacity."""
        if size not in self._counts:
            b, symbols = self.b, self.facts.symbols
            if isinstance(size, int):
                self._counts[size] = b.tensor(np.int32(min(size, INT32_MAX)))
            elif size in self._measured:
                self._counts[size] = self.capacity(*self._measured[size])
            elif size in symbols.minima:
                self._counts[size] = b.Min(*map(self.count, symbols.minima[size]))
            else:
                terms = [self._term(size, *term) for term in symbols.expand(size).items()]
                self._counts[size] = functools.reduce(b.Add, terms)
        return self._counts[size]

    def _term(self, size: str, atoms: tuple[str, ...], factor: int) -> Tensor:
        counted = sum(source_of([atom]) >= Source.COUNT for atom in atoms)
        if counted > 1 or (counted and factor < 0) or (atoms, factor) == ((size,), 1):
            raise Declined("the size of its result does not grow with the count")
        number = self.b.tensor(np.int32(factor))
        return functools.reduce(self.b.Mul, map(self.count, atoms), number)

    def used(self, rows: Padded) -> Tensor:
        """The number of used rows, where these come first."""
        if rows.per_image is not None:
            raise Declined("the rows of several images are joined there")
        return self.count(rows.size)

    def add(
        self, old: Tensor, new: Tensor, count: Tensor | None = None, per_image: Dim | None = None
    ) -> None:
        """Record `new` as the padded form of `old`, with the count of a size that starts here."""
        axis, size = row_axis(self.facts, old)
        if count is not None:
            self._counts.setdefault(size, count)
        if per_image is None:
            self.count(size)
        self.padded[old.name] = Padded(new, axis, size, per_image)

    def replace(self, old: Tensor, new: Tensor) -> None:
        self.replacements[old.name] = old, new

    def record(self, node: Node, results: Iterable[Tensor], per_image: Dim | None = None) -> None:
        """Each result is padded if the node's own has a data-dependent size, or else equals it."""
        for old, new in zip(node.outputs, results, strict=True):
            if old.name and self.facts[old].data_dependent:
                self.add(old, new, per_image=per_image)
            elif old.name and self.facts[old].shape is None:
                raise Declined("the rank of its result is not known")
            elif old.name:
                self.replace(old, new)

    def common_rows(self, node: Node) -> Padded | None:
        """One of the node's padded inputs, which must all have the same rows."""
        rows = [self.padded[tensor.name] for tensor in node.inputs if tensor.name in self.padded]
        if len({(each.size, each.per_image) for each in rows}) > 1:
            raise Declined("its inputs have different rows")
        return rows[0] if rows else None

    def axes(self, node: Node) -> dict[int, int]:
        """The row axis of each padded input."""
        inputs = enumerate(node.inputs)
        return {i: self.padded[t.name].axis for i, t in inputs if t.name in self.padded}

    def counted_shapes(self, node: Node) -> set[int]:
        """The node's shape inputs whose values depend on a count, or that are padded."""
        inputs = enumerate(node.inputs)
        varying = {i for i, t in inputs if self.is_counted(t) or t.name in self.padded}
        return varying & {*SHAPE_INPUTS.get(node.op, ())}

    def inputs(self, node: Node) -> list[Tensor]:
        """What the node's padded form reads."""
        tensors = []
        for index, tensor in enumerate(node.inputs):
            if tensor.name in self.padded:
                tensor = self.padded[tensor.name].tensor
            elif self.is_counted(tensor) and index in SHAPE_INPUTS.get(node.op, ()):
                tensor = self.at_capacity[tensor.name]
            elif self.is_counted(tensor):
                tensor = self.true_value(tensor)
            elif tensor.name and self.facts[tensor].data_dependent:
                raise Declined("another of its inputs has a data-dependent size")
            tensors.append(tensor)
        return tensors

    def true_value(self, tensor: Tensor) -> Tensor:
        """Shape arithmetic as the original computes it, with no size tensor."""
        if not self.is_counted(tensor):
            return tensor
        if tensor.name not in self.at_count:
            raise Declined("it computes with the count itself")
        return self.at_count[tensor.name]

    def copy(self, node: Node, inputs: list[Tensor] | None = None, **changes: Any) -> list[Tensor]:
        """The same node on other inputs; by default, on the padded ones."""
        inputs = self.inputs(node) if inputs is None else inputs
        outputs = self.b.many(node.op, len(node.outputs), *inputs, **{**node.attrs, **changes})
        # `--keep-fp32` and `compare` find it by the original's name.
        self.b.nodes[-1].name = self.b.model.names.fresh(f"{g.label(node)}/padded")
        return outputs

    def capacity(self, tensor: Tensor, axis: int) -> Tensor:
        """The size of an axis, as a 0-D int32."""
        return self.b.Cast(self.b.Gather(self.b.Shape(tensor), axis), to=np.int32)

    def fill_unused(self, rows: Padded, fill: Any = 0) -> Tensor:
        return fill_unused(self.b, rows.tensor, rows.axis, self.used(rows), fill)


def needed(
    padding: Padding, scope: Graph, outputs: Sequence[Tensor]
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """The tensors of the graph as it would be, in running order, each with what it comes from."""
    local = {id(node) for node in (*scope.nodes, *padding.b.nodes)}

    def sources(tensor: Tensor) -> list[Tensor]:
        if rows := padding.padded.get(tensor.name):
            return [rows.tensor, padding.count(rows.size)]
        if tensor.name in padding.replacements:
            return [padding.replacements[tensor.name][1]]
        return g.reads(g.node_of(tensor)) if id(g.producer(tensor)) in local else []

    # The first output on top, so that the counts come in the order of the outputs.
    stack, done = list(reversed(outputs)), set()
    while stack:
        tensor = stack[-1]
        needs = sources(tensor)
        if missing := [t for t in needs if t.name not in done]:
            stack += missing
        elif stack.pop().name not in done:
            done.add(tensor.name)
            yield tensor, needs
