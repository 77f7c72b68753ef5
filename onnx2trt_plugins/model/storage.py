"""Weights stay on disk, in the model's own file or in external data, until they are needed."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, _get_all_tensors, uses_external_data

from onnx2trt_plugins.errors import UsageError
from onnx2trt_plugins.model import wire

_PLACE = "onnx2trt_plugins.place"
"""In `external_data`, where ONNX ignores it: the offset and length of `raw_data` in the file."""
_CHUNK = 2**18


class _File:
    """Held open, so that it may be renamed or deleted while we work."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor = path, os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._opened = self._state()
        self.size = self._opened[0]

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def chunks(self, offset: int, length: int) -> Iterator[bytes]:
        for start in range(offset, offset + length, _CHUNK):
            wanted = min(_CHUNK, offset + length - start)
            chunk = os.pread(self._descriptor, wanted, start)
            if len(chunk) < wanted or self._state() != self._opened:
                raise UsageError(f"{self.path} changed while it was being read; run this again")
            yield chunk


class Storage:
    """Where one model's weights lie."""

    def __init__(self, path: Path = Path("model.onnx")) -> None:
        self.path = path
        self.folder = path.parent
        """Where external data lies."""
        self._file: _File

    def read_model(self) -> onnx.ModelProto:
        """The protobuf, with a note of its place for the data of each large tensor."""
        with self.path.open("rb") as stream:
            if not stream.seekable():  # a pipe
                return onnx.ModelProto.FromString(stream.read())
            self._file = _File(self.path, stream.fileno())
            return onnx.ModelProto.FromString(wire.skim(stream, self._file.size, _note))

    def find_data(self, proto: onnx.ModelProto) -> frozenset[Path]:
        """The data of a linked model lies beside the link, or else beside the real file."""
        external = list(filter(uses_external_data, _get_all_tensors(proto)))
        names = {ExternalDataInfo(tensor).location for tensor in external}
        if not all((self.folder / name).exists() for name in names):
            self.folder = self.path.resolve().parent
        return frozenset(map(self._data_file, external))

    def _data_file(self, tensor: onnx.TensorProto) -> Path:
        info = ExternalDataInfo(tensor)
        data = (self.folder / info.location).resolve()
        where = f"{self.path}: tensor {tensor.name!r} lies in {info.location!r}, which"
        # In a Hugging Face cache, the model and its data are links into one other folder.
        if not any(map(data.is_relative_to, (self.folder.resolve(), self.path.resolve().parent))):
            raise UsageError(
                f"{where} is outside the model's folder; move the data beside the model"
            )
        if not data.is_file():
            raise UsageError(f"{where} is missing; copy it beside the model")
        if data.stat().st_nlink > 1:
            raise UsageError(
                f"{where} is a hard link, and ONNX reads none; put a copy in its place"
            )
        if (info.offset or 0) + (info.length or 0) > data.stat().st_size:
            raise UsageError(f"{where} is truncated")
        return data

    def chunks(self, tensor: onnx.TensorProto) -> Iterator[bytes]:
        """A tensor's `raw_data`, wherever it lies."""
        if uses_external_data(tensor):
            info = ExternalDataInfo(tensor)
            with (path := self._data_file(tensor)).open("rb") as stream:
                file = _File(path, stream.fileno())
            offset = info.offset or 0
            return file.chunks(offset, file.size - offset if info.length is None else info.length)
        return self._file.chunks(*place) if (place := _place(tensor)) else iter([tensor.raw_data])

    def embed(self, tensor: onnx.TensorProto) -> None:
        """Move a tensor's data into the tensor, if it is on disk."""
        if is_on_disk(tensor):
            tensor.raw_data = b"".join(self.chunks(tensor))
            if uses_external_data(tensor):
                tensor.ClearField("data_location")
            tensor.ClearField("external_data")

    def serialized(self, tensor: onnx.TensorProto) -> tuple[int, Iterator[bytes]]:
        """The size and bytes that a tensor would have once embedded, if it is not external."""
        if not (place := _place(tensor)):
            return len(whole := tensor.SerializeToString()), iter([whole])
        raw, fields = tensor.RAW_DATA_FIELD_NUMBER, tensor.ListFields()
        before = onnx.TensorProto(**{f.name: value for f, value in fields if f.number < raw})
        after = onnx.TensorProto(**{f.name: value for f, value in fields if f.number > raw})
        after.ClearField("external_data")
        head = before.SerializeToString() + wire.header(raw, place[1])
        tail = after.SerializeToString()
        return len(head) + place[1] + len(tail), chain([head], self.chunks(tensor), [tail])


def is_on_disk(tensor: onnx.TensorProto) -> bool:
    return uses_external_data(tensor) or _place(tensor) is not None


def _note(offset: int, length: int) -> bytes:
    entry = onnx.StringStringEntryProto(key=_PLACE, value=f"{offset}+{length}")
    return onnx.TensorProto(external_data=[entry]).SerializeToString()


def _place(tensor: onnx.TensorProto) -> tuple[int, int] | None:
    for entry in tensor.external_data:
        if entry.key == _PLACE:
            offset, length = map(int, entry.value.split("+"))
            return offset, length
    return None
