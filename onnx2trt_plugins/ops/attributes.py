"""What an op's fields may hold, declared as `Annotated[type, ...]` and checked in one place."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model.op_classes import INT32_MAX

Mark = TypeVar("Mark")


def require(condition: object, message: str) -> None:
    if not condition:
        raise Declined(message)


class Choice:
    """One of these words."""

    def __init__(self, *words: str) -> None:
        self.words = words


@dataclass(frozen=True)
class Range:
    """From `low` to `high`, both included. In a list, this holds for each item."""

    low: float
    high: float = INT32_MAX


class Length:
    """A list with one of these numbers of items."""

    def __init__(self, *counts: int) -> None:
        self.counts = counts


class Structural:
    """It decides what the node's inputs or outputs mean, so `--set` cannot change it."""


class TuningOnly:
    """It changes no result."""


class ScoreThreshold:
    """Scores below it are dropped, so a stricter filter elsewhere in the model defeats it."""


@dataclass(frozen=True)
class Count:
    """The most rows that come out, so a lower limit elsewhere in the model defeats it."""

    of_input_rows: bool = True
    """Whether each row of the input counts at most once."""


class DependsOn:
    """These attributes can leave it without effect; a refusal of `--set` shows them."""

    def __init__(self, *names: str) -> None:
        self.names = names


@dataclass(frozen=True)
class Enables:
    """A threshold: setting it turns the attribute `test` from "none" to `value`."""

    test: str
    value: str


@dataclass(frozen=True)
class OverriddenBy:
    """Where the attribute `flag` is set, an input of the node takes this one's place."""

    flag: str


@dataclass(frozen=True)
class Attribute:
    name: str
    item_type: type
    """`int`, `bool`, `float` or `str`."""
    is_list: bool
    default: Any
    """`dataclasses.MISSING` if it is required."""
    marks: tuple[object, ...]

    @property
    def type_name(self) -> str:
        name = self.item_type.__name__
        return f"tuple[{name}, ...]" if self.is_list else name

    def mark(self, kind: type[Mark]) -> Mark | None:
        for mark in self.marks:
            if isinstance(mark, kind):
                return mark
        return None

    def stored(self, value: Any) -> Any:
        """The value as a node holds it: floats have 32 bits."""
        if self.is_list:
            return tuple(map(self._stored_item, value))
        return self._stored_item(value)

    def check(self, value: Any) -> None:
        """Raises `Declined` for a value that the plugin refuses whatever the other attributes."""
        if (length := self.mark(Length)) and len(value) not in length.counts:
            counts = " or ".join(str(count) for count in length.counts if count)
            raise Declined(f"{self.name} must hold {counts} values")
        items = value if self.is_list else [value]
        for item in items:
            self._check_item(item)

    def _stored_item(self, item: Any) -> Any:
        return float(np.float32(item)) if self.item_type is float else self.item_type(item)

    def _check_item(self, item: Any) -> None:
        if (choice := self.mark(Choice)) and item not in choice.words:
            raise Declined(f"{self.name} is {item!r}, and must be one of {', '.join(choice.words)}")
        if (span := self.mark(Range)) and not span.low <= item <= span.high:
            raise Declined(f"{self.name} is {item}, and must be from {span.low} to {span.high}")
        if self.item_type is int and not -INT32_MAX - 1 <= item <= INT32_MAX:
            raise Declined(f"{self.name} is {item}, and TensorRT holds attributes in 32 bits")


def declared(op: type) -> Mapping[str, Attribute]:
    """The attributes of an op's class, in the order of its fields."""
    return _declared(op)


@functools.cache
def _declared(op: type) -> Mapping[str, Attribute]:
    hints = typing.get_type_hints(op, include_extras=True)
    return {field.name: _attribute(field, hints[field.name]) for field in dataclasses.fields(op)}


def _attribute(field: dataclasses.Field[Any], hint: Any) -> Attribute:
    marks: list[object] = []
    if typing.get_origin(hint) is Annotated:
        hint, *marks = typing.get_args(hint)
    is_list = typing.get_origin(hint) is tuple
    item_type = typing.get_args(hint)[0] if is_list else hint
    return Attribute(field.name, item_type, is_list, field.default, tuple(marks))
