"""Our ops: for each, its attributes and its meaning as an ONNX function."""

from onnx2trt_plugins.model.graph import Node
from onnx2trt_plugins.ops.base import Op
from onnx2trt_plugins.ops.nonzero import OrderedNonZero
from onnx2trt_plugins.ops.pad import DynamicPad
from onnx2trt_plugins.ops.trim import TrimRows

OPS: dict[str, type[Op]] = {
    op.__name__: op
    for op in (
        OrderedNonZero,
        DynamicPad,
        TrimRows,
    )
}


def op_of(node: Node) -> Op:
    """The op that one of our nodes holds."""
    return OPS[node.op].from_attributes(node.attrs)
