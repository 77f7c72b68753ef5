"""Inputs for the proof of a box stage, aimed at each number that was read from the graph."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model.facts import Facts
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.model.runtime import RunError
from onnx2trt_plugins.rewrite.boxes.choices import Array
from onnx2trt_plugins.rewrite.boxes.columns import Column, Entry
from onnx2trt_plugins.rewrite.boxes.heads import Head, Sizes
from onnx2trt_plugins.rewrite.boxes.stage import Stage
from onnx2trt_plugins.rewrite.boxes.trace import leaf_shape
from onnx2trt_plugins.rewrite.proof import Case

KINDS = ("crowd", "edges", "threshold", "nothing")
"""crowd: boxes of all sizes, some past each clamp and side, with ties; more survive than any count.
edges: most boxes are one and the same, so those at each count and at the size limit come out.
threshold: nearly all scores fail; a few are at the threshold or a float or two from it.
nothing: every score fails and every box lies outside the image."""

_SHOWN = 24
_EXTENT = 256.0


class Probes:
    """`settings` holds the op's attributes, and `counts` each number of best rows that is kept."""

    def __init__(self, stage: Stage, settings: Mapping[str, Any], counts: Sequence[int] = ()):
        self.stage, self.settings, self.counts = stage, settings, counts
        self.rng = np.random.default_rng(0)
        self.infos = [stage.image_info]

    def roots(self) -> list[Tensor]:
        """The tensors that get values."""
        heads = [head for x in self.stage.levels for head in (x.heads.scores, x.heads.deltas)]
        lists = [listed.entries for listed in self.stage.listed] + self.infos
        columns = [e for entries in lists if isinstance(entries, list) for e in entries]
        tensors = [head.view.tensor for head in heads if head]
        tensors += [e.tensor for e in columns if isinstance(e, Column) and self.stage.is_given(e)]
        return list({tensor.name: tensor for tensor in tensors}.values())

    def cases(self, samples: Sequence[Facts], measured: Sequence[Tensor]) -> Iterator[Case]:
        """Every kind at the traced shapes, and a crowd at the others."""
        traced = self.stage.trace.sample
        plan = [(traced, kind) for kind in self._kinds()]
        seen = []
        for sample, kind in plan + [(s, "crowd") for s in samples if s is not traced]:
            try:
                shapes = {t.name: self._shape(sample, t) for t in (*self.roots(), *measured)}
            except RunError:
                continue
            if sample is traced or shapes not in seen:
                seen.append(shapes)
                facts, tensors = self.stage.trace.facts, (*self.roots(), *measured)
                zeros = {t.name: np.zeros(shapes[t.name], facts[t].dtype) for t in tensors}
                yield self._fill(kind, zeros)

    def _kinds(self) -> list[str]:
        tests = self.settings.get("score_test", "none") != "none"
        return [kind for kind in KINDS if tests or kind != "threshold"]

    def _shape(self, sample: Facts, tensor: Tensor) -> tuple[int, ...]:
        trace = self.stage.trace
        return trace.measure(tensor) if sample is trace.sample else leaf_shape(sample, tensor, 37)

    def _fill(self, kind: str, case: Case) -> Case:
        for index, level in enumerate(self.stage.levels):
            heads = level.heads
            sizes = heads.sizes_at(case[heads.deltas.view.tensor.name].shape) or heads.sizes
            scores, rank = self._scores(kind, sizes, level.has_sigmoid)
            deltas = self._deltas(kind, index, sizes, rank)
            _put(case, heads.deltas, deltas[..., np.argsort(heads.channels)], "nhwaqk")
            if heads.scores:
                _put(case, heads.scores, scores, "nhwac")
        for listed in self.stage.listed:
            if isinstance(listed.entries, list):
                self._anchors(case, listed.entries, listed.form.anchor_format == "center_size")
        for info in self.infos:
            for entry, value in zip(info, (0.8 * _EXTENT, _EXTENT, 1.25), strict=False):
                if (column := self._column(case, entry)) is not None:
                    column[:] = value * (1 - np.arange(len(column)) % 4 / 8)
        return case

    def _column(self, case: Case, entry: Entry) -> Array | None:
        if not isinstance(entry, Column) or not self.stage.is_given(entry):
            return None
        return case[entry.name].reshape(-1, entry.width)[:, entry.index]

    def _anchors(self, case: Case, entries: Sequence[Entry], centred: bool) -> None:
        columns = [self._column(case, entry) for entry in entries]
        for index, column in enumerate(columns):
            if column is not None:
                low, high = (0, 0.8 * _EXTENT) if index < 2 else (8, 0.4 * _EXTENT)
                column[:] = self.rng.uniform(low, high, len(column))
                if index >= 2 and not centred and columns[index - 2] is not None:
                    column += columns[index - 2]

    def _scores(self, kind: str, sizes: Sizes, logits: bool) -> tuple[Array, Array]:
        """The head's values, and for each row a number that is smaller the higher it ranks."""
        shape = [sizes[letter] for letter in "nhwac"]
        tested = self.settings.get("score_test", "none") != "none"
        level = self.settings["score_threshold"] if tested else 0.0
        if logits:
            level = math.log(level / (1 - level)) if 0 < level < 1 else -4.0
        reach = 4.0 if logits else 0.5
        rank = self.rng.random(shape, np.float32)
        if kind == "crowd":
            rank = np.where(rank * 4096 % 1 < 0.3, np.floor(rank * 512) / 512, rank)
        scores = level + reach * (1 - rank) * (1 if kind in ("crowd", "edges") else -1)
        if kind == "crowd" and logits:
            # Sigmoids that tie, of logits that do not.
            scores += np.where(rank < 0.002, 20 + self.rng.random(shape, np.float32), 0)
        elif kind == "nothing":
            scores -= 0.01
        elif kind == "threshold":
            flat = scores.reshape(sizes["n"], -1)
            count = min(_SHOWN, flat.shape[1])
            near = level + np.spacing(np.float32(max(abs(level), logits))) * _outward(count)
            flat[:, self.rng.choice(flat.shape[1], count, replace=False)] = near
        return scores, rank.min(axis=-1)

    def _deltas(self, kind: str, level: int, sizes: Sizes, rank: Array) -> Array:
        """`[n, h, w, a, q, 4]`, as the head gives them."""
        shape = (*rank.shape, sizes["q"])
        unit = self.rng.random((*shape, 4), np.float32) - 0.5
        luck = self.rng.random((*shape, 1), np.float32)
        coding = self.settings["coding"]
        if coding == "none":
            near = (unit[..., :2] + 0.45) * _EXTENT
            values = np.concatenate([near, near + (unit[..., 2:] + 0.49) * _EXTENT / 4], axis=-1)
        elif coding == "distances":
            values = (unit + 0.45) * np.where(luck < 0.05, 40, 2)
        else:
            values = self._center_size(kind, level, unit, luck, rank)
        deltas = self.stage.levels[level].decode.deltas
        means, scales = np.array([[d.mean, d.scale] for d in deltas], np.float32).T
        return np.asarray((values - means) / scales)

    def _center_size(self, kind: str, level: int, unit: Array, luck: Array, rank: Array) -> Array:
        clamp = [bound for bound in self.settings["size_clamp"] if math.isfinite(bound)]
        if kind == "nothing":
            return unit - np.array([1e4, 1e4, 0, 0], np.float32)
        values = unit * np.array([2, 2, 3, 3], np.float32)
        wild = (
            unit * np.array([40, 40, 0, 0], np.float32)
            + np.array([0, 0, 1, 1], np.float32) * unit * 8
        )
        values = np.where(luck < 0.04, wild, values)
        for index, bound in enumerate(clamp):
            chosen = abs(luck - 0.1 - 0.04 * index) < 0.02
            values[..., 2:] = np.where(chosen, bound + np.round(unit[..., 2:] * 3), values[..., 2:])
        if kind != "edges":
            return values
        self._at_size_limit(values, level, luck)
        if "iou_threshold" in self.settings:
            shown = self._at_counts(rank)[..., None, None]
            values = np.where(shown, values, np.array([0, 0, 6, 6], np.float32))
        return values

    def _at_counts(self, rank: Array) -> Array:
        """A few of the best rows, and those next to each count."""
        flat = rank.reshape(len(rank), -1)
        places = np.argsort(np.argsort(flat, axis=1), axis=1)
        shown = places < _SHOWN // 2
        for count in self.counts:
            shown |= abs(places - count + 0.5) < 3
        return shown.reshape(rank.shape)

    def _at_size_limit(self, values: Array, level: int, luck: Array) -> None:
        """Sizes on both sides of the limit, further from it than rounding reaches."""
        settings, axes = self.settings, self.stage.levels[level].decode.axes
        if settings["size_test"] == "none" or not self.stage.grids:
            return
        grid = self.stage.grids[level]
        sizes = grid.base[:, 2:] - grid.base[:, :2] + grid.form.anchor_plus_one
        info = self.stage.image_info
        scale = 1.0 if len(info) < 3 else info[2] if isinstance(info[2], float) else 1.25
        least = settings["min_size"] * scale - settings["size_plus_one"] - axes[0].far_shift
        wanted = least + np.where(luck * 64 % 1 < 0.5, 1, -1) * 5e-4
        with np.errstate(all="ignore"):
            logs = np.log(wanted / sizes[:, None])
        sides = np.concatenate([abs(luck - 0.4) < 0.15, abs(luck - 0.7) < 0.15], axis=-1)
        values[..., 2:] = np.where(sides & np.isfinite(logs), logs, values[..., 2:])


def _outward(count: int) -> Array:
    """0, 1, -1, 2, -2 and so on."""
    steps = np.arange(count)
    return (steps + 1) // 2 * np.where(steps % 2, 1, -1)


def _put(case: Case, head: Head, values: Array, letters: str) -> None:
    target = case[head.view.tensor.name]
    if target.size != values.size:
        raise Declined("at other input sizes, scores and deltas do not have the same rows")
    target[...] = head.fill(values, letters, target.shape)
