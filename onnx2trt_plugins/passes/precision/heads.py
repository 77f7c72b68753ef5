"""A detector's heads: the last layers before it sorts or suppresses boxes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.emulation import Probe, Variant
from onnx2trt_plugins.model.graph import Graph, Node
from onnx2trt_plugins.model.op_classes import LAYERS, SHAPE_OPS
from onnx2trt_plugins.ops import op_of
from onnx2trt_plugins.passes.precision.graph_rules import BOX_MATRIX, JOINED

Heads = Mapping[str, np.ndarray]
"""By the node's label."""
Result = tuple[Mapping[str, Any], Heads]
"""The outputs, and what each head computed."""


class Place(NamedTuple):
    """Where a head's values are: a whole tensor, or some of the `width` columns of one."""

    tensor: str
    columns: slice | None = None
    width: int = 0


@dataclass(frozen=True)
class Stage:
    """Heads that come after equally many selections."""

    heads: dict[str, Node]
    """By their labels."""
    proposes: bool
    """It is the first stage, and further layers work on what it selects."""
    unselected: frozenset[str]
    """The outputs that read these heads with no selection in between, so that no tie shows."""

    @property
    def places(self) -> dict[str, Place]:
        return {label: Place(node.outputs[0].name) for label, node in self.heads.items()}


def selects(node: Node) -> bool:
    """Whether it sorts or suppresses, so that a rounding error can change its choice."""
    if g.is_plugin(node):
        return op_of(node).reorders_rows
    inner = (other for graph in g.subgraphs(node) for other in graph.nodes)
    return g.is_standard(node, "NonMaxSuppression", "TopK") or any(map(selects, inner))


def _finds_peaks(node: Node) -> bool:
    if g.is_plugin(node):
        return op_of(node).finds_peaks
    inner = (other for graph in g.subgraphs(node) for other in graph.nodes)
    return g.is_standard(node, "ArgMax") or any(map(_finds_peaks, inner))


def stages(graph: Graph) -> list[Stage]:
    """In running order. Only the main graph's layers count."""
    depths = _depths(graph)
    heads = [node for node in before_selections(graph) if _has_weights(node)]
    found = []
    for depth in sorted({depths[id(node)] for node in heads}):
        nodes = {g.label(node): node for node in heads if depths[id(node)] == depth}
        results = {node.outputs[0].name for node in nodes.values()}
        proposes = depth == 0 and max(depths.values()) > 0
        found.append(Stage(nodes, proposes, _unselected(graph, results)))
    return found


def _unselected(graph: Graph, heads: set[str]) -> frozenset[str]:
    reached, selected = set(heads), set[str]()
    for node in graph.nodes:
        read = {tensor.name for tensor in g.reads(node)}
        if read & reached:
            names = {tensor.name for tensor in node.outputs if tensor.name}
            reached |= names
            if read & selected or selects(node) or _finds_peaks(node):
                selected |= names
    return frozenset(tensor.name for tensor in graph.outputs) & (reached - selected)


def in_other(stage: Stage, graph: Graph) -> dict[str, Place]:
    """`stage.places` for a rewrite of the model, or nothing if it lacks one."""
    places: dict[str, Place] = {}
    for node in (node for node in graph.nodes if node.op in LAYERS):
        places |= _parts(node, stage) or {g.label(node): Place(node.outputs[0].name)}
    found = {}
    for label in stage.heads:
        names = [label] if label in places else [n for n in places if _is_copy(n, label)]
        if len(names) != 1:
            return {}
        found[label] = places[names[0]]
    return found


def _is_copy(name: str, label: str) -> bool:
    """A pass names its copy of a node under the original."""
    return name == label or name.startswith(f"{label}/")


def _parts(layer: Node, stage: Stage) -> dict[str, Place]:
    """Those of the stage's heads that were joined into this layer; nothing unless all are such."""
    names = g.label(layer).split(JOINED)
    if len(names) == 1 or not (width := _width(layer)):
        return {}
    found, start = {}, 0
    for name in names:
        label = max((one for one in stage.heads if _is_copy(name, one)), key=len, default="")
        if not label or not (count := _width(stage.heads[label])):
            return {}
        found[label] = Place(layer.outputs[0].name, slice(start, start + count), width)
        start += count
    return found


def _width(layer: Node) -> int:
    """The columns of a Gemm with stored weights, or else 0."""
    weights = layer.inputs[1]
    if layer.op != "Gemm" or not isinstance(weights, gs.Constant):
        return 0
    return int(weights.shape[0 if layer.attrs.get("transB") else 1])


def before_selections(graph: Graph) -> list[Node]:
    """The heads, and the nodes from them to a selection, or to the keypoints of what it selects."""
    if not any(map(selects, graph.nodes)):
        return []
    wanted: set[str] = set()
    found = []
    for node in reversed(graph.nodes):
        if (
            selects(node)
            or _finds_peaks(node)
            or any(tensor.name in wanted for tensor in node.outputs)
        ):
            found.append(node)
            if not _has_weights(node) and not g.is_standard(node, *SHAPE_OPS):
                wanted.update(tensor.name for tensor in g.reads(node) if tensor.name)
    return found


def tensors(places: Mapping[str, Place]) -> set[str]:
    return {place.tensor for place in places.values()}


def run_with(
    variant: Variant, places: Mapping[str, Place], feeds: Mapping[str, np.ndarray], given: Heads
) -> Result:
    """The variant must have tapped the `tensors` of these places, which go by label."""
    replaced: dict[str, np.ndarray] = {}
    for label, values in given.items():
        name, columns, width = places[label]
        if columns is None:
            replaced[name] = values
        else:  # nothing reads the columns that belong to no head
            whole = replaced.setdefault(name, np.zeros((len(values), width), np.float32))
            whole[:, columns] = values
    outputs, probes = variant.run(feeds, replaced)
    return outputs, values_at(places, probes)


def values_at(places: Mapping[str, Place], probes: Mapping[str, Probe]) -> Heads:
    return {
        label: probes[name].samples[..., columns or slice(None)]
        for label, (name, columns, _) in places.items()
    }


def _depths(graph: Graph) -> dict[int, int]:
    """For each layer, by its `id`, how many times layers and selections took turns before it."""
    turns: dict[str, int] = {}  # odd after a layer, even after a selection
    depths = {}
    for node in graph.nodes:
        turn = max((turns.get(tensor.name, 0) for tensor in g.reads(node)), default=0)
        if _has_weights(node):
            depths[id(node)] = turn // 2
            turn |= 1
        elif selects(node):
            turn += turn % 2
        turns |= {tensor.name: turn for tensor in node.outputs if tensor.name}
    return depths


def _has_weights(node: Node) -> bool:
    """In fp32 or less, and with no need of shapes."""
    if not g.is_standard(node, *LAYERS):
        return False
    stored = [tensor for tensor in node.inputs[:2] if isinstance(tensor, gs.Constant)]
    if any(tensor.dtype in (np.float64, np.int32, np.int64) for tensor in stored):
        return False
    return "Conv" in node.op or any(math.prod(tensor.shape) > BOX_MATRIX for tensor in stored)
