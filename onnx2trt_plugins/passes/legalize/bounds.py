"""Gives TensorRT the true bound of each computed size.

It bounds each term of a formula apart, so for a resized image it plans maps many times too large.
A Min with the greatest value that any shape in the profile gives changes no result there,
and a check makes any greater size fail.
"""

from __future__ import annotations

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.profile_bounds import ProfileBounds
from onnx2trt_plugins.model.analysis.tensor_info import Source
from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.io import profile_metadata
from onnx2trt_plugins.model.op_classes import INT32_MAX
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.editor import Editor
from onnx2trt_plugins.passes.evidence import Equivalence
from onnx2trt_plugins.passes.legalize.shape_checks import one_or_fail

PROFILE_BOUND = Equivalence(
    "A checked bound gives the size itself within the profile, and that or a failure outside it."
)
RENEWED_BOUND = Equivalence(
    "A bound that is renewed for other profiles, or for none, gives the size itself within those."
)

_SIZES = {"Resize": 3, "Pad": 1}


def apply(ctx: Context) -> None:
    profiles = [ProfileBounds(ctx.facts, profile) for profile in ctx.options.profiles]
    for node in ctx.nodes("Min", *_SIZES):
        if g.is_bound(node):
            _renew(ctx, node, profiles)
        elif profiles and node.op in _SIZES and node.outputs[0].name not in ctx.idle_pads:
            _add(ctx, node, profiles)
    if profiles and any(map(g.is_bound, g.all_nodes(ctx.model.graph))):
        profile_metadata.record(ctx.model, profile_metadata.BOUNDS, ctx.options.profiles)
    else:
        profile_metadata.remove(ctx.model, profile_metadata.BOUNDS)


def _greatest(profiles: list[ProfileBounds], sizes: Tensor) -> np.ndarray:
    greatest = [[high for _, high in profile.extremes(sizes)] for profile in profiles]
    return np.asarray(np.max(greatest, axis=0), np.int64)


def _is_loose(ctx: Context, sizes: Tensor) -> bool:
    """TensorRT's own bound is tight for sums and products of dimensions, and for remainders."""
    fact, plain = ctx.facts[sizes], ctx.facts.symbols.sizes
    computed = (isinstance(term, str) and term not in plain for term in fact.elements() or ())
    if fact.source != Source.SHAPE or not any(computed):
        return False
    formula, _ = g.upstream([sizes], lambda tensor: g.is_standard(g.producer(tensor), "Shape"))
    return all(node.op != "Mod" for node in formula)


def _add(ctx: Context, node: Node, profiles: list[ProfileBounds]) -> None:
    sizes = g.optional_input(node, _SIZES[node.op])
    if sizes is None or g.is_bound(g.producer(sizes)) or not _is_loose(ctx, sizes):
        return
    try:
        bound = _greatest(profiles, sizes)
    except Declined as reason:
        if node.op == "Resize":
            ctx.note("declined", "Resize", node, f"its size gets no bound, as {reason}")
        return
    b = Builder(ctx.model, ctx.facts, f"{g.label(node)}/")
    limited = b.Min(sizes, _checked_limit(b, sizes, bound))
    g.set_role(g.node_of(limited), g.BOUND)
    editor = Editor(ctx, PROFILE_BOUND)
    editor.insert(b.nodes, ctx.scope(node))
    editor.set_input(node, _SIZES[node.op], limited)
    ctx.note("restated", node.op, node, f"bounded by {bound.tolist()}, its most within the profile")


def _checked_limit(b: Builder, sizes: Tensor, bound: np.ndarray) -> Tensor:
    """The bound, where no size exceeds it. Fixed sizes stay fixed: they do not pass the check."""
    elements = b.facts[sizes].elements() or [""] * bound.size
    varying = np.array([isinstance(element, str) for element in elements])
    return b.Where(varying, b.Add(bound - 1, one_or_fail(b, b.Sub(sizes, bound))), bound)


def _renew(ctx: Context, node: Node, profiles: list[ProfileBounds]) -> None:
    """An earlier rewrite may have had other profiles."""
    b, (sizes, limit) = Builder(ctx.model, ctx.facts, f"{g.label(node)}/"), node.inputs
    try:
        bound = _greatest(profiles, sizes) if profiles else None
    except Declined:
        bound = None
    for profile in profiles:
        profile.equate(node.outputs[0], sizes)
    if bound is None:
        if ctx.facts[limit].elements() == [INT32_MAX]:
            return
        renewed = b.tensor([INT32_MAX])  # the node stays, for a later profile
    else:
        checked = g.producer(limit)
        if g.is_standard(checked, "Where") and ctx.facts[checked.inputs[2]].elements() == [*bound]:
            return
        renewed = _checked_limit(b, sizes, bound)
    editor = Editor(ctx, RENEWED_BOUND)
    editor.insert(b.nodes, ctx.scope(node))
    editor.set_input(node, 1, renewed)
