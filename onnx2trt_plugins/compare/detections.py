"""Comparing a group of detection outputs as two sets."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from onnx2trt_plugins.compare.criteria import Criteria, Tolerance
from onnx2trt_plugins.compare.dense import compare_dense
from onnx2trt_plugins.compare.find_detections import ColumnRef, Layout, Outputs
from onnx2trt_plugins.compare.matching import Detections, Matcher, iou
from onnx2trt_plugins.compare.results import Box, Check, Fate
from onnx2trt_plugins.compare.tensors import compare_tensors, histogram, is_exact

_MAX_MATCHED_KEPT = 300  # an image's matched boxes are kept only to be drawn
_MAX_DENSE = 2**24  # larger tables are masks, which have a measure of their own
_CONFIDENT = 0.3  # a query with such a score is a detection; the others are never shown
_RESCORED = 3  # tolerances by which its scores may be off, as one of the share that may differ
_POSITION_SHARE = 0.25  # all of fp16's rtol would let a box at x = 1000 move by 10 pixels
_FEW = 2  # boxes; near-ties may change so many, though they be all
_MAX_WORK = 2_000_000  # pairs of an image's unpaired boxes to look at; the rest are only counted


class Rows:
    """One side's outputs as tables with one row a detection, over the whole batch."""

    def __init__(self, outputs: Outputs, layout: Layout, softmax: bool) -> None:
        *batch, self.slots, width = outputs[layout.boxes.output].shape
        self.corners_alone = width == 4 and not layout.centred
        rows = self.slots * int(np.prod(batch))
        self.tables = {
            name: outputs[name].reshape(rows, *outputs[name].shape[len(batch) + 1 :])
            for name in layout.outputs
        }
        name, start = layout.boxes
        corners = self.tables[name][:, start : start + 4].astype(np.float64)
        scores, labels = self._column(layout.scores, rows), self._column(layout.labels, rows)
        if layout.centred:
            centres, halves = corners[:, :2], corners[:, 2:] / 2
            with np.errstate(invalid="ignore"):
                corners = np.hstack([centres - halves, centres + halves])
        if layout.classes:
            name, start = layout.classes
            table = self.tables[name][:, start:].astype(np.float64)
            self.chances = table if start else _chances(table, softmax)
            scores = self.chances[:, : -1 if softmax else None].max(axis=1)
        self.all = Detections(np.arange(rows), corners, scores, labels)
        self.used = corners.any(axis=1) | (scores > 0)  # the others pad a fixed-size output
        self.image = self.all.rows // max(self.slots, 1)
        if layout.image and not batch:
            self.image = np.nan_to_num(self._column(layout.image, rows)).astype(np.int64)
        if layout.counts:
            self.image = np.repeat(np.arange(outputs[layout.counts].size), outputs[layout.counts])

    @property
    def not_finite(self) -> int:
        finite = np.isfinite(self.all.corners).all(axis=1) & np.isfinite(self.all.scores)
        return int(np.count_nonzero(~finite))

    def _column(self, column: ColumnRef | None, rows: int) -> np.ndarray:
        if column is None or not rows:
            return np.zeros(rows)
        return self.tables[column.output].reshape(rows, -1)[:, column.start].astype(np.float64)

    def of_image(self, image: int) -> Detections:
        return self.all[self.used & (self.image == image)]


class SetComparison:
    """The pairs between two sides' detections, and the verdict on each output of the group."""

    def __init__(self, layout: Layout, a: Outputs, b: Outputs, criteria: Criteria) -> None:
        self._layout, self._criteria = layout, criteria
        classes, scored = layout.classes, layout.scores or layout.classes
        softmax = bool(classes and not classes.start and ends_with_background(a[classes.output]))
        self._a, self._b = Rows(a, layout, softmax), Rows(b, layout, softmax)
        self._scored = scored.output if scored else None
        self._matcher = Matcher(
            criteria.least_iou,
            criteria.tolerance(layout.boxes.output),
            criteria.tolerance(self._scored) if self._scored else None,
            criteria.score_thresholds,
            criteria.iou_thresholds,
            _POSITION_SHARE if criteria.goes_by_scale(layout.boxes.output) else 1,
        )
        self._boxes: list[Box] = []
        self._unmatched = {"A": 0, "B": 0}
        self._lost: list[Box] = []
        """Confident detections that the other side lacks."""
        self._flipped = self._rescored_boxes = 0
        pairs = [np.zeros((2, 0), np.int64)]
        for image in np.union1d(self._a.image[self._a.used], self._b.image[self._b.used]):
            pairs.append(self._match_image(int(image)))
        self._rows_a, self._rows_b = np.concatenate(pairs, axis=1)

    def checks(self) -> Iterator[Check]:
        """The boxes' output comes twice: as a set, then for its other columns."""
        yield self._set_check()
        for name in self._layout.outputs:
            yield self._paired_check(name)

    def is_count(self, a: np.ndarray, b: np.ndarray) -> bool:
        """Whether an output just counts each side's detections, image by image."""

        def counts(side: Rows, values: np.ndarray) -> bool:
            images = side.image[side.used] if values.size > 1 else np.zeros(side.used.sum(), int)
            return np.array_equal(
                np.bincount(images.clip(0), minlength=values.size), values.ravel()
            )

        alike = a.dtype.kind in "iuf" and is_exact(a) == is_exact(b) and a.shape == b.shape
        return alike and counts(self._a, a) and counts(self._b, b)

    def _match_image(self, image: int) -> np.ndarray:
        a, b = self._a.of_image(image), self._b.of_image(image)
        partner = self._matcher.pair(a, b)
        paired_a, paired_b = np.flatnonzero(partner >= 0), partner[partner >= 0]
        left_a, left_b = a[partner < 0], b[np.setdiff1d(np.arange(len(b)), paired_b)]
        best = np.argsort(-a.scores[paired_a], kind="stable")[:_MAX_MATCHED_KEPT]
        for i, j in zip(paired_a[best], paired_b[best], strict=True):
            self._record("A", image, a[i : i + 1], "matched")
            self._record("B", image, b[j : j + 1], "matched")
        self._judge("A", image, left_a, a, b, left_b)
        self._judge("B", image, left_b, b, a, left_a)
        return np.stack([a.rows[paired_a], b.rows[paired_b]])

    def _judge(
        self, side: Literal["A", "B"], image: int, left: Detections, *context: Detections
    ) -> None:
        self._unmatched[side] += len(left)
        for i in range(min(len(left), 1 + _MAX_WORK // max(map(len, (left, *context))))):
            excused, reason = self._matcher.judge(left[i : i + 1], *context)
            self._unmatched[side] -= excused
            self._record(
                side, image, left[i : i + 1], "excused" if excused else "unmatched", reason
            )
            if excused:
                continue
            self._rescored_boxes += self._matcher.is_rescored(left[i : i + 1], context[-1])
            if left.scores[i] >= _CONFIDENT:
                self._flipped += 1
                if self._is_lost(left[i : i + 1], *context):
                    self._lost.append(self._boxes[-1])
            elif not self._scored:  # it may be confident, which only a run without ties shows
                self._flipped += 1
                if self._criteria.flips == "none":
                    self._lost.append(self._boxes[-1])

    def _record(
        self, side: Literal["A", "B"], image: int, one: Detections, fate: Fate, reason: str = ""
    ) -> None:
        row = int(one.rows[0]) % (self._a if side == "A" else self._b).slots
        score = float(one.scores[0]) if self._scored else None
        label = int(np.nan_to_num(one.labels[0], nan=-1)) if self._layout.labels else None
        corners = tuple(one.corners[0].tolist())
        alone = self._a.corners_alone
        self._boxes.append(Box(side, image, row, corners, score, label, fate, reason, alone))

    def _set_check(self) -> Check:
        a, b = self._a.all[self._rows_a], self._b.all[self._rows_b]
        counts = int(self._a.used.sum()), int(self._b.used.sum())
        unmatched = [box for box in self._boxes if box.fate == "unmatched"]
        first = next(iter(self._lost + unmatched), "")
        worst = max(self._unmatched.values())
        allowed = share = self._criteria.may_differ(max(counts))
        overflowed = self._a.not_finite != self._b.not_finite
        if self._criteria.max_unmatched is None and (self._too_many_lost() or overflowed):
            allowed = 0
        drifted = self._rescored_boxes > 2 * share or worst > max(_FEW, max(counts) / 2)
        message = f"{len(a)} matched of {counts[0]} in A and {counts[1]} in B"
        if excused := sum(box.fate == "excused" for box in self._boxes):
            message += f", {excused} excused at a cut-off"
        if worst:
            message += f", {sum(self._unmatched.values())} unmatched"
            message += f" ({allowed} a side may be)" * bool(allowed) + f"; {first}"
        elif len(a):
            equal = (a.corners == b.corners).all(axis=1)
            lowest = np.where(equal, 1, iou(a.corners, b.corners)).min()
            message += f"; lowest IoU {lowest:.4f} (at least {self._criteria.least_iou:g})"
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(np.abs(a.corners - b.corners)).ravel()
        return Check(
            self._layout.boxes.output,
            "set",
            worst <= allowed,
            message if any(counts) else "no detections on either side",
            int(np.isfinite(a.corners).all(axis=1).sum()),
            float(errors.max(initial=0)),
            tuple(histogram(errors).tolist()),
            tuple(self._boxes),
            load=max(worst / (allowed + 0.5), self._score_load(a.scores, b.scores)),
            flipped=self._flipped if self._criteria.max_unmatched is None else 0,
            only_choices=not (overflowed or drifted),
        )

    def _describes_the_box(self, name: str) -> bool:
        """A query's classes and a box's angle do. Masks and keypoints have near-ties too."""
        rotated = self._layout.centred and name == self._layout.boxes.output
        return bool(self._layout.classes) or (rotated and self._criteria.every_confident_box_counts)

    def _too_many_lost(self) -> bool:
        """Of a fixed number of rows most are idle, and must not raise the allowance."""
        if self._layout.classes or self._criteria.every_confident_box_counts:
            return bool(self._lost)
        lost = max(sum(box.side == side for box in self._lost) for side in "AB")
        confident = max(np.count_nonzero(x.all.scores >= _CONFIDENT) for x in (self._a, self._b))
        return lost > self._criteria.may_differ(int(confident))

    def _is_lost(
        self, one: Detections, own: Detections, other: Detections, unpaired: Detections
    ) -> bool:
        """Whether rounding does not explain that a confident box has no partner."""
        lenient = replace(self._matcher, score_tolerance=self._rescored())
        if self._layout.classes:
            return not lenient.agree(one, unpaired).any()
        if not self._criteria.every_confident_box_counts:
            return not self._matcher.has_rival(one, other)
        if self._criteria.flips == "none":
            return True
        suppressed = self._matcher.was_suppressed(one, own, other, unpaired)
        return not suppressed and not lenient.agree(one, unpaired).any()

    def _rescored(self) -> Tolerance:
        return Tolerance(*(_RESCORED * x for x in self._criteria.tolerance(self._scored or "")))

    def _score_load(self, a: np.ndarray, b: np.ndarray) -> float:
        if self._matcher.score_tolerance is None or not len(a):
            return 0.0
        with np.errstate(all="ignore"):
            loads = abs(a - b) / self._matcher.score_tolerance.allowed(a)
        return float(np.nan_to_num(loads).mean())

    def _paired_check(self, name: str) -> Check:
        """Compare what else an output says about each pair: its score, mask or keypoints."""
        a, b = _take(self._a.tables[name], self._rows_a), _take(self._b.tables[name], self._rows_b)
        if name == self._layout.boxes.output:
            corners = self._layout.boxes.start + np.arange(4)
            a, b = np.delete(a, corners, axis=1), np.delete(b, corners, axis=1)
        if self._layout.classes and name == self._scored and self._criteria.goes_by_scale(name):
            # Most logits are far below 0, where a large error changes no score.
            a, b = self._a.chances[self._rows_a], self._b.chances[self._rows_b]
        tolerance = self._criteria.tolerance(name)
        check = compare_tensors(name, a, b, tolerance)
        if not check and not is_exact(a) and a.size <= _MAX_DENSE and not self._layout.classes:
            check = compare_dense(name, a, b, self._criteria) or check
        if not check and check.compared:
            rows = [i for i in range(len(a)) if not self._row_agrees(a[i], b[i], tolerance)]
            allowed = self._criteria.may_differ(len(a))
            if self._criteria.max_unmatched is None and not self._may_differ(name, rows, a, b):
                allowed = 0
            passed = len(rows) <= allowed
            message = f"{len(rows)} of {len(a)} differ"
            message += "" if passed else f"; values: {check.message}"
            check = replace(check, passed=passed, message=message, load=len(rows) / (allowed + 0.5))
            if name not in (self._scored, self._layout.boxes.output):  # a keypoint may have jumped
                check = replace(check, only_choices=len(rows) <= max(_FEW, len(a) / 2))
        return replace(check, message=f"matched detections: {check.message}")

    def _may_differ(self, name: str, rows: list[int], a: np.ndarray, b: np.ndarray) -> bool:
        """Not by overflow, and not in what describes a confident box."""
        if is_exact(a):
            return True
        if any(np.any(np.isfinite(a[i]) != np.isfinite(b[i])) for i in rows):
            return False
        if not self._describes_the_box(name):
            return True
        found = [i for i in rows if self._a.all.scores[self._rows_a[i]] >= _CONFIDENT]
        return bool(self._rescored().close(a[found], b[found]).all())

    def _row_agrees(self, a: np.ndarray, b: np.ndarray, tolerance: Tolerance) -> bool:
        if compare_tensors("", np.asarray(a), np.asarray(b), tolerance):
            return True
        # A pasted mask jumps by a pixel when its box crosses a whole number.
        is_mask = a.ndim >= 2 and min(a.shape[-2:]) > 4 and a.min() >= 0 and a.max() <= 1
        if not is_mask or not b.min() >= 0:
            return False
        shared, union = np.minimum(a, b).sum(dtype=float), np.maximum(a, b).sum(dtype=float)
        return bool(shared >= self._criteria.defaults.mask_iou * union)


def ends_with_background(logits: np.ndarray) -> bool:
    """DETR's last class is "no object". Its successors have none, and use a sigmoid."""
    last = logits.shape[-1] - 1
    wins = (logits.argmax(axis=-1) == last) & (logits[..., last] > 0)
    return last > 0 and bool(wins.mean() > 0.5)


def _chances(logits: np.ndarray, softmax: bool) -> np.ndarray:
    """Written so that an infinite logit gives NaN, and cannot pass for certainty."""
    with np.errstate(all="ignore"):
        if softmax:
            return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        return np.exp(logits - np.logaddexp(logits, 0))


def _take(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    in_order = np.array_equal(rows, np.arange(len(rows)))
    return table[: len(rows)] if in_order else table[rows]  # a view saves copying the masks
