"""Keeps a size tensor apart from another size that a node needs it to equal."""

from __future__ import annotations

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.tensor_info import Dim, Source, source_of
from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.ops import has_size_tensor
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.editor import Editor
from onnx2trt_plugins.passes.evidence import Equivalence

EQUAL_SIZES = Equivalence("Slicing an axis to a size that it must have changes nothing.")

Place = tuple[int, int]
"""An input's position, and an axis of it."""


def apply(ctx: Context) -> None:
    if any(map(has_size_tensor, ctx.plugins())):
        for node in ctx.nodes("Concat", "MatMul", "ScatterND", "ScatterElements"):
            shapes = [ctx.facts[tensor].shape or () for tensor in node.inputs]
            if all(shapes):
                for places in _matching(node, [len(shape) for shape in shapes]):
                    _share_size(ctx, node, {place: shapes[place[0]][place[1]] for place in places})


def _matching(node: Node, ranks: list[int]) -> list[list[Place]]:
    """Groups of dimensions that must be equal."""
    if node.op == "MatMul":
        return [[(0, ranks[0] - 1), (1, max(ranks[1] - 2, 0))]]
    if node.op == "Concat":
        axes = [axis for axis in range(min(ranks)) if axis != node.attrs["axis"] % ranks[0]]
        return [[(index, axis) for index in range(len(ranks))] for axis in axes]
    return [[(1, axis), (2, axis)] for axis in range(ranks[1] - (node.op == "ScatterND"))]


def _share_size(ctx: Context, node: Node, sizes: dict[Place, Dim]) -> None:
    """Told that a size tensor equals another size, TensorRT drops it and then misses it.

    A Slice of the other to the size tensor changes nothing, and keeps the two apart.
    """
    counted = [place for place, size in sizes.items() if source_of([size]) == Source.COUNT]
    uncut = [place for place in counted if not _is_cut(node.inputs[place[0]])]
    if not counted:
        return
    lead, along = (uncut or counted)[0]
    for (index, axis), size in sizes.items():
        if size == sizes[lead, along] or _is_cut(node.inputs[index]):
            continue
        b = Builder(ctx.model, ctx.facts, f"{g.label(node)}/")
        end = b.Shape(node.inputs[lead], start=along, end=along + 1)
        editor = Editor(ctx, EQUAL_SIZES)
        editor.set_input(node, index, b.Slice(node.inputs[index], [0], end, [axis]))
        editor.insert(b.nodes, ctx.scope(node))


def _is_cut(tensor: Tensor) -> bool:
    node = g.producer(tensor)
    return g.is_standard(node, "Slice") and g.is_standard(g.producer(node.inputs[2]), "Shape")
