"""The nodes that may read int8: the layers, and the joins and pools between them."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx_graphsurgeon as gs

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.inference import Facts, Source
from onnx2trt_plugins.model.graph import Graph, Node, Tensor
from onnx2trt_plugins.passes.precision.graph_rules import BOX_MATRIX, Reasons, is_layer
from onnx2trt_plugins.passes.precision.region import Region

_LINKS = ("Add", "AveragePool", "Concat", "MaxPool", "Resize", "Split")


@dataclass(frozen=True)
class Site:
    node: Node
    slots: list[int]
    """The inputs that hold activations."""
    axis: int | None = None
    """Of the output channels in a layer's weights, which are input 1. None for a link."""

    @property
    def activations(self) -> list[Tensor]:
        return [self.node.inputs[slot] for slot in self.slots]

    @property
    def weights(self) -> gs.Constant:
        return cast(gs.Constant, self.node.inputs[1])

    @property
    def is_layer(self) -> bool:
        return self.axis is not None

    @property
    def is_thin(self) -> bool:
        """A stem or a depthwise layer, which sums too few channels to average errors out."""
        return self.node.op == "Conv" and self.weights.shape[1] <= 4

    @property
    def trailing(self) -> int:
        """How many axes of a layer's input follow its channels."""
        return len(self.weights.shape) - 2 + self.node.attrs.get("transA", 0)

    @property
    def takes_shift(self) -> bool:
        """Whether a bias can undo a constant added to the input, which padding would not get."""
        attrs = self.node.attrs
        padded = any(attrs.get("pads", ())) or attrs.get("auto_pad", "").startswith("SAME")
        return not padded and self.bias() is not None

    def bias(self) -> np.ndarray | None:
        """Of a Conv, unless it is computed."""
        if self.node.op != "Conv":
            return None
        if not (given := g.optional_input(self.node, 2)):
            return np.zeros(self.weights.shape[0])
        return given.values if isinstance(given, gs.Constant) else None

    def grouped_weights(self) -> np.ndarray:
        """In fp32, by group, output channel, input channel and tap."""
        weights = np.moveaxis(self.weights.values, self.axis or 0, 0)
        groups = self.node.attrs.get("group", 1)
        return np.asarray(weights, np.float32).reshape(
            groups, len(weights) // groups, weights.shape[1], -1
        )

    def ungrouped(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `grouped_weights`."""
        shape = np.moveaxis(self.weights.values, self.axis or 0, 0).shape
        return np.ascontiguousarray(np.moveaxis(values.reshape(shape), 0, self.axis or 0))


def find(graph: Graph, facts: Facts, kept: Reasons) -> tuple[list[Site], list[tuple[Node, str]]]:
    """The sites of an fp32 graph, and the layers that must stay float, each with the reason."""
    sites, left = [], []
    for member in Region(graph, facts).members(()):
        node = member.node
        if is_layer(node, facts):
            if reason := kept.get(id(node)) or _obstacle(node):
                left.append((node, reason))
            else:
                sites.append(Site(node, [0], _channel_axis(node)))
        elif g.is_standard(node, *_LINKS) and id(node) not in kept:
            data = [i for i in member.inputs if facts[node.inputs[i]].source == Source.DATA]
            if data == member.inputs:
                sites.append(Site(node, data))
    inner = [node for scope in g.scopes(graph) if scope is not graph for node in scope.nodes]
    left += [(node, "it is inside a Loop or an If") for node in inner if is_layer(node, facts)]
    return sites, left


def _obstacle(node: Node) -> str:
    weights = node.inputs[1]
    if not g.is_standard(node, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        return "only convolutions, Gemm and MatMul are quantized"
    if not isinstance(weights, gs.Constant):
        return "its second input is no stored weight"
    if np.prod(weights.shape) <= BOX_MATRIX:
        return "its weights are as few as those of box maths"
    if node.op == "MatMul" and len(weights.shape) != 2:
        return "its weights are no single matrix"
    if node.op == "ConvTranspose" and node.attrs.get("group", 1) != 1:
        return "no axis of its weights holds the output channels"
    return ""


def _channel_axis(node: Node) -> int:
    return 0 if node.op == "Conv" or node.attrs.get("transB") else 1


def placed(chosen: Sequence[Site], smoothed: Container[str] = ()) -> list[Site]:
    """The layers, and the links that spare the engine a float copy of a tensor."""
    layers = [site for site in chosen if site.is_layer]
    read = {tensor.name for site in layers for tensor in site.activations}
    found = {id(site.node): site for site in (*layers, *_links(chosen, read, smoothed))}
    return [found[id(site.node)] for site in chosen if id(site.node) in found]


def _links(chosen: Sequence[Site], read: set[str], smoothed: Container[str]) -> Iterator[Site]:
    """`read` names the tensors that are int8 in any case."""
    for site in reversed(chosen):
        if site.is_layer:
            continue
        results = [tensor.name for tensor in site.node.outputs]
        # Rounding in front of a smoothed result would take the steps that smoothing is to save.
        if site.node.op != "Add" and all(n in read and n not in smoothed for n in results):
            slots = site.slots
        else:
            slots = [slot for slot in site.slots if site.node.inputs[slot].name in read]
        if slots:
            link = Site(site.node, slots)
            read |= {tensor.name for tensor in link.activations}
            yield link
