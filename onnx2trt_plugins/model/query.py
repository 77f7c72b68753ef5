"""Questions about a graph that passes share. None recurses, so a long chain is no problem."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.op_classes import ORDERINGS, RESHAPES, SHAPE_OPS

if TYPE_CHECKING:
    from onnx2trt_plugins.model.analysis.inference import Facts

T = TypeVar("T")


def skip_back(
    tensor: Tensor,
    ops: Collection[str] = RESHAPES,
    until: Callable[[Tensor], bool] = lambda _: False,
) -> Tensor:
    """Follows first inputs back through these ops, or to the first tensor that `until` accepts."""
    while not until(tensor) and g.is_standard(node := g.producer(tensor), *ops):
        tensor = node.inputs[0]
    return tensor


def value_readers(tensor: Tensor) -> list[Node]:
    """The nodes that use the tensor's values, and not just its shape."""
    return [node for node in tensor.outputs if not g.is_standard(node, *SHAPE_OPS)]


def sole_reader(tensor: Tensor, is_output: Callable[[Tensor], bool], *ops: str) -> Node | None:
    """The standard node that is the tensor's only use, if it is one of `ops` where any are given.

    The node may lie in an inner scope.
    """
    if len(tensor.outputs) != 1 or is_output(tensor):
        return None
    return tensor.outputs[0] if g.is_standard(tensor.outputs[0], *ops) else None


def successors(tensor: Tensor) -> list[Tensor]:
    """The outputs of the nodes that use the tensor's values."""
    return [output for node in value_readers(tensor) for output in node.outputs if output.name]


def walk(starts: Iterable[Tensor], step: Callable[[Tensor], Iterable[Tensor]]) -> Iterator[Tensor]:
    """The starts and all that `step` leads to, each once, the nearest first.

    `step` is asked about a tensor only after the caller has had that tensor.
    """
    queue = list({tensor.name: tensor for tensor in starts}.values())
    seen = {tensor.name for tensor in queue}
    for tensor in queue:
        yield tensor
        for later in step(tensor):
            if later.name not in seen:
                seen.add(later.name)
                queue.append(later)


def descendants(
    starts: Iterable[Tensor], enter: Callable[[Tensor], bool] = lambda _: True
) -> Iterator[Tensor]:
    """The starts and what is computed from their values, through tensors that `enter` accepts."""
    return walk(starts, lambda tensor: filter(enter, successors(tensor)))


def nodes_from(start: Node, past: Callable[[Node], bool]) -> Iterator[Node]:
    """The node and its readers, each once, and so on behind the nodes that `past` accepts."""
    queue, seen = [start], {id(start)}
    for node in queue:
        yield node
        if past(node):
            readers = {id(n): n for t in node.outputs for n in t.outputs if id(n) not in seen}
            seen.update(readers)
            queue += readers.values()


def following(
    graph: g.Graph,
    starts: Callable[[Node], bool],
    reads: Callable[[Node], Iterable[Tensor]] = g.reads,
    through: Callable[[Tensor], bool] = lambda _: True,
) -> tuple[set[int], set[str]]:
    """The ids of the nodes that `starts` accepts or that follow them, and their outputs' names.

    It goes through all scopes once, and only past the tensors that `through` accepts.
    """
    nodes: set[int] = set()
    names: set[str] = set()
    for node in g.all_nodes(graph):
        if starts(node) or (names and any(tensor.name in names for tensor in reads(node))):
            nodes.add(id(node))
            names.update(t.name for t in node.outputs if t.name and through(t))
    return nodes, names


def skip_negations(tensor: Tensor, ops: Collection[str]) -> tuple[Tensor, bool]:
    """As `skip_back`, also through Not; and whether that negates the tensor."""
    negated = False
    while g.is_standard(node := g.producer(tensor), "Not", *ops):
        tensor, negated = node.inputs[0], negated != (node.op == "Not")
    return tensor, negated


def bottom_up(
    tensor: Tensor,
    results: dict[str, T],
    needs: Callable[[Tensor], Sequence[Tensor]],
    compute: Callable[[Tensor], T],
) -> T:
    """`compute(tensor)`, after the same for all that it `needs`; `results` keeps each by name."""
    if tensor.name in results:
        return results[tensor.name]
    stack = [tensor]
    while stack:
        top = stack[-1]
        if top.name in results:
            stack.pop()
        elif missing := [needed for needed in needs(top) if needed.name not in results]:
            stack += reversed(missing)
        else:
            results[top.name] = compute(top)
    return results[tensor.name]


def is_plain_gemm(node: Node) -> bool:
    """Whether it is a linear layer on its input's rows, with no factors. `transB` is free."""
    attrs = node.attrs
    unscaled = attrs.get("alpha", 1) == attrs.get("beta", 1) == 1
    return g.is_standard(node, "Gemm") and unscaled and not attrs.get("transA")


def is_scalar(facts: Facts, tensor: Tensor | None, number: float) -> bool:
    """Whether it is known to be this number, with no axes."""
    value = None if tensor is None else facts[tensor].value
    return value is not None and value.ndim == 0 and value.item() == number


def upper_bound(facts: Facts, tensor: Tensor) -> float:
    """A number that no element of an integer tensor exceeds, such as the k of `min(k, n)`.

    Infinite if none is evident.
    """
    bounds: dict[str, float] = {}

    def compute(current: Tensor) -> float:
        if (value := facts[current].value) is not None:
            return value.max().item() if value.size else -math.inf
        least, parts = _bounding_parts(facts, current)
        found = [bounds[part.name] for part in parts]
        return min(found, default=math.inf) if least else max(found)

    return bottom_up(tensor, bounds, lambda t: _bounding_parts(facts, t)[1], compute)


def _bounding_parts(facts: Facts, tensor: Tensor) -> tuple[bool, Sequence[Tensor]]:
    """Whether the least of some tensors' bounds holds for this one, or only the largest."""
    node = g.producer(tensor)
    if node is None or not g.is_standard(node) or facts[tensor].value is not None:
        return True, []
    if node.op in RESHAPES | {"Cast", "Gather", "Slice"}:
        return True, node.inputs[:1]
    if node.op == "Clip" and (high := g.optional_input(node, 2)) is not None:
        return True, [high]
    if node.op == "ReduceMin" and facts[tensor].size == 1:
        return True, _reduced_parts(facts, node.inputs[0])
    if node.op == "Where":
        return _takes_smaller(facts, node), node.inputs[1:]
    if node.op in ("Min", "Max", "Concat"):
        return node.op == "Min", node.inputs[:]
    return True, []


def _reduced_parts(facts: Facts, tensor: Tensor) -> list[Tensor]:
    node = g.producer(tensor)
    parts = node.inputs[:] if g.is_standard(node, "Concat") else [tensor]
    return [part for part in parts if 0 < facts[part].size < math.inf]


def _takes_smaller(facts: Facts, where: Node) -> bool:
    test = g.producer(where.inputs[0])
    if not g.is_standard(test, *ORDERINGS):
        return False
    sides = test.inputs[:] if test.op.startswith("Less") else test.inputs[::-1]
    compared = [facts[side].elements() for side in sides]
    return None not in compared and compared == [facts[t].elements() for t in where.inputs[1:]]
