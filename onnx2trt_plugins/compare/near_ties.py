"""Telling a near-tie that rounding flipped from a fault, by running B with A's heads.

Any rounding changes which boxes a detector keeps where scores or overlaps are close. If B's heads
agree with A's, and B finds A's boxes once it is given A's values for them, nothing else is wrong.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx2trt_plugins.compare.criteria import Criteria
from onnx2trt_plugins.compare.dense import head_load
from onnx2trt_plugins.compare.outputs import compare_outputs
from onnx2trt_plugins.compare.results import Check
from onnx2trt_plugins.passes.precision.heads import Heads, Result, Stage


@dataclass(frozen=True)
class TieBreaker:
    """Judges B on one input.

    Attributes:
        a: The reference's result.
        run_b: Runs B so that these heads' readers get the given values.
        rounds_later: Tells whether B also rounds between its heads and its selections.
    """

    stages: Sequence[Stage]
    criteria: Criteria
    a: Result
    run_b: Callable[[Heads], Result]
    rounds_later: Callable[[], bool] = lambda: False

    def checks(self) -> list[Check]:
        """Of B's own outputs, unless a fault shows more plainly with A's heads."""
        own, heads = self._run({})
        if not _has_sets(own):
            return own
        last = self._settle(own, heads, {}, _is_settled)
        if last is own:
            return own
        if all(last):
            return list(map(_excused, own))
        return [_noted(check, "B was given A's values for the heads") for check in last]

    def quick_checks(self) -> list[Check]:
        """For a B that differs from A in rounding alone. Most often it runs B once."""
        if self.stages and self.stages[0].proposes:  # among thousands, some nearly always flip
            given = {label: self.a[1][label] for label in self.stages[0].heads}
            checks, heads = self._run(given)
            if _has_sets(checks) and self._agreeing(self.stages[0], heads):
                return self._settle(checks, heads, given, all)
        checks, heads = self._run({})
        return self._settle(checks, heads, {}, all) if _has_sets(checks) else checks

    def _settle(
        self, checks: list[Check], heads: Heads, given: Heads, done: Callable[[list[Check]], bool]
    ) -> list[Check]:
        """Gives B one more stage's heads at a time. The checks are those of its last run."""
        for stage in (stage for stage in self.stages if stage.heads.keys() - given.keys()):
            if done(checks):
                break
            # The last heads' scores are outputs, and have a tolerance of their own.
            only_choices = stage.proposes or all(c.passed or c.only_choices for c in checks)
            if not only_choices or not (values := self._agreeing(stage, heads)):
                break
            given = {**given, **values}
            exact = stage is self.stages[-1] and not self.rounds_later()
            checks, heads = self._run(given, exact)
        return checks

    def _run(self, given: Heads, exact: bool = False) -> tuple[list[Check], Heads]:
        outputs, heads = self.run_b(given)
        criteria = replace(self.criteria, flips="none" if exact else "explained")
        return compare_outputs(self.a[0], outputs, criteria), heads

    def _agreeing(self, stage: Stage, heads: Heads) -> Heads:
        """A's values for the stage's heads in B's shapes; empty unless all agree with B's."""
        values = {}
        for label in stage.heads:
            a, b = self.a[1][label], heads[label]
            if a.shape[1:] != b.shape[1:] or len(a) > len(b):
                return {}
            if head_load(a, b[: len(a)], self.criteria) > 1:
                return {}
            values[label] = np.concatenate([a, b[len(a) :]])  # a rewrite may have padded the rows
        return values


def _has_sets(checks: list[Check]) -> bool:
    return any(check.method == "set" for check in checks)


def _is_settled(checks: list[Check]) -> bool:
    return all(check.passed and not check.flipped for check in checks)


def _excused(check: Check) -> Check:
    if check.passed and not check.flipped:
        return check
    boxes = [replace(box, fate="excused") if box.fate != "matched" else box for box in check.boxes]
    note = "near-ties explain this: the heads agree, and with A's values for them B passes"
    return _noted(replace(check, passed=True, boxes=tuple(boxes), load=min(check.load, 1)), note)


def _noted(check: Check, note: str) -> Check:
    return replace(check, message=f"{check.message} ({note})")
