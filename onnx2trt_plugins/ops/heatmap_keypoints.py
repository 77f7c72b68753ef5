from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.ops import _examples, _roi_base
from onnx2trt_plugins.ops.base import Example, Op

_MAX_GRID = 16384.0


@dataclass(frozen=True)
class HeatmapKeypoints(Op):
    """Resizes each heatmap to its box, bicubically, and finds the highest pixel.

    Inputs: heatmaps `[K,P,h,w]`, and boxes `[K,4]` as x1, y1, x2, y2.
    Outputs: keypoints `[K,P,3]` as x, y and 1, of the boxes' type, and their scores `[K,P]`.
    A box counts as at least 1 pixel a side and is searched on a grid of at most 16384. On a tie
    the first pixel in row-major order wins; NaN ranks with infinity.
    """

    finds_peaks = True

    pytorch_half_pixel: bool = False
    """Where a box is one pixel thick, take the heatmap's first cell and not its middle."""

    @classmethod
    def example(cls, rng: np.random.Generator) -> Example:
        return Example(cls(), [_examples.values(rng, 3, 2, 6, 6), _examples.boxes(rng, 3)])

    def body(self, b: Builder, *inputs: Tensor) -> Sequence[Tensor]:
        heatmaps, boxes = inputs
        wide_maps, wide_boxes = b.cast(heatmaps, np.float32), b.cast(boxes, np.float32)
        shape = b.Shape(heatmaps, end=2)
        points, scores = _roi_base.for_each_box(
            b,
            boxes,
            [b.Concat(shape, [3], axis=0), shape],
            lambda b, row: self._peaks(b, b.Gather(wide_maps, row), b.Gather(wide_boxes, row)),
        )
        return b.cast(points, b.dtype(boxes)), b.cast(scores, b.dtype(heatmaps))

    def on_padded_rows(
        self, b: Builder, inputs: Sequence[Tensor], axes: Mapping[int, int], count: Tensor
    ) -> Sequence[tuple[Tensor, int | None]] | None:
        return [(output, 0) for output in self.add(b, *inputs)] if axes == {0: 0, 1: 0} else None

    def _peaks(self, b: Builder, heatmaps: Tensor, box: Tensor) -> list[Tensor]:
        origin = b.Gather(box, [0, 1])
        extent = b.Sub(b.Gather(box, [2, 3]), origin)
        extent = b.Where(b.Greater(extent, 1.0), extent, 1.0)
        pixels = b.Min(b.Ceil(extent), _MAX_GRID)
        grid = b.Cast(pixels, to=np.int64)
        size = b.Concat(b.Shape(heatmaps, end=1), [1], b.Gather(grid, [1, 0]), axis=0)
        positions = "pytorch_half_pixel" if self.pytorch_half_pixel else "half_pixel"
        options = {"mode": "cubic", "coordinate_transformation_mode": positions}
        resized = b.Flatten(b.Resize(b.Unsqueeze(heatmaps, [1]), None, None, size, **options))
        best = b.ArgMax(b.Where(b.IsNaN(resized), np.inf, resized), axis=1)
        width = b.Gather(grid, 0)
        pixel = b.Cast(b.Concat(b.Mod(best, width), b.Div(best, width), axis=1), to=np.float32)
        point = b.Add(b.Mul(b.Add(pixel, 0.5), b.Div(extent, pixels)), origin)
        return [b.Pad(point, [0, 0, 0, 1], 1.0), b.GatherElements(resized, best, axis=1)]
