"""A Triton model repository for an engine: its layout, config.pbtxt and the server's command."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.text_encoding import CEscape

from onnx2trt_plugins.engine.network import Binding
from onnx2trt_plugins.errors import ConversionError

_TYPES = {
    "BOOL": "TYPE_BOOL",
    "UINT8": "TYPE_UINT8",
    "INT8": "TYPE_INT8",
    "INT32": "TYPE_INT32",
    "INT64": "TYPE_INT64",
    "HALF": "TYPE_FP16",
    "BF16": "TYPE_BF16",
    "FLOAT": "TYPE_FP32",
}


def plan_path(repository: Path, name: str) -> Path:
    return repository / name / "1" / "model.plan"


def config_path(repository: Path, name: str) -> Path:
    return repository / name / "config.pbtxt"


def config_text(
    name: str, inputs: Sequence[Binding], outputs: Sequence[Binding], max_batch: int, profiles: int
) -> str:
    """The model's config. With `max_batch` 0 every axis is listed and Triton adds none."""
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {max_batch}"]
    for kind, bindings in (("input", inputs), ("output", outputs)):
        for binding in bindings:
            lines += [f"{kind} {{", *(f"  {line}" for line in _fields(binding, max_batch)), "}"]
    if profiles > 1:  # otherwise Triton uses the first alone
        names = ", ".join(f'"{index}"' for index in range(profiles))
        lines += ["instance_group {", "  kind: KIND_GPU", f"  profile: [{names}]", "}"]
    return "\n".join(lines) + "\n"


def server_line(repository: Path, libraries: Sequence[Path], host_code: bool) -> str:
    words = ["tritonserver", f"--model-repository={repository.absolute()}"]
    if libraries:
        paths = ";".join(str(library.absolute()) for library in libraries)
        words.append(f"--backend-config=tensorrt,plugins={paths}")
    if host_code:
        words.append("--backend-config=tensorrt,version-compatible=true")
    return shlex.join(words)


def _fields(binding: Binding, max_batch: int) -> list[str]:
    if binding.dtype not in _TYPES:
        raise ConversionError(f"Triton has no type for {binding.name!r}, a {binding.dtype} tensor")
    dims = list(binding.shape[1:] if max_batch else binding.shape)
    fields = [
        f"name: {_quoted(binding.name)}",
        f"data_type: {_TYPES[binding.dtype]}",
        f"dims: {dims or [1]}",
    ]
    if not dims:  # Triton allows no empty list of dimensions
        fields.append("reshape { shape: [] }")
    if binding.is_shape_tensor:
        fields.append("is_shape_tensor: true")
    return fields


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), False)}"'
