"""A box stage's count goes straight to the next plugin: a clamp or a reshape is a kernel each."""

from __future__ import annotations

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.query import RESHAPES, is_scalar, skip_back
from onnx2trt_plugins.ops import OPS, op_of
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.editor import Editor
from onnx2trt_plugins.passes.evidence import Equivalence
from onnx2trt_plugins.passes.layout.swap import swap

WITHIN_SLOTS = Equivalence("The count of a box stage lies between 0 and its number of slots.")
ONE_COUNT = Equivalence("Our ops take a count of shape `[1]` as they take a scalar.")


def apply(ctx: Context) -> None:
    _drop_clamps(ctx)
    for node in ctx.plugins():
        if op_of(node).takes_stage_count:
            _drop_reshapes(ctx, node)


def _drop_reshapes(ctx: Context, node: Node) -> None:
    *others, count = node.inputs
    counts = _stage_counts(count)
    if counts is not None and ctx.facts[count].rank == 0 and ctx.facts[counts].shape == (1,):
        edit = Edit(ctx, node.op, node, ctx.scope(node))
        swap(edit, node, op_of(node), [*others, counts], ONE_COUNT)


def _drop_clamps(ctx: Context) -> None:
    for node in ctx.nodes("Min"):
        floor = g.producer(node.inputs[0])
        if len(node.inputs) != 2 or not g.is_standard(floor, "Max") or len(floor.inputs) != 2:
            continue
        count, least = floor.inputs
        counts = _stage_counts(count)
        if (
            counts is None
            or not is_scalar(ctx.facts, least, 0)
            or not _is_slots(ctx, node.inputs[1], g.node_of(counts))
        ):
            continue
        if not ctx.is_output(node.outputs[0]):
            Editor(ctx, WITHIN_SLOTS).substitute(node.outputs[0], count)


def _stage_counts(count: Tensor) -> Tensor | None:
    """The box stage's output that this count is taken from."""
    counts = skip_back(count, {*RESHAPES, "Gather"})
    node = g.producer(counts)
    if not g.is_plugin(node) or (position := OPS[node.op].count_output) is None:
        return None
    return counts if node.outputs[position] is counts else None


def _is_slots(ctx: Context, size: Tensor, stage: Node) -> bool:
    """Whether it is `int32(len(output[image]))`, which follows a later `--set` of the slots."""
    cast = g.producer(size)
    length = g.producer(cast.inputs[0]) if g.is_standard(cast, "Cast") else None
    if not g.is_standard(length, "Gather") or not is_scalar(ctx.facts, length.inputs[1], 0):
        return False
    shape = g.producer(length.inputs[0])
    if not g.is_standard(shape, "Shape") or shape.attrs.get("start"):
        return False
    rows = g.producer(skip_back(shape.inputs[0], {"Cast"}))
    if not g.is_standard(rows, "Gather") or rows.attrs.get("axis"):
        return False
    return g.producer(rows.inputs[0]) is stage and ctx.facts[rows.inputs[1]].rank == 0
