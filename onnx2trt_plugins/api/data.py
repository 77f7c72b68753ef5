"""The input data options that `compare` and `bench` share."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx2trt_plugins.compare.feeds import Data
from onnx2trt_plugins.compare.images import ImageFormat
from onnx2trt_plugins.compare.sources import Given
from onnx2trt_plugins.errors import UsageError


def input_data(
    inputs: Given | Sequence[Given] = (),
    ranges: Mapping[str, tuple[float, float]] | None = None,
    seed: int = 0,
    image_size: tuple[int, int] | None = None,
    mean: Sequence[float] | None = None,
    scale: Sequence[float] | None = None,
    channel_order: str = "rgb",
) -> Data:
    if channel_order not in ("rgb", "bgr"):
        raise UsageError(f"--channel-order: {channel_order!r} is neither rgb nor bgr")
    given = [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else list(inputs)
    image_format = ImageFormat(image_size, mean or (0.0,), scale, channel_order)
    return Data(given, ranges or {}, seed, image_format)


def files_read(data: Data) -> list[Path]:
    """The paths that no output may overwrite."""
    return [Path(os.fspath(x).rpartition("=")[2]) for x in data.given if not isinstance(x, Mapping)]
