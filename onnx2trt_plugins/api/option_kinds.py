"""The kinds of option. Each knows its value as typed, in a --config file, and as a keyword.

`--help` imports this, so it imports nothing heavy.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from onnx2trt_plugins.errors import UsageError
from onnx2trt_plugins.model.shape_text import format_dims

_TRUE = ("1", "true", "t", "yes", "y", "on")
_FALSE = ("0", "false", "f", "no", "n", "off")


@dataclass(frozen=True)
class Option:
    """An option that takes text, or what `parse` makes of it."""

    help: str
    metavar: str = "TEXT"
    _: KW_ONLY
    flags: tuple[str, ...] = ()
    """By default the keyword, with dashes. Each is also a key of a --config file."""
    default: Any = None
    repeats: bool = False
    parse: Callable[[str], Any] = str
    """From typed text to the keyword's value. It raises ValueError."""
    show: Callable[[Any], str] = str
    """The inverse of `parse`."""
    check: Callable[[Any], Any] | None = None
    """From a keyword's value to the one that the work gets. Its ValueError says what to give."""

    @property
    def flag(self) -> str:
        return next(flag for flag in self.flags if flag.startswith("--"))

    @property
    def form(self) -> str:
        """What the help shows for the value."""
        return self.metavar

    def from_texts(self, texts: Sequence[str]) -> Any:
        """The keyword's value for what was typed."""
        values = tuple(map(self._parsed, texts))
        return values if self.repeats else values[-1]

    def config_texts(self, value: Any) -> list[str]:
        """A TOML value as it would be typed, so that the same checks apply."""
        if not self.repeats and isinstance(value, list | dict):
            raise UsageError(f"{self.flag} takes one value, not a list")
        if isinstance(value, dict):
            return _dotted(value)
        return [_config_text(item) for item in _several(value)]

    def located(self, value: Any, folder: Path) -> Any:
        """The value with its paths counted from a --config file's folder."""
        return value

    def arguments(self, value: Any) -> list[str]:
        """The words of a command line that gives this value."""
        return [word for text in self._texts(value) for word in (self.flag, text)]

    def read(self, value: Any) -> Any:
        """A keyword's value, however it was spelt, in the one form that the work gets."""
        if isinstance(value, str) and self.parse is not str:
            value = self.from_texts([value])
        value = self._normalized(self.default if value is None else value)
        if value is None or self.check is None:
            return value
        try:
            return self.check(value)
        except ValueError as error:
            raise UsageError(f"{self.flag} {' '.join(self._texts(value))}: {error}") from None

    def _parsed(self, text: str) -> Any:
        try:
            return self.parse(text)
        except (ValueError, ZeroDivisionError):
            raise UsageError(f"{self.flag}: {text!r} does not fit {self.form}") from None

    def _normalized(self, value: Any) -> Any:
        return tuple(_several(value)) if self.repeats else value

    def _texts(self, value: Any) -> list[str]:
        if isinstance(value, Mapping):
            return [f"{name}={self.show(item)}".removeprefix("=") for name, item in value.items()]
        if self.repeats:
            return [self.show(item) for item in _several(value)]
        return [] if value is None else [self.show(value)]


@dataclass(frozen=True, kw_only=True)
class Switch(Option):
    """On or off. One that is on by default also gets `--no-NAME`."""

    default: bool = False

    @property
    def negation(self) -> str:
        return f"--no-{self.flag.removeprefix('--')}"

    def arguments(self, value: Any) -> list[str]:
        if value is None or bool(value) == self.default:
            return []
        return [self.flag if value else self.negation]

    def _parsed(self, text: str) -> bool:
        word = text.strip().lower()
        if word not in _TRUE + _FALSE:
            raise UsageError(f"{self.flag}: {text!r} is neither true nor false")
        return word in _TRUE


@dataclass(frozen=True, kw_only=True)
class OneOf(Option):
    choices: tuple[str, ...]

    @property
    def form(self) -> str:
        return f"[{'|'.join(self.choices)}]"

    def _parsed(self, text: str) -> str:
        word = text.strip().lower().replace("_", "-")
        if word not in self.choices:
            raise UsageError(f"{self.flag}: {text!r} is not one of {', '.join(self.choices)}")
        return word

    def _normalized(self, value: Any) -> str | None:
        return None if value is None else self._parsed(str(value))


class Folder(Option):
    """A path. The verbs check it, so that Python callers get the same messages."""

    def located(self, value: Any, folder: Path) -> Any:
        return tuple(folder / path for path in value) if self.repeats else folder / value

    def _parsed(self, text: str) -> Path:
        return Path(os.path.expanduser(text))  # the shell leaves the ~ of --output=~/x

    def _normalized(self, value: Any) -> Any:
        if self.repeats:
            return [Path(path) for path in _several(value)]
        return None if value is None else Path(value)


class File(Folder):
    def _parsed(self, text: str) -> Path:
        if text.endswith("/"):
            raise UsageError(f"{text} is a folder; name a file")
        return super()._parsed(text)


class Numbers(Option):
    """One value that is made of several numbers, which a --config file may give as a list."""

    def config_texts(self, value: Any) -> list[str]:
        return super().config_texts(",".join(map(str, value)) if isinstance(value, list) else value)


@dataclass(frozen=True, kw_only=True)
class Words(Option):
    """Names, of which one text may list several."""

    repeats: bool = True

    def _normalized(self, value: Any) -> tuple[str, ...]:
        return tuple(" ".join(self._texts(value)).replace(",", " ").split())


@dataclass(frozen=True, kw_only=True)
class Assignments(Option):
    """NAME=VALUE texts, or the same as a mapping. The work gets a mapping of texts."""

    repeats: bool = True
    needs_name: bool = True
    """Otherwise a bare value gets the name ""."""

    def _normalized(self, value: Any) -> dict[str, str]:
        found: dict[str, str] = {}
        for text in self._texts(value):
            name, _, assigned = (part.strip() for part in text.rpartition("="))
            if not assigned or (self.needs_name and not name):
                raise UsageError(f"{self.flag} {text}: write it as {self.form}")
            if found.setdefault(name, assigned) != assigned:
                raise UsageError(f"{self.flag} {text}: it is also given as {found[name]}; keep one")
        return found


@dataclass(frozen=True, kw_only=True)
class ByName(Option):
    """A value for each input or output. A bare one has the name "", and holds for the others."""

    repeats: bool = True

    def from_texts(self, texts: Sequence[str]) -> dict[str, Any]:
        parts = (text.rpartition("=") for text in texts)
        return {name: self._parsed(value) for name, _, value in parts}

    def _normalized(self, value: Any) -> Mapping[str, Any]:
        if value is None:
            return {}
        return value if isinstance(value, Mapping) else {"": value}


@dataclass(frozen=True, kw_only=True)
class ShapeList(Option):
    """Only the model's input names can tell how to read it, so it is passed on as it is."""

    repeats: bool = True

    def config_texts(self, value: Any) -> list[str]:
        is_one_shape = isinstance(value, list) and all(isinstance(item, int) for item in value)
        return [_config_text(item) for item in ([value] if is_one_shape else _several(value))]

    def arguments(self, value: Any) -> list[str]:
        """A printed command takes its shapes from the profiles, with blanks for those it lacks."""
        return []

    def _normalized(self, value: Any) -> Any:
        return value


@dataclass(frozen=True, kw_only=True)
class InputData(Option):
    """`[NAME=]DATA`, where the data may be a path or a value."""

    repeats: bool = True

    def located(self, value: Any, folder: Path) -> tuple[str, ...]:
        def locate(text: str) -> str:
            name, equals, data = text.rpartition("=")
            return f"{name}{equals}{folder / data}" if os.path.exists(folder / data) else text

        return tuple(map(locate, value))


def _several(value: Any) -> list[Any]:
    """Of a repeatable option: no value, one or several."""
    if value is None:
        return []
    is_one = isinstance(value, str | int | float | os.PathLike | Mapping)
    return [value] if is_one else list(value)


def _dotted(table: dict[str, Any]) -> list[str]:
    """`set.Op.attribute = 1` is nested tables to TOML, and stands for "Op.attribute=1"."""
    found = []
    for key, value in table.items():
        if isinstance(value, dict):
            found += [f"{key}.{text}" for text in _dotted(value)]
        else:
            found.append(f"{key}={value}")
    return found


def _config_text(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{name}:{_config_text(dims)}" for name, dims in value.items())
    return format_dims(value) if isinstance(value, list) else str(value)
