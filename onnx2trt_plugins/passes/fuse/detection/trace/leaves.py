"""The ops that box subgraphs are made of, and the leaves at which such a subgraph starts."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model import query
from onnx2trt_plugins.model.analysis.inference import Facts, Source
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.op_classes import (
    COMPARISONS,
    DATA_MOVEMENT,
    FINITE_TESTS,
    GATHERS,
    SCATTERS,
    SELECTIONS,
    SHAPE_OPS,
)

REDUCTIONS = frozenset({"ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"})
_AFFINE = frozenset({"Add", "Sub", "Mul", "Div", "Relu", "Clip"})
ARITHMETIC = (
    _AFFINE
    | COMPARISONS
    | {"Neg", "Mod", "Min", "Max", "Exp", "Sigmoid", "Cast", "Where", "And", "Or", "Xor", "Not"}
    | FINITE_TESTS
)
UNDERSTOOD = DATA_MOVEMENT | ARITHMETIC | REDUCTIONS | SHAPE_OPS | SELECTIONS
UNDERSTOOD |= {"If", "ConstantOfShape", "Range"}
_PICKING = DATA_MOVEMENT | {"Cast", "Clip", "Max", "Min", "ReduceMax", "ReduceMin", "TopK", "Where"}
_HALF_AND_SINGLE = {np.dtype(np.float16), np.dtype(np.float32)}


class Boundary:
    """Leaves are constants, inputs, the outputs of learned layers, and the tensors in `stop`.

    Without `follow_selections`, whatever is gathered by a selection is a leaf too.
    """

    def __init__(
        self, facts: Facts, stop: Collection[str] = (), follow_selections: bool = True
    ) -> None:
        self.facts, self.stop, self.follow_selections = facts, stop, follow_selections
        self._leaves: dict[str, bool] = {}
        self._learned: dict[str, bool] = {}
        self._half: dict[str, bool] = {}

    def inner(self, tensor: Tensor) -> Node | None:
        """The tensor's producer, unless it is a leaf."""
        node, is_leaf = g.producer(tensor), self._leaves.get(tensor.name)
        if is_leaf is None:
            is_leaf = self._leaves[tensor.name] = self._inner(tensor) is None
        return None if is_leaf else node

    def _inner(self, tensor: Tensor) -> Node | None:
        node, source = g.producer(tensor), self.facts[tensor].source
        if not g.is_standard(node) or source == Source.CONSTANT or tensor.name in self.stop:
            return None
        if source < Source.DATA:
            return node
        assert node is not None
        if node.op not in UNDERSTOOD or self._is_learned(tensor):
            return None
        chooses = node.op in SELECTIONS or node.op == "If"
        chooses |= node.op in GATHERS and self.facts[node.inputs[1]].source == Source.DATA
        return None if chooses and not self.follow_selections else node

    def _is_learned(self, tensor: Tensor) -> bool:
        """A layer's output, also after a bias, a scale or a residual sum in nodes of their own."""

        def operands(current: Tensor) -> list[Tensor]:
            node = g.producer(current)
            if node is None or node.op not in _AFFINE:
                return []
            return [t for t in node.inputs if t.name and not self._is_per_channel(t)]

        def is_learned(current: Tensor) -> bool:
            node = g.producer(current)
            if node is None or self.facts[current].source < Source.DATA:
                return False
            if node.op in _AFFINE:
                return all(self._learned[t.name] for t in operands(current))
            return not node.domain and node.op not in UNDERSTOOD

        return query.bottom_up(tensor, self._learned, operands, is_learned)

    def only_retypes(self, node: Node) -> bool:
        """Whether a Cast takes fp16 data to fp32 or back, as converters do around some ops."""
        before, after = self.facts[node.inputs[0]], self.facts[node.outputs[0]]
        if after.source < Source.DATA or {before.dtype, after.dtype} != _HALF_AND_SINGLE:
            return False
        return self._holds_half(node.inputs[0])

    def _holds_half(self, tensor: Tensor) -> bool:
        """Whether all its data is picked from fp16 values."""

        def is_exact(current: Tensor) -> bool:
            fact = self.facts[current]
            return fact.dtype == np.float16 or fact.source < Source.DATA

        def picked(current: Tensor) -> list[Tensor]:
            node = None if is_exact(current) else self.inner(current)
            if node is None or node.op not in _PICKING:
                return []
            return [t for t in _picked_from(node) if t.name]

        def holds_half(current: Tensor) -> bool:
            found = [self._half[t.name] for t in picked(current)]
            return all(found) if found else is_exact(current)

        return query.bottom_up(tensor, self._half, picked, holds_half)

    def _is_per_channel(self, tensor: Tensor) -> bool:
        fact = self.facts[tensor]
        return fact.source == Source.CONSTANT and fact.size == max(fact.static_shape or (1,))


def moved_inputs(node: Node) -> tuple[int, ...]:
    """The inputs of a moving node whose elements reach its output."""
    if node.op == "Concat":
        return tuple(range(len(node.inputs)))
    return (1, 2) if node.op == "Where" else (0, 2) if node.op in SCATTERS else (0,)


def _picked_from(node: Node) -> list[Tensor]:
    compares = node.op in ("Min", "Max", "Clip")
    return list(node.inputs) if compares else [node.inputs[i] for i in moved_inputs(node)]


def describe(node: Node) -> str:
    return f"{node.op} {g.label(node)!r}"
