"""Brings a model to the form that passes expect: opset 18 or later, user functions inlined."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper, shape_inference, version_converter

from onnx2trt_plugins.errors import ConversionError, UsageError

OLDEST_OPSET = 7
BODY_OPSET = 18
"""Function bodies are written for this opset and later ones."""
_HIDDEN = "before_opset_11"
_GRAPH = onnx.AttributeProto.GRAPH
_UNKNOWN = "unknown_op"
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_REPLACED = (*_SOFTMAXES, "Upsample", "Scatter")


def opset_of(proto: onnx.ModelProto) -> int:
    return max((o.version for o in proto.opset_import if not o.domain), default=BODY_OPSET)


def inner_graphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [a.g for a in node.attribute[:] if a.type == _GRAPH]  # a slice is quicker to go through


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
    """The model at BODY_OPSET if it is older. Metadata does not survive.

    ONNX's converter does most of it. The nodes whose meaning it would change are mended here.
    """
    opset = opset_of(proto)
    if opset >= BODY_OPSET:
        return proto
    if opset < OLDEST_OPSET:
        raise UsageError(f"opset {opset} is too old: export at opset {OLDEST_OPSET} or later")
    old = onnx.ModelProto()
    proto.ir_version = max(proto.ir_version, 4)  # before 4, initializers must be inputs too
    old.CopyFrom(proto)
    _drop_declared_shapes(old.graph)
    if opset == 8 and _nodes(old, "Scan"):
        _raise_scans(old)
    _shield_results(old)
    makers = {name: node.op_type for _, node in _nodes(old) for name in node.output[:1]}
    _hide_unknown_ops(old, opset)
    _prepare(old, opset)
    try:
        raised = version_converter.convert_version(old, BODY_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise ConversionError(
            f"the model cannot be raised from opset {opset} to {BODY_OPSET} ({error}): "
            f"export it at opset {BODY_OPSET} or later"
        ) from error
    for graph in graphs(raised.graph):
        for node in graph.node:
            if node.domain == _UNKNOWN:
                node.ClearField("domain")
            elif node.op_type == "Reshape" and makers.get(node.output[0]) in _SOFTMAXES:
                _set(node, allowzero=1)  # it restores the input's shape, which may hold a 0
    if opset < 11:
        _mend_resizes(raised, makers)
        _raise_hidden(raised)
    return raised


def _nodes(proto: onnx.ModelProto, *ops: str) -> list[tuple[onnx.GraphProto, onnx.NodeProto]]:
    """The standard nodes of these ops, or of all, each with its graph."""
    return [
        (graph, node)
        for graph in graphs(proto.graph)
        for node in graph.node
        if node.domain in ("", "ai.onnx") and (not ops or node.op_type in ops)
    ]


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: helper.get_attribute_value(a) for a in node.attribute}


def _set(node: onnx.NodeProto, **values: Any) -> None:
    """None removes an attribute."""
    kept = [a for a in node.attribute if a.name not in values]
    given = [helper.make_attribute(k, v) for k, v in values.items() if v is not None]
    del node.attribute[:]
    node.attribute.extend(kept + given)


def _drop_declared_shapes(graph: onnx.GraphProto) -> None:
    """The converter would act on them, stale or not. The importer reads them from the original."""
    inputs = {info.name for info in graph.input}
    for info in (*graph.value_info, *graph.output):
        if info.type.HasField("tensor_type") and info.name not in inputs:
            info.type.tensor_type.ClearField("shape")


def _hide_unknown_ops(proto: onnx.ModelProto, opset: int) -> None:
    """The converter stops at a plugin node unless it has a domain that the model imports."""
    nodes = [node for graph in graphs(proto.graph) for node in graph.node]
    unknown = {op for op in {node.op_type for node in nodes} if not onnx.defs.has(op, opset)}
    for node in nodes:
        if node.op_type in unknown and node.domain in ("", "ai.onnx"):
            node.domain = _UNKNOWN
    used = {node.domain for node in nodes}
    missing = used - {"", "ai.onnx", *(entry.domain for entry in proto.opset_import)}
    proto.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(missing))


def _raise_scans(proto: onnx.ModelProto) -> None:
    """From opset 8 to 9, by hand: the converter drops the batch that such a Scan runs over."""
    for graph, node in reversed(_nodes(proto)):  # inner ones first, as a Scan's body is copied
        given = _attributes(node)
        if node.op_type == "Scan":
            _scan_each_item(node)
        elif node.op_type == "Upsample":
            node.input.append(f"{node.output[0]}/{_HIDDEN}/scales")
            scales = np.array(given["scales"], np.float32)
            graph.initializer.append(numpy_helper.from_array(scales, node.input[-1]))
            _set(node, scales=None)
        elif node.op_type == "BatchNormalization" and given.get("spatial", 1):
            _set(node, spatial=None)
    for entry in proto.opset_import:
        if not entry.domain:
            entry.version = 9


def _scan_each_item(node: onnx.NodeProto) -> None:
    """Let the Scan run over the batch, with one for a single item as its body."""
    lengths, *inputs = node.input
    if lengths:
        raise ConversionError(
            f"Scan node {node.name or node.output[0]!r}: it takes a length for each sequence, "
            "which TensorRT's Scan does not: export the model at opset 9 or later"
        )
    given, prefix = _attributes(node), f"{node.output[0]}/{_HIDDEN}"
    items = [f"{prefix}/in{index}" for index in range(len(inputs))]
    results = [f"{prefix}/out{index}" for index in range(len(node.output))]
    directions = given.pop("directions", None)
    inner = helper.make_node("Scan", items, results, scan_input_directions=directions, **given)

    def typed(names: list[str], like: Iterable[onnx.ValueInfoProto]) -> list[onnx.ValueInfoProto]:
        kinds = [info.type.tensor_type.elem_type for info in like]
        return [
            helper.make_tensor_value_info(*pair, None) for pair in zip(names, kinds, strict=True)
        ]

    ends = typed(items, given["body"].input), typed(results, given["body"].output)
    body = helper.make_graph([inner], prefix, *ends)
    node.input[:] = inputs
    _set(node, body=body, num_scan_inputs=len(inputs), directions=None)


def _shield_results(proto: onnx.ModelProto) -> None:
    """The converter fails on a node that it replaces if a subgraph reads the result."""
    for graph in list(graphs(proto.graph)):
        replaced = [(i, node) for i, node in enumerate(graph.node) if node.op_type in _REPLACED]
        below = list(graphs(graph))[1:] if replaced else []
        read = {name for inner in below for node in inner.node for name in node.input}
        for index, node in reversed(replaced):
            if node.output[0] in read:
                result, node.output[0] = node.output[0], f"{node.output[0]}/{_HIDDEN}"
                graph.node.insert(index + 1, helper.make_node("Identity", node.output, [result]))


def _prepare(proto: onnx.ModelProto, opset: int) -> None:
    for _, node in _nodes(proto, "Resize"):
        given = _attributes(node)
        form = [given.get(name) for name in ("coordinate_transformation_mode", "nearest_mode")]
        nearest = given.get("mode", b"nearest") == b"nearest"
        if nearest and form == [b"tf_half_pixel_for_nn", b"floor"]:
            # Opset 13 dropped this mode. Half a pixel less, rounded half up, is the same pixel.
            _set(
                node, coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil"
            )
    if opset < 11 and _nodes(proto, "Pad", "Clip"):
        _hide_typed_attributes(proto)


def _hide_typed_attributes(proto: onnx.ModelProto) -> None:
    """The converter gives Pad and Clip float32 operands, so other types are kept from it."""
    typed = shape_inference.infer_shapes(proto)
    for graph, inferred in zip(graphs(proto.graph), graphs(typed.graph), strict=True):
        infos = {info.name: info for info in (*inferred.value_info, *inferred.output)}
        for node in graph.node:
            affected = node.op_type in ("Pad", "Clip") and not node.domain
            info = infos.get(node.output[0]) if affected else None
            if info and (kind := info.type.tensor_type.elem_type) != onnx.TensorProto.FLOAT:
                node.domain = _HIDDEN
                _set(node, type=kind)
                graph.value_info.append(info)
    proto.opset_import.append(helper.make_opsetid(_HIDDEN, 1))


def _raise_hidden(proto: onnx.ModelProto) -> None:
    hidden = [(g, node) for g in graphs(proto.graph) for node in g.node if node.domain == _HIDDEN]
    for graph, node in hidden:
        given = _attributes(node)
        dtype = helper.tensor_dtype_to_np_dtype(given["type"])
        node.ClearField("domain")
        del node.attribute[:]
        if node.op_type == "Pad":
            _set(node, mode=given.get("mode", "constant"))
            operands = [np.array(given["pads"], np.int64), np.array(given.get("value", 0), dtype)]
        else:
            most = np.finfo(np.float32).max
            with np.errstate(over="ignore"):
                operands = [np.array(given.get("min", -most), dtype)]
                operands += [np.array(given.get("max", most), dtype)]
        for index, value in enumerate(operands):
            node.input.append(f"{node.output[0]}/{_HIDDEN}/{index}")
            graph.initializer.append(numpy_helper.from_array(value, node.input[-1]))


def _mend_resizes(proto: onnx.ModelProto, makers: Mapping[str, str]) -> None:
    """The converter leaves Resize with the defaults of opset 11, which sample other pixels.

    Before that, `nearest` rounds up along an axis that shrinks, and down along one that grows.
    """
    for graph in list(graphs(proto.graph)):
        stored = {tensor.name: tensor for tensor in graph.initializer}
        stored |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
        for index, node in reversed(list(enumerate(graph.node))):
            if node.op_type != "Resize" or node.domain:
                continue
            _set(node, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
            nearest = _attributes(node).get("mode", b"nearest") == b"nearest"
            if not nearest or makers.get(node.output[0]) == "Upsample":
                continue
            given = stored.get(node.input[2])
            scales = None if given is None else numpy_helper.to_array(given)
            if scales is not None and scales.max() <= 1:
                _set(node, nearest_mode="ceil")
            elif scales is None or scales.min() < 1:
                _shrink_first(graph, index)


def _shrink_first(graph: onnx.GraphProto, index: int) -> None:
    """Split a Resize into one for the axes that shrink and one for those that grow.

    ONNX Runtime copies an input whose shape a Resize keeps, as 5 * 1.1 does. Where that can happen,
    the second also doubles the axes that shrank, and a third halves them. What is not needed for
    constant scales is folded away.
    """
    node = graph.node[index]
    data, region, scales = node.input[:3]
    prefix = f"{node.output[0]}/{_HIDDEN}"
    added: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{prefix}/{len(added)}"
        added.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    one, two = (add("Constant", value=numpy_helper.from_array(np.array(n, "f"))) for n in (1, 2))
    most, floor = add("ReduceMax", scales), _attributes(node)
    slight = add("And", add("Greater", most, one), add("Less", most, two))
    doubled = add("Where", add("And", slight, add("Less", scales, one)), two, one)
    small = add("Resize", data, region, add("Min", scales, one), **floor | {"nearest_mode": "ceil"})
    grown = add("Resize", small, region, add("Max", scales, doubled), **floor)
    node.input[:] = [grown, region, add("Reciprocal", doubled)]
    for new in reversed(added):
        graph.node.insert(index, new)
