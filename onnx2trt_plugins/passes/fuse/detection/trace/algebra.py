"""Arithmetic in a normal form: polynomials whose coefficients hold one number for each row."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model.analysis.inference import Source
from onnx2trt_plugins.model.evaluate import Array
from onnx2trt_plugins.model.op_classes import SHAPE_OPS
from onnx2trt_plugins.passes.fuse.detection.trace.tracer import Block, Trace

Number: TypeAlias = Any
"""A float, or a vector with one for each row."""
_MAX_MONOMIALS = 256
_MAX_DEPTH = 100
"""The most arithmetic ops in a row that are read."""
_CANCELLED = 1e-12
_FLIPPED = {"Less": "Greater", "LessOrEqual": "GreaterOrEqual"}


@dataclass(frozen=True, eq=False)
class Atom:
    """What a polynomial cannot express: a `leaf`, `exp`, `clamp` or `largest` (a ReduceMax)."""

    kind: str
    ids: Array
    source: Source
    argument: Poly | None = None
    low: Poly | None = None
    high: Poly | None = None
    high_first: bool = False
    """Then `low` wins where the two cross."""


Monomial = frozenset[tuple[Atom, int]]
_ONE: Monomial = frozenset()


class Poly:
    def __init__(self, terms: dict[Monomial, Number]) -> None:
        if len(terms) > _MAX_MONOMIALS:
            raise Declined("the arithmetic is too long to be that of a box")
        self.terms = terms

    @staticmethod
    def of(value: Poly | Atom | Number) -> Poly:
        if isinstance(value, Poly):
            return value
        if isinstance(value, Atom):
            return Poly({frozenset({(value, 1)}): 1.0})
        if isinstance(value, np.ndarray) and (value == value.flat[0]).all():
            value = float(value.flat[0])
        return Poly({} if isinstance(value, float | int) and not value else {_ONE: value})

    def __add__(self, other: Poly | Atom | Number) -> Poly:
        terms = dict(self.terms)
        for monomial, number in Poly.of(other).terms.items():
            if monomial not in terms:
                terms[monomial] = number
                continue
            total = terms.pop(monomial) + number
            if not _all(abs(total) < _CANCELLED * abs(number) + 1e-300):
                terms[monomial] = total
        return Poly(terms)

    def __sub__(self, other: Poly | Atom | Number) -> Poly:
        return self + Poly.of(other) * -1.0

    def __mul__(self, other: Poly | Atom | Number) -> Poly:
        product = Poly({})
        for right, factor in Poly.of(other).terms.items():
            product += Poly({_times(left, right): n * factor for left, n in self.terms.items()})
        return product

    def inverse(self) -> Poly | None:
        if len(self.terms) != 1:
            return None
        ((monomial, number),) = self.terms.items()
        powers = frozenset((atom, -power) for atom, power in monomial)
        return Poly({powers: 1 / number}) if _all(number != 0) else None

    @property
    def atoms(self) -> list[Atom]:
        found = {atom for monomial in self.terms for atom, _ in monomial}
        return sorted(found, key=lambda atom: int(atom.ids[0]))

    @property
    def offset(self) -> Number:
        return self.terms.get(_ONE, 0.0)

    @property
    def number(self) -> float | None:
        """The value, if it is a constant and the same in every row."""
        return None if self.terms.keys() - {_ONE} else uniform(self.offset)

    def factor(self, atom: Atom) -> tuple[Poly, Poly]:
        """`a` and `b` such that this is `a * atom + b`; other powers of the atom stay in `b`."""
        key = (atom, 1)
        return (
            Poly({m - {key}: n for m, n in self.terms.items() if key in m}),
            Poly({m: n for m, n in self.terms.items() if key not in m}),
        )

    def affine(self) -> tuple[float, Atom, float] | None:
        """`a`, `atom` and `b` if this is `a * atom + b` with the same numbers in every row."""
        if len(atoms := self.atoms) != 1:
            return None
        scale, shift = (part.number for part in self.factor(atoms[0]))
        return None if scale is None or shift is None else (scale, atoms[0], shift)

    def ratio(self, other: Poly) -> float | None:
        """The one number `r` for which this is `r * other`."""
        if not other.terms or self.terms.keys() != other.terms.keys():
            return None
        monomial = next(iter(other.terms))
        above, below = np.broadcast_arrays(self.terms[monomial], other.terms[monomial])
        row = np.abs(below).argmax()
        ratio = float(above.flat[row] / below.flat[row])
        return ratio if self.equals(other * ratio) else None

    def equals(self, other: Poly | Atom | Number) -> bool:
        terms = Poly.of(other).terms
        return self.terms.keys() == terms.keys() and all(
            _all(abs(n - terms[m]) <= 1e-9 * (abs(n) + 1e-3)) for m, n in self.terms.items()
        )


def _all(truth: bool | np.bool_ | Array) -> bool:
    return bool(truth.all() if isinstance(truth, np.ndarray) else truth)


def _times(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    powers = dict(left)
    for atom, power in right:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset(pair for pair in powers.items() if pair[1])


def uniform(number: Number) -> float | None:
    """The number that every row has, if there is one."""
    if not isinstance(number, np.ndarray):
        return float(number)
    first = float(number.flat[0])
    return first if _all(abs(number - first) <= 1e-9 * abs(first)) else None


class Algebra:
    """Reads vectors of elements, one element for each row, as polynomials.

    `spread` maps the ids of constants and ranges to those of other rows, which gives the
    coefficients of rows that the trace did not choose.
    """

    def __init__(self, trace: Trace, spread: Callable[[Array], Array] | None = None) -> None:
        self.trace = trace
        self._spread = spread
        self._nesting = 0
        self._read: dict[bytes, tuple[Array, Poly]] = {}
        self._atoms: dict[Hashable, Atom] = {}

    def __call__(self, ids: Array) -> Poly:
        key = ids.tobytes()
        if key not in self._read:
            if self._nesting >= _MAX_DEPTH:
                raise Declined("the arithmetic is too long to be that of a box")
            self._nesting += 1
            try:
                with np.errstate(all="ignore"):
                    self._read[key] = (ids, self._poly(ids))
            finally:
                self._nesting -= 1
        return self._read[key][1]

    def computed(self) -> Iterator[tuple[Array, Poly]]:
        """Every intermediate result that was read, operands before what they make."""
        return iter(list(self._read.values()))

    def find(self, poly: Poly) -> Iterator[Array]:
        """The intermediate results that equal `poly`."""
        return (ids for ids, other in self.computed() if other.equals(poly))

    def has(self, poly: Poly) -> bool:
        return next(self.find(poly), None) is not None

    def _poly(self, ids: Array) -> Poly:
        trace = self.trace
        blocks = [block for block, _ in trace.blocks(ids)]
        trace.visited.update(blocks)
        if all(map(self._is_numeric, blocks)):
            numbers = trace.numbers(self._spread(ids) if self._spread else ids)
            assert numbers is not None
            return Poly.of(numbers)
        poly = self._computed_by(trace.op(ids), ids, blocks)
        return self._atom("leaf", ids) if poly is None else poly

    def _computed_by(self, op: str, ids: Array, blocks: list[Block]) -> Poly | None:
        trace = self.trace
        dtype = trace.facts[blocks[0].tensor].dtype
        poly = None
        if op in ("Add", "Sub", "Mul", "Neg") or (op == "Div" and dtype and dtype.kind == "f"):
            poly = self._ring(op, [self(operand) for operand in trace.operands(ids)])
        elif op == "Cast" and all(keeps_value(trace, block) for block in blocks):
            poly = self(trace.operands(ids)[0])
        elif op == "Exp":
            poly = self._atom("exp", ids, argument=self(trace.operands(ids)[0]))
        elif op == "Range" and len(blocks) == 1:
            poly = self._range(ids, blocks[0])
        elif op in ("Clip", "Relu", "Min", "Max", "Where", "ReduceMin"):
            poly = self._clamp(op, ids)
        elif op == "ReduceMax":
            poly = self._atom("largest", ids)
        return poly

    def _is_numeric(self, block: Block) -> bool:
        """Constants, and what stands for a row's own position or class."""
        return block.constant or self.trace.is_index(block.tensor)

    @staticmethod
    def _ring(op: str, operands: list[Poly]) -> Poly | None:
        if op == "Neg":
            return operands[0] * -1.0
        left, right = operands
        if op == "Div":
            inverse = right.inverse()
            return None if inverse is None else left * inverse
        return left + right if op == "Add" else left - right if op == "Sub" else left * right

    def _range(self, ids: Array, block: Block) -> Poly:
        assert block.node is not None
        start, _, step = (np.full_like(ids, self.trace.ids(t).item()) for t in block.node.inputs)
        steps = (self._spread(ids) if self._spread else ids) - block.start
        return self(start) + self(step) * steps.astype(float)

    def _clamp(self, op: str, ids: Array) -> Poly | None:
        bounds = self._bounds(op, ids)
        if bounds is None:
            return None
        argument, low, high = bounds
        inner = argument.affine()
        atom = inner[1] if inner and inner[::2] == (1, 0) and inner[1].kind == "clamp" else None
        high_first = False
        if atom and not (low and atom.low) and not (high and atom.high):
            assert atom.argument is not None
            high_first = high is None
            argument, low, high = atom.argument, low or atom.low, high or atom.high
        return self._atom(
            "clamp", ids, argument=argument, low=low, high=high, high_first=high_first
        )

    def _bounds(self, op: str, ids: Array) -> tuple[Poly, Poly | None, Poly | None] | None:
        extreme = self.extreme(ids)
        if extreme is not None and len(extreme[1]) == 2:
            # The bound is the operand that is the same in more rows.
            bound, value = sorted(extreme[1], key=lambda x: (self._depth(x), _variety(x)))
            limit = self(bound)
            return (self(value), None, limit) if extreme[0] == "Min" else (self(value), limit, None)
        if op == "Relu":
            return self(self.trace.operands(ids)[0]), Poly({}), None
        if op != "Clip":
            return None
        argument, *limits = self.trace.operands(ids)
        low, high = [*(self(limit) if limit.size else None for limit in limits), None, None][:2]
        return self(argument), _finite(low), _finite(high)

    def _depth(self, ids: Array) -> int:
        return max((atom.source for atom in self(ids).atoms), default=-1)

    def extreme(self, ids: Array) -> tuple[str, list[Array]] | None:
        """`Min` or `Max` and its operands, however that is spelled."""
        op = self.trace.op(ids)
        if op in ("Min", "Max"):
            return op, self.trace.operands(ids)
        if op == "ReduceMin" and (lines := self.trace.reduced(ids)).shape[1] <= 4:
            return "Min", list(np.ascontiguousarray(lines.T))
        if op != "Where":
            return None
        condition, taken, other = self.trace.operands(ids)
        if (comparison := self.comparison(condition)) is None:
            return None
        _, larger, smaller = comparison
        for kind, first, second in (("Max", larger, smaller), ("Min", smaller, larger)):
            if self(taken).equals(self(first)) and self(other).equals(self(second)):
                return kind, [taken, other]
        return None

    def comparison(self, ids: Array) -> tuple[str, Array, Array] | None:
        """`gt` or `ge`, the side that must be larger, and the other side; NaN aside."""
        op = self.trace.op(ids)
        if op not in ("Not", "Or", "Greater", "GreaterOrEqual", *_FLIPPED):
            return None
        operands = self.trace.operands(ids)
        if op == "Not":
            inner = self.comparison(operands[0])
            return inner and ("ge" if inner[0] == "gt" else "gt", inner[2], inner[1])
        if op == "Or":
            return self._or_equal(*operands) or self._or_equal(*operands[::-1])
        larger, smaller = operands[::-1] if op in _FLIPPED else operands
        return "ge" if op.endswith("Equal") else "gt", larger, smaller

    def holds_for_nan(self, ids: Array) -> bool:
        """The result of a `comparison` when a side is NaN."""
        op = self.trace.op(ids)
        inner = op in ("Not", "Or") and any(map(self.holds_for_nan, self.trace.operands(ids)))
        return inner != (op == "Not")

    def _or_equal(self, strict: Array, equal: Array) -> tuple[str, Array, Array] | None:
        found = self.comparison(strict)
        if found is None or self.trace.op(equal) != "Equal":
            return None
        left, right = map(self, self.trace.operands(equal))
        difference = self(found[1]) - self(found[2])
        same = difference.equals(left - right) or difference.equals(right - left)
        return ("ge", *found[1:]) if same else None

    def _atom(self, kind: str, ids: Array, **parts: Any) -> Poly:
        sources = [self.trace.facts[block.tensor].source for block, _ in self.trace.blocks(ids)]
        block = self.trace.only_block(ids)
        key: Hashable = ids.tobytes()
        if block is not None and block.op in SHAPE_OPS and _variety(ids) == 1:
            # One size may be measured by several nodes, and beside dynamic ones may be fixed.
            terms = self.trace.facts[block.tensor].elements()
            key = terms[ids[0] - block.start] if terms else key
            if isinstance(key, int):
                return Poly.of(float(key))
        return Poly.of(self._atoms.setdefault(key, Atom(kind, ids, max(sources), **parts)))


def _variety(ids: Array) -> int:
    return 1 + int(np.count_nonzero(np.diff(ids)))


def _finite(bound: Poly | None) -> Poly | None:
    """Old exporters spell a missing bound as the largest float."""
    number = None if bound is None else bound.number
    return None if number is not None and abs(number) >= 3e38 else bound


def keeps_value(trace: Trace, block: Block) -> bool:
    """Whether a Cast rounds no more than the arithmetic behind it does."""
    assert block.node is not None
    before, after = trace.facts[block.node.inputs[0]].dtype, trace.facts[block.tensor].dtype
    if before is None or after is None or before.kind == "b":
        return False
    if after.itemsize < 4:
        # Cells, sizes and levels, on their way into fp16 box maths.
        return after == np.float16 and trace.is_concrete(block.tensor)
    return after.kind == "f" or before.kind in "iu"


def strip(trace: Trace, ids: Array, sigmoid: bool = False) -> Array:
    """The elements as they were before casts that keep them, and before one sigmoid if asked."""
    while True:
        op = trace.op(ids)
        casts = op == "Cast" and all(keeps_value(trace, block) for block, _ in trace.blocks(ids))
        if not casts and not (sigmoid and op == "Sigmoid"):
            return ids
        sigmoid &= casts
        ids = trace.operands(ids)[0]
