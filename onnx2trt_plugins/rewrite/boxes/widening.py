"""Turns a stage's fp16 into fp32 for its proof.

The ops do box maths in fp32, and a runtime rounds between fp16 nodes only where it likes. Neither
says whether two sides compute the same; with the rounding gone, the proof is as strict as ever.
"""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper


def widened(dtype: np.dtype | None) -> np.dtype | None:
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def widen(graph: onnx.GraphProto) -> None:
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type == TensorProto.FLOAT16:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    constants = list(graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                widen(attribute.g)
            elif attribute.type == attribute.TENSOR:
                constants.append(attribute.t)
            elif (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT16):
                attribute.i = TensorProto.FLOAT
    for constant in constants:
        if constant.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(constant).astype(np.float32)
            constant.CopyFrom(numpy_helper.from_array(values, constant.name))
