"""The layers of a DETR's decoder all project one memory into their values.

TensorRT-RTX makes one product of those, and then copies each layer's part out for the plugin.
Given that product, DeformableAttention reads its own heads in place.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.op_classes import INT32_MAX
from onnx2trt_plugins.model.query import skip_back, sole_reader
from onnx2trt_plugins.ops import DeformableAttention, op_of
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Equivalence
from onnx2trt_plugins.passes.fuse.attention.linear import Linear, batched_input, read_linear
from onnx2trt_plugins.passes.layout.swap import swap
from onnx2trt_plugins.passes.precision.graph_rules import JOINED

ONE_PROJECTION = Equivalence(
    "Linear layers of one input are the columns of one, and so their heads are some of its heads."
)


@dataclass(frozen=True)
class _Layer:
    node: Node
    op: DeformableAttention
    linear: Linear
    memory: Tensor
    matrix: gs.Constant
    bias: gs.Constant
    heads: int
    head_width: int


def apply(ctx: Context) -> None:
    groups: dict[tuple[int, str, int], list[_Layer]] = defaultdict(list)
    for node in ctx.plugins("DeformableAttention"):
        if layer := _read(ctx, node):
            groups[id(ctx.scope(node)), layer.memory.name, layer.head_width].append(layer)
    for layers in groups.values():
        if len(layers) > 1 and not _too_large(ctx, layers):
            _join(ctx, layers)


def _read(ctx: Context, node: Node) -> _Layer | None:
    op, values = op_of(node), node.inputs[0]
    if not isinstance(op, DeformableAttention) or op.heads:
        return None
    linear = read_linear(ctx, skip_back(values))
    if linear is None or (memory := batched_input(ctx, linear)) is None:
        return None
    matrix, bias = linear.matrix, linear.bias
    if not isinstance(matrix, gs.Constant) or not isinstance(bias, gs.Constant):
        return None
    shape = ctx.facts[values].shape or ()
    if len(shape) != 4 or shape[:2] != (ctx.facts[memory].shape or ())[:2]:
        return None
    heads, width = shape[2:]
    if not isinstance(heads, int) or not isinstance(width, int) or heads * width != linear.columns:
        return None
    if ctx.scope(linear.product) is not ctx.scope(node):
        return None
    if not _leads_only_to(ctx, linear.product, node):
        return None
    return _Layer(node, op, linear, memory, matrix, bias, heads, width)


def _leads_only_to(ctx: Context, product: Node, attention: Node) -> bool:
    """Another reader would keep the layer's own product in the model."""
    tensor = product.outputs[0]
    while tensor is not attention.inputs[0]:
        if (reader := sole_reader(tensor, ctx.is_output)) is None:
            return False
        tensor = reader.outputs[0]
    return len(tensor.outputs) == 1 and not ctx.is_output(tensor)


def _too_large(ctx: Context, layers: list[_Layer]) -> bool:
    """For one tensor of TensorRT's."""
    columns = sum(layer.linear.columns for layer in layers)
    shapes = (facts[layers[0].memory].static_shape for facts in ctx.samples)
    return any(shape and shape[0] * shape[1] * columns > INT32_MAX for shape in shapes)


def _join(ctx: Context, layers: list[_Layer]) -> None:
    first = layers[0]
    edit = Edit(ctx, first.node.op, first.node, ctx.scope(first.node))
    matrices, biases = [], []
    for layer in layers:
        matrix = layer.matrix.values
        matrices.append(matrix.T if layer.linear.transposed else matrix)
        biases.append(np.broadcast_to(layer.bias.values, layer.linear.columns))
    product = edit.MatMul(first.memory, edit.tensor(np.concatenate(matrices, axis=1)))
    g.node_of(product).name = JOINED.join(g.label(layer.linear.product) for layer in layers)
    projected = edit.Add(product, edit.tensor(np.concatenate(biases)))
    all_heads = sum(layer.heads for layer in layers)
    values = edit.Reshape(projected, [0, 0, all_heads, first.head_width])
    start = 0
    for layer in layers:
        own = replace(layer.op, heads=(start, start + layer.heads))
        swap(edit, layer.node, own, [values, *layer.node.inputs[1:]], ONE_PROJECTION)
        start += layer.heads
