"""How much of int8's range each channel of a tensor gets, by a model of the noise.

One scale serves all channels, so the small ones keep few steps. A Mul in front can enlarge them,
with the weights divided to match (SmoothQuant). But a few inputs say little about a channel's peak:
each choice is judged by what it would clip of an input that it had not seen.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx2trt_plugins.passes.precision.int8.sites import Site
from onnx2trt_plugins.passes.precision.int8.statistics import Channels

LEVELS = 127
ROUNDING = 1 / (12 * LEVELS**2)
"""The mean square error of rounding, where the range is 1."""
CLIPPING = 64
"""Its error counts so many times: it takes from what stands out, and always in one direction."""

# A power of each channel's peak, after it has been raised by a share of their mean.
_RULES = ((0.25, 0), (0.5, 0), (0.75, 0), (0.5, 0.3), (0.75, 0.3), (1, 0.1), (1, 0.3), (1, 1))
_LEAST_SHARE = 1e-3
_HEADROOMS = (1.2, 1.4, 1.7, 2, 2.5)
_WORTH = 1.25  # times less noise, for each node that a choice adds
_TINY = 1e-30


@dataclass(frozen=True)
class Spread:
    shares: np.ndarray
    """Each channel's range, as a share of the widest."""
    headroom: float
    shifted: bool
    """Whether the steps below the tensor's least value move to its upper end."""
    noise: float
    """Foreseen in the layers' results, as a share of their variance."""

    @property
    def nodes(self) -> int:
        return int((self.shares != 1).any()) + self.shifted


def bounds(ranges: np.ndarray, depth: float, shifted: bool) -> tuple[np.ndarray, np.ndarray]:
    """The middle of each channel's steps, and their reach to either side."""
    below = np.minimum(ranges, depth) if shifted else ranges
    return (ranges - below) / 2, (ranges + below) / 2


def spreads(channels: Channels, layers: Sequence[Site]) -> tuple[Spread, Spread]:
    """The best that needs no further node, and the best of all."""
    model = _NoiseModel(channels, layers)
    found = [model.spread((0, 0), shifted=False)]
    if layers:
        found += [model.spread(rule, shifted=False) for rule in _RULES]
    if layers and all(layer.takes_shift for layer in layers):
        found += [model.spread(rule, shifted=True) for rule in ((0, 0), *_RULES)]
    return found[0], min(found, key=lambda one: one.noise * _WORTH**one.nodes)


def _ranges(peaks: np.ndarray, power: float, share: float) -> np.ndarray:
    raised = peaks + _LEAST_SHARE * peaks.max(-1, keepdims=True)
    raised += share * peaks.mean(-1, keepdims=True)
    return (raised / raised.max(-1, keepdims=True)) ** power * peaks.max(-1, keepdims=True)


class _NoiseModel:
    def __init__(self, channels: Channels, layers: Sequence[Site]) -> None:
        self._channels = channels
        self._peaks = np.maximum(channels.peaks, _TINY)
        ordered = np.sort(self._peaks, axis=0)
        self._highest, second = ordered[-1], ordered[-2:][0]
        self._of_others = np.where(self._peaks == self._highest, second, self._highest)
        self._kernels = []
        self._gains = np.full(len(self._highest), _TINY)
        for layer in layers:
            weights = layer.grouped_weights()
            self._kernels.append((np.abs(weights).max(3), weights.shape[3]))
            self._gains += np.einsum("gock,gock->gc", weights, weights).ravel()

    def spread(self, rule: tuple[float, float], shifted: bool) -> Spread:
        ranges = _ranges(self._highest, *rule)
        unseen = _ranges(self._of_others, *rule)
        noise, headroom = min((self._of_inputs(unseen, room, shifted), room) for room in _HEADROOMS)
        noise += self._of_weights(bounds(ranges, self._channels.depth, shifted)[1])
        signal = float(self._gains @ self._channels.variance)
        return Spread(ranges / ranges.max(), headroom, shifted, noise / max(signal, _TINY**2))

    def _of_inputs(self, ranges: np.ndarray, headroom: float, shifted: bool) -> float:
        channels, ranges = self._channels, ranges * headroom
        beyond = np.maximum(1 - ranges / self._peaks, 0)
        clipping = CLIPPING * np.square(beyond / self._peaks) * channels.fourth_moments
        reach = bounds(ranges, channels.depth * headroom, shifted)[1]
        return float(((clipping + channels.nonzero * reach**2 * ROUNDING) @ self._gains).mean())

    def _of_weights(self, reach: np.ndarray) -> float:
        """The mean of this error goes into the bias."""
        noise, shares = 0.0, reach / reach.max()
        for peaks, taps in self._kernels:
            groups = len(peaks)
            ranges = (peaks * shares.astype(np.float32).reshape(groups, 1, -1)).max(2)
            variance = (self._channels.variance / shares**2).reshape(groups, -1).sum(1)
            noise += float(np.square(ranges, dtype=np.float64).sum(1) @ variance) * taps
        return noise * ROUNDING
