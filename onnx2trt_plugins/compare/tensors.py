"""Element-wise comparison of two tensors."""

import numpy as np

from onnx2trt_plugins.compare.criteria import Tolerance
from onnx2trt_plugins.compare.results import Check

# A histogram's bins: no error, up to each of these, and beyond.
BIN_EDGES = 10.0 ** np.arange(-7, 2)
_CHUNK = 1 << 20  # image-sized masks run to gigabytes: keep the temporaries small


def is_exact(array: np.ndarray) -> bool:
    """Indices, labels, flags and strings have no rounding error."""
    return array.dtype.kind in "biuOSU"


def histogram(errors: np.ndarray) -> np.ndarray:
    inexact = errors[errors != 0]
    counts = np.bincount(np.searchsorted(BIN_EDGES, inexact), minlength=len(BIN_EDGES) + 1)
    return np.concatenate([[errors.size - inexact.size], counts])


def compare_tensors(name: str, a: np.ndarray, b: np.ndarray, tolerance: Tolerance) -> Check:
    if a.shape != b.shape:
        return Check(name, "values", False, f"shape {list(a.shape)} in A, {list(b.shape)} in B")
    if is_exact(a) != is_exact(b):
        return Check(name, "values", False, f"type {a.dtype} in A, {b.dtype} in B")
    if not a.size:
        return Check(name, "values", True, "empty on both sides")
    if not is_exact(a):
        return _compare_floats(name, a, b, tolerance)
    wrong = np.flatnonzero(a != b)
    message = _mismatch(a, b, len(wrong), wrong[0]) if len(wrong) else f"{a.size:,} equal"
    return Check(name, "exact", not len(wrong), message, a.size)


def _compare_floats(name: str, a: np.ndarray, b: np.ndarray, tolerance: Tolerance) -> Check:
    counts = np.zeros(len(BIN_EDGES) + 2, np.int64)
    wrong, first, numbers, largest = 0, 0, 0, 0.0
    flat_a, flat_b = a.reshape(-1), b.reshape(-1)
    for start in range(0, a.size, _CHUNK):
        x, y = flat_a[start : start + _CHUNK], flat_b[start : start + _CHUNK]
        numbers += int(np.count_nonzero(x == x))
        unequal = np.flatnonzero((x != y) & ((x == x) | (y == y)))
        counts[0] += len(x) - len(unequal)
        x, y = x[unequal].astype(np.float64), y[unequal].astype(np.float64)
        errors = np.abs(x - y)
        counts += histogram(errors)
        largest = max(largest, float(errors[np.isfinite(errors)].max(initial=0)))
        outside = unequal[~tolerance.close(x, y)]
        if len(outside) and not wrong:
            first = start + int(outside[0])
        wrong += len(outside)
    message = _mismatch(a, b, wrong, first) if wrong else f"{a.size:,} close"
    message += f"; largest error {largest:.3g} ({tolerance})"
    if not wrong and numbers < a.size:
        message += f"; {a.size - numbers:,} are NaN on both sides"
    return Check(name, "values", not wrong, message, numbers, largest, tuple(counts.tolist()))


def _mismatch(a: np.ndarray, b: np.ndarray, count: int, first: int) -> str:
    index = tuple(int(i) for i in np.unravel_index(first, a.shape))
    return (
        f"{count:,} of {a.size:,} differ, the first at {list(index)}: "
        f"{a[index]!s} in A, {b[index]!s} in B"
    )
