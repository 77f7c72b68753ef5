"""The C side of the host (plugin_src/host/host.h), which is part of the plugin library."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char_p, c_float, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

from onnx2trt_plugins.engine.library import library_path
from onnx2trt_plugins.errors import ConversionError, UsageError

MAX_RANK = 8


class PluginError(ConversionError):
    """A plugin refused its attributes or inputs, failed, or broke TensorRT's contract."""


class Dims(Structure):
    _fields_ = (("rank", c_int32), ("d", c_int64 * MAX_RANK))

    @classmethod
    def of(cls, values: Sequence[int]) -> "Dims":
        if len(values) > MAX_RANK:
            raise PluginError(f"a TensorRT shape holds {MAX_RANK} values, not {len(values)}")
        return cls(len(values), tuple(values))

    def shape(self) -> tuple[int, ...]:
        return tuple(self.d[: self.rank])


class TensorDesc(Structure):
    _fields_ = (("dims", Dims), ("type", c_int32), ("format", c_int32), ("scale", c_float))


class Field(Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32))


class FieldCollection(Structure):
    _fields_ = (("count", c_int32), ("fields", POINTER(Field)))


class CreatorInfo(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("version", c_char_p),
        ("namespace", c_char_p),
        ("fields", POINTER(FieldCollection)),
    )


class OutputInfo(Structure):
    _fields_ = (("dims", Dims), ("desc", TensorDesc), ("upper_bound", c_int64))


def array(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


@functools.cache
def load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path.absolute()))
    except OSError as error:
        raise UsageError(f"cannot load the plugin library {error}") from error


@functools.cache
def function(name: str, result: Any = c_char_p) -> Any:
    found = getattr(load(library_path()), f"onnx2trtHost{name}")
    found.restype = result
    return found


def call(name: str, *arguments: Any) -> None:
    """Pointers must be ctypes objects: a Python int is passed as a C int."""
    if failure := function(name)(*arguments):
        raise PluginError(failure.decode(errors="replace"))
