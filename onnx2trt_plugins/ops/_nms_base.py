"""What RegionProposals and BoxDetections share: selection level by level, then NMS."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.ops._decode_base import FAR_CORNER, Decoding
from onnx2trt_plugins.ops._functional import append, count_up, dim, shaped, take, take_boxes
from onnx2trt_plugins.ops.attributes import (
    Choice,
    DependsOn,
    Enables,
    Range,
    ScoreThreshold,
    require,
)
from onnx2trt_plugins.ops.base import OwnLimit
from onnx2trt_plugins.ops.ranking import ABSENT, TESTS, best, compare, nms_in_order, rank_key

MAX_LEVELS = 8


@dataclass(frozen=True)
class Candidates:
    """A list of M boxes for each image, in the order that breaks ties."""

    boxes: Tensor
    scores: Tensor
    groups: Tensor
    """int64, from 0 and below `group_count`."""
    group_count: Tensor
    passed: Tensor | None
    """Which ones passed every filter; None for all."""


@dataclass(frozen=True)
class Suppression(Decoding):
    """A decoding op that ends in NMS."""

    levels: Annotated[int, Range(1, MAX_LEVELS)] = 1
    """The number of feature maps, up to 8."""
    activation: Annotated[str, Choice("none", "sigmoid", "softmax")] = "none"
    """Applied to the input scores: `sigmoid`, or in BoxDetections with rows also `softmax`."""
    score_test: Annotated[str, Choice(*TESTS)] = "none"
    """How a score must compare with `score_threshold`: `ge` or `gt`, or to pass NaN too,
    `not_lt` or `not_le`."""
    score_threshold: Annotated[float, Enables("score_test", "gt"), ScoreThreshold()] = 0.0
    """The threshold of `score_test`."""
    pre_n: Annotated[int, Range(0), DependsOn("level_pre_n")] = 0
    """Keep only this many of each level's best; 0 keeps all."""
    level_pre_n: Annotated[tuple[int, ...], Range(0), DependsOn("pre_n")] = ()
    """For each level, a count that lowers `pre_n`, or 0. A `pre_n` of 0 still keeps all."""
    merged_n: Annotated[int, Range(0)] = 0
    """Then keep only this many of the best of all levels; 0 keeps all."""
    iou_threshold: Annotated[float, Range(0, 1)] = 0.5
    """A box is dropped when its IoU with a better, kept one is above this."""
    nms_groups: Annotated[str, Choice("none", "offsets", "separate", "ordered_offsets")] = "offsets"
    """How levels (RegionProposals) or classes (BoxDetections) are kept apart: `separate` runs an
    NMS for each, `offsets` moves each group's boxes by its number times a step, `none` does not.
    With `separate` and `ordered_offsets`, equal scores go group by group."""
    group_step: Annotated[float, DependsOn("nms_groups")] = 0.0
    """The step of `offsets`; 0 means the largest coordinate of the candidates, plus 1."""
    max_per_group: Annotated[int, Range(0)] = 0
    """The most that one NMS keeps; 0 for no limit."""
    nms_plus_one: bool = False
    """NMS sees widths of `x2 - x1 + 1`."""

    has_slots = reorders_rows = True
    ranked_outputs = ("boxes", "scores")

    def validate(self) -> None:
        super().validate()
        require(
            len(self.level_pre_n) in (0, self.levels),
            f"level_pre_n must hold {self.levels} values",
        )

    @property
    def level_count(self) -> int:
        return self.levels

    @property
    def score_cutoff(self) -> float | None:
        return None if self.score_test == "none" else self.score_threshold

    @property
    def iou_cutoff(self) -> float | None:
        return self.iou_threshold

    @property
    def takes_logits(self) -> bool:
        return self.activation != "none"

    @property
    def shortlists_rows(self) -> bool:
        """Whether each that `pre_n` and `merged_n` count can give several results."""
        return False

    @property
    def ties_go_by_group(self) -> bool:
        """With `separate`; else equal scores keep the order of their candidates."""
        return True

    def row_limit(self) -> OwnLimit | None:
        limits = {"max_per_group": 0 if self.nms_groups == "separate" else self.max_per_group}
        if not self.shortlists_rows:
            limits["pre_n"] = sum(level_counts(self.pre_n, self.level_pre_n, self.levels))
            limits["merged_n"] = self.merged_n
        found = [OwnLimit(name, rows) for name, rows in limits.items() if rows]
        return min(found, key=lambda limit: limit.rows, default=None)

    def high_enough(self, b: Builder, scores: Tensor) -> Tensor | None:
        return compare(b, self.score_test, scores, self.score_threshold)

    def shortlist(self, b: Builder, key: Tensor, sizes: Tensor) -> Tensor:
        """The indices that `pre_n` and `merged_n` leave of `[N, sum(sizes)]` keys."""
        if self.pre_n:
            starts = b.CumSum(sizes, 0, exclusive=1)
            parts = b.many("Split", self.levels, key, sizes, axis=1)
            counts = level_counts(self.pre_n, self.level_pre_n, self.levels)
            pairs = enumerate(zip(parts, counts, strict=True))
            chosen = [b.Add(best(b, *pair), b.Gather(starts, i)) for i, pair in pairs]
            index = b.Concat(*chosen, axis=1)
        else:
            index = b.Expand(count_up(b, dim(b, key, 1)), b.Shape(key))
        if self.merged_n:
            index = take(b, index, best(b, take(b, key, index), self.merged_n))
        return index

    def suppress(
        self, b: Builder, items: Candidates, slots: int, carried: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Boxes, scores and `carried` values of the best `slots` that NMS keeps, and a count."""
        images = dim(b, items.scores, 0)
        # One more candidate, absent and all zero, fills every unused slot.
        spare = dim(b, items.scores, 1)
        key = append(b, rank_key(b, items.scores, items.passed), 1, ABSENT)
        order = self._order(b, key, items)
        order = b.Where(b.Greater(take(b, key, order), ABSENT), order, spare)
        table = b.Unsqueeze(order, [1])
        if self.nms_groups == "separate":
            table = _by_group(b, order, items, spare)
        kept = self._keep(b, append(b, self._seen_by_nms(b, items), 1), table, spare, slots)
        kept = append(b, kept, slots, b.Squeeze(spare, [0]))
        if self.nms_groups == "separate" and not self.ties_go_by_group:
            kept = take(b, kept, best(b, kept, largest=False))
        chosen = take(b, kept, best(b, take(b, key, kept), slots))
        count = b.ReduceSum(b.Cast(b.Less(chosen, spare), to=np.int32), [1], keepdims=0)
        boxes = take_boxes(b, append(b, items.boxes, 1), chosen)
        values = [take(b, append(b, x, 1), chosen) for x in (items.scores, *carried)]
        return [
            shaped(b, boxes, images, slots, 4),
            *(shaped(b, x, images, slots) for x in values),
            shaped(b, count, images),
        ]

    def _order(self, b: Builder, key: Tensor, items: Candidates) -> Tensor:
        if self.nms_groups != "ordered_offsets":
            return best(b, key)
        grouped = best(b, append(b, items.groups, 1), largest=False)
        return take(b, grouped, best(b, take(b, key, grouped)))

    def _seen_by_nms(self, b: Builder, items: Candidates) -> Tensor:
        boxes = items.boxes
        if self.nms_groups.endswith("offsets"):
            step = self.group_step or b.Add(_largest_coordinate(b, items), 1.0)
            boxes = b.Add(boxes, b.Mul(b.Unsqueeze(b.Cast(items.groups, to=np.float32), [2]), step))
        return b.Add(boxes, FAR_CORNER) if self.nms_plus_one else boxes

    def _keep(self, b: Builder, boxes: Tensor, table: Tensor, spare: Tensor, slots: int) -> Tensor:
        """An NMS over each row of an `[N, G, L]` table; gives it flat, the dropped as spare."""
        images, groups, length = (dim(b, table, axis) for axis in range(3))
        runs, flat = b.Mul(images, groups), b.Mul(groups, length)
        boxes = shaped(b, take_boxes(b, boxes, shaped(b, table, images, flat)), runs, length, 4)
        table = shaped(b, table, runs, 1, length)
        limit = [min(self.max_per_group or slots, slots)]
        present = b.Less(table, spare)
        kept = nms_in_order(b, boxes, count_up(b, length), present, limit, [self.iou_threshold])
        marks = b.Expand(1, dim(b, kept, 0))
        is_kept = b.Cast(b.ScatterND(b.Expand(0, b.Shape(table)), kept, marks), to=np.bool_)
        return shaped(b, b.Where(is_kept, table, spare), images, flat)


def level_counts(pre_n: int, level_pre_n: Sequence[int], levels: int) -> list[int]:
    """How many of its best each level keeps; 0 for all."""
    return [min(own or pre_n, pre_n) for own in level_pre_n or [0] * levels]


def _largest_coordinate(b: Builder, items: Candidates) -> Tensor:
    counted = b.Not(b.IsNaN(items.boxes))
    if items.passed is not None:
        counted = b.And(counted, b.Unsqueeze(items.passed, [2]))
    return b.ReduceMax(append(b, b.Where(counted, items.boxes, -np.inf), 1, -np.inf), [1, 2])


def _by_group(b: Builder, order: Tensor, items: Candidates, spare: Tensor) -> Tensor:
    """Deals an ordered list out into `[N, G, L]`, a row for each group, filled up with spare."""
    groups = b.Where(
        b.Less(order, spare), take(b, append(b, items.groups, 1), order), items.group_count
    )
    grouped = take(b, order, best(b, groups, largest=False))
    zeros = b.Expand(0, b.Concat(dim(b, order, 0), b.Add(items.group_count, 1), axis=0))
    counts = b.ScatterElements(zeros, groups, b.Expand(1, b.Shape(groups)), axis=1, reduction="add")
    counts = b.Unsqueeze(b.Slice(counts, [0], items.group_count, [1]), [2])
    longest = b.ReduceMax(b.Concat(b.Reshape(counts, [-1]), [1], axis=0))
    place = count_up(b, longest)
    # Absent candidates sort last, and there is always one.
    source = b.Where(b.Less(place, counts), b.Add(b.CumSum(counts, 1, exclusive=1), place), spare)
    flat = shaped(b, source, dim(b, order, 0), b.Mul(items.group_count, longest))
    return b.Reshape(take(b, grouped, flat), b.Shape(source), allowzero=1)
