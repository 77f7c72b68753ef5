"""Spells out the batch that `reshape(x, [-1, n, ...])` gives to what a Loop cuts into tiles.

TensorFlow's padded NMS starts so. Its Loop keeps its sizes only if there is a box and an image,
which for inputs of any length nothing but the profile says.
"""

from __future__ import annotations

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.symbols import Dim
from onnx2trt_plugins.model.graph import Node
from onnx2trt_plugins.model.io import profile_metadata
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.evidence import Equivalence

SOME_BATCH = Equivalence(
    "Within a profile of no empty inputs, a Reshape's -1 is their quotient, and at least 1."
)


def apply(ctx: Context) -> None:
    filled = _never_empty(ctx)
    for node in _before_tiled_state(ctx):
        data, target = ctx.facts[node.inputs[0]], ctx.facts[node.inputs[1]].elements()
        if not target or target[0] != -1 or not data.shape or len(target) == 1:
            continue
        unsure = [s for s in (*data.shape, *target[1:]) if not ctx.facts.symbols.at_least(s, 1)]
        if unsure and filled.issuperset(unsure):
            _spell_out(ctx, node)


def _never_empty(ctx: Context) -> set[Dim]:
    """The sizes of the inputs that no profile lets be 0."""
    profiles = ctx.options.profiles or [{}]
    return {
        size
        for tensor in ctx.model.graph.inputs
        if all(tensor.name in profile and all(profile[tensor.name].min) for profile in profiles)
        for size in ctx.facts[tensor].shape or ()
    }


def _before_tiled_state(ctx: Context) -> list[Node]:
    """The Reshapes that lead to a state which its Loop both slices and reshapes."""
    starts = [
        start
        for loop in ctx.nodes("Loop")
        if ctx.scope(loop) is ctx.model.graph
        for start, state in zip(loop.inputs[2:], loop.attrs["body"].inputs[2:], strict=False)
        if {"Slice", "Reshape"} <= {reader.op for reader in state.outputs}
    ]
    return [node for node in g.upstream(starts)[0] if g.is_standard(node, "Reshape")]


def _spell_out(ctx: Context, node: Node) -> None:
    data, target = node.inputs
    with ctx.attempt("Reshape", node) as edit:
        rest = edit.Slice(target, [1], [len(ctx.facts[target].elements() or ())])
        batch = edit.Shape(data, end=1)
        for axis in range(1, edit.rank(data)):
            batch = edit.Mul(batch, edit.Shape(data, start=axis, end=axis + 1))
        for axis in range(len(ctx.facts[rest].elements() or ())):
            batch = edit.Div(batch, edit.Gather(rest, [axis]))
        sizes = edit.Concat(edit.Max(batch, [1]), rest, axis=0)
        reason = "its batch is at least 1 within the profile, as a Loop after it needs"
        edit.commit(node.outputs[:], [edit.Reshape(data, sizes, allowzero=1)], SOME_BATCH, reason)
        profile_metadata.record(ctx.model, profile_metadata.BRANCHES, ctx.options.profiles)
