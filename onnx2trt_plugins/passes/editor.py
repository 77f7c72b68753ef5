"""Every change to a graph's nodes and edges. Passes may not use `model.graph`'s own setters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import onnx_graphsurgeon as gs

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.graph import Graph, Node, Tensor
from onnx2trt_plugins.passes.evidence import Evidence, Requested
from onnx2trt_plugins.passes.graph_index import GraphIndex

if TYPE_CHECKING:
    from onnx2trt_plugins.passes.context import Context


class Editor:
    """Changes the graph on the strength of one piece of evidence."""

    def __init__(self, ctx: Context, evidence: Evidence) -> None:
        self._ctx, self._evidence = ctx, evidence

    def insert(self, nodes: Iterable[Node], scope: Graph) -> None:
        """Put nodes into a scope, in any order."""
        nodes = list(nodes)
        scope.nodes.extend(nodes)
        self._ctx.index.add(nodes, scope)
        self._changed()

    def take_nodes(self, scope: Graph) -> list[Node]:
        """Empty a subgraph that is about to go, so that its nodes can be inserted elsewhere."""
        nodes, scope.nodes, scope.outputs = scope.nodes, [], []
        self._changed()
        return nodes

    def remove(self, node: Node) -> None:
        g.disconnect(node)
        self._changed()

    def set_input(self, node: Node, index: int, tensor: Tensor) -> None:
        g.set_input(node, index, tensor)
        self._changed()

    def add_input(self, node: Node, tensor: Tensor) -> None:
        node.inputs.append(tensor)
        self._changed()

    def set_result(self, graph: Graph, index: int, tensor: Tensor) -> None:
        """Make the tensor an output of a subgraph, in the place of another."""
        graph.outputs[index] = tensor
        self._ctx.index.outputs.add(tensor.name)
        self._changed()

    def add_output(self, tensor: Tensor) -> None:
        self._ctx.model.graph.outputs.append(tensor)
        self._ctx.index.outputs.add(tensor.name)
        self._changed()

    def drop_carried(self, loop: Node, index: int) -> None:
        """Take one loop-carried value from a Loop and its body."""
        body = loop.attrs["body"]
        del body.inputs[2 + index], body.outputs[1 + index]
        del loop.inputs[2 + index], loop.outputs[index]
        self._changed()

    def add_carried(self, loop: Node, start: Tensor, given: Tensor, result: Tensor) -> None:
        """Give a Loop one more value to carry, which only its body reads."""
        body, count = loop.attrs["body"], len(loop.inputs) - 2
        body.inputs.append(given)
        body.outputs.insert(1 + count, result)
        loop.inputs.append(start)
        loop.outputs.insert(count, gs.Variable(self._ctx.model.names.fresh(result.name)))
        self._ctx.index.outputs.add(result.name)
        self._changed()

    def add_scan_output(self, loop: Node, item: Tensor, stacked: Tensor) -> None:
        loop.attrs["body"].outputs.append(item)
        loop.outputs.append(stacked)
        self._ctx.index.outputs.add(item.name)
        self._changed()

    def set_outputs(self, tensors: Sequence[Tensor]) -> None:
        graph, names = self._ctx.model.graph, self._ctx.index.outputs
        names.difference_update(tensor.name for tensor in graph.outputs)
        names.update(tensor.name for tensor in tensors)
        graph.outputs = list(tensors)
        self._changed()

    def rename(self, tensor: Tensor, name: str) -> None:
        """Give a tensor this very name. One that has it already gets another."""
        ctx = self._ctx
        if ctx.model.names.fresh(name) != name:
            spare = ctx.model.names.fresh(name)
            for scope in g.scopes(ctx.model.graph):
                used = [t for node in scope.nodes for t in (*node.inputs, *node.outputs)]
                for holder in (*scope.inputs, *used):
                    if holder.name == name:
                        holder.name = spare
        tensor.name = name
        ctx.index = GraphIndex(ctx.model.graph)
        self._changed()

    def substitute(self, old: Tensor, new: Tensor) -> None:
        """Let `new` stand for `old`, which keeps its name if it is an output."""
        ctx = self._ctx
        g.redirect(old, new)
        if ctx.is_output(old):
            scope, maker = ctx.scope(g.node_of(old)), g.producer(new)
            if ctx.index.scopes.get(id(maker)) is scope and not ctx.is_output(new):
                self._take_over(old, new)
            else:
                self._detach(old)
                self.insert([gs.Node("Identity", inputs=[new], outputs=[old])], scope)
        self._changed()

    def replace(
        self, old: Sequence[Tensor], new: Sequence[Tensor], nodes: Sequence[Node], scope: Graph
    ) -> int:
        """Insert the nodes and put `new` in the place of `old`; count the nodes removed."""
        sources = [g.producer(tensor) for tensor in old]
        self.insert(nodes, scope)
        fresh = {id(node) for node in nodes}
        renamed: dict[str, Tensor] = {}
        for before, after in zip(old, new, strict=True):
            after = renamed.get(after.name, after)
            if id(g.producer(after)) in fresh and after.name not in renamed:
                self._take_over(before, after)
                renamed[after.name] = renamed[before.name] = before
            elif after is not before:
                self.substitute(before, after)
        removed = self._prune(sources)
        self._prune(nodes)
        return removed

    def _take_over(self, old: Tensor, new: Tensor) -> None:
        """Move `old` to the node that makes `new`, so that its name and its readers stay."""
        node = g.node_of(new)
        self._detach(old)
        g.set_output(node, node.outputs.index(new), old)
        g.redirect(new, old)

    def _detach(self, tensor: Tensor) -> None:
        """Take a tensor from its producer, which gets an unused one in its place."""
        node = g.node_of(tensor)
        spare = gs.Variable(self._ctx.model.names.fresh(tensor.name))
        g.set_output(node, node.outputs.index(tensor), spare)

    def _prune(self, nodes: Iterable[Node | None]) -> int:
        """Disconnect those of the nodes that nothing uses, and so on upstream; count them."""
        stack, removed = list(nodes), 0
        while stack:
            node = stack.pop()
            if node is None or not g.is_live(node) or any(map(self._ctx.is_used, node.outputs)):
                continue
            stack += map(g.producer, g.reads(node))
            g.disconnect(node)
            removed += 1
        return removed

    def _changed(self) -> None:
        self._ctx.edits += 1
        self._ctx.evidence.add(self._evidence)
        if isinstance(self._evidence, Requested):
            self._ctx.invalidate()
