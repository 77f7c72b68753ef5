"""The nodes that must stay fp32 whatever the data, each with the reason."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from onnx2trt_plugins.errors import UsageError, suggestion
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.inference import Facts, Source
from onnx2trt_plugins.model.graph import Graph, Node, Tensor
from onnx2trt_plugins.model.op_classes import LAYERS, MOVES, SHAPE_OPS
from onnx2trt_plugins.model.query import RESHAPES, skip_back, walk

Reasons = dict[int, str]
"""By the `id` of a node."""
JOINED = " + "
"""Between the labels of layers that became the columns of one, which is named for them in order."""

LARGEST, SMALLEST = 65504.0, 2.0**-14
HEADROOM = 2  # other inputs, or the next sum, will give larger values
_LEAST_VARIANCE = 5e-6  # fp16 holds a smaller value to worse than 0.6%
_LEAST_SUBNORMAL = 2.0**-24
_COARSE = 1024  # from here on fp16's step is 1, and a sum with such a fill loses the data
_GUARD = 1e-3  # a constant up to this, added to a divisor or bounding it, is there to avoid 0
BOX_MATRIX = 16  # a product with a constant this small converts box formats; it is no layer
_AXES = 4  # a product that sums this few terms transforms coordinates
_PRODUCTS = ("Einsum", "Gemm", "MatMul")
_SQUASHING = ("Clip", "HardSigmoid", "Sigmoid", "Softmax", "Tanh")
_AFTER_A_GUARD = RESHAPES | {"Expand", "Pow", "Sqrt", "Tile", "Transpose"}
_BEFORE_A_DIVISION = _AFTER_A_GUARD | {
    *("Abs", "Add", "Clip", "Concat", "Div", "Max", "Mul", "Neg", "Slice", "Split", "Sub", "Sum"),
    *_PRODUCTS,
}


def is_layer(node: Node, facts: Facts) -> bool:
    """Whether it applies learned weights to fp32 data."""
    if not g.is_standard(node, *LAYERS) or facts[node.outputs[0]].dtype != np.float32:
        return False
    given = [facts[tensor] for tensor in node.inputs[:2]]
    learned = any(f.source == Source.CONSTANT and f.size > BOX_MATRIX for f in given)
    return any(f.source == Source.DATA for f in given) and (learned or "Conv" in node.op)


def matches(node: Node, pattern: str) -> bool:
    """A name may itself hold brackets. Nodes that a pass makes are named under the original's."""
    names = (node.op, g.label(node), *g.label(node).split(JOINED))
    patterns = (pattern, f"{pattern}/*")
    return pattern in names or any(fnmatch.fnmatchcase(n, p) for n in names for p in patterns)


def check_patterns(graph: Graph, patterns: Collection[str], ours: Collection[str]) -> None:
    """`ours` are the plugin ops, whose nodes are yet to be made."""
    nodes = g.all_nodes(graph)
    for pattern in patterns:
        if pattern not in ours and not any(matches(node, pattern) for node in nodes):
            names = sorted({name for node in nodes for name in (node.op, g.label(node))})
            raise UsageError(
                f"--keep-fp32 {pattern}: no node has such a name or op{suggestion(pattern, names)}"
            )


def by_rules(graph: Graph, facts: Facts, patterns: Collection[str]) -> Reasons:
    nodes = g.all_nodes(graph)
    found = [
        *_asked_for(nodes, patterns),
        *_out_of_range(nodes, facts),
        *_guards(nodes, facts),
        *_angles(nodes, facts),
        *_coordinates(nodes, facts),
    ]
    return {id(node): reason for node, reason in reversed(found)}


def _asked_for(nodes: list[Node], patterns: Collection[str]) -> Iterator[tuple[Node, str]]:
    for pattern in patterns:
        yield from ((n, f"it matches --keep-fp32 {pattern}") for n in nodes if matches(n, pattern))


def _out_of_range(nodes: list[Node], facts: Facts) -> Iterator[tuple[Node, str]]:
    """Nodes with a constant that fp16 cannot hold, and those that such a fill flows through."""
    huge: set[str] = set()
    fills: dict[str, float] = {}
    for node in nodes:
        tensors = [t for t in node.inputs if t.name and facts[t].dtype == np.float32]
        peaks = _peaks(node, tensors, facts)
        fill = _fill_after(node, fills, facts)
        fills |= {tensor.name: fill for tensor in node.outputs if tensor.name and fill}
        added = [fills.get(t.name, 0) for t in tensors] if g.is_standard(node, "Add", "Sub") else []
        swamps = max(map(abs, added), default=0) >= _COARSE and len(_data(node, facts)) > 1
        spreads = _is_huge(abs(fill)) or swamps
        overflows = spreads or any(map(_is_huge, peaks)) or any(t.name in huge for t in tensors)
        if overflows:
            yield node, "a constant or fill value is too large for fp16"
        elif any(0 < peak < SMALLEST for peak in peaks):
            yield node, "a constant is too small for fp16"
        if spreads or (overflows and not _ends_a_fill(node, huge, facts)):
            huge.update(tensor.name for tensor in node.outputs)


def _fill_after(node: Node, fills: Mapping[str, float], facts: Facts) -> float:
    """Roughly what a mask puts into the node's result where it holds; 0 if nothing is known.

    Seeded values may never set the mask, so only the graph can show this.
    """
    if not g.is_standard(node) or not node.inputs:
        return 0.0
    if node.op == "Cast" and facts[node.inputs[0]].dtype == np.bool_:
        return 1.0
    given = [fills[tensor.name] for tensor in node.inputs if tensor.name in fills]
    if node.op not in ("Pad", "Sub", "Where") and not given:
        return 0.0
    fill, stored = max(given, key=abs, default=0.0), [_extreme(t, facts) for t in node.inputs]
    if is_layer(node, facts):
        # Once in range, it is a feature like any other.
        fill = abs(fill * max(stored[:2], key=abs))
        return fill if _is_huge(fill) else 0.0
    if node.op in ("Pad", "Where") or (node.op == "Sub" and stored[0] == 1):  # 1 - mask
        return max(fill, *stored, key=abs)
    return _passed_on(node, fill, stored, fills)


def _passed_on(node: Node, fill: float, stored: list[float], fills: Mapping[str, float]) -> float:
    if node.op == "Mul":
        return fill * sum(stored)
    if node.op == "Div":
        return fill / stored[1] if stored[1] else 0.0
    if node.op == "Neg" or (node.op == "Sub" and fills.get(node.inputs[0].name) != fill):
        return -fill
    if node.op == "Relu":
        return max(fill, 0.0)
    return fill if node.op in {"Add", "Cast", "Sub", *MOVES} else 0.0


def _extreme(tensor: Tensor, facts: Facts) -> float:
    """An fp32 constant's finite value of the largest magnitude; 0 for any other tensor."""
    if not isinstance(tensor, gs.Constant) or tensor.dtype != np.float32:
        return 0.0
    if (values := facts[tensor].value) is None:
        return 0.0
    ends = (end(values, initial=0, where=np.isfinite(values)) for end in (np.min, np.max))
    return max(map(float, ends), key=abs)


def _data(node: Node, facts: Facts) -> list[Tensor]:
    return [t for t in node.inputs if t.name and facts[t].source == Source.DATA]


def _is_huge(peak: float) -> bool:
    return peak > LARGEST / HEADROOM


def _ends_a_fill(node: Node, huge: set[str], facts: Facts) -> bool:
    if g.is_standard(node, "Div"):
        peak = max(_peaks(node, node.inputs[:1], facts), default=0)
        return node.inputs[0].name not in huge and not _is_huge(peak)
    norm = node.op.endswith("Normalization")
    return norm or g.is_standard(node, *_SQUASHING, *SHAPE_OPS) or is_layer(node, facts)


def _peaks(node: Node, tensors: list[Tensor], facts: Facts) -> list[float]:
    """The largest magnitude in each fp32 constant among the tensors and the attributes."""
    values = [facts[t].value for t in tensors if isinstance(t, gs.Constant)]
    values += [x.values for x in node.attrs.values() if isinstance(x, gs.Constant)]
    if isinstance(fill := node.attrs.get("value"), float):
        values.append(np.asarray(fill, np.float32))
    arrays = [x for x in values if x is not None and x.dtype == np.float32]
    return [float(np.abs(x).max(initial=0, where=np.isfinite(x))) for x in arrays]


def _guards(nodes: list[Node], facts: Facts) -> Iterator[tuple[Node, str]]:
    """From the node that keeps a divisor from 0 to the division, and norms that do both."""
    reason = "an epsilon guards its division"
    for node in nodes:
        if g.is_standard(node) and _epsilon_is_lost(node, facts):
            yield node, reason
        if not g.is_standard(node, "Div", "Log", "Pow", "Reciprocal"):
            continue
        divisor = node.inputs[1] if node.op == "Div" else node.inputs[0]
        if steps := _since_a_guard(divisor, facts):
            around = (*steps, *_products(node, facts), *_since_a_square(node, divisor, facts))
            yield from ((step, reason) for step in (node, *around))


def _epsilon_is_lost(norm: Node, facts: Facts) -> bool:
    epsilon = norm.attrs.get("epsilon", 0)
    if norm.op == "BatchNormalization" and (variance := facts[norm.inputs[4]].value) is not None:
        return bool(0 < epsilon + variance.min(initial=1) < _LEAST_VARIANCE)
    return bool(0 < epsilon < _LEAST_SUBNORMAL)


def _since_a_guard(divisor: Tensor, facts: Facts, factors: bool = True) -> list[Node]:
    """Empty if it has no guard. A product of two norms, as in a cosine, has one for each."""
    first = g.producer(skip_back(divisor, _AFTER_A_GUARD))
    if first and g.is_standard(first, "Add", "Clip", "Max", "Sub", "Sum", "Where"):
        peaks = _peaks(first, [tensor for tensor in first.inputs if tensor.name], facts)
        if any(0 < peak <= _GUARD for peak in peaks):
            return list(_steps(divisor, first))
    if first and factors and g.is_standard(first, "Div", "Mul"):
        parts = first.inputs[:1] if first.op == "Div" else first.inputs
        earlier = [n for t in parts for n in _since_a_guard(t, facts, factors=False)]
        if earlier:
            return [*_steps(divisor, first), *earlier]
    return []


def _since_a_square(division: Node, divisor: Tensor, facts: Facts) -> list[Node]:
    """The products of data with data that a division's two sides start with, and what follows.

    The quotient is as large for tiny values as for any, but their products vanish in fp16.
    """

    def sources(tensor: Tensor) -> list[Tensor]:
        node = g.producer(tensor)
        if node is None or not g.is_standard(node, *_BEFORE_A_DIVISION) or is_layer(node, facts):
            return []
        data = _data(node, facts)
        if len(data) == 1 or node.op == "Concat":
            return data
        # Behind a sum or a product there are features again, except in a linear attention.
        return [t for t in data if node.op in _PRODUCTS and _is_product(g.producer(t), facts)]

    sides = [divisor, division.inputs[0]]
    sides += [t for node in _products(division, facts) for t in node.inputs if t.name]
    kept: list[Node] = []
    for side in sides:
        path = [node for node in map(g.producer, walk([side], sources)) if node]
        if last := max((i + 1 for i, n in enumerate(path) if _is_product(n, facts)), default=0):
            kept += path[:last]
    return kept


def _is_product(node: Node | None, facts: Facts) -> bool:
    """Of data with data. A gate, as in SiLU, is near 1/2 for tiny values and squares nothing."""
    if not g.is_standard(node, "Mul", *_PRODUCTS):
        return False
    gated = any(g.is_standard(g.producer(tensor), *_SQUASHING) for tensor in node.inputs)
    return not gated and all(facts[t].source == Source.DATA for t in node.inputs[:2])


def _products(division: Node, facts: Facts) -> Iterator[Node]:
    """Where 1 / x is taken first, it is huge at the guard until the data is multiplied by it."""

    def passes_on(node: Node) -> bool:
        scales = g.is_standard(node, "Div", "Mul", "Reciprocal") and len(_data(node, facts)) == 1
        return scales or g.is_standard(node, *_AFTER_A_GUARD)

    def onward(tensor: Tensor) -> list[Tensor]:
        if not passes_on(g.node_of(tensor)):
            return []
        return [n.outputs[0] for n in tensor.outputs if passes_on(n) or g.is_standard(n, "Mul")]

    return map(g.node_of, walk(division.outputs, onward))


def _steps(tensor: Tensor, first: Node) -> Iterator[Node]:
    while (node := g.node_of(tensor)) is not first:
        yield node
        tensor = node.inputs[0]
    yield first


def _angles(nodes: list[Node], facts: Facts) -> Iterator[tuple[Node, str]]:
    """An angle of 2000 is off by up to a radian in fp16. A product that gives it stays too."""
    angles = [node.inputs[0] for node in nodes if g.is_standard(node, "Cos", "Sin", "Tan")]

    def scales_positions(layer: Node) -> bool:
        """A convolution does if it is the first layer; a later one reads features."""
        first = _linear_run(layer, facts)[-1]
        earlier = g.upstream(first.inputs[:1])[0] if layer.op not in _PRODUCTS else []
        return not any(is_layer(node, facts) for node in earlier)

    for node in _since_a_layer(angles, facts, scales_positions):
        for step in _linear_run(node, facts) if is_layer(node, facts) else [node]:
            yield step, "it computes an angle for Sin or Cos"


def _linear_run(layer: Node, facts: Facts) -> list[Node]:
    """Back from a layer to the first of those that are one linear map together with it."""
    run, steps = [layer], []
    node: Node | None = layer
    while node and len(data := _data(node, facts)) == 1:
        node = g.producer(data[0])
        if not g.is_standard(node, "Add", "Mul", "Sub", *MOVES, *LAYERS):
            break
        steps.append(node)
        if is_layer(node, facts):
            run, steps = [*run, *steps], []
    return run


def _coordinates(nodes: list[Node], facts: Facts) -> Iterator[tuple[Node, str]]:
    def transforms(layer: Node) -> bool:
        shapes = [facts[tensor].shape or () for tensor in layer.inputs[:2]]
        summed = [*shapes[0][-1:], *shapes[1][-2:-1]]
        return layer.op == "MatMul" and any(isinstance(n, int) and n <= _AXES for n in summed)

    places = [node.inputs[1] for node in nodes if g.is_standard(node, "GridSample", "RoiAlign")]
    for node in _since_a_layer(places, facts, transforms):
        yield node, "it computes sampling coordinates"


def _since_a_layer(
    ends: list[Tensor], facts: Facts, includes: Callable[[Node], bool]
) -> Iterator[Node]:
    """The nodes that compute these floats from the last layers' results, and some such layers."""

    def sources(tensor: Tensor) -> list[Tensor]:
        node = g.producer(tensor)
        if node is None or is_layer(node, facts) or not g.is_standard(node):
            return []
        if node.op == "If":
            place = [output.name for output in node.outputs].index(tensor.name)
            return [branch.outputs[place] for branch in g.subgraphs(node)]
        # What a sampler gives is features again.
        given = [] if node.op in ("GridSample", "RoiAlign", "Softmax") else node.inputs
        return [t for t in given if t.name and facts[t].dtype == np.float32]

    for node in map(g.producer, walk(ends, sources)):
        if node and g.is_standard(node) and (not is_layer(node, facts) or includes(node)):
            yield node
