"""What is known of a tensor, and the symbols that stand for what is not."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np

Dim = int | str
"""A number, or a symbol. Equal symbols stand for equal numbers."""

MAX_TERMS = 64
"""The size of the largest tensor whose elements are tracked one by one."""


class Source(enum.IntEnum):
    """What a value depends on."""

    CONSTANT = 0
    SHAPE = 1
    """The shapes of the model's inputs."""
    COUNT = 2
    """A size that the data decides, such as the number of boxes kept."""
    DATA = 3


@dataclass
class Fact:
    dtype: np.dtype | None
    shape: tuple[Dim, ...] | None
    source: Source
    known: np.ndarray | Callable[[], np.ndarray | None] | None = None
    terms: np.ndarray | None = None
    """Of a small integer tensor whose value is not known: a Dim for each element."""

    @property
    def value(self) -> np.ndarray | None:
        """The tensor's value if it is known; large ones are computed on first use."""
        if callable(self.known):
            self.known = self.known()
        return self.known

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape if it holds no symbol."""
        sizes = tuple(d for d in self.shape or () if isinstance(d, int))
        return sizes if len(sizes) == self.rank else None

    @property
    def size(self) -> float:
        """The number of elements; infinite if it is not known."""
        shape = self.static_shape
        return math.inf if shape is None else math.prod(shape)

    @property
    def data_dependent(self) -> bool:
        """Whether the data decides one of the dimensions."""
        return source_of(self.shape or ()) >= Source.COUNT

    def elements(self) -> list[Dim] | None:
        """The flattened elements of a small integer tensor, as far as they are known."""
        array = self.terms if self.terms is not None or self.size > MAX_TERMS else self.value
        return None if array is None else array.ravel().tolist()


def known(value: np.ndarray, source: Source) -> Fact:
    return Fact(value.dtype, value.shape, source, value)


def source_of(dims: Iterable[Dim]) -> Source:
    return max((_MARKS[d[0]] for d in dims if isinstance(d, str)), default=Source.CONSTANT)


_MARKS = {"s": Source.SHAPE, "c": Source.COUNT, "d": Source.DATA}


class Symbols:
    """Gives one symbol to all values that are computed in the same way."""

    def __init__(self) -> None:
        self._symbols: dict[Hashable, str] = {}
        self.sizes: set[str] = set()
        """Symbols that are never negative."""

    def term(self, key: Hashable, source: Source) -> str:
        return self._symbols.setdefault(key, f"{'sscd'[source]}{len(self._symbols)}")

    def dim(self, key: Hashable, source: Source) -> str:
        symbol = self.term(("dim", key), min(source, Source.COUNT))
        self.sizes.add(symbol)
        return symbol

    def as_dim(self, term: Dim) -> Dim:
        """The dimension that results from giving `term` as a size."""
        plain = isinstance(term, int) or term in self.sizes
        return term if plain else self.dim(term, source_of([term]))

    def product(self, dims: Iterable[Dim]) -> Dim:
        dims = list(dims)
        number = math.prod(d for d in dims if isinstance(d, int))
        symbols = sorted(d for d in dims if isinstance(d, str))
        if not symbols or not number:
            return number
        if number == 1 and len(symbols) == 1:
            return symbols[0]
        return self.dim(("product", number, *symbols), source_of(symbols))
