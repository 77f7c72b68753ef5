"""What ONNX's own inference says of one node."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from onnx2trt_plugins.model.analysis.symbols import Dim
from onnx2trt_plugins.model.analysis.tensor_info import MAX_TERMS, Fact
from onnx2trt_plugins.model.graph import Node
from onnx2trt_plugins.model.io import exporter

Dims = list[Dim | None]
"""None stands for a dimension of which nothing is known."""
Typed = tuple[np.dtype | None, Dims | None]
_Given = tuple[np.dtype, tuple[Dim, ...] | None, bytes | None]
"""An input's type, its shape, and its value where that may matter."""

_schema = functools.cache(onnx.defs.get_schema)
_opset_id = functools.cache(helper.make_opsetid)


def by_onnx(
    node: Node, inputs: Sequence[Fact | None], shaping: Collection[int], opset: int
) -> list[Typed]:
    """ONNX's answers are kept, with symbols numbered by first use: most questions repeat."""
    if any(fact and fact.dtype is None for fact in inputs):
        return [(None, None)] * len(node.outputs)
    given, numbers = _describe(inputs, shaping)
    attributes = tuple(itertools.starmap(_encoded, node.attrs.items()))
    outputs = tuple([bool(tensor.name) for tensor in node.outputs])
    answer = _ask_onnx(node.op, attributes, tuple(given), outputs, opset)
    if not numbers:
        return [(dtype, dims and dims.copy()) for dtype, dims in answer]
    back: dict[Dim | None, Dim] = {number: symbol for symbol, number in numbers.items()}
    return [
        (dtype, None if dims is None else [back.get(dim, dim) for dim in dims])
        for dtype, dims in answer
    ]


def _describe(
    inputs: Sequence[Fact | None], shaping: Collection[int]
) -> tuple[list[_Given | None], dict[str, str]]:
    """What ONNX is told of the inputs, and the number that stands for each symbol."""
    numbers: dict[str, str] = {}
    given: list[_Given | None] = []
    for index, fact in enumerate(inputs):
        if fact is None or fact.dtype is None:
            given.append(None)
            continue
        shape = fact.shape
        if shape and fact.static_shape is None:
            shape = tuple(
                [
                    numbers.setdefault(d, f"d{len(numbers)}") if isinstance(d, str) else d
                    for d in shape
                ]
            )
        wanted = index in shaping or (index > 0 and fact.dtype.kind == "i")
        value = fact.value if wanted and fact.size <= MAX_TERMS else None
        given.append((fact.dtype, shape, None if value is None else value.tobytes()))
    return given, numbers


def _encoded(name: str, value: Any) -> bytes:
    if isinstance(value, (int, float, str)):
        return _encoded_once(name, value)
    if isinstance(value, list) and all(type(item) is int for item in value):
        return _encoded_once(name, tuple(value))
    return exporter.attribute(name, value).SerializeToString()


@functools.lru_cache(4096, typed=True)
def _encoded_once(name: str, value: Hashable) -> bytes:
    return exporter.attribute(name, value).SerializeToString()


@functools.lru_cache(4096)
def _ask_onnx(
    op: str,
    attributes: tuple[bytes, ...],
    inputs: tuple[_Given | None, ...],
    outputs: tuple[bool, ...],
    opset: int,
) -> list[Typed]:
    proto = onnx.NodeProto(
        op_type=op,
        input=[f"x{i}" if given else "" for i, given in enumerate(inputs)],
        output=[f"y{i}" if used else "" for i, used in enumerate(outputs)],
        attribute=map(onnx.AttributeProto.FromString, attributes),
    )
    types, values = {}, {}
    for name, given in zip(proto.input[:], inputs, strict=True):
        if given:
            dtype, shape, value = given
            types[name] = _type(dtype, shape)
            if value is not None:
                array = np.frombuffer(value, dtype).reshape([int(dim) for dim in shape or ()])
                values[name] = numpy_helper.from_array(array)
    try:
        found = shape_inference.infer_node_outputs(
            _schema(op, opset), proto, types, values, None, [_opset_id("", opset)]
        )
    except (shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
        found = {}
    return [_read_type(found.get(name)) for name in proto.output[:]]


@functools.lru_cache(1024)
def _type(dtype: np.dtype, shape: tuple[Dim, ...] | None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(exporter.onnx_dtype(dtype), shape)


def _read_type(proto: onnx.TypeProto | None) -> Typed:
    if proto is None or not proto.tensor_type.elem_type:
        return None, None
    tensor = proto.tensor_type
    dims = [
        d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim[:]
    ]
    return exporter.numpy_dtype(tensor.elem_type), dims if tensor.HasField("shape") else None
