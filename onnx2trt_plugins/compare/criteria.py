"""What counts as agreement: default tolerances for each precision, and the user's own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np


class Tolerance(NamedTuple):
    """`actual` agrees with `expected` where |actual - expected| <= atol + rtol * |expected|."""

    atol: float
    rtol: float

    def allowed(self, expected: np.ndarray) -> np.ndarray:
        return self.atol + self.rtol * np.abs(expected)

    def close(self, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """Element by element. An infinity or a NaN agrees only with the same."""
        with np.errstate(over="ignore", invalid="ignore"):
            return np.isclose(actual, expected, self.rtol, self.atol, equal_nan=True)

    def __str__(self) -> str:
        return f"atol {self.atol:g}, rtol {self.rtol:g}"


class Defaults(NamedTuple):
    tolerance: Tolerance
    iou: float
    mask_iou: float
    max_unmatched: float = 0.0
    outliers: float = 0.0
    """The share of a dense output's values that may be beyond the tolerance."""


# From the finest precision to the coarsest. From fp16 on, rounding flips some decisions of NMS.
DEFAULTS = {
    "fp32": Defaults(Tolerance(1e-4, 1e-4), 0.999, 1.0),
    "tf32": Defaults(Tolerance(5e-3, 5e-3), 0.97, 0.8),
    "fp16": Defaults(Tolerance(1e-2, 1e-2), 0.95, 0.8, 0.05, 0.001),
    "bf16": Defaults(Tolerance(5e-2, 5e-2), 0.85, 0.7, 0.1, 0.005),
    "int8": Defaults(Tolerance(1e-1, 1e-1), 0.8, 0.6, 0.2, 0.01),
}
HALVES = ("fp16", "bf16")
EVERY_OUTPUT = ""
LEAST_ATOL = 1e-6


def coarsest(*precisions: str) -> str:
    return max(precisions, key=list(DEFAULTS).index)


@dataclass(frozen=True)
class Criteria:
    """How to judge two sets of outputs.

    Attributes:
        precision: Chooses the defaults: fp32, tf32, fp16, bf16 or int8.
        atol, rtol: By output name; the key "" stands for every other output.
        iou: The least IoU of two boxes that match.
        max_unmatched: The share of detections that may differ with no excuse.
        score_thresholds: Scores under which the model drops a box.
        iou_thresholds: Overlaps at which its NMS drops a box; None where they are not known.
        flips: Which confident boxes may differ in fp16 and bf16, as part of `max_unmatched`: those
            that a near-tie in the last NMS has `explained`; any that has a `neighbour`, where
            near-ties among proposals cannot be seen; or `none`.
        boxes, scores, labels: The outputs that hold detections, each NAME or NAME[COLUMN].
            Without `boxes` they are recognized by their shapes, names and values.
        selects_boxes: Whether the model sorts or filters, so that an output can hold
            detections though its name does not say so.
        elementwise: Never compare as sets.
    """

    precision: str = "fp32"
    atol: Mapping[str, float] = field(default_factory=dict)
    rtol: Mapping[str, float] = field(default_factory=dict)
    iou: float | None = None
    max_unmatched: float | None = None
    score_thresholds: tuple[float, ...] = ()
    iou_thresholds: tuple[float, ...] | None = None
    flips: Literal["explained", "neighbour", "none"] = "explained"
    boxes: str | None = None
    scores: str | None = None
    labels: str | None = None
    selects_boxes: bool = True
    elementwise: bool = False

    @property
    def defaults(self) -> Defaults:
        return DEFAULTS[self.precision]

    @property
    def least_iou(self) -> float:
        return self.defaults.iou if self.iou is None else self.iou

    @property
    def every_confident_box_counts(self) -> bool:
        return self.precision in HALVES and self.flips != "neighbour"

    @property
    def narrowing(self) -> float:
        """The user's narrowest tolerance as a share of its default, and at most 1."""
        atol, rtol = self.defaults.tolerance
        return min(
            1.0,
            (1 - self.least_iou) / (1 - self.defaults.iou),
            *(value / atol for value in self.atol.values()),
            *(value / rtol for value in self.rtol.values()),
        )

    def may_differ(self, detections: int) -> int:
        share = self.defaults.max_unmatched if self.max_unmatched is None else self.max_unmatched
        return int(share * detections)

    def goes_by_scale(self, output: str) -> bool:
        """A tolerance that the user gave holds for every value, just as it was given."""
        given = {*self.atol, *self.rtol}
        return bool(self.defaults.outliers) and given.isdisjoint((output, EVERY_OUTPUT))

    def tolerance(self, output: str, expected: np.ndarray | None = None) -> Tolerance:
        """The default atol shrinks for small values, or any two softmax outputs would agree."""
        atol, rtol = self.defaults.tolerance
        if expected is not None and expected.dtype.kind == "f":
            ends = (
                end(expected, initial=0, where=np.isfinite(expected)) for end in (np.min, np.max)
            )
            atol = min(atol, max(*(abs(float(end)) / 10 for end in ends), LEAST_ATOL))
        return Tolerance(
            self.atol.get(output, self.atol.get(EVERY_OUTPUT, atol)),
            self.rtol.get(output, self.rtol.get(EVERY_OUTPUT, rtol)),
        )
