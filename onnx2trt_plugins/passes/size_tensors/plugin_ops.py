"""Our own ops on padded rows: data-dependent sizes begin at some, and end at others."""

from __future__ import annotations

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.ops import op_of
from onnx2trt_plugins.ops.base import Op
from onnx2trt_plugins.passes.size_tensors.padded import Padded, Padding


def only_trims(node: Node) -> bool:
    """Whether the node does nothing but give a size tensor, so that it has no padded form."""
    return g.is_plugin(node) and op_of(node).padded_form().has_size_tensor


def follow(padding: Padding, node: Node) -> None:
    """Give the node's outputs padded forms, or decline."""
    op = op_of(node)
    if only_trims(node):
        return _untrimmed(padding, node, op)
    if op.large_output and not padding.required:
        raise Declined("it runs on the trimmed rows")
    if any(padding.is_counted(node.inputs[index]) for index in op.shape_inputs()):
        raise Declined("a count decides the shape of its result")
    rows = padding.common_rows(node)
    if rows is None:
        results = op.padded_form().add(padding.b, *padding.inputs(node))
    elif node.attrs.get("padded"):
        raise Declined("its own number of rows would change")
    else:
        results = _on_padded_rows(padding, node, op.padded_form(), rows)
    if op.has_size_tensor:
        padding.add(node.outputs[0], results[0], count=results[-1])
        padding.replace(node.outputs[-1], results[-1])
    else:
        padding.record(node, results, rows.per_image if rows else None)


def _on_padded_rows(padding: Padding, node: Node, op: Op, rows: Padded) -> list[Tensor]:
    """Where several images are joined all rows count as used, so each result must keep them."""
    joined = rows.per_image is not None
    count = padding.capacity(rows.tensor, rows.axis) if joined else padding.used(rows)
    results = op.on_padded_rows(padding.b, padding.inputs(node), padding.axes(node), count)
    if results is None or (joined and op.reorders_rows):
        raise Declined("it has no form for padded rows")
    if joined and any(axis is None for _, axis in results):
        raise Declined("the rows of several images are joined there")
    return [tensor for tensor, _ in results]


def _untrimmed(padding: Padding, node: Node, op: Op) -> None:
    if padding.axes(node):
        raise Declined("its rows are trimmed already")
    b, (count, *tensors) = padding.b, padding.inputs(node)
    capacity = padding.capacity(tensors[0], op.equal_axes()[1])
    count = b.Min(b.Max(b.Reshape(count, []), np.int32(0)), capacity)
    for old, new in zip(node.outputs, tensors, strict=False):
        padding.add(old, new, count)
    padding.replace(node.outputs[-1], count)
