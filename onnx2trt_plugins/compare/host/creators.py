"""The plugins in a library, and an ONNX node's attributes as their fields."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int32, c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnx2trt_plugins.compare.host import binding
from onnx2trt_plugins.compare.host.binding import PluginError
from onnx2trt_plugins.engine.library import library_path
from onnx2trt_plugins.errors import UsageError

# In the order of TensorRT's PluginFieldType.
FIELD_TYPES = (
    *("float16", "float32", "float64", "int8", "int16", "int32", "string", "dims", "unknown"),
    *("bfloat16", "int64", "float8", "int4", "float4"),
)


@dataclass(frozen=True)
class Creator:
    name: str
    version: str
    namespace: str
    fields: Mapping[str, str]
    """The name of each field's element type."""
    address: int = field(repr=False)
    library: ctypes.CDLL = field(repr=False)

    def create(self, attributes: Mapping[str, Any]) -> tuple[c_void_p, int]:
        """A plugin in its build phase, and its number of outputs."""
        if unknown := [name for name in attributes if name not in self.fields]:
            raise PluginError(f"{self.name}: there is no attribute {', '.join(unknown)}")
        data = {name: self.encode(name, value) for name, value in attributes.items()}
        fields = [
            binding.Field(name.encode(), values.ctypes.data, FIELD_TYPES.index(kind), values.size)
            for name, (kind, values) in data.items()
        ]
        return self.create_from(fields, deserializing=False)

    def create_from(
        self, fields: Sequence[binding.Field], *, deserializing: bool
    ) -> tuple[c_void_p, int]:
        collection = binding.FieldCollection(len(fields), binding.array(binding.Field, fields))
        capture = getattr(self.library, "onnx2trtCaptureErrors", None)
        made, outputs = c_void_p(), c_int32()
        arguments = byref(collection), deserializing, byref(made), byref(outputs)
        binding.call("Create", c_void_p(self.address), capture, *arguments)
        return made, outputs.value

    def encode(self, name: str, value: Any) -> tuple[str, np.ndarray]:
        """As TensorRT's ONNX parser passes an attribute."""
        if isinstance(value, str | bytes):
            text = value.encode() if isinstance(value, str) else value
            return "string", np.frombuffer(text + b"\0", np.uint8)
        values = np.asarray(value)
        if values.dtype.kind not in "biuf":
            raise PluginError(f"{self.name}: {name} must hold numbers or one string")
        if values.dtype.kind == "f":
            return "float32", values.astype(np.float32)
        if (values.astype(np.int32) != values).any():
            raise PluginError(f"{self.name}: {name} does not fit in 32 bits")
        return "int32", values.astype(np.int32)


def creators(library: Path | str | None = None) -> dict[str, Creator]:
    """The IPluginV3 creators of our library, or of any that exports `getCreators`, by name."""
    path = Path(library or library_path())
    loaded = binding.load(path)
    if not hasattr(loaded, "getCreators"):
        raise UsageError(f"{path} does not export getCreators, so it lists no IPluginV3 plugin")
    loaded.getCreators.restype = ctypes.POINTER(c_void_p)
    count = c_int32()
    addresses = loaded.getCreators(byref(count))
    found = [_describe(loaded, addresses[index]) for index in range(count.value)]
    return {creator.name: creator for creator in found if creator}


def _describe(library: ctypes.CDLL, address: int) -> Creator | None:
    info = binding.CreatorInfo()
    binding.call("Creator", c_void_p(address), byref(info))
    if not info.name:
        return None
    listed = info.fields[0] if info.fields else binding.FieldCollection()
    types = dict(enumerate(FIELD_TYPES))
    fields = {f.name.decode(): types.get(f.type, "unknown") for f in listed.fields[: listed.count]}
    name, version, namespace = (
        s.decode() for s in (info.name, info.version, info.namespace or b"")
    )
    return Creator(name, version, namespace, fields, address, library)
