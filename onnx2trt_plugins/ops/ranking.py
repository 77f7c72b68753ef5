"""The order that every selecting op uses, and the small helpers that the box ops' bodies share.

Higher values come first, NaN before all others, and on a tie the lower index. ONNX Runtime's TopK
and NMS leave NaN undefined, so bodies sort float64 keys in which NaN and "absent" have a place.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor

INT32_MAX = 2**31 - 1
LOWEST = float(np.finfo(np.float32).min)
ABSENT = np.float64(-np.inf)
"""The key of an element that takes no part."""
NAN_PASSING = {"not_lt": "ge", "not_le": "gt"}
"""The tests that pass NaN, and what each is to other values."""
TESTS = ("none", "ge", "gt", *NAN_PASSING)


def require(condition: object, message: str) -> None:
    if not condition:
        raise Declined(message)


def require_choice(op: object, name: str, *choices: str) -> None:
    value = getattr(op, name)
    require(value in choices, f"{name} is {value!r}, and must be one of {', '.join(choices)}")


def require_range(op: object, name: str, low: float, high: float = INT32_MAX) -> None:
    value = getattr(op, name)
    require(low <= value <= high, f"{name} is {value}, and must be from {low} to {high}")


def compare(b: Builder, test: str, value: Tensor, threshold: Any) -> Tensor | None:
    """Which values pass one of `TESTS`; None for the test that all pass."""
    if test == "none":
        return None
    if test in NAN_PASSING:
        return b.Not(b.one("Less" if test == "not_lt" else "LessOrEqual", value, threshold))
    return b.one("GreaterOrEqual" if test == "ge" else "Greater", value, threshold)


def both(b: Builder, first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """And, where None stands for all true."""
    if first is None or second is None:
        return second if first is None else first
    return b.And(first, second)


def rank_key(b: Builder, values: Tensor, present: Tensor | None = None) -> Tensor:
    finite = b.Clip(b.Cast(values, to=np.float64), np.float64(-1e300), np.float64(1e300))
    key = b.Where(b.IsNaN(values), np.float64(np.inf), finite)
    return key if present is None else b.Where(present, key, ABSENT)


def best(b: Builder, key: Tensor, limit: int | None = None, largest: bool = True) -> Tensor:
    """Indices of the first `limit` keys in order, or of all, along the last axis."""
    length = b.Shape(key, start=-1)
    k = length if limit is None else b.Min(length, [limit])
    return b.many("TopK", 2, key, k, axis=-1, largest=int(largest))[1]


def dim(b: Builder, tensor: Tensor, axis: int) -> Tensor:
    """One dimension, as a vector of one element."""
    return b.Shape(tensor, start=axis, end=axis + 1)


def shaped(b: Builder, tensor: Tensor, *dims: Any) -> Tensor:
    """A Reshape to dimensions that may be 0, each an int or a vector."""
    pieces = [[d] if isinstance(d, int) else d for d in dims]
    return b.Reshape(tensor, b.Concat(*pieces, axis=0), allowzero=1)


def count_up(b: Builder, length: Tensor) -> Tensor:
    return b.Range(0, b.Squeeze(length, [0]), 1)


def below_count(b: Builder, rows: Tensor, count: Tensor) -> Tensor:
    """Which row numbers, `[M]` or `[N, M]`, come before their image's count."""
    counts = shaped(b, b.Cast(count, to=np.int64), b.Unsqueeze(b.Size(count), [0]), 1)
    return b.Less(rows, counts)


def take(b: Builder, values: Tensor, index: Tensor) -> Tensor:
    """`values[n, index[n, i]]`."""
    return b.GatherElements(values, index, axis=1)


def take_boxes(b: Builder, boxes: Tensor, index: Tensor) -> Tensor:
    return take(b, boxes, b.Expand(b.Unsqueeze(index, [2]), [1, 1, 4]))


def append(b: Builder, values: Tensor, slots: Any, fill: Any = None, axis: int = 1) -> Tensor:
    """Adds `slots` elements, zero unless given, at the end of an axis."""
    amounts = [0, slots] if isinstance(slots, int) else b.Concat([0], slots, axis=0)
    return b.Pad(values, amounts, fill, [axis])


def nms_in_order(
    b: Builder,
    boxes: Tensor,
    place: Tensor,
    present: Tensor | None,
    limit: Any,
    iou: Any,
    **form: int,
) -> Tensor:
    """ONNX's NMS, visiting the boxes that are present by ascending `place`."""
    priority = b.Neg(b.Cast(place, to=np.float32))
    if present is not None:
        priority = b.Where(present, priority, -np.inf)
    return b.NonMaxSuppression(boxes, priority, limit, iou, [LOWEST], **form)
