"""Telling a near-tie that rounding flipped from a fault, by running B with A's heads.

Any rounding changes which boxes a detector keeps where scores or overlaps are close. If B's heads
agree with A's, and B finds A's boxes once it is given A's values for them, nothing else is wrong.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx2trt_plugins.compare.criteria import Criteria
from onnx2trt_plugins.compare.dense import head_errors
from onnx2trt_plugins.compare.outputs import compare_outputs, flatten
from onnx2trt_plugins.compare.results import Check
from onnx2trt_plugins.compare.tensors import is_exact
from onnx2trt_plugins.passes.precision.heads import Heads, Result, Stage


@dataclass(frozen=True)
class _Run:
    """One run of B."""

    checks: list[Check]
    heads: Heads
    overflowed: bool

    @property
    def has_sets(self) -> bool:
        return any(check.method == "set" for check in self.checks)

    def may_be_ties(self, stage: Stage) -> bool:
        """Whether near-ties among these heads' values could explain what failed."""
        failed = [check for check in self.checks if not check]
        if self.overflowed or not self.has_sets or any(c.name in stage.unselected for c in failed):
            return False
        # The last heads' scores are outputs, and have a tolerance of their own.
        return stage.proposes or all(check.only_choices for check in failed)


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
        own = self._run({})
        last = self._settle(own, {})
        if last is own:
            return own.checks
        if all(last.checks):
            return list(map(_excused, own.checks))
        return [_noted(check, "B was given A's values for the heads") for check in last.checks]

    def quick_checks(self) -> list[Check]:
        """For a B that differs from A in rounding alone. Most often it runs B once."""
        first = next(iter(self.stages), None)
        # Among thousands of proposals, some nearly always flip.
        if first and first.proposes and not first.unselected:
            given = {label: self.a[1][label] for label in first.heads}
            run = self._run(given)
            if run.has_sets and self._mended(first, run.heads)[1]:
                return self._settle(run, given).checks
        return self._settle(self._run({}), {}).checks

    def _settle(self, run: _Run, given: Heads) -> _Run:
        """Gives B one more stage's heads at a time, until no confident box differs."""
        for stage in (stage for stage in self.stages if stage.heads.keys() - given.keys()):
            if _is_settled(run.checks) or not run.may_be_ties(stage):
                break
            values, agree = self._mended(stage, run.heads)
            # Outputs that pass only as flips are forgiven must show that these are near-ties.
            if not values or not (agree or all(run.checks)):
                break
            given = {**given, **values}
            run = self._run(given, exact=stage is self.stages[-1] and not self.rounds_later())
        return run

    def _run(self, given: Heads, exact: bool = False) -> _Run:
        outputs, heads = self.run_b(given)
        criteria = replace(self.criteria, flips="none" if exact else "explained")
        overflowed = not _not_finite(outputs) <= _not_finite(self.a[0])
        return _Run(compare_outputs(self.a[0], outputs, criteria), heads, overflowed)

    def _mended(self, stage: Stage, heads: Heads) -> tuple[Heads, bool]:
        """B's heads without their rounding errors, if they have A's shapes; and if they agree.

        An error beyond the tolerance stays, or a box that it moved would pass for a neighbour.
        Proposals are spared that: one flip among them changes every later row.
        """
        pairs = {label: (self.a[1][label], heads[label]) for label in stage.heads}
        if any(a.shape[1:] != b.shape[1:] or len(a) > len(b) for a, b in pairs.values()):
            return {}, False
        # A rewrite may have padded the rows.
        errors = {n: head_errors(a, b[: len(a)], self.criteria) for n, (a, b) in pairs.items()}
        agree = all(agrees for _, agrees in errors.values())
        limit = np.inf if stage.proposes and agree else self.criteria.narrowing
        values = {}
        for label, (a, b) in pairs.items():
            values[label] = b.copy()
            np.copyto(values[label][: len(a)], a, where=errors[label][0] <= limit)
        return values, agree


def _not_finite(outputs: Mapping[str, Any]) -> set[str]:
    floats = {name: x for name, x in flatten(outputs).items() if not is_exact(x)}
    return {name for name, values in floats.items() if not np.isfinite(values).all()}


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
