"""A detector's heads: the last layers before it sorts or suppresses boxes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.emulation import Variant
from onnx2trt_plugins.model.graph import Graph, Node
from onnx2trt_plugins.model.op_classes import LAYERS, SHAPE_OPS
from onnx2trt_plugins.ops import op_of
from onnx2trt_plugins.passes.precision.graph_rules import BOX_MATRIX

Heads = Mapping[str, np.ndarray]
"""By the node's label."""
Result = tuple[Mapping[str, Any], Heads]
"""The outputs, and what each head computed."""


@dataclass(frozen=True)
class Stage:
    """Heads that come after equally many selections."""

    heads: dict[str, str]
    """The name of each one's result, by the node's label."""
    proposes: bool
    """It is the first stage, and further layers work on what it selects."""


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
        names = {g.label(n): n.outputs[0].name for n in heads if depths[id(n)] == depth}
        found.append(Stage(names, proposes=depth == 0 and max(depths.values()) > 0))
    return found


def in_other(stage: Stage, graph: Graph) -> dict[str, str]:
    """`stage.heads` for a rewrite of the model, or nothing if it lacks one."""
    layers = {g.label(node): node.outputs[0].name for node in graph.nodes if node.op in LAYERS}
    found = {}
    for label in stage.heads:
        # A pass names its copy of a node under the original.
        names = [label] if label in layers else [n for n in layers if n.startswith(f"{label}/")]
        if len(names) != 1:
            return {}
        found[label] = layers[names[0]]
    return found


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


def run_with(
    variant: Variant, names: Mapping[str, str], feeds: Mapping[str, np.ndarray], given: Heads
) -> Result:
    """`names` are the heads' tensors by label, which the variant must have tapped."""
    outputs, probes = variant.run(feeds, {names[label]: given[label] for label in given})
    return outputs, {label: probes[name].samples for label, name in names.items()}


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
