"""The symbols that stand for numbers that are not known, and arithmetic on them."""

from __future__ import annotations

import enum
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

Dim = int | str
"""A number, or a symbol. Equal symbols stand for equal numbers."""

_MAX_ATOMS = 32
"""Larger polynomials become plain symbols, which keeps products of sums from exploding."""
_MAX_NESTING = 24
"""Minima that are nested deeper become plain symbols, as their readers recurse."""


class Source(enum.IntEnum):
    """What a value depends on."""

    CONSTANT = 0
    SHAPE = 1
    """The shapes of the model's inputs."""
    COUNT = 2
    """A size that the data decides, such as the number of boxes kept."""
    DATA = 3


class Symbol(str):
    """A name for a number, and what that number depends on."""

    source: Source


def source_of(dims: Iterable[Dim]) -> Source:
    source = Source.CONSTANT
    for dim in dims:
        if type(dim) is Symbol and dim.source > source:
            source = dim.source
    return source


Polynomial = dict[tuple[str, ...], int]
"""A coefficient for each product of symbols; () is the constant term."""


class Symbols:
    """Gives one symbol to all values that are computed alike, or are equal as polynomials."""

    def __init__(self) -> None:
        self._symbols: dict[Hashable, Symbol] = {}
        self._polynomials: dict[str, Polynomial] = {}
        self._sums: dict[tuple[Dim, ...], Dim] = {}
        self._products: dict[tuple[Dim, Dim], Dim] = {}
        self._nesting: dict[str, int] = {}
        self.windows: dict[str, tuple[Dim, int]] = {}
        """Symbols that are a size divided by a stride, rounded down."""
        self.terms: dict[str, Dim] = {}
        """Dimensions that were given as a term."""
        self.sizes: set[str] = set()
        """Symbols that are never negative."""
        self.minima: dict[str, tuple[Dim, ...]] = {}
        """Symbols that are the lesser of two sizes."""
        self.floors: dict[str, int] = {}
        """The least value of a symbol, where more is known than `sizes` tells."""

    def term(self, key: Hashable, source: Source) -> str:
        symbol = self._symbols.get(key)
        if symbol is None:
            symbol = self._symbols[key] = Symbol(f"s{len(self._symbols)}")
            symbol.source = max(source, Source.SHAPE)
        return symbol

    def dim(self, key: Hashable, source: Source) -> str:
        symbol = self.term(("dim", key), min(source, Source.COUNT))
        self.sizes.add(symbol)
        return symbol

    def as_dim(self, term: Dim) -> Dim:
        """The dimension that equals `term`. Only for nodes that fail if the term is negative."""
        if isinstance(term, int) or term in self.sizes:
            return term
        symbol = self.dim(term, source_of([term]))
        self.terms[symbol] = term
        self.floors[symbol] = max(self.floor(term) or 0, 0)
        return symbol

    def strided(self, size: Dim, stride: int) -> Dim:
        """`size // stride`, for a size that holds one stride at least, unless that is 1."""
        if isinstance(size, int):
            return size // stride
        if stride == 1:
            return self.as_dim(size)
        symbol = self.dim(("strided", size, stride), source_of([size]))
        self.windows[symbol] = size, stride
        self.floors[symbol] = 1
        return symbol

    def floor(self, dim: Dim) -> int | None:
        """A number that it is never below, if one is known."""
        total = 0
        for atoms, coefficient in self.expand(dim).items():
            lows = [self.floors.get(atom, 0 if atom in self.sizes else -1) for atom in atoms]
            if lows and min(coefficient, *lows) < 0:
                return 0 if self.is_size(dim) else None
            total += coefficient * math.prod(lows)
        return total

    def at_least(self, dim: Dim, number: int) -> bool:
        floor = self.floor(dim)
        return floor is not None and floor >= number

    def zero_with(self, dim: Dim, other: Dim) -> bool:
        """Whether `dim` is 0 wherever `other` is."""
        if dim == other or self.at_least(other, 1):
            return True
        if len(product := self.expand(other)) != 1:
            return False
        factors = {atom for atom in next(iter(product)) if not self.at_least(atom, 1)}
        return all(factors.issubset(atoms) for atoms in self.expand(dim))

    def is_size(self, dim: Dim) -> bool:
        """Whether it is never negative, as `4 - min(n, 4)` is not."""
        if isinstance(dim, int) or dim in self.sizes:
            return isinstance(dim, str) or dim >= 0
        lowering = [(a[0], c) for a, c in self.expand(dim).items() if c < 0 and len(a) == 1]
        return any(
            self.is_size(self.sum([dim, self.product([c, self.difference(limit, atom)])]))
            for atom, c in lowering[:1]
            for limit in self.minima.get(atom, ())
        )

    def least(self, a: Dim, b: Dim) -> Dim:
        """The lesser of two sizes."""
        for low, high in ((a, b), (b, a)):
            if self.is_size(self.difference(high, low)):
                return low
        pair = tuple(sorted((a, b), key=str))
        symbol = self.dim(("least", pair), source_of(pair))
        atoms = (atom for size in pair for product in self.expand(size) for atom in product)
        nesting = 1 + max((self._nesting.get(atom, 0) for atom in atoms), default=0)
        if nesting <= _MAX_NESTING:
            self.minima[symbol], self._nesting[symbol] = pair, nesting
        self.floors[symbol] = max(min(self.floor(size) or 0 for size in pair), 0)
        return symbol

    def difference(self, a: Dim, b: Dim) -> Dim:
        return self.sum([a, self.product([-1, b])])

    def expand(self, dim: Dim) -> Polynomial:
        if isinstance(dim, int):
            return {(): dim} if dim else {}
        return self._polynomials.get(dim) or {(dim,): 1}

    def collect(self, parts: Iterable[tuple[Iterable[str], int]]) -> Dim:
        """The sum of products of symbols, each with a coefficient."""
        totals: defaultdict[tuple[str, ...], int] = defaultdict(int)
        for symbols, coefficient in parts:
            totals[tuple(sorted(symbols))] += coefficient
        polynomial = {symbols: c for symbols, c in sorted(totals.items()) if c}
        atoms = [atom for symbols in polynomial for atom in symbols]
        if not atoms:
            return polynomial.get((), 0)
        if polynomial == {(atoms[0],): 1}:
            return atoms[0]
        symbol = self.term(tuple(polynomial.items()), source_of(atoms))
        if len(atoms) <= _MAX_ATOMS:
            self._polynomials[symbol] = polynomial
        if self.sizes.issuperset(atoms) and min(polynomial.values()) > 0:
            self.sizes.add(symbol)
        return symbol

    def sum(self, dims: Iterable[Dim]) -> Dim:
        dims = tuple(dims)
        if dims not in self._sums:
            parts = (part for dim in dims for part in self.expand(dim).items())
            self._sums[dims] = self.collect(parts)
        return self._sums[dims]

    def product(self, dims: Iterable[Dim]) -> Dim:
        total: Dim = 1
        for dim in dims:
            if isinstance(total, int) and isinstance(dim, int):
                total *= dim
                continue
            if (total, dim) not in self._products:
                pairs = itertools.product(self.expand(total).items(), self.expand(dim).items())
                parts = ((a + b, x * y) for (a, x), (b, y) in pairs)
                self._products[total, dim] = self.collect(parts)
            total = self._products[total, dim]
        return total

    def quotient(self, whole: Dim, part: Dim) -> Dim | None:
        """The exact quotient, where `part` is `whole` or a single product."""
        if part and whole == part:
            return 1
        if len(divisor := self.expand(part)) != 1:
            return None
        ((symbols, number),) = divisor.items()
        parts = [(Counter(atoms), c) for atoms, c in self.expand(whole).items()]
        if any(c % number or Counter(symbols) - atoms for atoms, c in parts):
            return None
        return self.collect(((a - Counter(symbols)).elements(), c // number) for a, c in parts)
