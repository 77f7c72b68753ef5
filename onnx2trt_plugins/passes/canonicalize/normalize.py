"""Removes differences of spelling: constants, decided branches, no-ops and repeated nodes."""

from __future__ import annotations

import math
from collections.abc import Hashable

import numpy as np
import onnx_graphsurgeon as gs

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.inference import Source
from onnx2trt_plugins.model.graph import Graph, Node, Tensor
from onnx2trt_plugins.model.io.importer import SMALL
from onnx2trt_plugins.model.op_classes import OPAQUE
from onnx2trt_plugins.model.query import following
from onnx2trt_plugins.ops import has_slots
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.editor import Editor
from onnx2trt_plugins.passes.evidence import Equivalence, Evidence

CONSTANT_FOLDING = Equivalence(
    "A deterministic node on constants gives what the runtime computes for it."
)
DECIDED_BRANCH = Equivalence("An If whose condition is the same for every input is that branch.")
NO_OP = Equivalence("A node that keeps the type, shape and order of its input gives that input.")
COMMON_SUBEXPRESSION = Equivalence(
    "Deterministic nodes with equal attributes and inputs give equal outputs."
)


def normalize(ctx: Context) -> None:
    """Repeats until nothing changes, so that a second rewrite finds nothing to do."""
    while True:
        ctx.cleanup()
        before = ctx.edits
        _simplify(ctx, ctx.model.graph, {}, _slotted(ctx))
        if ctx.edits == before:
            return


def take_ranks_from_profiles(ctx: Context) -> None:
    for tensor in ctx.model.graph.inputs:
        for profile in ctx.options.profiles:
            if tensor.shape is None and tensor.name in profile:
                tensor.shape = [None] * len(profile[tensor.name].min)


def drop_stale_sizes(ctx: Context) -> None:
    """Keep of the sizes declared inside the model those that hold: runtimes plan memory by them."""
    for node in ctx.nodes():
        for tensor in node.outputs:
            if tensor.shape is None or ctx.is_output(tensor):
                continue
            actual = ctx.facts[tensor].shape
            if actual is None or len(actual) != len(tensor.shape):
                tensor.shape = None
                continue
            pairs = zip(tensor.shape, actual, strict=True)
            tensor.shape = [None if isinstance(d, int) and d != size else d for d, size in pairs]


def inline_branch(ctx: Context, node: Node, taken: bool, evidence: Evidence) -> None:
    """Put one branch in the place of an If."""
    branch = node.attrs["then_branch" if taken else "else_branch"]
    scope, outputs, results = ctx.scope(node), list(node.outputs), branch.outputs
    editor = Editor(ctx, evidence)
    editor.insert(editor.take_nodes(branch), scope)
    editor.remove(node)
    for output, result in zip(outputs, results, strict=True):
        result.dtype = result.shape = None  # declared for the sizes that were traced
        editor.insert([gs.Node("Identity", inputs=[result], outputs=[output])], scope)


def _slotted(ctx: Context) -> set[int]:
    """Nodes whose sizes may follow from an op's number of slots, which `--set` can change later."""
    nodes, _ = following(
        ctx.model.graph,
        has_slots,
        reads=lambda node: node.inputs,
        through=lambda tensor: not ctx.facts[tensor].data_dependent,
    )
    return nodes


def _simplify(ctx: Context, scope: Graph, seen: dict[Hashable, Node], slotted: set[int]) -> None:
    """`seen` holds the nodes of the enclosing scopes, and is left as it was."""
    outer = len(seen)
    for node in list(scope.nodes):
        if not g.is_live(node) or not g.is_standard(node) or node.op in OPAQUE:
            continue
        if node.op == "If" and (condition := ctx.facts[node.inputs[0]].value) is not None:
            inline_branch(ctx, node, bool(condition.item()), DECIDED_BRANCH)
        elif inner := g.subgraphs(node):
            for graph in inner:
                _simplify(ctx, graph, seen, slotted)
        elif _is_output_copy(ctx, node) or (id(node) not in slotted and _fold(ctx, node)):
            continue
        elif _changes_nothing(ctx, node) and not _misleads_inference(ctx, node.outputs[0]):
            Editor(ctx, NO_OP).substitute(node.outputs[0], node.inputs[0])
        else:
            _merge(ctx, node, seen.setdefault(_key(node), node))
    while len(seen) > outer:
        seen.popitem()


def _merge(ctx: Context, node: Node, first: Node) -> None:
    if first is node:
        return
    for old, new in zip(list(node.outputs), list(first.outputs), strict=True):
        if old.name:
            Editor(ctx, COMMON_SUBEXPRESSION).substitute(old, new)


def _is_output_copy(ctx: Context, node: Node) -> bool:
    """An Identity that only lets a tensor be an output, under that output's name."""
    if node.op != "Identity" or not ctx.is_output(node.outputs[0]):
        return False
    source = g.producer(node.inputs[0])
    return (
        source is None or ctx.is_output(node.inputs[0]) or ctx.scope(source) is not ctx.scope(node)
    )


def _fold(ctx: Context, node: Node) -> bool:
    facts = [ctx.facts[tensor] for tensor in node.outputs]
    for fact in facts:
        if fact.source != Source.CONSTANT or fact.size > SMALL or fact.value is None:
            return False
    if any(_misleads_inference(ctx, tensor) for tensor in node.outputs):
        return False
    for tensor, fact in zip(list(node.outputs), facts, strict=True):
        constant = gs.Constant(ctx.model.names.fresh(tensor.name), np.array(fact.value))
        Editor(ctx, CONSTANT_FOLDING).substitute(tensor, constant)
    return True


def _misleads_inference(ctx: Context, tensor: Tensor) -> bool:
    """Scales from which, once stored, ONNX would infer another size than a Resize gives.

    It multiplies in float64, and ONNX Runtime then plans memory for the wrong size.
    """
    for node in tensor.outputs:
        is_scales = g.is_standard(node, "Resize") and g.optional_input(node, 2) is tensor
        if is_scales and (scales := ctx.facts[tensor].value) is not None:
            sizes = [
                size for size in ctx.facts[node.inputs[0]].shape or () if isinstance(size, int)
            ]
            products = np.outer(np.array(sizes, np.float64), scales)
            if (np.floor(products) != np.floor(products.astype(np.float32))).any():
                return True
    return False


def _changes_nothing(ctx: Context, node: Node) -> bool:
    if node.op == "Identity" or (node.op == "Concat" and len(node.inputs) == 1):
        return True
    if node.op == "Split":
        # Tracing freezes the number of detections into the Split that parts one image from none.
        return len(node.outputs) == 1 and ctx.facts[node.inputs[0]].data_dependent
    if node.op == "Resize":
        return _has_unit_scales(ctx, node)
    if node.op not in ("Cast", "Expand", "Reshape", "Slice"):
        return False
    before, after = ctx.facts[node.inputs[0]], ctx.facts[node.outputs[0]]
    if node.op == "Cast":
        return before.dtype is not None and before.dtype == after.dtype
    if (steps := g.optional_input(node, 4)) is not None:
        value = ctx.facts[steps].value
        if value is None or (value < 0).any():
            return False
    return before.shape is not None and before.shape == after.shape


def _has_unit_scales(ctx: Context, node: Node) -> bool:
    scales = g.optional_input(node, 2)
    value = None if scales is None else ctx.facts[scales].value
    plain = node.attrs.get("coordinate_transformation_mode") == "asymmetric"
    return plain and value is not None and set(value.ravel().tolist()) == {1}


def _identity(tensor: Tensor) -> Hashable:
    if isinstance(tensor, gs.Constant) and math.prod(tensor.shape) <= SMALL:
        values = tensor.values
        return values.dtype, values.shape, values.tobytes()
    return str(tensor.name)


def _spelling(attribute: object) -> Hashable:
    if isinstance(attribute, np.ndarray):  # whose repr rounds and abridges
        return attribute.dtype, attribute.shape, attribute.tobytes()
    return _identity(attribute) if isinstance(attribute, gs.Tensor) else repr(attribute)


def _key(node: Node) -> Hashable:
    attributes = frozenset(zip(node.attrs, map(_spelling, node.attrs.values()), strict=True))
    outputs = tuple([bool(tensor.name) for tensor in node.outputs])
    return node.op, attributes, tuple(map(_identity, node.inputs)), outputs, g.is_bound(node)
