"""Pairing one image's detections on two sides, and excusing those at a cut-off."""

from dataclasses import dataclass

import numpy as np

from onnx2trt_plugins.compare.criteria import Tolerance

_RELATED_IOU = 0.3  # over this, two unpaired boxes with one score and label are one box that moved
_MOST_CROWDED = 500  # of the best boxes, whose overlaps show the threshold of an unknown NMS
_MOST_SEARCHED = 20_000  # more rows than this are a dense map, whose order is fixed


@dataclass(frozen=True)
class Detections:
    """One side's detections in one image. Missing scores and labels are zeros."""

    rows: np.ndarray
    corners: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: np.ndarray | slice) -> "Detections":
        return Detections(*(values[index] for values in vars(self).values()))


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
        shared = _area(sides.clip(0))
        union = _area(_size(a)) + _area(_size(b)) - shared
        return np.nan_to_num(shared / union, nan=0, posinf=0, neginf=0)


def _area(sides: np.ndarray) -> np.ndarray:
    return sides[..., 0] * sides[..., 1]


def _size(corners: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return corners[..., 2:] - corners[..., :2]


def _most_overlap(kept: Detections) -> float:
    """The least that the threshold of the NMS which kept these can be."""
    best = kept[np.argsort(-kept.scores)[:_MOST_CROWDED]]
    overlaps = iou(best.corners[:, None], best.corners) * (best.labels[:, None] == best.labels)
    return float(np.triu(overlaps, 1).max(initial=_RELATED_IOU))


@dataclass(frozen=True)
class Matcher:
    """Attributes:
    corner_tolerance: Boxes this close match whatever their IoU, which thin ones never reach.
    score_tolerance: None where there are no scores.
    iou_thresholds: Those of the model's NMS; None where they are not known.
    position_share: How much of a corner's distance from 0, in pixels, widens its tolerance.
    """

    least_iou: float
    corner_tolerance: Tolerance
    score_tolerance: Tolerance | None
    score_thresholds: tuple[float, ...]
    iou_thresholds: tuple[float, ...] | None = None
    position_share: float = 1.0

    def pair(self, a: Detections, b: Detections) -> np.ndarray:
        """For each detection of A the index of its partner in B, or -1: as many pairs as exist."""
        partner = np.full(len(a), -1)
        owner = np.full(len(b), -1)
        common = slice(min(len(a), len(b)))
        in_place = np.flatnonzero(self.agree(a[common], b[common]))
        partner[in_place] = owner[in_place] = in_place
        if len(a) - len(in_place) > _MOST_SEARCHED:
            return partner
        by_left = np.argsort(b.corners[:, 0])
        lefts = b.corners[by_left, 0]

        def candidates(i: int) -> np.ndarray:
            one, left = a[i : i + 1], a.corners[i, 0]
            # No box whose left side is further off can match.
            reach = abs(a.corners[i, 2] - left) * (1 / self.least_iou - 1)
            reach = 1.001 * max(
                reach, self.corner_tolerance.allowed(left), self._slack(one.corners).item()
            )
            low, high = (
                np.searchsorted(lefts, left - reach),
                np.searchsorted(lefts, left + reach, "right"),
            )
            near = by_left[low:high] if np.isfinite(reach) else by_left
            near = near[self.agree(one, b[near])]
            return near[np.argsort(-iou(one.corners, b.corners[near]), kind="stable")]

        for start in np.flatnonzero(partner < 0):
            # Breadth-first search for a chain of exchanges that ends at a free detection of B.
            reached_from: dict[int, int] = {}
            queue, free = [int(start)], None
            for i in queue:
                new = [int(j) for j in candidates(i) if j not in reached_from]
                reached_from.update(dict.fromkeys(new, i))
                if (free := next((j for j in new if owner[j] < 0), None)) is not None:
                    break
                queue += owner[new].tolist()
            while free is not None and free >= 0:
                i = reached_from[free]
                owner[free], partner[i], free = i, free, int(partner[i])
        return partner

    def judge(
        self, one: Detections, own: Detections, other: Detections, unpaired: Detections
    ) -> tuple[bool, str]:
        """Whether a cut-off excuses a detection without a partner, and what happened to it.

        Args:
            one: The detection.
            own, other: All detections of its side and of the other.
            unpaired: Those of the other side that have no partner either.
        """
        overlap = iou(one.corners, unpaired.corners)
        in_place, alike = self._same_place(one, unpaired), one.labels == unpaired.labels
        tied = self._same_score(one, unpaired)
        same_size = self.corner_tolerance.close(_size(one.corners), _size(unpaired.corners))
        kept_sides = (one.corners == unpaired.corners).sum(axis=1)
        resembles = same_size.all(axis=1) | (kept_sides >= 2) | (overlap > 0)
        shifted = resembles & (one.scores == unpaired.scores)
        # These come first: the last box is always at the count cut-off, and must not hide there.
        if (found := np.flatnonzero(in_place & tied)).size:
            return False, f"the other side labels it {unpaired.labels[found[0]]:g}"
        if (moved := alike & tied & ((overlap > _RELATED_IOU) | shifted)).any():
            return False, f"it is elsewhere on the other side (IoU {overlap[moved].max():.4f})"
        if (found := np.flatnonzero(in_place & alike)).size:
            return False, f"the other side scores it {unpaired.scores[found[0]]:.5g}"
        excuse = self._cut_off(float(one.scores[0]), own, other)
        if excuse and np.isfinite(one.corners).all():
            return True, excuse
        return False, "the other side has no such box"

    def has_rival(self, one: Detections, other: Detections) -> bool:
        """Whether the other side has a box that NMS may have kept in this one's place."""
        near = (iou(one.corners, other.corners) > _RELATED_IOU) & (other.scores > one.scores / 2)
        relabelled = self._same_place(one, other) & (one.labels != other.labels)
        return bool((near & ~relabelled).any())

    def was_suppressed(
        self, one: Detections, own: Detections, other: Detections, unpaired: Detections
    ) -> bool:
        """Whether a near-tie explains that the other side's NMS dropped it. Arguments as `judge`.

        The box that won there either overlaps it by about the threshold, or is missing here.
        """
        limits = self.iou_thresholds
        limits = (_most_overlap(own),) if limits is None else limits
        if not limits:
            return False
        margin = 2 * self.corner_tolerance.rtol
        overlap = iou(one.corners, other.corners)
        alike = one.labels == other.labels
        if self.iou_thresholds:  # it may suppress across classes
            alike |= ~self._same_place(one, other)
        may_win = alike & ((other.scores > one.scores) | self._same_score(one, other))
        at_a_limit = (np.abs(overlap[:, None] - limits) <= margin).any(axis=1)
        missing = np.isin(other.rows, unpaired.rows) & (overlap >= min(limits) - margin)
        # Rounding changes a score, so a box with the very same one has only moved.
        if one.scores[0] < 1 and np.count_nonzero(own.scores == one.scores) == 1:
            may_win &= other.scores != one.scores
        return bool((may_win & (at_a_limit | missing)).any())

    def is_rescored(self, one: Detections, unpaired: Detections) -> bool:
        return bool((self._same_place(one, unpaired) & (one.labels == unpaired.labels)).any())

    def _cut_off(self, score: float, own: Detections, other: Detections) -> str | None:
        if self.score_tolerance is None or not np.isfinite(score):
            return None
        margin = float(self.score_tolerance.allowed(np.asarray(score)))
        if score > other.scores.min(initial=np.inf) + 2 * margin:
            return None
        for threshold in self.score_thresholds:
            if abs(score - threshold) <= margin:
                return f"its score is at the threshold {threshold:g}"
        if len(own) == len(other) and score <= other.scores.min() + margin:
            return f"it is at the cut-off of the best {len(own)}"
        return None

    def agree(self, a: Detections, b: Detections) -> np.ndarray:
        return (a.labels == b.labels) & self._same_score(a, b) & self._same_place(a, b)

    def _same_score(self, a: Detections, b: Detections) -> np.ndarray:
        return (self.score_tolerance or Tolerance(0, 0)).close(a.scores, b.scores)

    def _slack(self, corners: np.ndarray) -> np.ndarray:
        """A corner near 0 is the difference of a centre and a size, and has their errors."""
        longest = np.nan_to_num(_size(corners).max(axis=-1, keepdims=True), posinf=0, neginf=0)
        return self.corner_tolerance.allowed(longest)

    def _same_place(self, a: Detections, b: Detections) -> np.ndarray:
        places = np.abs(np.nan_to_num(a.corners, posinf=0, neginf=0))
        places = np.maximum(places.clip(max=1), self.position_share * places)
        allowed = np.maximum(self._slack(a.corners), self.corner_tolerance.allowed(places))
        with np.errstate(invalid="ignore"):
            close = np.abs(a.corners - b.corners) <= allowed
        close = (close | Tolerance(0, 0).close(a.corners, b.corners)).all(axis=1)
        return close | (iou(a.corners, b.corners) >= self.least_iou)
