"""What a pass works with: the model, its options, what is known of it, and the findings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import NoReturn

from onnx2trt_plugins.backends import BACKENDS, Backend
from onnx2trt_plugins.errors import ConversionError, Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.graph import Graph, Node, Tensor
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.profiles import sample_shapes
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Evidence
from onnx2trt_plugins.passes.graph_index import GraphIndex
from onnx2trt_plugins.passes.options import Action, Finding, RewriteOptions


class Context:
    def __init__(self, model: Model, options: RewriteOptions | None = None) -> None:
        self.model = model
        self.options = options or RewriteOptions()
        self.findings: list[Finding] = []
        self.facts = Facts(model)
        """True for every input."""
        self.edits = 0
        self.evidence: set[Evidence] = set()
        """All that the edits so far rest on."""
        self.idle_pads: set[str] = set()
        """The results of Pads that add nothing within the profiles, and stay for other shapes."""
        self.index: GraphIndex
        self.ops: set[str] = set()
        """Those of all nodes in any domain, as of the last `cleanup`."""
        self._nodes: list[Node] = []
        self._cleaned_at = -1
        self.cleanup()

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

    def invalidate(self) -> None:
        """Drop all facts. An edit that keeps results leaves them true, but less sharp."""
        self.facts = Facts(self.model)
        self.__dict__.pop("samples", None)

    def cleanup(self) -> None:
        """Drop unused nodes and sort the rest."""
        if self._cleaned_at == self.edits:
            return
        self._cleaned_at = self.edits
        g.cleanup(self.model.graph)
        self.index = GraphIndex(self.model.graph)
        self._nodes = g.all_nodes(self.model.graph)
        self.ops = {node.op for node in self._nodes}

    def nodes(self, *ops: str) -> Iterator[Node]:
        """The standard nodes of these ops in all scopes, less those that are replaced meanwhile."""
        self.cleanup()
        found = [n for n in self._nodes if not n.domain and (not ops or n.op in ops)]
        return filter(g.is_live, found)

    def inner_first(self, *ops: str) -> Iterator[Node]:
        """As `nodes` in reverse, each with its subgraphs sorted after the edits inside them."""
        for node in reversed(list(self.nodes(*ops))):
            self.cleanup()
            yield node

    def plugins(self, *ops: str) -> Iterator[Node]:
        """As `nodes`, for our own ops."""
        self.cleanup()
        found = [node for node in self._nodes if node.domain and g.is_plugin(node, *ops)]
        return filter(g.is_live, found)

    def scope(self, node: Node) -> Graph:
        return self.index.scopes[id(node)]

    def in_loop(self, node: Node) -> bool:
        return id(self.scope(node)) in self.index.loop_bodies

    def is_output(self, tensor: Tensor) -> bool:
        """Whether the tensor is an output of the model or of a subgraph."""
        return tensor.name in self.index.outputs

    def returning_if(self, tensor: Tensor) -> Node | None:
        """The If one of whose branches gives the tensor, as of the last `cleanup`."""
        node = self.index.returning_ifs.get(tensor.name)
        return node if node is not None and g.is_live(node) and self.is_output(tensor) else None

    def is_used(self, tensor: Tensor) -> bool:
        return bool(tensor.outputs) or self.is_output(tensor)

    def wants(self, onnx_op: str) -> bool:
        """Whether the options let a pass replace nodes of this op."""
        needed = any(onnx_op in backend.lacks for backend in self.backends)
        return onnx_op not in self.options.keep and (needed or not self.options.only_needed)

    def note(self, action: Action, op: str, node: Node, reason: str = "", option: str = "") -> None:
        self.findings.append(Finding(action, op, g.label(node), reason, option=option))

    def refuse(self, op: str, node: Node, reason: str) -> NoReturn:
        """No correct engine can exist because of this node."""
        raise ConversionError(f"{op} node {g.label(node)!r}: {reason}")

    @contextlib.contextmanager
    def attempt(
        self, op: str, node: Node, scope: Graph | None = None, otherwise: str = ""
    ) -> Iterator[Edit]:
        """An edit in the node's scope. `Declined` undoes it and is reported, not raised.

        `otherwise` tells the user what the model then has, and whether that matters.
        """
        edit = Edit(self, op, node, scope or self.scope(node))
        try:
            yield edit
        except Declined as reason:
            told = f"{reason}; {otherwise}" if otherwise else str(reason)
            self.findings.append(Finding("declined", op, edit.label, told))
        finally:
            edit.discard()
