"""Brings a model to the form that rules expect: opset 18 or later, user functions inlined."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from onnx import helper, inliner, version_converter

from onnx2trt_plugins.errors import ConversionError, UsageError

OLDEST_OPSET = 7
BODY_OPSET = 18
"""Function bodies are written for this opset and later ones."""


def opset_of(proto: onnx.ModelProto) -> int:
    return max((o.version for o in proto.opset_import if not o.domain), default=BODY_OPSET)


def inner_graphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in inner_graphs(node):
            yield from graphs(inner)


def inline_functions(proto: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return inliner.inline_local_functions(proto, convert_version=True)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ConversionError(f"the model's local functions cannot be inlined: {error}") from error


def raise_opset(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The model at BODY_OPSET if it is older. Metadata does not survive."""
    opset = opset_of(proto)
    if opset >= BODY_OPSET:
        return proto
    if opset < OLDEST_OPSET:
        raise UsageError(f"opset {opset} is too old: export at opset {OLDEST_OPSET} or later")
    proto.ir_version = max(proto.ir_version, 4)  # before 4, initializers must be inputs too
    try:
        raised = version_converter.convert_version(proto, BODY_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise ConversionError(
            f"the model cannot be raised from opset {opset} to {BODY_OPSET} ({error}): "
            f"export it at opset {BODY_OPSET} or later"
        ) from error
    if opset < 11:
        for graph in graphs(raised.graph):
            for node in graph.node:
                if node.op_type == "Resize" and not node.domain:
                    _keep_old_resize(node)
    return raised


def _keep_old_resize(node: onnx.NodeProto) -> None:
    """The converter leaves Resize with the defaults of opset 11, which sample other pixels."""
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    kept = [a for a in node.attribute if a.name not in old]
    del node.attribute[:]
    node.attribute.extend(kept + [helper.make_attribute(k, v) for k, v in old.items()])
