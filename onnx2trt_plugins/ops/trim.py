from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.ops.base import Op


@dataclass(frozen=True)
class TrimRows(Op):
    """Cuts fixed-size tensors down to their valid rows, with one size tensor for all.

    Inputs: a one-element int32 count, then tensors of any type with equal numbers of rows.
    Outputs: the first `count` rows of each, then the count, clamped to the number of rows, as a
    0-D int32 size tensor.
    """

    axes: tuple[int, ...]
    """The axis of the rows in each tensor."""
    typical_size: int = 0
    """The value of the size tensor that TensorRT tunes for; 0 for half its bound."""

    def body(self, b: Builder, *inputs: Tensor) -> Sequence[Tensor]:
        count, *tensors = inputs
        rows = b.Gather(b.Shape(tensors[0]), [self.axes[0]])
        end = b.Min(b.Max(b.Cast(b.Reshape(count, [1]), to=np.int64), 0), rows)
        trimmed = [b.Slice(x, [0], end, [axis]) for x, axis in zip(tensors, self.axes, strict=True)]
        return (*trimmed, b.Cast(b.Squeeze(end, [0]), to=np.int32))


def trim(b: Builder, count: Tensor, *tensors: Tensor, axes: Sequence[int] = ()) -> list[Tensor]:
    """The first `count` rows of each tensor, along axis 0 unless `axes` says otherwise."""
    return TrimRows(tuple(axes) or (0,) * len(tensors)).add(b, count, *tensors)[:-1]
