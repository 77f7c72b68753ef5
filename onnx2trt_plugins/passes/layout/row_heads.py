"""What lies between a second stage's layers and BoxDetections is a kernel each in the engine.

The plugin can do all of it as it reads: part scores from deltas, widen them, apply the activation,
and find the proposals' centres.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.evaluate import Array
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.query import is_plain_gemm, is_scalar, skip_back, sole_reader
from onnx2trt_plugins.ops import op_of
from onnx2trt_plugins.ops.box_detections import BoxDetections
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Equivalence
from onnx2trt_plugins.passes.layout.swap import swap
from onnx2trt_plugins.passes.precision.graph_rules import JOINED

ONE_LAYER = Equivalence(
    "Two Gemms of one input are the columns of one, which BoxDetections can part and activate."
)
WIDENED = Equivalence("BoxDetections widens a half-precision head as it reads it.")
CORNERS = Equivalence("BoxDetections finds `x1 + (x2 - x1) * 0.5` and `x2 - x1` from corners.")

_ALIGNMENT = 8
"""TensorRT pads a product's rows to this many values, and then copies them without the padding."""


@dataclass(frozen=True)
class _Layer:
    """A Gemm, and the activation between it and the op."""

    label: str
    features: Tensor
    weights: Array
    """A row for each result."""
    bias: Array
    activation: str


def apply(ctx: Context) -> None:
    for step in (_join_layers, _read_halves, _take_corners):
        for node in ctx.plugins("BoxDetections"):
            op = op_of(node)
            if isinstance(op, BoxDetections) and op.layout == "rows" and op.levels == 1:
                step(ctx, node, op)


def _join_layers(ctx: Context, node: Node, op: BoxDetections) -> None:
    if op.select == "best" or op.columns or op.activation != "none":
        return
    scores, deltas = (_layer(ctx, node, tensor) for tensor in node.inputs[:2])
    if scores is None or deltas is None or deltas.activation != "none":
        return
    if scores.features is not deltas.features:
        return
    columns = len(deltas.weights), len(scores.weights)
    padding = -sum(columns) % _ALIGNMENT
    weights = np.pad(np.concatenate([deltas.weights, scores.weights]), [(0, padding), (0, 0)])
    bias = np.pad(np.concatenate([deltas.bias, scores.bias]), (0, padding))
    edit = Edit(ctx, node.op, node, ctx.scope(node))
    head = edit.Gemm(scores.features, edit.tensor(weights), edit.tensor(bias), transB=1)
    edit.nodes[-1].name = JOINED.join([deltas.label, scores.label])
    joined = replace(op, columns=columns, activation=scores.activation)
    inputs = [edit.Unsqueeze(head, [0]), *node.inputs[2:]]
    swap(edit, node, joined, inputs, ONE_LAYER)


def _read_halves(ctx: Context, node: Node, op: BoxDetections) -> None:
    """For layers that an earlier rewrite joined, where `--fp16` comes only now."""
    batch = g.producer(node.inputs[0])
    if not op.columns or not g.is_standard(batch, "Unsqueeze"):
        return
    cast = g.producer(batch.inputs[0])
    if g.is_standard(cast, "Cast") and _keeps_values(ctx, cast):
        edit = Edit(ctx, node.op, node, ctx.scope(node))
        head = edit.Unsqueeze(cast.inputs[0], batch.inputs[1])
        swap(edit, node, op, [head, *node.inputs[1:]], WIDENED)


def _layer(ctx: Context, reader: Node, tensor: Tensor) -> _Layer | None:
    """The Gemm whose rows are those of this `[1, R, K]` input, and which nothing else reads."""
    shape, activation = ctx.facts[tensor].shape, "none"
    if shape is None or shape[0] != 1 or len(tensor.outputs) != 1 or ctx.is_output(tensor):
        return None
    while (node := g.producer(tensor)) and ctx.scope(node) is ctx.scope(reader):
        fact = ctx.facts[tensor]
        if not fact.shape or fact.shape[-1] != shape[-1] or node.op in ctx.options.keep:
            return None
        if g.is_standard(node, "Gemm"):
            return _read_gemm(node, activation)
        # The op widens first, and then activates.
        wide = fact.dtype == np.float32
        if wide and activation == "none" and _activates_rows(node, len(fact.shape)):
            activation = node.op.lower()
        elif not _keeps_values(ctx, node):
            return None
        tensor = node.inputs[0]
        if sole_reader(tensor, ctx.is_output) is None:
            return None
    return None


def _activates_rows(node: Node, rank: int) -> bool:
    if g.is_standard(node, "Softmax"):
        return node.attrs.get("axis", -1) in (-1, rank - 1)
    return g.is_standard(node, "Sigmoid")


def _keeps_values(ctx: Context, node: Node) -> bool:
    if g.is_standard(node, "Cast"):
        types = [ctx.facts[tensor].dtype for tensor in (node.inputs[0], node.outputs[0])]
        return types == [np.float16, np.float32]
    return g.is_standard(node, "Reshape", "Unsqueeze")


def _read_gemm(gemm: Node, activation: str) -> _Layer | None:
    weights, bias = gemm.inputs[1], g.optional_input(gemm, 2)
    if not is_plain_gemm(gemm) or not isinstance(weights, gs.Constant):
        return None
    rows = weights.values if gemm.attrs.get("transB") else weights.values.T
    offsets = np.zeros(len(rows), rows.dtype)
    if isinstance(bias, gs.Constant) and bias.values.ndim <= 1:
        offsets += bias.values
    elif bias is not None:
        return None
    return _Layer(g.label(gemm), gemm.inputs[0], rows, offsets, activation)


def _take_corners(ctx: Context, node: Node, op: BoxDetections) -> None:
    """A stage starts from centres and sizes if the pooler shares the nodes that give the sizes."""
    if not op.takes_anchors or op.anchor_format != "center_size":
        return
    index = op.input_names().index("anchors")
    if (corners := _corners(ctx, node.inputs[index])) is not None:
        inputs = [*node.inputs[:index], corners, *node.inputs[index + 1 :]]
        plain = replace(op, anchor_format="corners", anchor_plus_one=False)
        swap(Edit(ctx, node.op, node, ctx.scope(node)), node, plain, inputs, CORNERS)


def _corners(ctx: Context, anchors: Tensor) -> Tensor | None:
    """The `[R, 4]` boxes of which `anchors` holds the centres and the sizes."""
    join = g.producer(anchors)
    if not g.is_standard(join, "Concat") or join.attrs["axis"] not in (1, -1):
        return None
    if [(ctx.facts[part].shape or ())[1:] for part in join.inputs] != [(1,)] * 4:
        return None
    columns = [skip_back(part) for part in join.inputs]
    x, y = (_from_corners(ctx, columns[axis], columns[axis + 2], axis) for axis in (0, 1))
    return x if x is y else None


def _from_corners(ctx: Context, center: Tensor, size: Tensor, axis: int) -> Tensor | None:
    difference, total = g.producer(size), g.producer(center)
    if not g.is_standard(difference, "Sub") or not g.is_standard(total, "Add"):
        return None
    far, near = difference.inputs
    half = _other_operand(total, near)
    product = None if half is None else g.producer(half)
    factor = _other_operand(product, size) if g.is_standard(product, "Mul") else None
    if not is_scalar(ctx.facts, factor, 0.5):
        return None
    boxes = _source_of_column(ctx, near, axis)
    return boxes if boxes is _source_of_column(ctx, far, axis + 2) else None


def _other_operand(node: Node, tensor: Tensor) -> Tensor | None:
    left, right = node.inputs
    if left is tensor:
        return right
    return left if right is tensor else None


def _source_of_column(ctx: Context, tensor: Tensor, column: int) -> Tensor | None:
    node = g.producer(tensor)
    if not g.is_standard(node, "Gather") or node.attrs.get("axis") not in (1, -1):
        return None
    boxes = ctx.facts[node.inputs[0]]
    is_list = boxes.dtype == np.float32 and (boxes.shape or ())[1:] == (4,)
    return node.inputs[0] if is_list and is_scalar(ctx.facts, node.inputs[1], column) else None
