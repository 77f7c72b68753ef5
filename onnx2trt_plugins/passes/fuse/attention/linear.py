"""Reads a linear layer, as a Gemm or as a MatMul and an Add."""

from __future__ import annotations

from dataclasses import dataclass

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model import query
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.passes.context import Context


@dataclass(frozen=True)
class Linear:
    product: Node
    """The Gemm or the MatMul."""
    bias: Tensor
    """A value for each column of the result, or one for all."""
    width: int
    """Of a row of the input."""
    columns: int

    @property
    def rows(self) -> Tensor:
        return self.product.inputs[0]

    @property
    def matrix(self) -> Tensor:
        return self.product.inputs[1]

    @property
    def transposed(self) -> bool:
        return bool(self.product.attrs.get("transB"))


def read_linear(ctx: Context, result: Tensor) -> Linear | None:
    if (found := _product_and_bias(result)) is None:
        return None
    product, bias = found
    matrix = ctx.facts[product.inputs[1]].static_shape or ()
    offsets = ctx.facts[bias].static_shape or ()
    if len(matrix) != 2 or len(offsets) != 1 or 0 in matrix or product.op in ctx.options.keep:
        return None
    width, columns = reversed(matrix) if product.attrs.get("transB") else matrix
    return Linear(product, bias, width, columns) if offsets[0] in (1, columns) else None


def batched_input(ctx: Context, linear: Linear) -> Tensor | None:
    """The layer's input as `[N,rows,width]`. A simplifier puts a Reshape between it and a Gemm."""
    tensor = query.skip_back(linear.rows) if linear.product.op == "Gemm" else linear.rows
    shape = ctx.facts[tensor].shape or ()
    return tensor if len(shape) == 3 and shape[2] == linear.width else None


def _product_and_bias(result: Tensor) -> tuple[Node, Tensor] | None:
    node = g.producer(result)
    if g.is_standard(node, "Gemm"):
        bias = g.optional_input(node, 2)
        return (node, bias) if bias is not None and query.is_plain_gemm(node) else None
    if not g.is_standard(node, "Add"):
        return None
    first, second = node.inputs
    summand, bias = (first, second) if g.producer(first) else (second, first)
    product = g.producer(summand)
    return (product, bias) if g.is_standard(product, "MatMul") else None
