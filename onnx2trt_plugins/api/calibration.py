"""The data on which `--fp16` and `--int8` try a model, and the judge of it: that of `compare`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnx2trt_plugins.api.input_data import input_data
from onnx2trt_plugins.api.keywords import (
    Values,
    filled,
    input_keywords,
    read_keywords,
    verify_keywords,
)
from onnx2trt_plugins.api.options import CompareKeywords
from onnx2trt_plugins.compare import feeds
from onnx2trt_plugins.compare.criteria import Criteria
from onnx2trt_plugins.compare.input_files import Item, read_sources
from onnx2trt_plugins.compare.near_ties import TieBreaker
from onnx2trt_plugins.compare.outputs import compare_outputs
from onnx2trt_plugins.compare.results import Check
from onnx2trt_plugins.compare.runners import iou_thresholds, score_thresholds, selects_boxes
from onnx2trt_plugins.compare.trained_size import at_size, trained_size
from onnx2trt_plugins.errors import UsageError
from onnx2trt_plugins.model.cpu_session import RunError
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.profiles import Input, Profiles, opt_only
from onnx2trt_plugins.passes.precision.heads import Heads, Result, Stage

_FEWEST_INPUTS = 8
_HELD_OUT = 4  # one input in this many


@dataclass
class InputCalibration:
    inputs: list[Input]
    profiles: Profiles
    data: feeds.Data
    criteria: Criteria
    show: Callable[[str, float], None] | None
    sources: list[list[Item]]
    """The given cases, not yet loaded."""
    model: Model
    precision: str | None
    """Whose tolerances the user asked for."""
    notes: list[str] = field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Those of the last case."""

    def cases(self) -> Iterator[tuple[str, float, feeds.Feeds]]:
        if other := next((entry for entry in self.inputs if entry.dtype is None), None):
            raise RunError(f"input {other.name!r} is no tensor")
        try:
            for index, (name, case) in enumerate(
                feeds.cases(self.inputs, self.profiles, self.data)
            ):
                self.shapes = {given: value.shape for given, value in case.items()}
                yield name, index / max(len(self.sources), index + 1), case
        except UsageError as error:
            if self.data.given or self.data.ranges:
                raise
            raise RunError(str(error)) from error  # no values can be seeded

    def samples(self) -> Iterator[tuple[str, float, feeds.Feeds]]:
        for index, items in enumerate(self.sources):
            if (index + 1) % _HELD_OUT:
                name = ", ".join(item.label for item in items if item.label) or "given input"
                case = feeds.one_case(self.inputs, self.profiles, self.data, items)
                yield name, index / len(self.sources), case

    def error(
        self, expected: Mapping[str, Any], actual: Mapping[str, Any], precision: str
    ) -> float:
        choices = self._choices(precision)
        return min(max(map(_load, compare_outputs(expected, actual, one))) for one in choices)

    def rounding_error(
        self, stages: Sequence[Stage], expected: Result, run: Callable[[Heads], Result]
    ) -> float:
        error = math.inf
        for criteria in self._choices("fp16"):
            if error > 1:
                checks = TieBreaker(stages, criteria, expected, run).quick_checks()
                error = min(error, max(map(_load, checks)))
        return error

    def _choices(self, precision: str) -> list[Criteria]:
        graph = self.model.graph
        criteria = replace(
            self.criteria,
            precision=self.precision or precision,
            score_thresholds=self.criteria.score_thresholds or tuple(score_thresholds(graph)),
            iou_thresholds=tuple(iou_thresholds(graph)),
            selects_boxes=selects_boxes(graph),
        )
        # Wider tolerances let more be converted. Narrower ones are for --verify to fail on.
        usual = replace(
            criteria, precision=precision, atol={}, rtol={}, iou=None, max_unmatched=None
        )
        return [usual] if criteria == usual else [criteria, usual]

    def shows_anything(self, outputs: Mapping[str, Any]) -> bool:
        return any(check.compared for check in compare_outputs(outputs, outputs, Criteria()))

    def progress(self, step: str, share: float) -> None:
        if self.show:
            self.show(step, share)

    def note(self, text: str) -> None:
        self.notes.append(text)

    def done(self, cases: int, evidence: bool, failures: list[str]) -> None:
        if self.data.given:
            self.note(f"--fp16 tried the model on {cases} input{'s' * (cases != 1)}.")
        else:
            self.note(
                "--fp16 tried the model on seeded values, which may miss an overflow or keep too "
                "much in fp32; give real data with --input."
            )
        if not evidence:
            self.note("Every result was empty, so it checked only each node's range.")
        if failures and self.data.given:
            self.note(f"The model did not run on {len(failures)} more: {failures[0]}")

    def calibrated(self, evidence: bool) -> None:
        count, held_out = len(self.sources), len(self.sources) // _HELD_OUT
        self.note(
            f"--int8 took its scales from {count - held_out} inputs, and checked the outputs on "
            f"these and on {held_out} held out. Inputs unlike them may not pass."
        )
        if not evidence:
            raise UsageError(
                "--int8 cannot tell what it spoils, as every result was empty; give --input on "
                "which the model finds something, and check --mean, --scale and --channel-order"
            )


def _load(check: Check) -> float:
    """Over 1 just where the check failed."""
    return min(check.load, 1) if check else max(check.load, 1.01)


def calibration(
    values: Values, model: Model, inputs: list[Input], profiles: Profiles
) -> InputCalibration:
    """With `--verify` it has the inputs and shapes of that, so that it passes."""
    verify = verify_keywords(values)
    asked = read_keywords({**input_keywords(values), **(verify or {})}, CompareKeywords)
    data = input_data(asked)
    if not profiles.shapes:
        data = at_size(data, inputs, trained_size(model))
    if verify is None:  # a CPU may take very long over the largest shapes
        profiles = profiles if data.given else feeds.completed(inputs, profiles)
        profiles = Profiles(opt_only(profiles.shapes), opt_only(profiles.values))
    criteria = filled(Criteria, asked, precision=asked["precision"] or "fp16")
    sources = read_sources(data.given, inputs, next(iter(profiles.shapes), {}), data.image_format)
    if values["int8"] and len(sources) < _FEWEST_INPUTS:
        got = f"--input gives {len(sources)}" if data.given else "there is no --input"
        raise UsageError(
            f"--int8 needs at least {_FEWEST_INPUTS} real inputs, to calibrate on some and check "
            f"on others, and {got}; give a folder of typical images, or repeat --input"
        )
    show = values.get("progress")
    return InputCalibration(
        inputs, profiles, data, criteria, show, sources, model, asked["precision"]
    )
