"""Where two ONNX files part: the first node at which the error takes off."""

import math
import shlex
from collections.abc import Collection

import numpy as np

from onnx2trt_plugins.compare.criteria import DEFAULTS, HALVES, LEAST_ATOL
from onnx2trt_plugins.compare.feeds import Feeds
from onnx2trt_plugins.compare.runners import EngineSide, OnnxSide
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.cpu_session import RunError
from onnx2trt_plugins.model.emulation import Probe, random_nodes
from onnx2trt_plugins.model.graph import Node


def explain(
    a: OnnxSide | EngineSide,
    b: OnnxSide | EngineSide,
    feeds: Feeds,
    outputs: Collection[str],
    precision: str,
) -> str:
    """Why these outputs differ on these inputs, and what to do next."""
    if not (isinstance(a, OnnxSide) and isinstance(b, OnnxSide)):
        return _with_an_engine([side for side in (a, b) if isinstance(side, OnnxSide)])
    pairs = _shared_tensors(a, b, outputs)
    try:
        left = a.probe(feeds, {name for _, name, _ in pairs})
        right = b.probe(feeds, {name for _, _, name in pairs})
    except RunError as error:
        return f"The nodes could not be compared: {error}"
    limit = DEFAULTS[precision].tolerance.rtol
    for node, ours, theirs in pairs:
        if ours in left and theirs in right and (off := _error(left[ours], right[theirs])) > limit:
            how = "is no longer finite" if math.isinf(off) else f"is off by {100 * off:.3g}%"
            where = f"The error takes off at {node.op} node {g.label(node)!r}, whose result {how}"
            return f"{where}. {_next_step(node, a, b)}"
    where = f"No node that both files share is off by over {100 * limit:g}%"
    return f"{where}. {_next_step(None, a, b)}"


def _with_an_engine(graphs: list[OnnxSide]) -> str:
    for side in graphs:
        if drawing := random_nodes(side.model):
            return (
                f"{drawing[0].op} node {g.label(drawing[0])!r} draws other values in an engine. "
                "Export the model with the noise as an input"
            )
    return (
        "An engine does not show its nodes. Compare with the file that `convert --save-onnx` "
        "writes, and add --plugins"
    )


def _shared_tensors(
    a: OnnxSide, b: OnnxSide, outputs: Collection[str]
) -> list[tuple[Node, str, str]]:
    """A's nodes on the way to the outputs, with the name of each result in A and in B."""
    graph, theirs = a.model.graph, b.model.graph.nodes
    ends = [tensor for tensor in graph.outputs if tensor.name in outputs] or graph.outputs
    reaching = {id(node) for node in g.upstream(ends)[0]}
    names = {tensor.name for node in theirs for tensor in node.outputs}
    # A node that became fp16 keeps its name, but its result gets another.
    by_label = {(g.label(node), node.op): node for node in theirs}
    pairs = []
    for node in (node for node in graph.nodes if id(node) in reaching):
        other = by_label.get((g.label(node), node.op))
        for index, tensor in enumerate(node.outputs):
            if tensor.name and tensor.name in names:
                pairs.append((node, tensor.name, tensor.name))
            elif tensor.name and other is not None and index < len(other.outputs):
                pairs.append((node, tensor.name, other.outputs[index].name))
    return pairs


def _error(a: Probe, b: Probe) -> float:
    """Relative to A's size. Padded rows change a shape harmlessly, so that says nothing."""
    if a.shape != b.shape or not a.samples.size:
        return 0.0
    finite = np.isfinite(a.samples)
    x, y = (probe.samples[finite].astype(np.float64) for probe in (a, b))
    if (math.isinf(b.peak) and not math.isinf(a.peak)) or not np.isfinite(y).all():
        return math.inf
    return float(np.linalg.norm(y - x)) / max(float(np.linalg.norm(x)), LEAST_ATOL)


def _is_half(label: str, side: OnnxSide) -> bool:
    """An error also takes off in fp32, where a small one changes which boxes are chosen."""
    facts = Facts(side.model)
    nodes = [node for node in side.model.graph.nodes if g.label(node) == label]
    return any(str(facts[node.outputs[0]].dtype).endswith("float16") for node in nodes)


def _next_step(node: Node | None, a: OnnxSide, b: OnnxSide) -> str:
    if node is not None and g.is_standard(node, "TopK", "ArgMax", "ArgMin"):
        return "If near-equal scores swapped there, try real inputs, or name the boxes with --boxes"
    if b.precision in HALVES and a.precision != b.precision:
        step = "Convert the fp32 model with --fp16 and these inputs as --input"
        if node is None or not _is_half(g.label(node), b):
            return step
        return f"{step}, or add --keep-fp32 {shlex.quote(g.label(node))}"
    if b.precision == "int8" and a.precision != b.precision:
        return "Convert the fp32 model with --int8, and these inputs among those of --input"
    if node is None:
        return "If the difference is acceptable, give --atol, --rtol or --iou"
    return "Compare that node's weights, attributes and inputs in the two files"
