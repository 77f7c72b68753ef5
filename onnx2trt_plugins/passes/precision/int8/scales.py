"""Symmetric scales: by channel for weights, and from histograms of real inputs for activations."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.emulation import Emulator
from onnx2trt_plugins.passes.options import Calibration
from onnx2trt_plugins.passes.precision.int8 import smoothing, statistics
from onnx2trt_plugins.passes.precision.int8.sites import Site, placed
from onnx2trt_plugins.passes.precision.int8.smoothing import LEVELS, ROUNDING, Spread
from onnx2trt_plugins.passes.precision.int8.statistics import Activations, Channels
from onnx2trt_plugins.passes.precision.references import References

_BINS = 256
_ENOUGH = 2.5e8  # values for the histograms, which also get the peaks of all inputs


@dataclass(frozen=True)
class Quantizer:
    """QuantizeLinear reads `x * factors - offsets`. The arrays broadcast along the channels."""

    scale: np.ndarray
    factors: np.ndarray
    offsets: np.ndarray
    mean: np.ndarray | None
    """Of `x`; None leaves the biases as they are."""
    noise: float

    @property
    def is_plain(self) -> bool:
        return bool((self.factors == 1).all() and not self.offsets.any())


Quantizers = Mapping[str, Quantizer]
"""By tensor."""


@dataclass(frozen=True)
class Weights:
    steps: np.ndarray
    scales: np.ndarray
    bias: np.ndarray | None
    """None leaves it as it is."""


def scale_of(limit: float | np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Never 0, which TensorRT refuses."""
    least = max(float(np.finfo(dtype).smallest_subnormal), float(np.finfo(np.float32).tiny))
    return np.asarray(np.maximum(np.asarray(limit, np.float64) / LEVELS, least), dtype)


def quantized_weights(layer: Site, quantizer: Quantizer) -> Weights:
    """They undo the quantizer's factors. The bias undoes its offsets and their own mean error."""
    exact, dtype = layer.grouped_weights(), layer.weights.values.dtype
    groups, outputs, inputs, _ = exact.shape

    def by_input(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values.ravel(), groups * inputs).reshape(groups, 1, inputs, 1)

    def applied(weights: np.ndarray, to: np.ndarray) -> np.ndarray:
        return np.einsum("gock,gc->go", weights, to[:, 0, :, 0], dtype=np.float64).ravel()

    factors = by_input(quantizer.factors.astype(np.float32))
    divided = exact / factors
    scales = scale_of(np.abs(divided).max((2, 3)).ravel(), dtype)
    wide = scales.astype(np.float32).reshape(groups, outputs, 1, 1)
    steps = np.clip(np.rint(divided / wide), -LEVELS, LEVELS).astype(np.int8)
    bias = layer.bias()
    if bias is None or quantizer.mean is None:
        return Weights(layer.ungrouped(steps), scales, None)
    mean = by_input(quantizer.mean)
    read = mean * factors - by_input(quantizer.offsets)
    bias = bias + applied(exact, mean) - applied(steps, read) * scales
    with np.errstate(over="ignore"):  # the search then finds this layer
        return Weights(layer.ungrouped(steps), scales, bias.astype(dtype))


def calibrate(
    emulator: Emulator,
    data: Calibration,
    sites: Sequence[Site],
    facts: Facts,
    references: References | None,
) -> tuple[Quantizers, Quantizers]:
    """Plain ones, and smoothed ones. They lack a tensor that was always 0, or once not finite."""
    tensors = {tensor.name: tensor for site in placed(sites) for tensor in site.activations}
    layers = {name: _agreeing_layers(sites, name) for name in tensors}
    trailing = {name: found[0].trailing if found else None for name, found in layers.items()}
    activations = Activations(emulator, data, trailing, references)
    channels = activations.channels()
    spreads = {name: smoothing.spreads(one, layers[name]) for name, one in channels.items()}
    limits = _limits(activations, channels, spreads)

    def quantizers(kind: int) -> Quantizers:
        return {
            name: _quantizer(
                one,
                spreads[name][kind],
                limits[name, kind],
                trailing[name],
                np.dtype(facts[tensors[name]].dtype),
            )
            for name, one in channels.items()
        }

    plain = {name: replace(one, mean=None) for name, one in quantizers(0).items()}
    return plain, quantizers(1)


def _agreeing_layers(sites: Sequence[Site], name: str) -> list[Site]:
    """Those that read the tensor, or none if they take different axes for its channels."""
    layers = [site for site in sites if site.is_layer and site.activations[0].name == name]
    return layers if len({layer.trailing for layer in layers}) == 1 else []


def _quantizer(
    channels: Channels, spread: Spread, limit: float, trailing: int | None, dtype: np.dtype
) -> Quantizer:
    ranges, depth = spread.shares * limit * spread.headroom, channels.depth * spread.headroom
    middles, reach = smoothing.bounds(ranges, depth, spread.shifted)
    scale = scale_of(reach.max(), dtype)
    factors = reach.max() / reach
    offsets = np.rint(middles / reach * LEVELS) * float(scale)  # whole steps, so 0 stays exact
    shape = (-1,) + (1,) * (trailing or 0)
    mean = None if trailing is None else channels.mean
    return Quantizer(
        scale,
        factors.astype(dtype).reshape(shape),
        offsets.astype(dtype).reshape(shape),
        mean,
        spread.noise,
    )


def _limits(
    activations: Activations,
    channels: Mapping[str, Channels],
    spreads: Mapping[str, Sequence[Spread]],
) -> dict[tuple[str, int], float]:
    """The range of the widest channel, for each tensor and each of its spreads."""
    # Slow to import, which no other rewrite should pay for.
    from onnxruntime.quantization.calibrate import HistogramCollector

    collector = HistogramCollector("percentile", True, _BINS, _BINS, 100, "same")

    def collect(name: str, values: np.ndarray) -> None:
        for kind, spread in enumerate(spreads[name]):
            even = values / spread.shares.astype(np.float32)[:, None]
            with contextlib.redirect_stdout(io.StringIO()):  # it prints what it does
                collector.collect({(name, kind): even})

    # The first values fix the width of a bin: after a dark image there would be millions.
    for name, one in channels.items():
        collect(name, (one.peaks.max(0)[:, None] * [0, 1]).astype(np.float32))
    for name, values in activations.each(channels, "calibrating", _ENOUGH):
        collect(name, statistics.sample(values))
    return {key: _least_error(*one[:2]) for key, one in collector.get_histogram_dict().items()}


def _least_error(counts: np.ndarray, edges: np.ndarray) -> float:
    """The range with the least squared error of clipping and rounding together."""
    ends = edges[1:].astype(np.float64)
    clipping = smoothing.CLIPPING * np.square(np.maximum(ends - ends[:, None], 0)) @ counts
    return float(ends[np.argmin(clipping + ends**2 * ROUNDING * counts[1:].sum())])
