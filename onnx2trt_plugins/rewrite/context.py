"""What rules work with: the graph, what is known of it, and edits that are proved or undone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NoReturn

import onnx
import onnx_graphsurgeon as gs

from onnx2trt_plugins.backends import BACKENDS, Backend
from onnx2trt_plugins.errors import ConversionError, Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.export import constants, onnx_dtype
from onnx2trt_plugins.model.facts import Facts
from onnx2trt_plugins.model.graph import Graph, Node, Tensor
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.profiles import sample_shapes
from onnx2trt_plugins.rewrite.options import Action, Finding, RewriteOptions
from onnx2trt_plugins.rewrite.proof import Case, Compare, exact, prove


class Context:
    def __init__(self, model: Model, options: RewriteOptions | None = None) -> None:
        self.model = model
        self.options = options or RewriteOptions()
        self.findings: list[Finding] = []
        self.facts = Facts(model)
        """True for every input."""
        self.edits = 0
        self._scopes: dict[int, Graph] = {}
        self._loops: set[int] = set()
        self._outputs: set[str] = set()
        self._returned: dict[str, Node] = {}
        self._tidied_at = -1
        self.tidy()

    @cached_property
    def samples(self) -> list[Facts]:
        """Facts at several input shapes: those of the profiles, or else chosen ones."""
        shapes = sample_shapes(self.model.graph.inputs, self.options.profiles)
        return [Facts(self.model, sample) for sample in shapes]

    @property
    def backends(self) -> list[Backend]:
        """The back ends that the result must suit."""
        chosen = self.options.backend
        return [BACKENDS[chosen]] if chosen else list(BACKENDS.values())

    def forget(self) -> None:
        """Drop all facts; needed after an edit that changes what a tensor holds."""
        self.facts = Facts(self.model)
        self.__dict__.pop("samples", None)
        self.edits += 1

    def tidy(self) -> None:
        """Drop unused nodes and sort the rest."""
        if self._tidied_at == self.edits:
            return
        self._tidied_at = self.edits
        g.tidy(self.model.graph)
        self._returned = {}
        self._scopes, self._loops, self._outputs = {}, set(), set()
        for scope in g.scopes(self.model.graph):
            self._outputs.update(tensor.name for tensor in scope.outputs)
            for node in scope.nodes:
                self._scopes[id(node)] = scope
                if node.op != "If" or id(scope) in self._loops:
                    self._loops.update(map(id, g.subgraphs(node)))
                if node.op == "If":
                    self._returned.update(
                        (t.name, node) for s in g.subgraphs(node) for t in s.outputs
                    )

    def nodes(self, *ops: str) -> Iterator[Node]:
        """The standard nodes of these ops in all scopes, less those that are replaced meanwhile."""
        self.tidy()
        found = [node for node in g.all_nodes(self.model.graph) if g.is_standard(node, *ops)]
        return filter(g.is_live, found)

    def plugins(self, *ops: str) -> Iterator[Node]:
        """As `nodes`, for our own ops."""
        self.tidy()
        found = [node for node in g.all_nodes(self.model.graph) if g.is_plugin(node, *ops)]
        return filter(g.is_live, found)

    def scope(self, node: Node) -> Graph:
        return self._scopes[id(node)]

    def in_loop(self, node: Node) -> bool:
        return id(self.scope(node)) in self._loops

    def is_output(self, tensor: Tensor) -> bool:
        """Whether the tensor is an output of the model or of a subgraph."""
        return tensor.name in self._outputs

    def add_output(self, tensor: Tensor) -> None:
        self.model.graph.outputs.append(tensor)
        self._outputs.add(tensor.name)

    def returning_if(self, tensor: Tensor) -> Node | None:
        """The If one of whose branches gives the tensor, as of the last `tidy`."""
        node = self._returned.get(tensor.name)
        return node if node is not None and g.is_live(node) and self.is_output(tensor) else None

    def is_used(self, tensor: Tensor) -> bool:
        return bool(tensor.outputs) or self.is_output(tensor)

    def wants(self, onnx_op: str) -> bool:
        """Whether the options let a rule replace nodes of this op."""
        needed = any(onnx_op in backend.lacks for backend in self.backends)
        return onnx_op not in self.options.keep and (needed or not self.options.only_needed)

    def note(self, action: Action, op: str, node: Node, reason: str = "") -> None:
        self.findings.append(Finding(action, op, g.label(node), reason))

    def refuse(self, op: str, node: Node, reason: str) -> NoReturn:
        """No correct engine can exist because of this node."""
        raise ConversionError(f"{op} node {g.label(node)!r}: {reason}")

    @contextlib.contextmanager
    def attempt(self, op: str, node: Node, scope: Graph | None = None) -> Iterator[Edit]:
        """An edit in the node's scope. `Declined` undoes it and is reported, not raised."""
        edit = Edit(self, op, node, scope or self.scope(node))
        try:
            yield edit
        except Declined as reason:
            self.findings.append(Finding("declined", op, edit.label, str(reason)))
        finally:
            edit.discard()

    def adopt(self, nodes: Iterable[Node], scope: Graph) -> None:
        """Put nodes into a scope; `tidy` sorts them."""
        for node in nodes:
            scope.nodes.append(node)
            self._scopes[id(node)] = scope
            for inner in g.subgraphs(node):
                self._outputs.update(t.name for s in g.scopes(inner) for t in s.outputs)
        self.edits += 1

    def substitute(self, old: Tensor, new: Tensor) -> None:
        """Let `new` stand for `old`, which keeps its name if it is an output. Nothing is proved."""
        g.redirect(old, new)
        if self.is_output(old):
            source = g.producer(old)
            scope = self.scope(source)
            self.detach(old)
            twin = g.producer(new)
            if twin is not None and self._scopes.get(id(twin)) is scope and not self.is_output(new):
                g.set_output(twin, twin.outputs.index(new), old)
                g.redirect(new, old)
            else:
                self.adopt([gs.Node("Identity", inputs=[new], outputs=[old])], scope)
        self.edits += 1

    def detach(self, tensor: Tensor) -> None:
        """Take a tensor from its producer, which gets an unused one in its place."""
        node = g.producer(tensor)
        assert node is not None
        spare = gs.Variable(self.model.names.fresh(tensor.name))
        g.set_output(node, node.outputs.index(tensor), spare)

    def prune(self, nodes: Iterable[Node | None]) -> int:
        """Disconnect those of the nodes that nothing uses, and so on upstream; count them."""
        stack, removed = list(nodes), 0
        while stack:
            node = stack.pop()
            if node is not None and g.is_live(node) and not any(map(self.is_used, node.outputs)):
                stack += map(g.producer, g.reads(node))
                g.disconnect(node)
                removed += 1
        return removed


class Edit(Builder):
    """New nodes that stay only if `replace` or `commit` is reached."""

    def __init__(self, ctx: Context, op: str, node: Node, scope: Graph) -> None:
        self.label = g.label(node)
        super().__init__(ctx.model, ctx.facts, f"{self.label}/")
        self.ctx, self.op, self.scope = ctx, op, scope

    def replace(
        self,
        old: Sequence[Tensor],
        new: Sequence[Tensor],
        *,
        inputs: Sequence[Tensor],
        cases: Iterable[Case],
        compare: Compare = exact,
        reason: str = "",
    ) -> None:
        """Prove that `new` equals `old` as functions of `inputs`, then put it in their place."""
        original, candidate = self.cut(inputs, old), self.cut(inputs, new)
        self.commit(old, new, reason, prove(original, candidate, cases, compare))

    def cut(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> onnx.ModelProto:
        """The nodes between the tensors, as a model."""
        names = {tensor.name for tensor in inputs}
        nodes, starts = g.upstream(outputs, lambda tensor: tensor.name in names)
        for tensor in starts:
            if tensor.name not in names:
                raise Declined(f"the subgraph also depends on {tensor.name!r}")
        starts += [constant for constant in constants(nodes) if constant.name in names]
        proto = self.model.extract(nodes, starts, outputs)
        for info, tensor in zip(proto.graph.input, starts, strict=True):
            info.type.tensor_type.elem_type = onnx_dtype(self.dtype(tensor))
        return proto

    def commit(
        self, old: Sequence[Tensor], new: Sequence[Tensor], reason: str = "", cases: int = 0
    ) -> None:
        """Put `new` in the place of `old`, for edits that are proved already or by construction."""
        action: Action = "replaced" if any(map(g.is_plugin, self.nodes)) else "restated"
        removed = self.apply(old, new)
        self.ctx.findings.append(Finding(action, self.op, self.label, reason, removed, cases))

    def apply(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> int:
        """As `commit`, with nothing to report; gives the number of nodes removed."""
        ctx, added = self.ctx, self.nodes
        sources = [g.producer(tensor) for tensor in old]
        self.nodes = []
        ctx.adopt(added, self.scope)
        fresh = {id(node) for node in added}
        renamed: dict[str, Tensor] = {}
        for before, after in zip(old, new, strict=True):
            after = renamed.get(after.name, after)
            node = g.producer(after)
            if node is not None and id(node) in fresh and after.name not in renamed:
                # The old tensor moves to the new node, so its name and readers stay.
                ctx.detach(before)
                g.set_output(node, node.outputs.index(after), before)
                g.redirect(after, before)
                renamed[after.name] = renamed[before.name] = before
            elif after is not before:
                ctx.substitute(before, after)
        removed = ctx.prune(sources)
        ctx.prune(added)
        return removed

    def discard(self) -> None:
        for node in self.nodes:
            g.disconnect(node)
        self.nodes = []
