"""Judging a dense output from fp16 on: against its own scale, with an allowance for outliers."""

import math
from dataclasses import replace

import numpy as np

from onnx2trt_plugins.compare.criteria import LEAST_ATOL, Criteria, Tolerance
from onnx2trt_plugins.compare.results import Check
from onnx2trt_plugins.compare.tensors import compare_tensors, is_exact

MOST_OUTLYING = 10
"""An outlier may be this many times as far off as other values."""
_HEAD_OUTLYING = 3  # any one value of a head may be a confident box
_FEWEST = 16  # fewer values than this show no scale of their own
_MEDIANS = 4  # keeps a few large values from setting the scale
_CLEAR = 2  # tolerances from 0, for a value to stand out
_CONFIDENT = 0.25  # a lower probability finds nothing
_MOST_LOST = 0.5  # of the values that stand out: more are no outliers, however few they are


def compare_dense(name: str, a: np.ndarray, b: np.ndarray, criteria: Criteria) -> Check:
    tolerance = criteria.tolerance(name, a)
    check = compare_tensors(name, a, b, tolerance)
    if not check.compared or not criteria.goes_by_scale(name):
        return check
    spare = int(criteria.defaults.outliers * a.size)
    if is_exact(a):
        wrong = int(np.count_nonzero(a != b))
        message = check.message + f" ({spare:,} may)" * bool(wrong and spare)
        load = wrong / (spare + 0.5)
        if 0 < wrong <= spare and (share := _lost_foreground(a, b)) > _MOST_LOST:
            message += f"; they are {share:.0%} of those that are not background"
            load = max(load, share / _MOST_LOST)
        return replace(check, passed=load <= 1, message=message, load=load)
    x, y = np.atleast_1d(a.astype(np.float32)), np.atleast_1d(b.astype(np.float32))
    finite = np.isfinite(x) & np.isfinite(y)
    if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
        message = f"not the same values are finite; {check.message}"
        return replace(check, message=message, load=math.inf)
    x[~finite] = y[~finite] = 0
    load, message = _judge(x, y, tolerance, spare)
    return replace(check, passed=load <= 1, message=message, load=load)


def head_errors(a: np.ndarray, b: np.ndarray, criteria: Criteria) -> tuple[np.ndarray, bool]:
    """Each logit's or offset's error as a share of its tolerance, and whether the head agrees.

    Boxes are chosen by how these values differ, so a large part that all share widens nothing.
    """
    finite = np.isfinite(a) & np.isfinite(b)
    overflowed = ~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))
    if not finite.any():
        return np.where(overflowed, np.inf, 0), not overflowed.any()
    a, b = np.where(finite, a, 0), np.where(finite, b, 0)
    atol, rtol = criteria.defaults.tolerance
    size, errors = max(_root_mean_square(a), LEAST_ATOL / rtol), np.abs(b - a)
    spread = np.abs(a - np.median(a))
    allowed = min(atol, rtol * size) + rtol * np.maximum(spread, _scale(spread))
    shares = np.where(overflowed, np.inf, errors / allowed)
    return shares, shares.max() <= _HEAD_OUTLYING and _root_mean_square(errors) <= rtol * size


def _lost_foreground(a: np.ndarray, b: np.ndarray) -> float:
    """The share that differs of the labels other than the commonest."""
    labels, counts = np.unique(a, return_counts=True)
    return _share(a != b, among=a != labels[counts.argmax()])


def _share(flags: np.ndarray, among: np.ndarray) -> float:
    return float(flags[among].mean()) if among.any() else 0.0


def _judge(a: np.ndarray, b: np.ndarray, tolerance: Tolerance, spare: int) -> tuple[float, str]:
    """The error as a share of what is allowed, and the same in words."""
    sizes, errors = np.abs(a), np.abs(b - a)
    atol, rtol = tolerance
    overall = 0.0
    # Probabilities have a scale whatever their values: those near 0 say nothing.
    if a.size >= _FEWEST and (a.min() < 0 or a.max() > 1):
        atol = min(atol, max(rtol * float(sizes.max()), LEAST_ATOL))
        overall = _root_mean_square(errors) / max(_root_mean_square(a), LEAST_ATOL / rtol)
    allowed = atol + rtol * np.maximum(sizes, _scale(sizes))
    ratios = (errors / allowed).ravel()
    worst, outliers = int(ratios.argmax()), int(np.count_nonzero(ratios > 1))
    usual = np.partition(ratios, -1 - spare)[-1 - spare]
    load = float(max(usual, ratios[worst] / MOST_OUTLYING, overall / rtol))
    message = f"{a.size:,} close at their scale"
    if outliers:
        index = [int(i) for i in np.unravel_index(worst, a.shape)]
        message = (
            f"{outliers:,} of {a.size:,} are outliers ({spare:,} may be, by up to "
            f"{MOST_OUTLYING} times the tolerance); the worst is {ratios[worst]:.3g} times off, "
            f"at {index}: {a.flat[worst]!s} in A, {b.flat[worst]!s} in B"
        )
    message += f"; largest error {errors.max():.3g}"
    if overall:
        message += f"; overall {overall:.2%} (at most {rtol:.0%})"
    if outliers and (share := _lost_peaks(sizes, errors, allowed)) > _MOST_LOST:
        message += f"; {share:.0%} of the values that stand out are off by over half"
        load = max(load, share / _MOST_LOST)
    return load, message


def _lost_peaks(sizes: np.ndarray, errors: np.ndarray, allowed: np.ndarray) -> float:
    """A detector's confident scores are fewer than the outliers, and small beside its boxes."""
    usual = np.median(sizes, axis=int(np.argmax(sizes.shape)), keepdims=True)
    peaks = (sizes > np.maximum(_CLEAR * allowed, _CONFIDENT)) & (sizes > _MEDIANS * usual)
    return _share(errors > sizes / 2, among=peaks)


def _scale(sizes: np.ndarray) -> np.ndarray:
    """For each value, the least scale among the slices that it lies in.

    One figure for the whole tensor would judge a row of scores by the coordinates beside it.
    """
    axes = [axis for axis, length in enumerate(sizes.shape) if length > 1]
    if len(axes) < 2:
        return _scales(sizes.reshape(1, -1)) if sizes.size >= _FEWEST else np.zeros(1)
    scale = np.asarray(np.inf, np.float32)
    for axis in axes:
        slices = np.moveaxis(sizes, axis, 0).reshape(sizes.shape[axis], -1)
        shape = [-1 if other == axis else 1 for other in range(sizes.ndim)]
        scale = np.minimum(scale, _scales(slices).reshape(shape))
    return scale


def _scales(rows: np.ndarray) -> np.ndarray:
    """The median leaves out zeros, of which a Relu makes many."""
    ordered, width = np.sort(rows), rows.shape[1]
    middles = width - 1 - np.count_nonzero(rows, axis=1) // 2
    return np.minimum(ordered[:, -1], _MEDIANS * ordered[np.arange(len(rows)), middles])


def _root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).mean())
