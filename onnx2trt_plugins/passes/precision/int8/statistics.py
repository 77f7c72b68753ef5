"""Runs the model on the inputs that calibrate, and sums up each channel of its activations."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.emulation import Emulator
from onnx2trt_plugins.passes.options import Calibration
from onnx2trt_plugins.passes.precision.references import References

_FOLDS = 12  # more inputs share these rows, so that memory does not grow
_SAMPLED = 1 << 19  # values of one tensor on one input


@dataclass(frozen=True)
class Channels:
    """The arrays have a column for each channel, and those of two axes a row for each fold."""

    peaks: np.ndarray
    fourth_moments: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    nonzero: np.ndarray
    """The share of the values."""
    depth: float
    """How far below 0 the whole tensor reached."""


class Activations:
    """Holds those of one input at a time."""

    def __init__(
        self,
        emulator: Emulator,
        data: Calibration,
        trailing: Mapping[str, int | None],
        references: References | None,
    ) -> None:
        """`trailing` counts each tensor's axes after its channels; None makes it one channel.

        The outputs go into `references`, if it is given.
        """
        self._references = references
        self._data, self._trailing = data, trailing
        self._shown = {name: f"{g.PLUGIN_DOMAIN}.shown.{i}" for i, name in enumerate(trailing)}
        self._variant = emulator.variant(edit=self._show)

    def _show(self, graph: onnx.GraphProto) -> None:
        for name, output in self._shown.items():
            graph.node.append(helper.make_node("Identity", [name], [output]))
            graph.output.append(onnx.ValueInfoProto(name=output))

    def each(
        self, names: Collection[str], step: str, enough: float = math.inf
    ) -> Iterator[tuple[str, np.ndarray]]:
        """With the channels as the middle of three axes. No input follows `enough` values."""
        for case, share, feeds in self._data.samples():
            self._data.progress(f"int8: {step} on {case}", share)
            outputs = self._variant.run(feeds)[0]
            shown = {name: outputs.pop(output) for name, output in self._shown.items()}
            if self._references:
                self._references.add(feeds, outputs)
            for name in names:
                if (values := shown.pop(name)).size:
                    yield name, _by_channel(values, self._trailing[name])
                    enough -= values.size
            if enough <= 0:
                break

    def channels(self) -> dict[str, Channels]:
        """It lacks a tensor that was always 0, or once not finite."""
        totals: dict[str, _Totals] = {}
        for name, values in self.each(self._trailing, "measuring"):
            if name not in totals:
                totals[name] = _Totals(values.shape[1])
            totals[name].add(values)
        return {
            name: total.result() for name, total in totals.items() if 0 < total.peaks.max() < np.inf
        }


def _by_channel(values: np.ndarray, trailing: int | None) -> np.ndarray:
    if trailing is None:
        return values.reshape(1, 1, -1)
    axis = values.ndim - 1 - trailing
    return values.reshape(int(np.prod(values.shape[:axis])), values.shape[axis], -1)


def sample(values: np.ndarray) -> np.ndarray:
    """Evenly spaced values of each channel, along whichever other axis is longer."""
    step = values.size // _SAMPLED // 2 * 2 + 1  # an odd step does not stay in one column
    return values[::step] if values.shape[0] > values.shape[2] else values[..., ::step]


class _Totals:
    def __init__(self, channels: int) -> None:
        self.peaks = np.zeros((_FOLDS, channels))
        self._fourth = np.zeros((_FOLDS, channels))
        self._sums = np.zeros((3, channels))
        self._depth = 0.0
        self._count = 0

    def add(self, values: np.ndarray) -> None:
        def mean(of: np.ndarray) -> np.ndarray:
            return np.asarray(of.mean((0, 2)))

        fold = self._count % _FOLDS
        self._count += 1
        depths = -values.min((0, 2))
        peaks = np.maximum(values.max((0, 2)), depths).astype(np.float64)
        self.peaks[fold] = np.maximum(self.peaks[fold], peaks)
        if not np.isfinite(peaks).all():
            return
        self._depth = max(self._depth, float(depths.max()))
        some = sample(values).astype(np.float64)
        squares = np.square(some)
        self._sums += mean(some), mean(squares), mean(some != 0)
        of_peak = peaks**4 * len(peaks) / values.size  # which the sample may have missed
        self._fourth[fold] += np.maximum(mean(np.square(squares)), of_peak)

    def result(self) -> Channels:
        counts = np.bincount(np.arange(self._count) % _FOLDS)
        mean, squares, nonzero = self._sums / self._count
        fourth = self._fourth[: len(counts)] / counts[:, None]
        variance = np.maximum(squares - mean**2, 0)
        return Channels(self.peaks[: len(counts)], fourth, mean, variance, nonzero, self._depth)
