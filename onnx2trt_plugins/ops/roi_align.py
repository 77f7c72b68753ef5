from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.ops import _examples, _roi_base
from onnx2trt_plugins.ops.attributes import Choice, Range, Structural, require
from onnx2trt_plugins.ops.base import Example, Op

MAX_LEVELS = 8
MAX_BINS = 4096
MAX_SAMPLING_RATIO = 1024
_FIRST_OPSET_WITHOUT_KERNEL = 22
"""ONNX Runtime cannot run RoiAlign from here on, so the body spells it out."""


@dataclass(frozen=True)
class PyramidRoiAlign(Op):
    """Chooses a map for each box by its area and pools the box there, as ONNX's RoiAlign does.

    Inputs: boxes `[K,4]` as x1, y1, x2, y2; one map `[N,C,H,W]` for each of `spatial_scales`;
    with `batched`, each box's image `[K]` as int32 or int64; with `counted`, the number of boxes
    in use as a one-element int32.
    Output: `[K,C,output_height,output_width]`, in box order and of the maps' type. Boxes that are
    not in use, not finite, smaller than every level or in no image give zeros. A bin near a
    pixel that is not finite may differ from ONNX Runtime, which gives NaN even for a weight of 0.
    """

    spatial_scales: tuple[float, ...]
    """From box coordinates to those of each map; at most 8."""
    output_height: Annotated[int, Range(1, MAX_BINS)]
    """Bins down each box."""
    output_width: Annotated[int, Range(1, MAX_BINS)]
    """Bins across each box."""
    sampling_ratio: Annotated[int, Range(0, MAX_SAMPLING_RATIO)] = 0
    """Samples along each side of a bin; 0 takes one for each pixel that the bin spans."""
    aligned: bool = False
    """ONNX's `half_pixel`: shift by half a pixel, and let boxes be smaller than one pixel."""
    mode: Annotated[str, Choice("avg", "max")] = "avg"
    """`avg`, or `max` for the largest weighted corner of any sample."""
    min_areas: tuple[float, ...] = ()
    """The least area of a box on each map, ascending. A single map may leave it out."""
    area_offset: float = 0.0
    """Added to a box's width and height for its area: 1 where the far corner is inside it."""
    batched: bool = False
    """Batch indices follow the maps; otherwise every box is in the first image."""
    counted: bool = False
    """The last input is the number of boxes in use."""
    shifted: bool = False
    """Without `aligned`, still shift by half a pixel, as mmdeploy does before opset 16."""
    channels_last: Annotated[str, Choice("none", "maps", "both"), Structural()] = "none"
    """With `maps`, the maps are `[N,H,W,C]`; with `both`, the output is `[K,h,w,C]` too."""

    fp16_outputs = True

    def validate(self) -> None:
        levels = len(self.spatial_scales)
        require(1 <= levels <= MAX_LEVELS, f"spatial_scales must have 1 to {MAX_LEVELS} values")
        require(all(map(math.isfinite, self.spatial_scales)), "spatial_scales must be finite")
        require(
            len(self.min_areas) == levels or (levels == 1 and not self.min_areas),
            "min_areas must have a value for each map",
        )
        require(list(self.min_areas) == sorted(self.min_areas), "min_areas must ascend")

    @classmethod
    def example(cls, rng: np.random.Generator) -> Example:
        op = cls(spatial_scales=(0.25,), output_height=3, output_width=3)
        return Example(op, [_examples.boxes(rng, 6), _examples.values(rng, 1, 4, 8, 8)])

    @property
    def takes_stage_count(self) -> bool:
        return self.counted

    def fp16_inputs(self) -> Sequence[int]:
        return range(1, 1 + len(self.spatial_scales))

    def body(self, b: Builder, *inputs: Tensor) -> Sequence[Tensor]:
        boxes = b.cast(inputs[0], np.float32)
        maps = inputs[1 : 1 + len(self.spatial_scales)]
        if self.channels_last != "none":
            maps = tuple(b.Transpose(map_, perm=[0, 3, 1, 2]) for map_ in maps)
        rows = b.Shape(boxes, end=1)
        images = b.cast(inputs[1 + len(maps)], np.int64) if self.batched else b.Expand(0, rows)
        checks = [b.Less(b.Abs(corner), np.inf) for corner in _roi_base.corners(b, boxes)]
        checks += [b.GreaterOrEqual(images, 0), b.Less(images, _roi_base.length(b, maps[0], 0))]
        if self.counted:
            checks.append(_roi_base.in_use(b, boxes, inputs[-1]))
        levels = b.Where(functools.reduce(b.And, checks), self._levels(b, boxes), -1)

        shape = self._shape(b, boxes, maps[0])
        pooled = b.Expand(0.0, shape)
        for level, (map_, scale) in enumerate(zip(maps, self.spatial_scales, strict=True)):
            chosen = b.Squeeze(b.NonZero(b.Equal(levels, level)), [0])
            wide = b.cast(map_, np.float32)
            part = self._pool(b, wide, b.Gather(boxes, chosen), b.Gather(images, chosen), scale)
            pooled = b.ScatterND(pooled, b.Unsqueeze(chosen, [1]), part)
        if (dtype := b.dtype(inputs[1])) != np.float32:  # `b.cast` would infer the whole body
            pooled = b.Cast(pooled, to=dtype)
        pooled = b.Reshape(pooled, shape, allowzero=1)
        return (b.Transpose(pooled, perm=[0, 2, 3, 1]) if self.channels_last == "both" else pooled,)

    def on_padded_rows(
        self, b: Builder, inputs: Sequence[Tensor], axes: Mapping[int, int], count: Tensor
    ) -> Sequence[tuple[Tensor, int | None]] | None:
        by_box = [0, len(inputs) - 1] if self.batched else [0]
        if self.counted or axes != dict.fromkeys(by_box, 0):
            return None
        return [(dataclasses.replace(self, counted=True).add(b, *inputs, count)[0], 0)]

    def _shape(self, b: Builder, boxes: Tensor, map_: Tensor) -> Tensor:
        bins = [self.output_height, self.output_width]
        return b.Concat(b.Shape(boxes, end=1), b.Shape(map_, start=1, end=2), bins, axis=0)

    def _levels(self, b: Builder, boxes: Tensor) -> Tensor:
        if not self.min_areas:
            return b.tensor(0)
        x1, y1, x2, y2 = _roi_base.corners(b, boxes)
        area = b.Mul(b.Add(b.Sub(x2, x1), self.area_offset), b.Add(b.Sub(y2, y1), self.area_offset))
        reached = b.GreaterOrEqual(b.Unsqueeze(area, [1]), self.min_areas)
        return b.Sub(b.ReduceSum(b.Cast(reached, to=np.int64), [1], keepdims=0), 1)

    def _pool(
        self, b: Builder, map_: Tensor, boxes: Tensor, images: Tensor, scale: float
    ) -> Tensor:
        if self.shifted and not self.aligned:
            boxes, scale = b.Sub(b.Mul(boxes, scale), 0.5), 1.0
        if b.opset < _FIRST_OPSET_WITHOUT_KERNEL:
            return b.RoiAlign(
                map_,
                boxes,
                images,
                coordinate_transformation_mode="half_pixel"
                if self.aligned
                else "output_half_pixel",
                mode=self.mode,
                output_height=self.output_height,
                output_width=self.output_width,
                sampling_ratio=self.sampling_ratio,
                spatial_scale=scale,
            )
        scaled = b.Sub(b.Mul(boxes, scale), 0.5 if self.aligned else 0.0)

        def step(b: Builder, row: Tensor) -> list[Tensor]:
            return [self._pool_one(b, b.Gather(map_, b.Gather(images, row)), b.Gather(scaled, row))]

        return _roi_base.for_each_box(b, boxes, [self._shape(b, boxes, map_)], step)[0]

    def _pool_one(self, b: Builder, image: Tensor, box: Tensor) -> Tensor:
        x1, y1, x2, y2 = _roi_base.corners(b, box)
        rows, down = self._taps(b, y1, y2, self.output_height, _roi_base.length(b, image, 1))
        columns, across = self._taps(b, x1, x2, self.output_width, _roi_base.length(b, image, 2))
        weights = b.Mul(b.Unsqueeze(down, [2, 3]), across)
        weighted = b.Mul(b.Gather(b.Gather(image, columns, axis=2), rows, axis=1), weights)
        if self.mode == "max":
            return b.ReduceMax(weighted, [2, 4], keepdims=0)
        return b.Mul(b.ReduceMean(weighted, [2, 4], keepdims=0), 4.0)

    def _taps(
        self, b: Builder, low: Tensor, high: Tensor, bins: int, size: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The pixels that each bin reads along one axis, two a sample, and their weights."""
        extent = b.Sub(high, low) if self.aligned else b.Max(b.Sub(high, low), 1.0)
        bin_size = b.Div(extent, float(bins))
        wanted = b.tensor(float(self.sampling_ratio)) if self.sampling_ratio else b.Ceil(bin_size)
        samples = b.Max(wanted, 1.0)
        starts = b.Add(low, b.Mul(np.arange(bins, dtype=np.float32)[:, None], bin_size))
        at = b.Add(
            starts, b.Div(b.Mul(b.Add(_roi_base.counting(b, samples), 0.5), bin_size), samples)
        )
        end = b.Cast(size, to=np.float32)
        inside = b.And(b.GreaterOrEqual(at, -1.0), b.LessOrEqual(at, end))
        share = b.Cast(b.And(inside, b.Greater(wanted, 0.0)), to=np.float32)
        at = b.Clip(at, 0.0, b.Sub(end, 1.0))
        before = b.Floor(at)
        after, fraction = b.Min(b.Add(before, 1.0), b.Sub(end, 1.0)), b.Sub(at, before)
        weights = b.Mul(b.Sub(1.0, fraction), share), b.Mul(fraction, share)
        return b.Cast(b.Concat(before, after, axis=1), to=np.int64), b.Concat(*weights, axis=1)
