"""Moves each size tensor as late as it can go, or removes it: each costs a trip to the host."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NoReturn

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.graph import Graph, Node, Tensor
from onnx2trt_plugins.model.op_classes import SHAPE_OPS
from onnx2trt_plugins.model.query import following, nodes_from
from onnx2trt_plugins.ops import has_size_tensor, has_slots
from onnx2trt_plugins.ops.trim import TrimRows, trim
from onnx2trt_plugins.passes.canonicalize.branches.hoisting import result_pairs
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Equivalence, Evidence
from onnx2trt_plugins.passes.size_tensors.cost import is_weighted
from onnx2trt_plugins.passes.size_tensors.heads import heavy_nodes
from onnx2trt_plugins.passes.size_tensors.padded import Padding
from onnx2trt_plugins.passes.size_tensors.plan import Plan, make_plan, sized_nodes
from onnx2trt_plugins.passes.size_tensors.plugin_ops import only_trims
from onnx2trt_plugins.passes.size_tensors.region_check import check_region
from onnx2trt_plugins.passes.size_tensors.static_outputs import pad_outputs

PADDED_ROWS = Equivalence("The used rows of a padded tensor do not depend on its unused ones.")


def apply(ctx: Context) -> None:
    """One move in each scope. Where several size tensors stay, it can open the way for another."""
    if not ctx.options.static_outputs and _pad_ifs(ctx):
        return
    branches = {id(branch) for node in ctx.nodes("If") for branch in g.subgraphs(node)}
    _, after_slots = following(ctx.model.graph, has_slots)
    near_selection = partial(_is_near_selection, after_slots)
    for scope in reversed(list(g.scopes(ctx.model.graph))):
        if id(scope) in ctx.index.loop_bodies or ctx.options.static_outputs:
            # A branch is padded along with its If.
            if id(scope) not in branches and (sized := sized_nodes(scope.nodes)):
                _remove_all(ctx, scope, sized)
            continue
        sized = [node for node in scope.nodes if has_size_tensor(node)]
        if sized and not _sink(ctx, scope, sized, near_selection):
            _sink(ctx, scope, sized, only_trims)


def _pad_ifs(ctx: Context) -> bool:
    """TensorRT takes no size tensor in an If, and often fails on one that follows from an If's."""
    scope = ctx.model.graph
    ifs = [
        node for node in ctx.nodes("If") if ctx.scope(node) is scope and _is_in_the_way(ctx, node)
    ]
    if not ifs:
        return False
    before, _ = g.upstream([tensor for node in ifs for tensor in node.outputs])
    starts = {id(node) for node in sized_nodes(before)}
    with ctx.attempt("If", ifs[0]) as edit:
        padding = Padding(edit, required=False, enters_ifs=True)
        plan = make_plan(ctx, padding, scope, lambda node: id(node) in starts)
        done = {*padding.padded, *padding.replacements}
        if any(node.outputs[0].name in done for node in ifs):
            trimmed = _trim(edit, padding, plan)
            evidence = _evidence(edit, padding, plan, trimmed)
            reason = "its branches work on padded rows, as TensorRT takes no size tensor there"
            _commit(edit, padding, plan, trimmed, evidence, reason)
            return True
    return False


def _is_in_the_way(ctx: Context, node: Node) -> bool:
    if sized_nodes([node]):
        return True
    counted = any(ctx.facts[t].data_dependent for pair in result_pairs(node) for t in pair)
    return counted and any(map(has_size_tensor, nodes_from(node, past=lambda _: True)))


def _is_near_selection(after_slots: set[str], node: Node) -> bool:
    """After an op with slots a filter has few rows to pass, so padding it is cheap too."""
    if _feeds_selection(node):
        return True
    return not has_slots(node) and any(tensor.name in after_slots for tensor in node.inputs)


def _feeds_selection(node: Node) -> bool:
    """Padding a filter makes later nodes work on all its input; before an NMS that is cheap."""
    later = nodes_from(node, past=lambda reader: not is_weighted(reader))
    return any(only_trims(n) or has_slots(n) for n in later)


def _sink(ctx: Context, scope: Graph, sized: list[Node], starts: Callable[[Node], bool]) -> bool:
    """Pad from these nodes on, if that leaves fewer size tensors or puts one later."""
    heavy = _heavy_heads(ctx, scope, sized, starts)
    with ctx.attempt(TrimRows.__name__, sized[0], scope) as edit:
        padding = Padding(edit, required=False)
        padding.on_true_rows = heavy
        plan = make_plan(ctx, padding, scope, starts)
        moved = any(not only_trims(g.node_of(tensor)) for tensor in plan.trimmed)
        later = moved and all(only_trims(node) for node in sized if starts(node))
        if plan.size_tensors < len(sized) or (plan.size_tensors == len(sized) and later):
            trimmed = _trim(edit, padding, plan)
            evidence = _evidence(edit, padding, plan, trimmed)
            reason = _savings(len(sized), plan.size_tensors)
            _commit(edit, padding, plan, trimmed, evidence, reason)
            return True
    return False


def _heavy_heads(
    ctx: Context, scope: Graph, sized: list[Node], starts: Callable[[Node], bool]
) -> set[int]:
    """The nodes to stop in front of, unless that takes one more trip to the host."""
    heavy = set(map(id, heavy_nodes(ctx, scope)))
    if not heavy:
        return heavy
    counts = []
    for stops in (heavy, set()):
        with ctx.attempt(TrimRows.__name__, sized[0], scope) as edit:
            padding = Padding(edit, required=False)
            padding.on_true_rows = stops
            counts.append(make_plan(ctx, padding, scope, starts).size_tensors)
    return heavy if counts and counts[0] <= counts[-1] else set()


def _remove_all(ctx: Context, scope: Graph, sized: list[Node]) -> None:
    """For a scope that may hold no size tensor. Only the model's outputs can stay padded."""
    with ctx.attempt(TrimRows.__name__, sized[0], scope) as edit:
        padding = Padding(edit, required=True)
        plan = make_plan(ctx, padding, scope, lambda _: True)
        if plan.stops:
            causes = [stop for stop in plan.stops if stop[0].op not in SHAPE_OPS]
            _refuse(ctx, scope, *(causes or plan.stops)[0])
        for tensor in plan.trimmed:
            if scope is not ctx.model.graph or not ctx.is_output(tensor):
                _refuse(ctx, scope, g.node_of(tensor), "its result has that size")
        try:
            evidence = _evidence(edit, padding, plan, _trim(edit, padding, plan))
        except Declined as reason:
            _refuse(ctx, scope, sized[0], f"with padded rows {reason}")
        outputs = []
        for (size, _), group in plan.groups.items():
            outputs += pad_outputs(edit, padding, size, group)
        _commit(edit, padding, plan, outputs, evidence, _savings(len(sized), 0))


def _savings(before: int, after: int) -> str:
    if before == after:
        return "with padded rows, the size tensors come later"
    return f"padded rows take the number of size tensors from {before} to {after}"


def _refuse(ctx: Context, scope: Graph, node: Node, reason: str) -> NoReturn:
    way_out = "TensorRT allows none inside a Loop"
    if id(scope) not in ctx.index.loop_bodies:
        way_out = "drop --static-outputs"
    ctx.refuse(node.op, node, f"it needs a data-dependent size, as {reason}; {way_out}")


def _trim(edit: Edit, padding: Padding, plan: Plan) -> list[Tensor]:
    """A tensor for each of `plan.trimmed`."""
    results = []
    for (size, _), group in plan.groups.items():
        rows = [padding.padded[tensor.name] for tensor in group]
        tensors, axes = [each.tensor for each in rows], [each.axis for each in rows]
        results += trim(edit, padding.count(size), *tensors, axes=axes)
    return results


def _evidence(edit: Edit, padding: Padding, plan: Plan, trimmed: list[Tensor]) -> Evidence:
    new = [padding.replacements[tensor.name][1] for tensor in plan.replaced]
    return check_region(edit, padding, plan.replaced + plan.trimmed, new + trimmed) or PADDED_ROWS


def _commit(
    edit: Edit, padding: Padding, plan: Plan, ends: list[Tensor], evidence: Evidence, reason: str
) -> None:
    pairs = [*padding.replacements.values(), *zip(plan.trimmed, ends, strict=True)]
    edit.commit([old for old, _ in pairs], [new for _, new in pairs], evidence, reason)
