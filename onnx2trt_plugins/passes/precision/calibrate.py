"""Runs the model, to keep in fp32 what overflows, vanishes or spoils the outputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnx2trt_plugins import scratch
from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.cpu_session import RunError
from onnx2trt_plugins.model.emulation import Emulator, Narrowed, Probe, Variant, random_nodes
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.model.multiply_adds import multiply_adds
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.options import Calibration
from onnx2trt_plugins.passes.precision import blame, heads
from onnx2trt_plugins.passes.precision.graph_rules import HEADROOM, LARGEST, SMALLEST, Reasons
from onnx2trt_plugins.passes.precision.references import References

Plan = Callable[[Container[int]], list[Narrowed]]
"""From the nodes that stay fp32 to those that become fp16."""
Trial = Callable[[Sequence[Narrowed]], float]
Feeds = Mapping[str, np.ndarray]

_DEAR = 0.005  # of all multiply-adds


def with_data(
    ctx: Context, data: Calibration, plan: Plan, kept: Reasons, references: References | None
) -> Reasons:
    """`kept`, and what the data adds to it. The fp32 outputs go into `references`."""
    with scratch.folder() as folder:
        run = _Run(ctx, data, plan, dict(kept), Emulator(ctx.model, folder))
        try:
            run.all_cases(references)
        except RunError as error:
            data.note(f"--fp16 went by the graph alone, as the model could not be run: {error}")
            return kept
    return run.kept


class _Run:
    """Holds one case at a time, so that memory does not grow with their number."""

    def __init__(
        self, ctx: Context, data: Calibration, plan: Plan, kept: Reasons, emulator: Emulator
    ) -> None:
        self._model, self._data, self._plan, self._emulator = ctx.model, data, plan, emulator
        self.kept = kept
        self._probed = {tensor.name for member in plan(kept) for tensor in _narrowed(member)}
        # A second run would draw other random values.
        self._stages = [] if random_nodes(ctx.model) else heads.stages(ctx.model.graph)
        self._heads = {label: at for s in self._stages for label, at in s.places.items()}
        self._tapped = heads.tensors(self._heads)
        self._variants: dict[str, Variant] = {}
        self._show: Callable[[str], None] = lambda step: None

    def all_cases(self, references: References | None) -> None:
        """Goes round until every case has passed with the same nodes kept."""
        passed_with: dict[int, int] = {}
        failures: dict[int, RunError] = {}
        evidence = False
        while not passed_with or any(count != len(self.kept) for count in passed_with.values()):
            for index, (name, share, feeds) in enumerate(self._data.cases()):
                if index in failures or passed_with.get(index) == len(self.kept):
                    continue
                self._show = functools.partial(self._progress, name, share)
                self._show("checking")
                reference = self._variant("fp32", (), self._probed)
                try:
                    expected, probes = reference.run(feeds)
                except RunError as error:
                    failures[index] = RunError(f"on {name}, {error}")
                    continue
                if references:
                    references.add(feeds, expected)
                evidence |= self._settle(feeds, expected, probes)
                passed_with[index] = len(self.kept)
            if not passed_with:
                raise next(iter(failures.values()))
        self._data.done(len(passed_with), evidence, [str(error) for error in failures.values()])

    def _progress(self, case: str, share: float, step: str) -> None:
        self._data.progress(f"fp16: {step} on {case}", share)

    def _variant(
        self, key: str, members: Sequence[Narrowed], probed: Collection[str] = ()
    ) -> Variant:
        # A session's random nodes go on from its last run, and both sides must start alike.
        if key not in self._variants or random_nodes(self._model):
            self._variants[key] = self._emulator.variant(members, probed, tapped=self._tapped)
        if not self._variants[key].in_onnx_runtime:
            raise RunError("ONNX Runtime has no kernel for one of its nodes")
        return self._variants[key]

    def _keep(self, reasons: Reasons) -> None:
        self.kept |= reasons
        if reasons:
            self._variants.pop("fp16", None)

    def _settle(self, feeds: Feeds, expected: Mapping[str, Any], probes: dict[str, Probe]) -> bool:
        """Keeps nodes until this case passes. Tells whether its outputs showed anything."""
        self._keep(_out_of_range(self._plan(self.kept), probes))

        result = expected, heads.values_at(self._heads, probes)

        def error_of(variant: Variant) -> float:
            run = functools.partial(heads.run_with, variant, self._heads, feeds)
            try:
                return self._data.rounding_error(self._stages, result, run)
            except RunError:  # as where a NaN becomes an index
                return math.inf

        def trial(members: Sequence[Narrowed]) -> float:
            self._show("finding what spoils the outputs")
            return error_of(self._emulator.variant(members, tapped=self._tapped))

        members = self._plan(self.kept)
        if members and (error := error_of(self._variant("fp16", members))) > 1:
            self._variants.pop("fp16")

            def without(culprits: Sequence[Narrowed]) -> float:
                return trial(self._plan({*self.kept, *(id(one.node) for one in culprits)}))

            facts = Facts(self._model, {name: value.shape for name, value in feeds.items()})
            culprits = _culprits(members, facts, error, trial, without)
            self._keep({id(one.node): "its rounding spoils the outputs" for one in culprits})
        return self._data.shows_anything(expected)


def _culprits(
    members: Sequence[Narrowed], facts: Facts, error: float, with_only: Trial, without: Trial
) -> list[Narrowed]:
    cost = {id(member): multiply_adds(member.node, facts) for member in members}
    total = max(sum(cost.values()), 1)
    # Where many nodes add to the error, whole groups stay. A dear layer must not be in theirs.
    suspects = [member for member in members if member.outputs]
    suspects.sort(key=lambda member: cost[id(member)] >= _DEAR * total)
    costs = [cost[id(member)] for member in suspects]
    trials = blame.trials_for(costs)
    found = blame.culprits(suspects, costs, error, with_only, without, trials)
    return blame.acquit(found, [cost[id(one)] / total for one in found], without, trials // 4)


def _narrowed(member: Narrowed) -> list[Tensor]:
    node = member.node
    tensors = [node.inputs[i] for i in member.inputs] + [node.outputs[i] for i in member.outputs]
    return [tensor for tensor in tensors if not isinstance(tensor, gs.Constant)]


def _out_of_range(members: Sequence[Narrowed], probes: Mapping[str, Probe]) -> Reasons:
    reasons = {}
    for member in (member for member in members if member.outputs):
        peaks = [probes[tensor.name].peak for tensor in _narrowed(member) if tensor.name in probes]
        # A mask of -inf is as good in fp16; what it may hide shows in the outputs.
        if any(LARGEST / HEADROOM < peak < math.inf for peak in peaks):
            reasons[id(member.node)] = "its values overflow fp16, or come close to that"
        elif any(0 < peak < SMALLEST for peak in peaks):
            reasons[id(member.node)] = "its values vanish in fp16"
    return reasons
