from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.ops import _examples
from onnx2trt_plugins.ops.attributes import Structural, TuningOnly
from onnx2trt_plugins.ops.base import Example, Paddable, Shapes
from onnx2trt_plugins.ops.padded_rows import fill_unused


@dataclass(frozen=True)
class OrderedNonZero(Paddable):
    """Indices of the non-zero elements, in row-major order. NaN counts; -0 does not.

    Input: a tensor of any rank and type; a scalar counts as shape `[1]`.
    Outputs: the indices, `[rank, K]`, and K as a 0-D int32 size tensor.
    """

    transposed: Annotated[bool, Structural()] = False
    """Give `[K, rank]`."""
    int32_indices: bool = False
    """Give int32 in place of int64."""
    padded: Annotated[bool, Structural()] = False
    """Give a slot for every element, unused ones 0, and the count as a plain tensor."""
    typical_size: Annotated[int, TuningOnly()] = 0
    """The value of the size tensor that TensorRT tunes for; 0 for half its bound."""

    exact = True

    @classmethod
    def example(cls, rng: np.random.Generator) -> Example:
        return Example(cls(), [(_examples.values(rng, 5, 7) - 0.5).clip(0)])

    def size_bound(self, shapes: Shapes) -> int | None:
        return None if shapes[0] is None else math.prod(shapes[0])

    def body(self, b: Builder, *inputs: Tensor) -> Sequence[Tensor]:
        (x,) = inputs
        mask = b.cast(x, np.bool_)
        if b.facts[x].rank == 0:
            mask = b.Unsqueeze(mask, [0])
        indices = b.NonZero(mask)
        count = b.Shape(indices, start=1)
        if self.padded:
            slots = b.Unsqueeze(b.Size(mask), [0])
            indices = b.Pad(indices, b.Concat([0], b.Sub(slots, count), axis=0), None, [1])
            indices = b.Reshape(indices, b.Concat([b.rank(mask)], slots, axis=0), allowzero=1)
        if self.transposed:
            indices = b.Transpose(indices, perm=[1, 0])
        if self.int32_indices:
            indices = b.Cast(indices, to=np.int32)
        return indices, b.Cast(b.Squeeze(count, [0]), to=np.int32)

    def on_padded_rows(
        self, b: Builder, inputs: Sequence[Tensor], axes: Mapping[int, int], count: Tensor
    ) -> Sequence[tuple[Tensor, int | None]] | None:
        return [(x, None) for x in self.add(b, fill_unused(b, inputs[0], axes[0], count))]
