"""What is known of a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnx2trt_plugins.model.analysis.symbols import Dim, Source, source_of

__all__ = ["MAX_TERMS", "Deferred", "Dim", "Fact", "Source", "known", "source_of"]

MAX_TERMS = 64
"""The size of the largest tensor whose elements are tracked one by one."""
_NUMBER = frozenset({int})


class Deferred(NamedTuple):
    """A value that is computed on first use."""

    compute: Callable[[], np.ndarray | None]
    needs: Sequence[Fact] = ()
    """The facts whose values `compute` reads."""


@dataclass(slots=True)
class Fact:
    dtype: np.dtype | None
    shape: tuple[Dim, ...] | None
    source: Source
    known: np.ndarray | Deferred | None = None
    terms: np.ndarray | None = None
    """Of a small integer tensor whose value is not known: a Dim for each element."""
    sized_by: Source = Source.COUNT
    """What the shape may depend on, where not even the rank is known."""

    @property
    def value(self) -> np.ndarray | None:
        """The tensor's value if it is known; large ones are computed on first use."""
        if not isinstance(self.known, Deferred):
            return self.known
        stack = [self]
        while isinstance(self.known, Deferred):
            top = stack[-1]
            if not isinstance(top.known, Deferred):
                stack.pop()
            elif waiting := [f for f in top.known.needs if isinstance(f.known, Deferred)]:
                stack += waiting
            else:
                top.known = top.known.compute()
        return self.known

    @property
    def shape_source(self) -> Source:
        """What the shape may depend on."""
        return self.sized_by if self.shape is None else source_of(self.shape)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape if it holds no symbol."""
        static = self.shape is not None and _NUMBER.issuperset(map(type, self.shape))
        return self.shape if static else None  # type: ignore[return-value]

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
