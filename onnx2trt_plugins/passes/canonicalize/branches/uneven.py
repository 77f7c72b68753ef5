"""TensorRT-RTX fails on an If whose results share one dynamic dimension and differ in another.

One more element in one branch, along each axis that may be shared, makes those differ too. It is
cut off again behind the If, and still only one branch runs.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Graph, Node, Tensor
from onnx2trt_plugins.passes.canonicalize.branches.hoisting import result_pairs
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Equivalence

LENGTHENED_BRANCH = Equivalence(
    "What one branch of an If appends to its results, a Slice behind the If cuts off again."
)


def apply(ctx: Context) -> None:
    for node in reversed(list(ctx.nodes("If"))):  # inner ones first
        shared = zip(shared_axes(ctx.facts, node), result_pairs(node), strict=True)
        axes = [
            _maybe_equal_axes(ctx.facts, *pair) if some and not _seem_even(ctx, *pair) else []
            for some, pair in shared
        ]
        if any(axes):
            with ctx.attempt("If", node) as edit:
                _lengthen(edit, node, axes)


def shared_axes(facts: Facts, node: Node) -> list[list[int]]:
    """For each output whose shapes differ, the axes on which they have one dynamic size."""
    axes = []
    for pair in result_pairs(node):
        a, b = (facts[tensor] for tensor in pair)
        uneven = a.rank == b.rank and a.shape != b.shape
        dims = zip(a.shape or (), b.shape or (), strict=False)
        shared = [axis for axis, (x, y) in enumerate(dims) if isinstance(x, str) and x == y]
        axes.append(shared if uneven and not (a.data_dependent or b.data_dependent) else [])
    return axes


def _seem_even(ctx: Context, first: Tensor, second: Tensor) -> bool:
    """Such an If builds as it is, while a lengthened one stops a later If that holds a plugin."""
    if not ctx.options.profiles:
        return False
    shapes = [(facts[first].static_shape, facts[second].static_shape) for facts in ctx.samples]
    return all(a is not None and a == b for a, b in shapes)


def _maybe_equal_axes(facts: Facts, first: Tensor, second: Tensor) -> list[int]:
    """TensorRT sees through more than we do, such as a Reshape to rows and back."""
    dims = zip(facts[first].shape or (), facts[second].shape or (), strict=True)
    return [
        axis
        for axis, (x, y) in enumerate(dims)
        if isinstance(x, str)
        and isinstance(y, str)
        and facts.symbols.expand(facts.symbols.sum([x, 1])) != facts.symbols.expand(y)
    ]


def _lengthen(edit: Edit, node: Node, axes: list[list[int]]) -> None:
    branches = {
        name: edit.subgraph(partial(_branch, node.attrs[name], axes, extra))
        for name, extra in (("then_branch", 1), ("else_branch", 0))
    }
    *results, mark = edit.many("If", len(axes) + 1, node.inputs[0], **branches)
    # A size tells which branch ran: the condition itself may be no shape tensor.
    extra = edit.Sub(edit.Shape(mark), [1])
    for index, shared in enumerate(axes):
        if shared:
            ends = edit.Sub(edit.Gather(edit.Shape(results[index]), shared), extra)
            results[index] = edit.Slice(results[index], [0] * len(shared), ends, shared)
    reason = "its branches now differ in every dynamic size, as TensorRT-RTX needs"
    edit.commit(node.outputs[:], results, LENGTHENED_BRANCH, reason)


def _branch(branch: Graph, axes: list[list[int]], extra: int, b: Builder) -> list[Tensor]:
    copies: dict[str, Tensor] = {}
    b.clone(branch.nodes, copies)
    results = []
    for tensor, shared in zip(branch.outputs, axes, strict=True):
        result = copies.get(tensor.name, tensor)
        if shared and extra:
            rank = b.rank(tensor)
            result = b.Pad(result, [0] * rank + [extra * (axis in shared) for axis in range(rank)])
        results.append(result)
    return [*results, b.tensor(np.zeros(1 + extra, np.float32))]
