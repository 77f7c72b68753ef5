"""Runs the model with some sites in int8, and tells the error as a share of what is allowed."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.cpu_session import RunError
from onnx2trt_plugins.model.emulation import Emulator, random_nodes
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.multiply_adds import multiply_adds
from onnx2trt_plugins.passes.options import Calibration, Case
from onnx2trt_plugins.passes.precision.int8.nodes import Plan
from onnx2trt_plugins.passes.precision.int8.sites import Site
from onnx2trt_plugins.passes.precision.references import References

_HARD = 2  # cases that are held, to be tried first


@dataclass(frozen=True)
class Known:
    """A case with its outputs in fp32."""

    number: int
    case: Case
    expected: Mapping[str, Any]


class Trials:
    """Holds a fixed number of cases, so that memory does not grow with the inputs."""

    def __init__(
        self,
        model: Model,
        data: Calibration,
        original: Emulator,
        lowered: Emulator,
        references: References,
    ) -> None:
        """`lowered` has the model as it is now, which may be partly fp16."""
        self._model, self._data, self._original, self._lowered = model, data, original, lowered
        self._reference = original.variant()
        self._random = bool(random_nodes(model))  # they go on from a session's last run
        self._hard: list[Known] = []
        self._references = references
        self.runs = 0

    def costs(self, sites: Sequence[Site]) -> list[int]:
        """Their multiply-adds on the first input."""
        _, _, feeds = next(self._data.samples())
        facts = Facts(self._model, {name: value.shape for name, value in feeds.items()})
        return [multiply_adds(site.node, facts) for site in sites]

    def has_evidence(self) -> bool:
        """Whether any input gives a result to judge."""
        return any(self._data.shows_anything(known.expected) for known in self._cases())

    def samples(self, count: int) -> list[Known]:
        """The first inputs that calibrated and give a result."""
        found = (Known(-1, case, self._expected(case)) for case in self._data.samples())
        telling = (known for known in found if self._data.shows_anything(known.expected))
        return list(itertools.islice(telling, count))

    def last_failure(self) -> list[Known]:
        """The case at which `worst` last stopped."""
        return self._hard[:1]

    def worst(self, plan: Plan, sites: Sequence[Site], limit: float) -> float:
        """Over all inputs, but it stops at the first whose error is over the limit."""
        hard, worst = self._hard, 0.0
        cases = itertools.chain(hard, self._cases({known.number for known in hard}))
        for known, error in self.errors(plan, sites, cases, "checking"):
            worst = max(worst, error)
            if error > limit:
                others = [other for other in hard if other is not known]
                self._hard = [known, *others][:_HARD]
                break
        return worst

    def errors(
        self, plan: Plan, sites: Sequence[Site], cases: Iterable[Known], step: str
    ) -> Iterator[tuple[Known, float]]:
        variant = None
        for known in cases:
            name, share, feeds = known.case
            self._data.progress(f"int8: {step} on {name}", share)
            if variant is None or self._random:
                variant = self._lowered.variant(edit=functools.partial(plan.add_to_copy, sites))
            self.runs += 1
            try:
                error = self._data.error(known.expected, variant.run(feeds)[0], "int8")
            except RunError:  # as where a NaN becomes an index
                error = math.inf
            yield known, error

    def _cases(self, skipped: Container[int] = ()) -> Iterator[Known]:
        for number, case in enumerate(self._data.cases()):
            if number not in skipped:
                yield Known(number, case, self._expected(case))

    def _expected(self, case: Case) -> Mapping[str, Any]:
        _, _, feeds = case
        if (expected := self._references.get(feeds)) is None:
            reference = self._original.variant() if self._random else self._reference
            expected = reference.run(feeds)[0]
            self._references.add(feeds, expected)
        return expected
