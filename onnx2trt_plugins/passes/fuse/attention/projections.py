"""Keeps TensorRT from merging the linear layers of an attention layer's offsets and weights.

Both read the queries. TensorRT-RTX would make one product of them, and then copy each part out
for the plugin. Once they read tensors of different ranks, each writes its result in place.
"""

from __future__ import annotations

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model import query
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Equivalence
from onnx2trt_plugins.passes.fuse.attention.linear import Linear, batched_input, read_linear

LINEAR_ON_ROWS = Equivalence("A linear layer gives the same for `[N,Q,C]` as for its `N*Q` rows.")


def apply(ctx: Context) -> None:
    for node in ctx.plugins("DeformableAttention"):
        result = query.skip_back(node.inputs[2])
        offsets = read_linear(ctx, query.skip_back(node.inputs[1]))
        weights = read_linear(ctx, result)
        if offsets is None or weights is None:
            continue
        if offsets.rows is weights.rows and offsets.product is not weights.product:
            _change_rank(ctx, result, weights)


def _change_rank(ctx: Context, result: Tensor, linear: Linear) -> None:
    if (queries := batched_input(ctx, linear)) is None:
        return
    product, matrix = linear.product, linear.matrix
    edit = Edit(ctx, product.op, product, ctx.scope(g.node_of(result)))
    if product.op == "Gemm":
        other, target = queries, edit.tensor([-1, linear.columns])
    else:
        other = edit.Reshape(queries, [-1, linear.width])
        target = edit.Concat(edit.Shape(queries, end=2), [linear.columns], axis=0)
    multiplied = edit.MatMul(other, edit.Transpose(matrix) if linear.transposed else matrix)
    g.node_of(multiplied).name = product.name or g.node_of(multiplied).name  # for --keep-fp32
    zeros = {} if product.op == "Gemm" else {"allowzero": 1}
    projected = edit.Reshape(edit.Add(multiplied, linear.bias), target, **zeros)
    edit.apply([result], [projected], LINEAR_ON_ROWS)
