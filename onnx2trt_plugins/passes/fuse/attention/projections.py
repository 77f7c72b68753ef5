"""Keeps TensorRT from merging the linear layers of an attention layer's offsets and weights.

Both read the queries. TensorRT-RTX would make one product of them, and then copy each part out
for the plugin. Once they read tensors of different ranks, each writes its result in place.
"""

from __future__ import annotations

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model import query
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Equivalence

LINEAR_ON_ROWS = Equivalence("A linear layer gives the same for `[N,Q,C]` as for its `N*Q` rows.")

_Linear = tuple[Tensor, Tensor, Tensor, Node]
"""The input, the matrix, the bias, and the node that multiplies."""


def apply(ctx: Context) -> None:
    for node in ctx.plugins("DeformableAttention"):
        result = query.skip_back(node.inputs[2])
        offsets, weights = _linear(ctx, query.skip_back(node.inputs[1])), _linear(ctx, result)
        if offsets and weights and offsets[0] is weights[0] and offsets[3] is not weights[3]:
            _change_rank(ctx, result, weights)


def _linear(ctx: Context, result: Tensor) -> _Linear | None:
    node = g.producer(result)
    if g.is_standard(node, "Gemm") and len(node.inputs) == 3:
        plain = {"alpha": 1, "beta": 1, "transA": 0, "transB": node.attrs.get("transB")}
        if not node.attrs.items() <= plain.items():
            return None
        product, bias = node, node.inputs[2]
    elif g.is_standard(node, "Add"):
        first, second = node.inputs
        summand, bias = (first, second) if g.producer(first) else (second, first)
        if not g.is_standard(maker := g.producer(summand), "MatMul"):
            return None
        product = maker
    else:
        return None
    rows, matrix = product.inputs[:2]
    shapes = [ctx.facts[tensor].static_shape if tensor.name else None for tensor in (matrix, bias)]
    if [len(shape or ()) for shape in shapes] != [2, 1] or ctx.facts[matrix].size == 0:
        return None
    return rows, matrix, bias, product


def _change_rank(ctx: Context, result: Tensor, linear: _Linear) -> None:
    rows, matrix, bias, product = linear
    width, count = ctx.facts[matrix].static_shape or ()
    transposed = product.attrs.get("transB")
    if transposed:
        width, count = count, width
    if product.op in ctx.options.keep or ctx.facts[bias].size > count:
        return
    # A simplifier makes Gemms of both, which share one Reshape.
    queries = query.skip_back(rows) if product.op == "Gemm" else rows
    shape = ctx.facts[queries].shape or ()
    if len(shape) != 3 or shape[2] != width:
        return
    edit = Edit(ctx, product.op, product, ctx.scope(g.node_of(result)))
    if product.op == "Gemm":
        other, target = queries, edit.tensor([-1, count])
    else:
        other = edit.Reshape(queries, [-1, width])
        target = edit.Concat(edit.Shape(queries, end=2), [count], axis=0)
    multiplied = edit.MatMul(other, edit.Transpose(matrix) if transposed else matrix)
    g.node_of(multiplied).name = product.name or g.node_of(multiplied).name  # for --keep-fp32
    zeros = {} if product.op == "Gemm" else {"allowzero": 1}
    edit.apply(
        [result], [edit.Reshape(edit.Add(multiplied, bias), target, **zeros)], LINEAR_ON_ROWS
    )
