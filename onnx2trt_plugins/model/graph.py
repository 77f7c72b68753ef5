"""Walking and editing GraphSurgeon graphs.

Tensors are not hashable, so collections are keyed by name; names are unique across all scopes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias, TypeGuard

import onnx
import onnx_graphsurgeon as gs

Tensor: TypeAlias = gs.Tensor
Node: TypeAlias = gs.Node
Graph: TypeAlias = gs.Graph

PLUGIN_DOMAIN = "onnx2trt_plugins"
BOUND = f"{PLUGIN_DOMAIN}.profile_bound"
SHAPE_CHECK = f"{PLUGIN_DOMAIN}.shape_check"
INPUT_CHECK = f"{PLUGIN_DOMAIN}.input_check"
"""Roles of standard nodes that we add for one profile, and renew for another."""


class Names:
    """Hands out names that nothing in the model has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._counts[hint] = self._counts.get(hint, 0) + 1
            name = f"{hint}_{self._counts[hint]}"
        self._taken.add(name)
        return name

    def release(self, names: Iterable[str]) -> None:
        """Let the names of things that have left the model be handed out again."""
        self._taken.difference_update(names)


def is_standard(node: Node | None, *ops: str) -> TypeGuard[Node]:
    """Whether the node is an ONNX op, and one of `ops` if any are given."""
    return node is not None and not node.domain and (not ops or node.op in ops)


def is_plugin(node: Node | None, *ops: str) -> TypeGuard[Node]:
    """Whether the node is one of our ops, and one of `ops` if any are given."""
    if node is None or not (node.domain or "").startswith(PLUGIN_DOMAIN):
        return False
    return not ops or node.op in ops


def role(node: Node) -> str:
    """What we added the node for. Its doc string keeps that, which any version of ONNX has."""
    origin = getattr(node, "origin", None)
    return "" if origin is None else str(origin.doc_string)


def set_role(node: Node, role: str) -> None:
    node.origin = onnx.NodeProto(doc_string=role)


def is_bound(node: Node | None) -> TypeGuard[Node]:
    return is_standard(node, "Min") and role(node) == BOUND


def producer(tensor: Tensor) -> Node | None:
    """The node that makes the tensor; None for constants and inputs."""
    return tensor.inputs[0] if tensor.inputs else None


def node_of(tensor: Tensor) -> Node:
    """The producer of a tensor that is known to be computed."""
    return tensor.inputs[0]


def optional_input(node: Node, index: int) -> Tensor | None:
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def label(node: Node) -> str:
    """What messages call a node: its name, or else that of its first output."""
    return str(node.name or next((t.name for t in node.outputs if t.name), node.op))


def subgraphs(node: Node) -> list[Graph]:
    if not node.attrs or gs.Graph not in map(type, node.attrs.values()):
        return []
    return [value for _, value in sorted(node.attrs.items()) if isinstance(value, gs.Graph)]


def scopes(graph: Graph) -> Iterator[Graph]:
    """The graph and every graph nested in it, outer ones first."""
    yield graph
    for node in graph.nodes:
        if node.attrs:
            for inner in subgraphs(node):
                yield from scopes(inner)


def all_nodes(graph: Graph) -> list[Node]:
    return [node for scope in scopes(graph) for node in scope.nodes]


def reads(node: Node) -> list[Tensor]:
    """A node's inputs, then the tensors that its subgraphs take from outside."""
    tensors = [t for t in node.inputs if t.name]
    if not node.attrs:
        return tensors
    for inner in subgraphs(node):
        local = {t.name for n in inner.nodes for t in n.outputs} | {t.name for t in inner.inputs}
        used = [t for n in inner.nodes for t in reads(n)] + list(inner.outputs)
        tensors += [t for t in used if t.name not in local]
    return tensors


def upstream(
    outputs: Sequence[Tensor], stop: Callable[[Tensor], bool] = lambda _: False
) -> tuple[list[Node], list[Tensor]]:
    """The nodes that compute `outputs`, in running order, and the variables they start from.

    The walk ends at constants, at graph inputs and wherever `stop` is true.
    """
    nodes, starts = [], []
    seen: set[str] = set()
    stack: list[tuple[Node | None, Iterator[Tensor]]] = [(None, iter(outputs))]
    while stack:
        for tensor in stack[-1][1]:
            if tensor.name in seen or isinstance(tensor, gs.Constant):
                continue
            node = producer(tensor)
            if node is None or stop(tensor):
                seen.add(tensor.name)
                starts.append(tensor)
                continue
            seen.add(tensor.name)
            if len(node.outputs) > 1:
                seen.update(t.name for t in node.outputs if t is not tensor and not stop(t))
            stack.append((node, iter(reads(node))))
            break
        else:
            if done := stack.pop()[0]:
                nodes.append(done)
    return nodes, starts


def upstream_within(graph: Graph, outputs: Sequence[Tensor]) -> list[Node]:
    """The nodes of this one scope that compute `outputs`, in running order."""
    local = {id(node) for node in graph.nodes}
    return upstream(outputs, lambda tensor: id(producer(tensor)) not in local)[0]


def is_live(node: Node) -> bool:
    return bool(node.outputs)


def disconnect(node: Node) -> None:
    """Take a node out of the graph; `cleanup` later drops it from the list of nodes."""
    for inner in subgraphs(node):
        for child in inner.nodes:
            disconnect(child)
    for index in reversed(range(len(node.inputs))):
        _unlink(node.inputs[index].outputs, node)
    for tensor in node.outputs:
        _unlink(tensor.inputs, node)
    list.clear(node.inputs)
    list.clear(node.outputs)


def set_input(node: Node, index: int, tensor: Tensor) -> None:
    _unlink(node.inputs[index].outputs, node)
    list.__setitem__(node.inputs, index, tensor)
    list.append(tensor.outputs, node)


def set_output(node: Node, index: int, tensor: Tensor) -> None:
    _unlink(node.outputs[index].inputs, node)
    list.__setitem__(node.outputs, index, tensor)
    list.append(tensor.inputs, node)


def _unlink(nodes: list[Node], node: Node) -> None:
    # GraphSurgeon removes by structural equality, which is slow and can hit an equal node.
    list.__delitem__(nodes, operator.indexOf(map(id, nodes), id(node)))


def redirect(old: Tensor, new: Tensor) -> None:
    """Make every node that reads `old` read `new`."""
    readers = list(old.outputs)
    list.clear(old.outputs)
    list.extend(new.outputs, readers)
    for node in {id(reader): reader for reader in readers}.values():
        for index, tensor in enumerate(node.inputs):
            if tensor is old:
                list.__setitem__(node.inputs, index, new)


def cleanup(graph: Graph) -> None:
    """Drop unused nodes and sort the rest, in every scope."""
    for node in graph.nodes:
        for inner in subgraphs(node):
            if is_live(node):
                cleanup(inner)
    used = upstream_within(graph, graph.outputs)
    kept = {id(node) for node in used}
    for node in graph.nodes:
        if id(node) not in kept and is_live(node):
            disconnect(node)
    graph.nodes = used
