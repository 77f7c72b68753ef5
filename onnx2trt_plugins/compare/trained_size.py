"""The image size that a model was trained at. A YOLO fails at most photos' own sizes."""

from collections.abc import Sequence
from dataclasses import replace

from onnx2trt_plugins.compare.feeds import Data
from onnx2trt_plugins.compare.images import image_axes
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.profiles import Input
from onnx2trt_plugins.passes.add_nms.outputs import literal

_LARGEST_SIDE = 8192


def trained_size(model: Model) -> tuple[int, int] | None:
    """Height and width, from the metadata that Ultralytics writes."""
    values = {entry.key: entry.value.strip() for entry in model.header.metadata_props}
    match literal(values.get("imgsz", "")):
        case [int(height), int(width)] if (
            0 < min(height, width) <= max(height, width) <= _LARGEST_SIDE
        ):
            return height, width
    return None


def at_size(data: Data, inputs: Sequence[Input], size: tuple[int, int] | None) -> Data:
    """Unless the user or the model has chosen one."""
    if data.image_format.size:
        return data
    for shape in (entry.shape or () for entry in inputs):
        axes = image_axes(shape)
        if axes and (isinstance(shape[axes.height], int) or isinstance(shape[axes.width], int)):
            return data
    return replace(data, image_format=replace(data.image_format, size=size))
