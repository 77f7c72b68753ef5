"""TensorRT's Convs run channels-last, so it transposes for a plugin beside one.

A plugin that is given `[N,H,W,C]` between Transposes needs no such copy: TensorRT drops them.
"""

from __future__ import annotations

import operator
from dataclasses import replace

import numpy as np

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.query import value_readers, walk
from onnx2trt_plugins.ops import op_of
from onnx2trt_plugins.ops._decode_base import Decoding
from onnx2trt_plugins.ops.base import Op
from onnx2trt_plugins.ops.pad import DynamicPad
from onnx2trt_plugins.ops.roi_align import PyramidRoiAlign
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Equivalence
from onnx2trt_plugins.passes.layout.swap import swap

PAD_LAST = Equivalence("Padding height and width commutes with moving the channels last.")
ROI_ALIGN_LAST = Equivalence("`channels_last` only transposes PyramidRoiAlign's maps and result.")
HEADS_LAST = Equivalence(
    "The layout `channels_last` is `planar` with the heads transposed, and widens them."
)

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_CONVS = ("Conv", "ConvTranspose")
_POOLS = ("AveragePool", "MaxPool")
_KEEP_LAYOUT = (
    *("Add", "Cast", "Clip", "Div", "Max", "Min", "Mul", "Sub", "Sum"),
    *("Elu", "Gelu", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Selu", "Sigmoid", "Tanh"),
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization"),
    *("Concat", "Resize", *_POOLS),
)


def apply(ctx: Context) -> None:
    for node in ctx.plugins("DynamicPad", "PyramidRoiAlign"):
        op = op_of(node)
        if isinstance(op, DynamicPad):
            _pad(ctx, node, op)
        elif isinstance(op, PyramidRoiAlign) and op.channels_last == "none":
            _roi_align(ctx, node, op)


def heads(ctx: Context) -> None:
    """After `--fp16`, which would leave a Transpose between a layer and a box stage in fp32.

    The deltas decide. Scores that come from no Conv come from a kernel that can write any order.
    """
    for node in ctx.plugins():
        op = op_of(node)
        if not isinstance(op, Decoding) or not (maps := _planar_heads(node, op)):
            continue
        scores, deltas = maps[: -op.level_count], maps[-op.level_count :]
        narrow = [*_before_widening(ctx, scores), *_before_widening(ctx, deltas)]
        gains = op.layout == "planar" or any(map(operator.is_not, narrow, maps))
        if gains and all(_comes_from_conv(ctx, tensor) for tensor in deltas):
            edit = Edit(ctx, node.op, node, ctx.scope(node))
            inputs = [edit.Transpose(x, perm=_TO_LAST) for x in narrow] + node.inputs[len(maps) :]
            swap(edit, node, replace(op, layout="channels_last"), inputs, HEADS_LAST)


def _planar_heads(node: Node, op: Decoding) -> list[Tensor]:
    """Also from before an earlier rewrite's Transposes, as `--fp16` may come only now."""
    heads = [node.inputs[index] for index in op.fp16_inputs()]
    if op.layout != "channels_last":
        return heads if op.layout == "planar" else []
    moves = [move for move in map(g.producer, heads) if g.is_standard(move, "Transpose")]
    sources = [move.inputs[0] for move in moves if move.attrs.get("perm") == _TO_LAST]
    return sources if len(sources) == len(heads) else []


def _before_widening(ctx: Context, tensors: list[Tensor]) -> list[Tensor]:
    """In half precision, if all of them are cast from it."""
    sources = [node.inputs[0] for node in map(g.producer, tensors) if g.is_standard(node, "Cast")]
    halves = [source for source in sources if ctx.facts[source].dtype == np.float16]
    return halves if len(halves) == len(tensors) else tensors


def _pad(ctx: Context, node: Node, op: DynamicPad) -> None:
    """With a Conv on one side only there is one copy either way."""
    data = node.inputs[0]
    if min(op.axes, default=0) < 2 or ctx.facts[data].data_dependent:
        return
    if _comes_from_conv(ctx, data) and _goes_to_convs(ctx, node.outputs[0]):
        last = replace(op, axes=tuple(axis - 1 for axis in op.axes))
        _transpose_around(ctx, node, last, range(1), True, PAD_LAST)


def _roi_align(ctx: Context, node: Node, op: PyramidRoiAlign) -> None:
    """A Gemm head keeps its order of weights: the kernel then writes `[K,C,h,w]` itself."""
    maps = range(1, 1 + len(op.spatial_scales))
    if all(_comes_from_conv(ctx, node.inputs[index]) for index in maps):
        both = _goes_to_convs(ctx, node.outputs[0])
        last = replace(op, channels_last="both" if both else "maps")
        _transpose_around(ctx, node, last, maps, both, ROI_ALIGN_LAST)


def _transpose_around(
    ctx: Context, node: Node, op: Op, moved: range, result_too: bool, evidence: Equivalence
) -> None:
    edit = Edit(ctx, node.op, node, ctx.scope(node))
    inputs = node.inputs[:]
    for index in moved:
        inputs[index] = edit.Transpose(inputs[index], perm=_TO_LAST)
    (result,) = op.add(edit, *inputs)
    edit.nodes[-1].name = node.name
    if result_too:
        result = edit.Transpose(result, perm=_TO_FIRST)
    edit.apply(node.outputs[:], [result], evidence)


def _comes_from_conv(ctx: Context, tensor: Tensor) -> bool:
    def sources(current: Tensor) -> list[Tensor]:
        node = g.producer(current)
        inputs = node.inputs if g.is_standard(node, *_KEEP_LAYOUT) else []
        return [t for t in inputs if t.name and ctx.facts[t].rank == 4]

    if ctx.facts[tensor].rank != 4:
        return False
    return any(g.is_standard(g.producer(t), *_CONVS) for t in walk([tensor], sources))


def _goes_to_convs(ctx: Context, tensor: Tensor) -> bool:
    """A Cast is where a model goes to half precision."""
    readers = value_readers(tensor)
    if ctx.is_output(tensor) or not readers:
        return False
    return all(
        _goes_to_convs(ctx, node.outputs[0])
        if g.is_standard(node, "Cast")
        else g.is_standard(node, *_CONVS, *_POOLS) and node.inputs[0] is tensor
        for node in readers
    )
