"""The input shapes at which box subgraphs are traced and proved."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model.facts import Facts
from onnx2trt_plugins.model.runtime import RunError
from onnx2trt_plugins.rewrite.context import Context

T = TypeVar("T")


class TooSmall(Declined):
    """A larger sample would show more."""


def samples(ctx: Context) -> list[Facts]:
    """The context's samples, smallest first, with dynamic batches of at most two.

    Two images show how a graph treats a batch, so the first sample has two even if no profile does.
    """
    inputs = {tensor.name: tensor.shape for tensor in ctx.model.graph.inputs}
    batched = {n for n, s in inputs.items() if s and len(s) > 1 and not isinstance(s[0], int)}
    ordered = sorted(ctx.samples, key=_elements)
    if not any(len(inputs[name]) > 2 for name in batched):
        return ordered
    widest = max(batched, key=lambda name: len(inputs[name]))

    def with_batch(sample: Facts, batch: int) -> Facts:
        shapes = dict(sample.input_shapes)
        own = shapes[widest][0]
        for name in batched:
            shapes[name] = (batch, *shapes[name][1:]) if shapes[name][0] == own else shapes[name]
        return sample if batch == own else Facts(ctx.model, shapes)

    pairs = [with_batch(sample, 2) for sample in ordered]
    return [*pairs, with_batch(ordered[0], 1), *(s for s in ordered[1:] if _batch(s, widest) == 1)]


def _batch(sample: Facts, name: str) -> int | None:
    return sample.input_shapes[name][0]


def _elements(sample: Facts) -> int:
    return sum(math.prod(size or 1 for size in shape) for shape in sample.input_shapes.values())


def first_readable(candidates: list[Facts], read: Callable[[Facts, bool], T]) -> T:
    """`read(sample, strict)` at the first sample where the graph runs and is not `TooSmall`."""
    problem = "there is no sample shape"
    for strict in (True, False):
        for sample in candidates:
            try:
                return read(sample, strict)
            except (RunError, TooSmall, IndexError, ValueError) as error:  # NumPy's, for shapes
                problem = str(error)
            except RecursionError:
                raise Declined("the subgraph is too deep to follow") from None
    raise Declined(f"the subgraph cannot be followed at the sample shapes: {problem}")
