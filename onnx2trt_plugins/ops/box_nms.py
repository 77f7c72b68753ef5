from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.model.op_classes import INT32_MAX
from onnx2trt_plugins.ops import _examples
from onnx2trt_plugins.ops._functional import append, below_count, both, count_up, dim, shaped
from onnx2trt_plugins.ops.attributes import (
    Choice,
    Count,
    Enables,
    OverriddenBy,
    Range,
    ScoreThreshold,
    Structural,
    TuningOnly,
    require,
)
from onnx2trt_plugins.ops.base import Example, Paddable, Shapes
from onnx2trt_plugins.ops.ranking import TESTS, best, compare, nms_in_order, rank_key


@dataclass(frozen=True)
class BoxNms(Paddable):
    """ONNX's NonMaxSuppression, for any number of boxes. A NaN score ranks highest.

    Inputs: boxes `[N, B, 4]` and scores `[N, C, B]`, both fp32 or both fp16, then those that the
    `_input` attributes announce, in their order.
    Outputs: the indices `[K, 3]` as image, class and box, ordered by image, class and score; and K
    as a 0-D int32 size tensor.
    """

    center_point_box: bool = False
    """Boxes are `cx, cy, w, h`, and not two opposite corners."""
    max_per_class: Annotated[int, Range(0), Count()] = INT32_MAX
    """The most that is kept for one image and class."""
    iou_threshold: Annotated[float, Range(0, 1), OverriddenBy("iou_input")] = 0.5
    """A box is dropped when its IoU with a better, kept one is above this."""
    score_test: Annotated[str, Choice(*TESTS)] = "none"
    """How a score must compare with `score_threshold`: `gt`, as in ONNX, or `ge`; to pass NaN
    too, `not_le` or `not_lt`."""
    score_threshold: Annotated[
        float, Enables("score_test", "gt"), OverriddenBy("score_input"), ScoreThreshold()
    ] = 0.0
    """The threshold of `score_test`."""
    max_input: bool = False
    """Take an int64 that lowers `max_per_class`."""
    iou_input: bool = False
    """Take `iou_threshold` as an fp32 tensor."""
    score_input: bool = False
    """Take `score_threshold` as an fp32 tensor."""
    count_input: bool = False
    """Take the int32 number of valid boxes, for each image or one for all."""
    int32_indices: bool = False
    """Give int32 in place of int64."""
    class_column: Annotated[bool, Structural()] = True
    """Without it, the indices are `[K, 2]`: image and box."""
    padded: Annotated[bool, Structural()] = False
    """Give `N * C * min(max_per_class, B)` rows, unused ones 0, and K as a plain tensor."""
    typical_size: Annotated[int, TuningOnly()] = 0
    """The value of the size tensor that TensorRT tunes for; 0 for half its bound."""

    has_slots = reorders_rows = True

    def validate(self) -> None:
        require(self.score_test != "none" or not self.score_input, "score_input needs a score_test")

    @classmethod
    def example(cls, rng: np.random.Generator) -> Example:
        inputs = [_examples.boxes(rng, 1, 40), _examples.values(rng, 1, 2, 40)]
        return Example(cls(max_per_class=10), inputs)

    def score_inputs(self) -> Sequence[int]:
        return (1,)

    @property
    def score_cutoff(self) -> float | None:
        return None if self.score_test == "none" else self.score_threshold

    @property
    def iou_cutoff(self) -> float | None:
        return self.iou_threshold

    def size_bound(self, shapes: Shapes) -> int | None:
        if shapes[1] is None:
            return None
        images, classes, boxes = shapes[1]
        return images * classes * min(boxes, self.max_per_class)

    def body(self, b: Builder, *inputs: Tensor) -> Sequence[Tensor]:
        given = self._sort_inputs(b, inputs)
        boxes, scores = (b.cast(x, np.float32) for x in inputs[:2])
        limit, iou, threshold = (
            b.Reshape(given[name], [1]) if name in given else b.tensor([value])
            for name, value in (
                ("max", self.max_per_class),
                ("iou", self.iou_threshold),
                ("score", self.score_threshold),
            )
        )
        positions = count_up(b, dim(b, scores, 2))
        present = compare(b, self.score_test, scores, threshold)
        if self.count_input:
            present = both(b, present, b.Unsqueeze(below_count(b, positions, given["count"]), [1]))
        order = _order(b, scores)
        place = b.ScatterElements(order, order, b.Expand(positions, b.Shape(order)), axis=2)
        if self.max_input:
            limit = b.Clip(limit, 0, self.max_per_class)
        if self.iou_input:
            iou = b.Clip(iou, 0.0, 1.0)
        form = int(self.center_point_box)
        indices = nms_in_order(b, boxes, place, present, limit, iou, center_point_box=form)
        return self._outputs(b, indices, scores)

    def on_padded_rows(
        self, b: Builder, inputs: Sequence[Tensor], axes: Mapping[int, int], count: Tensor
    ) -> Sequence[tuple[Tensor, int | None]] | None:
        if axes != {0: 1, 1: 2}:
            return None
        if self.count_input:
            *inputs, own = inputs
            count = b.Min(own, count)
        return [(x, None) for x in replace(self, count_input=True).add(b, *inputs, count)]

    def _outputs(self, b: Builder, indices: Tensor, scores: Tensor) -> Sequence[Tensor]:
        count = dim(b, indices, 0)
        if self.padded:
            runs = b.Mul(dim(b, scores, 0), dim(b, scores, 1))
            slots = b.Mul(runs, b.Min(dim(b, scores, 2), [self.max_per_class]))
            indices = shaped(b, append(b, indices, b.Sub(slots, count), axis=0), slots, 3)
        if not self.class_column:
            indices = b.Gather(indices, [0, 2], axis=1)
        if self.int32_indices:
            indices = b.Cast(indices, to=np.int32)
        return indices, b.Cast(b.Squeeze(count, [0]), to=np.int32)

    def _sort_inputs(self, b: Builder, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        types = {"max": np.int64, "iou": np.float32, "score": np.float32, "count": np.int32}
        names = [name for name in types if getattr(self, f"{name}_input")]
        listed = ", ".join(["boxes", "scores", *names])
        require(len(inputs) == 2 + len(names), f"this BoxNms takes the inputs {listed}")
        require(
            {(b.dtype(x).name, b.rank(x)) for x in inputs[:2]}
            in ({("float32", 3)}, {("float16", 3)}),
            "the boxes and scores of BoxNms must have rank 3, and both be float32 or both float16",
        )
        given = dict(zip(names, inputs[2:], strict=True))
        for name, tensor in given.items():
            dtype = np.dtype(types[name])
            require(b.dtype(tensor) == dtype, f"the {name} input of BoxNms must be {dtype}")
        return given


def _order(b: Builder, scores: Tensor) -> Tensor:
    """Up to 1.30, ONNX Runtime's TopK ends the process when it gets no rows, so it gets one."""
    runs = b.Mul(dim(b, scores, 0), dim(b, scores, 1))
    key = shaped(b, rank_key(b, scores), runs, dim(b, scores, 2))
    order = best(b, append(b, key, b.Sub(1, b.Min(runs, 1)), axis=0))
    return b.Reshape(b.Slice(order, [0], runs), b.Shape(scores), allowzero=1)
