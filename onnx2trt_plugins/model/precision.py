"""The precision that a model computes in."""

from __future__ import annotations

from onnx2trt_plugins.model.export import numpy_dtype
from onnx2trt_plugins.model.facts import QUANTIZING
from onnx2trt_plugins.model.graph import Tensor, all_nodes, is_plugin, is_standard, producer
from onnx2trt_plugins.model.model import Model

_INTEGER_OPS = QUANTIZING | {"ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"}


def precision_of(model: Model) -> str:
    """The coarsest that any node uses: int8 (for every quantized type), bf16, fp16 or fp32."""
    nodes = all_nodes(model.graph)
    if any(node.op in _INTEGER_OPS for node in nodes):
        return "int8"
    # Masks travel to plugins as float16, which rounds nothing.
    computing = [node for node in nodes if node.op != "Cast" and not is_plugin(node)]
    types = {_declared_type(tensor) for node in computing for tensor in node.inputs}
    names = {str(numpy_dtype(dtype)) for dtype in types}
    return "bf16" if "bfloat16" in names else "fp16" if "float16" in names else "fp32"


def _declared_type(tensor: Tensor) -> object:
    source = producer(tensor)
    return source.attrs["to"] if source and is_standard(source, "Cast") else tensor.dtype
