from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.ops import _examples
from onnx2trt_plugins.ops._functional import dim, shaped
from onnx2trt_plugins.ops.attributes import Choice, Length, Range, Structural, require
from onnx2trt_plugins.ops.base import Example, Op

MAX_LEVELS = 8
MAX_POINTS = 1024
MAX_SIDE = 1 << 22
_FAR = 4.0
"""A location this far from 0 touches no cell of any level."""
_NO_INDEX = 2.0**62
_FIRST_OPSET_WITH_LINEAR = 20
"""GridSample's mode `bilinear` is called `linear` from here on."""


@dataclass(frozen=True)
class DeformableAttention(Op):
    """Multi-scale deformable attention: bilinear samples of every level, weighted and summed.

    Inputs: values `[N,S,heads,D]`, the cells of all levels one after another, row by row;
    locations `[N,Q,heads,P,2]` as x, y from 0 to 1, where `P` is the sum of `points`; weights
    `[N,Q,heads,P]`; with `reference`, the references `[N or 1,Q,levels or 1,2 or 4]`; without
    `level_sizes`, those as an int32 or int64 `[levels,2]`. Each is fp32 or fp16 by itself.
    Output: `[N,Q,heads,D]`, of the values' type. Coordinates and sums are fp32. Sampling is
    GridSample's with `align_corners=0` and zeros outside. As in ONNX Runtime, a coordinate that is
    NaN, or 2^62 cells or more away, counts as 0.
    """

    points: Annotated[tuple[int, ...], Range(1, MAX_POINTS), Structural()]
    """How many points a head samples on each level; at most 8 levels."""
    level_sizes: Annotated[tuple[int, ...], Range(1, MAX_SIDE), Structural()] = ()
    """The height and width of each level. Left out, they are the last input."""
    softmax: bool = False
    """The weights are logits: take their softmax over `P` first."""
    reference: Annotated[str, Choice("none", "point", "box"), Structural()] = "none"
    """With `point` or `box`, the locations are offsets from the reference's x, y: in cells of the
    level for a point, in the box's width and height for a box."""
    offset_scales: tuple[float, ...] = ()
    """With `reference`, a factor for the offsets on each level; 1 if left out."""
    heads: Annotated[tuple[int, ...], Length(0, 2), Range(0), Structural()] = ()
    """The start and end of the heads to read, where the values hold those of several layers."""

    fp16_outputs = True

    def validate(self) -> None:
        levels = len(self.points)
        require(1 <= levels <= MAX_LEVELS, f"points must have 1 to {MAX_LEVELS} values")
        require(
            len(self.level_sizes) in (0, 2 * levels),
            "level_sizes must have a height and a width for each level",
        )
        require(
            len(self.offset_scales) in (0, levels), "offset_scales must have a value for each level"
        )
        require(all(map(math.isfinite, self.offset_scales)), "offset_scales must be finite")
        require(self.reference != "none" or not self.offset_scales, "offset_scales needs reference")
        require(not self.heads or self.heads[0] < self.heads[1], "heads must end after its start")

    @classmethod
    def example(cls, rng: np.random.Generator) -> Example:
        op = cls(points=(2, 3), level_sizes=(4, 5, 2, 3))
        shapes = (1, 26, 2, 8), (1, 6, 2, 5, 2), (1, 6, 2, 5)
        return Example(op, [_examples.values(rng, *shape) for shape in shapes])

    def fp16_inputs(self) -> Sequence[int]:
        """A location in fp16 can be off by a tenth of a cell; an offset is small enough."""
        return (0, 2) if self.reference == "none" else (0, 1, 2)

    def body(self, b: Builder, *inputs: Tensor) -> Sequence[Tensor]:
        own = b.Slice(inputs[0], self.heads[:1], self.heads[1:], [2]) if self.heads else inputs[0]
        values, locations, weights = (b.cast(x, np.float32) for x in (own, *inputs[1:3]))
        if self.softmax:
            weights = b.Softmax(weights, axis=3)
        given = b.tensor(self.level_sizes) if self.level_sizes else b.cast(inputs[-1], np.int64)
        sizes = b.Reshape(given, [-1, 2])
        images, heads, width = (dim(b, values, axis) for axis in (0, 2, 3))
        queries, maps = dim(b, weights, 1), b.Mul(images, heads)
        by_head = b.Transpose(values, perm=[0, 2, 3, 1])
        mode = "bilinear" if b.opset < _FIRST_OPSET_WITH_LINEAR else "linear"

        sums, start = [], b.tensor([0])
        spans = itertools.pairwise(itertools.accumulate(self.points, initial=0))
        for level, (first, last) in enumerate(spans):
            size = b.Gather(sizes, level)
            end = b.Add(start, b.Mul(b.Gather(size, [0]), b.Gather(size, [1])))
            cells = shaped(b, b.Slice(by_head, start, end, [3]), maps, width, size)
            at = b.Slice(locations, [first], [last], [3])
            if self.reference != "none":
                at = self._locate(b, at, b.cast(inputs[3], np.float32), level, size)
            in_cells = b.Mul(at, b.Cast(b.Gather(size, [1, 0]), to=np.float32))
            at = b.Where(b.Less(b.Abs(in_cells), _NO_INDEX), b.Clip(at, -_FAR, _FAR), 0.0)
            grid = b.Transpose(b.Sub(b.Mul(at, 2.0), 1.0), perm=[0, 2, 1, 3, 4])
            samples = b.GridSample(
                cells, shaped(b, grid, maps, queries, last - first, 2), mode=mode
            )
            shares = b.Transpose(b.Slice(weights, [first], [last], [3]), perm=[0, 2, 1, 3])
            weighted = b.Mul(samples, shaped(b, shares, maps, 1, queries, last - first))
            sums.append(b.ReduceSum(weighted, [3], keepdims=0))
            start = end
        total = shaped(b, functools.reduce(b.Add, sums), images, heads, width, queries)
        return (b.cast(b.Transpose(total, perm=[0, 3, 1, 2]), b.dtype(inputs[0])),)

    def _locate(
        self, b: Builder, offsets: Tensor, references: Tensor, level: int, size: Tensor
    ) -> Tensor:
        own = b.Min([level], b.Sub(dim(b, references, 2), 1))
        reference = b.Unsqueeze(b.Gather(references, own, axis=2), [3])
        if self.offset_scales:
            offsets = b.Mul(offsets, self.offset_scales[level])
        if self.reference == "box":
            offsets = b.Mul(offsets, b.Slice(reference, [2], [4], [4]))
        else:
            offsets = b.Div(offsets, b.Cast(b.Gather(size, [1, 0]), to=np.float32))
        return b.Add(b.Slice(reference, [0], [2], [4]), offsets)
