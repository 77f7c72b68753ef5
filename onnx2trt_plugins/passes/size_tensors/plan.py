"""What is left of a scope's data-dependent sizes once its padded form is used."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.symbols import Dim
from onnx2trt_plugins.model.graph import Graph, Node, Tensor
from onnx2trt_plugins.ops import has_size_tensor
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.size_tensors import branches, cost, onnx_ops, plugin_ops
from onnx2trt_plugins.passes.size_tensors.padded import Padding, needed


@dataclass
class Plan:
    groups: dict[tuple[Dim, int], list[Tensor]] = field(default_factory=dict)
    """The tensors still needed at their true size; each group shares one size tensor."""
    replaced: list[Tensor] = field(default_factory=list)
    """The fixed-size tensors that are needed, and get an equal one."""
    remaining: list[Node] = field(default_factory=list)
    """Size-tensor nodes that stay."""
    stops: list[tuple[Node, str]] = field(default_factory=list)
    """Nodes that need the true size, and why."""

    @property
    def trimmed(self) -> list[Tensor]:
        return [tensor for group in self.groups.values() for tensor in group]

    @property
    def size_tensors(self) -> int:
        return len(self.groups) + len(self.remaining)


def make_plan(ctx: Context, padding: Padding, scope: Graph, starts: Callable[[Node], bool]) -> Plan:
    """Pad all that can be, from the size-tensor nodes for which `starts` is true."""
    reasons = _follow_scope(ctx, starts, padding, scope)
    for tensor in scope.outputs:
        if tensor.name in padding.at_count:
            padding.replace(tensor, padding.at_count[tensor.name])
    # No count describes the rows of several images, so they cannot be trimmed.
    padding.padded = {name: rows for name, rows in padding.padded.items() if not rows.per_image}
    return _read_plan(padding, scope, reasons)


def sized_nodes(nodes: Iterable[Node]) -> list[Node]:
    """Those with a size tensor, also in the branches of Ifs."""
    found = []
    for node in nodes:
        if has_size_tensor(node):
            found.append(node)
        elif g.is_standard(node, "If"):
            found += sized_nodes(inner for branch in g.subgraphs(node) for inner in branch.nodes)
    return found


def _follow_scope(
    ctx: Context, starts: Callable[[Node], bool], padding: Padding, scope: Graph
) -> dict[int, str]:
    reasons = {}
    for node in list(scope.nodes):
        sized = sized_nodes([node]) if padding.enters_ifs else filter(has_size_tensor, [node])
        if any(map(padding.covers, g.reads(node))) or any(map(starts, sized)):
            try:
                _follow(ctx, starts, padding, node)
            except Declined as reason:
                reasons[id(node)] = str(reason)
                for tensor in node.outputs:
                    padding.padded.pop(tensor.name, None)
                    padding.replacements.pop(tensor.name, None)
    return reasons


def _follow(ctx: Context, starts: Callable[[Node], bool], padding: Padding, node: Node) -> None:
    if id(node) in padding.on_true_rows:
        raise Declined("most of its rows would be unused")
    if g.is_plugin(node):
        plugin_ops.follow(padding, node)
    elif g.is_standard(node, "If") and padding.enters_ifs:
        branches.follow(padding, node, partial(_follow_scope, ctx, starts))
    elif g.is_standard(node):
        onnx_ops.follow(padding, node)
    else:
        raise Declined("its op is unknown")
    if not padding.required and not has_size_tensor(node) and _is_costly(ctx, padding, node):
        raise Declined("its unused rows would cost too much")


def _is_costly(ctx: Context, padding: Padding, node: Node) -> bool:
    rows = padding.padded.get(node.outputs[0].name)
    if rows is None or (shape := ctx.facts[rows.tensor].shape) is None:
        return False
    if cost.is_narrow(ctx, node, rows.tensor, rows.axis):
        return False
    if cost.is_limited(ctx, padding.count(rows.per_image or rows.size), shape[rows.axis]):
        return False
    inputs = [padding.padded[t.name].tensor if t.name in padding.padded else t for t in node.inputs]
    return not cost.is_cheap(ctx, node, inputs, rows.tensor, rows.axis)


def _read_plan(padding: Padding, scope: Graph, reasons: dict[int, str]) -> Plan:
    plan, seen = Plan(), set()
    depth: dict[str, int] = {}  # the number of trims on the longest path to a tensor
    for tensor, sources in needed(padding, scope, scope.outputs):
        rows, node = padding.padded.get(tensor.name), g.producer(tensor)
        depth[tensor.name] = max((depth[t.name] for t in sources), default=0) + bool(rows)
        if rows:
            plan.groups.setdefault((rows.size, depth[tensor.name]), []).append(tensor)
        elif tensor.name in padding.replacements:
            plan.replaced.append(tensor)
        elif sources and node is not None and id(node) not in seen:
            seen.add(id(node))
            if has_size_tensor(node):
                plan.remaining.append(node)
            if id(node) in reasons:
                plan.stops.append((node, reasons[id(node)]))
            elif any(t.name in padding.padded for t in sources):
                plan.stops.append((node, "its result cannot be padded"))
    return plan
