"""Shape arithmetic on vectors of which only some elements are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnx2trt_plugins.model.analysis.symbols import Dim, Source, Symbols, source_of
from onnx2trt_plugins.model.analysis.tensor_info import MAX_TERMS, Fact
from onnx2trt_plugins.model.evaluate import evaluate
from onnx2trt_plugins.model.graph import Node, is_bound
from onnx2trt_plugins.model.io.exporter import numpy_dtype
from onnx2trt_plugins.model.op_classes import ELEMENTWISE, INT32_MAX, MOVES

_WIDE = (np.dtype(np.int32), np.dtype(np.int64))
"""Arithmetic on sizes does not overflow in these: TensorRT takes no size beyond int32."""


def _terms(fact: Fact | None) -> np.ndarray | None:
    if fact is None or fact.dtype is None or fact.dtype.kind not in "ib" or fact.size > MAX_TERMS:
        return None
    if fact.terms is not None:
        return fact.terms
    return None if fact.value is None else fact.value.astype(object)


def propagate(
    node: Node, inputs: Sequence[Fact | None], symbols: Symbols, opset: int
) -> list[np.ndarray] | None:
    """The elements of a node's outputs, if they follow from those of its inputs."""
    if node.op in MOVES:
        return _moved(node, inputs, opset)
    if node.op == "ReduceMin" and not node.attrs.get("noop_with_empty_axes"):
        return _least(node, _terms(inputs[0]), symbols)
    if node.op not in ELEMENTWISE and node.op not in ("Cast", "Mod"):
        return None
    return _elementwise(node, inputs, symbols, opset)


def _elementwise(
    node: Node, inputs: Sequence[Fact | None], symbols: Symbols, opset: int
) -> list[np.ndarray] | None:
    operands = [array for fact in inputs if (array := _terms(fact)) is not None]
    types = [fact.dtype for fact in inputs if fact]
    if len(operands) < len(inputs) or any(t not in (*_WIDE, np.bool_) for t in types):
        return None
    to = numpy_dtype(node.attrs.get("to"))
    if node.op == "Cast" and (to is None or to not in _WIDE):
        return None

    def element(*dims: Dim) -> Dim:
        if all(isinstance(dim, int) for dim in dims):
            arrays = [np.array(dim).astype(t) for dim, t in zip(dims, types, strict=True)]
            return int(evaluate(node, arrays, opset)[0])
        if node.op != "Cast":
            return _combine(node, dims, symbols)
        if types[0] in (to, np.bool_) or _fits_int32(dims[0], symbols):
            return dims[0]
        return symbols.term(("Cast", to, dims[0]), source_of(dims))

    return [np.asarray(np.frompyfunc(element, len(operands), 1)(*operands), object)]


def _moved(node: Node, inputs: Sequence[Fact | None], opset: int) -> list[np.ndarray] | None:
    count = len(inputs) if node.op == "Concat" else 1
    arrays = [_terms(fact) for fact in inputs[:count]]
    if any(a is None for a in arrays) or any(f and f.value is None for f in inputs[count:]):
        return None
    return evaluate(node, arrays + [f.value if f else None for f in inputs[count:]], opset)


def _fits_int32(term: Dim, symbols: Symbols) -> bool:
    small = all(abs(number) < INT32_MAX for number in symbols.expand(term).values())
    return small and source_of([term]) < Source.DATA


def _least(node: Node, pair: np.ndarray | None, symbols: Symbols) -> list[np.ndarray] | None:
    """The lesser of two sizes, as tracing spells it."""
    if pair is None or pair.shape != (2,) or not all(map(symbols.is_size, pair)):
        return None
    return [np.array(symbols.least(*pair), object).reshape([1] * node.attrs.get("keepdims", 1))]


def _combine(node: Node, dims: tuple[Dim, ...], symbols: Symbols) -> Dim:
    if is_bound(node):  # nothing may be concluded from a number that a later rewrite changes
        new = symbols.dim if symbols.is_size(dims[0]) else symbols.term
        return new(("bound", node.name, dims[0]), source_of(dims))
    simplified = _SIMPLIFY[node.op](symbols, *dims) if node.op in _SIMPLIFY else None
    if simplified is not None:
        return simplified
    term = symbols.term((node.op, node.attrs.get("fmod", 0), *dims), source_of(dims))
    if node.op in ("Div", "Mod", "Min", "Max") and all(symbols.at_least(d, 0) for d in dims):
        symbols.floors[term] = max(symbols.floor(d) or 0 for d in dims) if node.op == "Max" else 0
    return term


def _divide(symbols: Symbols, whole: Dim, part: Dim) -> Dim | None:
    """A product of numbers from the data may have overflowed."""
    return symbols.quotient(whole, part) if source_of([whole]) < Source.DATA else None


def _minimum(symbols: Symbols, *dims: Dim) -> Dim | None:
    if len(dims) == 2 and all(map(symbols.is_size, dims)):
        return symbols.least(*dims)
    return dims[0] if len(set(dims)) == 1 else None


def _maximum(symbols: Symbols, *dims: Dim) -> Dim | None:
    others = set(dims) - {0} if all(map(symbols.is_size, dims)) else set(dims)
    return others.pop() if len(others) == 1 else None


def _equal(symbols: Symbols, a: Dim, b: Dim) -> Dim | None:
    if a == b:
        return 1
    size, number = (b, a) if isinstance(a, int) else (a, b)
    return 0 if isinstance(number, int) and number < 0 and symbols.at_least(size, 0) else None


def _where(symbols: Symbols, condition: Dim, a: Dim, b: Dim) -> Dim | None:
    if isinstance(condition, str):
        return None
    return a if condition else b


_SIMPLIFY: dict[str, Callable[..., Dim | None]] = {
    "Add": lambda symbols, a, b: symbols.sum([a, b]),
    "Sub": Symbols.difference,
    "Mul": lambda symbols, a, b: symbols.product([a, b]),
    "Div": _divide,
    "Min": _minimum,
    "Max": _maximum,
    "Equal": _equal,
    "Where": _where,
}
