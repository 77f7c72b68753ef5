"""What a model's metadata says about its detections, in the keys that Ultralytics writes."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path

from onnx2trt_plugins.compare.trained_size import trained_size
from onnx2trt_plugins.errors import UsageError
from onnx2trt_plugins.model.io import onnx_file
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.passes.add_nms.outputs import literal


@dataclass(frozen=True)
class Metadata:
    names: dict[int, str] = field(default_factory=dict)
    task: str = ""
    keypoint_width: int | None = None
    """2 for x and y, 3 with a score."""
    image_size: tuple[int, int] | None = None

    @classmethod
    def of(cls, model: Model) -> "Metadata":
        values = {entry.key: entry.value.strip() for entry in model.header.metadata_props}
        shape = literal(values.get("kpt_shape", ""))
        width = shape[-1] if isinstance(shape, list | tuple) and shape else None
        task = values.get("task", "").lower()
        names, size = _names(values.get("names", "")), trained_size(model)
        return cls(names, task, width if width in (2, 3) else None, size)

    @classmethod
    def read(cls, path: Path) -> "Metadata":
        """From an ONNX file, or a text file with one class name a line."""
        if path.suffix.lower() == ".onnx":
            return cls.of(onnx_file.load(path))
        try:
            text = path.read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"--names: cannot read {path} as UTF-8 text: {error}") from error
        return cls(_names(text.strip()) or dict(enumerate(map(str.strip, text.splitlines()))))


def _names(text: str) -> dict[int, str]:
    """A list, or a mapping from labels, as Python or JSON writes it."""
    names = literal(text)
    with contextlib.suppress(ValueError, RecursionError):
        names = json.loads(text)  # it escapes characters past U+FFFF in another way
    if isinstance(names, list | tuple):
        names = dict(enumerate(names))
    if not isinstance(names, dict):
        return {}
    return {int(label): str(name) for label, name in names.items() if str(label).isdecimal()}
