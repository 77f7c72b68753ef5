"""Puts the layers that hurt most back to float, until the outputs pass on every input."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx2trt_plugins.passes.precision.int8.nodes import Plan
from onnx2trt_plugins.passes.precision.int8.sites import Site
from onnx2trt_plugins.passes.precision.int8.trials import Known, Trials

_TARGET = 0.4  # of the allowed error, which leaves room for inputs that were not seen
_SPARE = 0.08  # that room is worth this share of the multiply-adds
_DEAR = 0.01  # a smaller share is not worth a second trial
_NEXT = 6  # groups that are each tried as the last to go
_NODE_COST = 0.02  # of all layers in float, beside 1 for all their multiply-adds
_WORK = 1.2e12  # multiply-adds for each step; a limit in seconds would vary the result
_FEWEST_RUNS, _MOST_RUNS = 6, 256
_MOST_GROUPS, _MOST_SAMPLES = 64, 4
_NOTABLE = 0.05  # of all harm, for a group to be halved
_THIN_HARM = 30  # times that of other layers, for the same noise
_CAP = 2  # a larger error says little more
_PRIOR = 0.1  # the weight of the foreseen noise, beside the measured error


@dataclass(frozen=True, eq=False)
class _Group:
    layers: Sequence[Site]
    shares: np.ndarray
    """Theirs of all multiply-adds."""
    noise: np.ndarray
    """Their shares of all that is foreseen."""

    @property
    def share(self) -> float:
        return float(self.shares.sum())

    def part(self, places: np.ndarray) -> _Group:
        return _Group([self.layers[i] for i in places], self.shares[places], self.noise[places])

    def halves(self) -> list[_Group]:
        return [self.part(places) for places in np.array_split(np.arange(len(self.layers)), 2)]


def choose(
    trials: Trials, sites: Sequence[Site], plain: Plan, smoothed: Plan
) -> tuple[Plan, list[Site]]:
    """The sites that may stay int8. Smoothing adds nodes, so it is used only where needed."""
    if not any(site.is_layer for site in sites):
        return plain, []
    for plan in (plain, smoothed):
        if trials.worst(plan, sites, _TARGET) <= _TARGET:
            return plan, list(sites)
    return smoothed, _Search(trials, sites, smoothed).passing()


class _Search:
    def __init__(self, trials: Trials, sites: Sequence[Site], plan: Plan) -> None:
        self._trials, self._sites, self._plan = trials, sites, plan
        self._layers = [site for site in sites if site.is_layer]
        costs = np.array(trials.costs(self._layers), np.float64)
        total = max(costs.sum(), 1)
        self._runs = int(np.clip(_WORK / total, _FEWEST_RUNS, _MOST_RUNS))
        self._shares = costs / total
        self._tried: dict[frozenset[_Group], tuple[float, float]] = {}

    def passing(self) -> list[Site]:
        """The inputs that are held out rank the layers only after one of them has failed."""
        groups = self._grouped()
        samples = self._trials.samples(min(self._runs // len(groups), _MOST_SAMPLES))
        ranked = self._ranked(groups, samples)
        floats = _affordable(ranked)
        if not self._keeps(_TARGET, floats):
            return self._without(self._repaired(floats, ranked))
        layers = self._without(self._fewest(floats, 0, _TARGET))
        chosen = {id(site) for site in layers}
        linked = [site for site in self._sites if id(site) in chosen or not site.is_layer]
        if not layers or len(linked) == len(layers):
            return layers
        return linked if self._trials.worst(self._plan, linked, _TARGET) <= _TARGET else layers

    def _grouped(self) -> list[_Group]:
        """Where the runs do not suffice for each layer, those that look alike share a trial."""
        quantizers, shares = self._plan.quantizers, self._shares
        noise = np.array([quantizers[site.activations[0].name].noise for site in self._layers])
        noise = np.minimum(noise, 1) + np.finfo(np.float32).tiny
        noise *= [_THIN_HARM if site.is_thin else 1 for site in self._layers]
        noise /= noise.sum()
        order = np.argsort(-noise / (shares + _NODE_COST / len(shares)), kind="stable")
        count = min(len(order), _MOST_GROUPS, self._runs)
        # The likeliest culprits come first, and in the smallest groups.
        ends = np.rint(len(order) * np.linspace(0, 1, count + 1) ** 2).astype(int)
        parts = np.split(order, np.maximum(ends, np.arange(count + 1))[1:-1])
        return [_Group(self._layers, shares, noise).part(part) for part in parts]

    def _ranked(self, groups: Sequence[_Group], cases: Sequence[Known]) -> list[_Group]:
        """Most harm for a multiply-add first. Each is tried alone, and halved if it does much."""

        def harm(group: _Group) -> float:
            errors = self._trials.errors(self._plan, group.layers, cases, "ranking the layers")
            return sum(min(error, _CAP) ** 2 for _, error in errors)

        harms = {group: harm(group) for group in groups}
        for _ in range(self._runs // 6):
            wide = [group for group in harms if len(group.layers) > 1 and group.share >= _DEAR]
            parent = max(wide, key=harms.__getitem__, default=None)
            if parent is None or harms[parent] <= _NOTABLE * sum(harms.values()):
                break
            del harms[parent]
            harms |= {half: harm(half) for half in parent.halves()}
        prior = _PRIOR * (sum(harms.values()) or 1)

        def worth(group: _Group) -> float:
            cost = group.share + _NODE_COST * len(group.layers) / len(self._layers)
            return (harms[group] + prior * group.noise.sum()) / cost

        return sorted(harms, key=worth, reverse=True)

    def _repaired(self, floats: list[_Group], groups: Sequence[_Group]) -> list[_Group]:
        """`floats`, and what more it takes to pass."""
        if self._keeps(1, floats):
            return floats
        rest = [group for group in groups if group not in floats]
        ranked = self._ranked(rest, self._trials.last_failure())
        return self._readmitted(self._one_by_one(floats, ranked))

    def _one_by_one(self, floats: list[_Group], ranked: Sequence[_Group]) -> list[_Group]:
        """An output near a threshold flips with any change, so halving could pass over a fit."""
        last = self._trials.runs + self._runs
        small = [group for group in ranked if group.share <= _SPARE]
        for count in range(len(small)):
            for group in small[count : count + _NEXT]:
                more = [*floats, *small[:count], group]
                if self._trials.runs < last and self._keeps(1, more):
                    return more
        return self._fewest([*floats, *ranked], len(floats) + 1, 1)

    def _fewest(self, floats: list[_Group], least: int, limit: float) -> list[_Group]:
        """A start of `floats` that keeps the limit, as all of them do."""

        def will_do(count: int) -> bool:
            return self._keeps(limit, floats[:count])

        return floats[: bisect.bisect_left(range(len(floats)), True, least, key=will_do)]

    def _readmitted(self, floats: list[_Group]) -> list[_Group]:
        """Less those that the outputs can bear after all, the dearest first."""
        last = self._trials.runs + self._runs
        for group in sorted(floats, key=lambda one: one.share, reverse=True):
            if sum(one.share for one in floats) <= _SPARE or self._trials.runs >= last:
                break
            others = [other for other in floats if other is not group]
            if group.share >= _DEAR and self._keeps(1, others):
                floats = others
        return floats

    def _keeps(self, limit: float, floats: Iterable[_Group]) -> bool:
        """Whether no input's error is over the limit, with these groups in float."""
        key = frozenset(floats)
        error, stopped_over = self._tried.get(key, (0.0, -1.0))
        if stopped_over < error <= limit and (layers := self._without(key)):
            error = self._trials.worst(self._plan, layers, limit)
            self._tried[key] = error, limit
        return error <= limit

    def _without(self, floats: Iterable[_Group]) -> list[Site]:
        gone = {id(site) for group in floats for site in group.layers}
        return [site for site in self._layers if id(site) not in gone]


def _affordable(ranked: Sequence[_Group]) -> list[_Group]:
    """The first groups that fit into the spare share."""
    found, total = [], 0.0
    for group in ranked:
        if total + group.share <= _SPARE:
            found.append(group)
            total += group.share
    return found
