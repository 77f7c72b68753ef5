"""Protobuf to `Model`, losing nothing and copying no weight.

Short repeated fields are sliced: iterating over one ends in an exception, which costs more.
"""

from __future__ import annotations

import math
from collections import ChainMap

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto, helper, numpy_helper
from onnx_graphsurgeon.importers.onnx_importer import get_onnx_tensor_shape
from onnx_graphsurgeon.ir.tensor import LazyValues

from onnx2trt_plugins.errors import UsageError
from onnx2trt_plugins.model.graph import (
    PLUGIN_DOMAIN,
    Graph,
    Names,
    Node,
    Tensor,
    cleanup,
)
from onnx2trt_plugins.model.io import opset_upgrade
from onnx2trt_plugins.model.io.lazy_weights import Storage
from onnx2trt_plugins.model.model import Model

SMALL = 1024
"""Tensors with more elements than this are weights, and stay unread until a pass asks."""


class Stored(LazyValues):  # type: ignore[misc]
    """Values that stay in their protobuf, or on disk, until they are read."""

    def __init__(self, tensor: onnx.TensorProto, storage: Storage) -> None:
        self.tensor, self.storage = tensor, storage
        self.shape = tuple(tensor.dims)
        self.dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def load(self) -> np.ndarray:
        copy = onnx.TensorProto()
        copy.CopyFrom(self.tensor)
        self.storage.embed(copy)
        return numpy_helper.to_array(copy)


def from_proto(proto: onnx.ModelProto, storage: Storage | None = None) -> Model:
    """Take the protobuf apart into a model; it is not usable afterwards."""
    storage = storage or Storage()
    ours = [f for f in proto.functions if f.domain.startswith(PLUGIN_DOMAIN)]
    theirs = [f for f in proto.functions if not f.domain.startswith(PLUGIN_DOMAIN)]
    del proto.functions[:]
    for entry in proto.opset_import:
        entry.domain = _domain(entry.domain)
    weights = _set_weights_aside(proto.graph, storage)
    if theirs:
        proto.functions.extend(theirs)
        proto = opset_upgrade.inline_functions(proto)
    raised = opset_upgrade.raise_opset(proto)
    importer = _Importer(proto.graph, raised.graph, storage, opset_upgrade.opset_of(raised))
    graph = importer.graph(raised.graph, ChainMap(), weights)
    graph.origin = proto.graph
    cleanup(graph)
    proto.ClearField("graph")
    functions = {(f.domain, f.name): f for f in ours}
    return Model(graph, graph.opset, importer.names, functions, proto, storage)


def import_function(function: onnx.FunctionProto, opset: int) -> Graph:
    """A function's body as a graph whose inputs have no type."""
    body = helper.make_graph(
        function.node,
        function.name,
        [onnx.ValueInfoProto(name=name) for name in function.input],
        [onnx.ValueInfoProto(name=name) for name in function.output],
    )
    return _Importer(body, body, Storage(), opset).graph(body, ChainMap(), [])


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _set_weights_aside(graph: onnx.GraphProto, storage: Storage) -> list[onnx.TensorProto]:
    """Turn large constants into inputs, so that ONNX's own passes need not copy them."""
    stored = list(graph.initializer)
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and not node.domain and node.attribute[0].name == "value":
            tensor = node.attribute[0].t
            if math.prod(tensor.dims) > SMALL:
                tensor.name = node.output[0]
                stored.append(tensor)
                del graph.node[index]
                continue
        for attribute in node.attribute[:]:
            if attribute.HasField("t"):
                storage.embed(attribute.t)
    names = {tensor.name for tensor in stored}
    inputs = [info for info in graph.input if info.name not in names]
    weights = [tensor for tensor in stored if math.prod(tensor.dims) > SMALL]
    del graph.input[:]
    graph.input.extend(inputs)
    graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in weights)
    for index in reversed(range(len(graph.initializer))):
        if math.prod(graph.initializer[index].dims) > SMALL:
            del graph.initializer[index]
        else:
            storage.embed(graph.initializer[index])
    return weights


class _Importer:
    """Reads nodes from the raised graph, and types and metadata from the user's own."""

    def __init__(
        self, original: onnx.GraphProto, raised: onnx.GraphProto, storage: Storage, opset: int
    ) -> None:
        self.storage, self.opset = storage, opset
        self.origins: dict[str, onnx.NodeProto] = {}
        self.declared: dict[str, onnx.ValueInfoProto] = {}
        for graph in opset_upgrade.graphs(original):
            self.origins.update((o, n) for n in graph.node for o in n.output[:1] if o)
            if graph is original:
                infos = (*graph.value_info, *graph.output, *graph.input)
                self.declared.update((info.name, info) for info in infos)
        self.root = raised
        self.defined: set[str] = set()
        self.names = Names(
            name
            for graph in opset_upgrade.graphs(raised)
            for name in (
                *(info.name for info in graph.input),
                *(tensor.name for tensor in graph.initializer),
                *(node.name for node in graph.node),
                *(output for node in graph.node for output in node.output[:]),
            )
        )

    def graph(
        self, proto: onnx.GraphProto, outer: ChainMap[str, Tensor], weights: list[onnx.TensorProto]
    ) -> Graph:
        root = proto is self.root
        infos = {info.name: info for info in (*proto.value_info, *proto.output, *proto.input)}
        infos = self.declared if root else infos
        local = {t.name: self._constant(t.name, t) for t in (*proto.initializer, *weights)}
        for sparse in proto.sparse_initializer:
            local[sparse.values.name] = self._constant(sparse.values.name, _dense(sparse))
        inputs = [self._variable(i.name, infos, local) for i in proto.input if i.name not in local]
        for node in proto.node:
            for name in filter(None, node.output[:]):
                if node.op_type == "Constant" and not node.domain:
                    local[name] = self._constant(name, _constant_value(node.attribute[0]))
                else:
                    self._variable(name, infos, local)
        visible = outer.new_child(local)
        computing = (n for n in proto.node if n.op_type != "Constant" or n.domain)
        nodes = [self._node(node, visible) for node in computing]
        outputs = [self._output(infos.get(o.name, o), visible, nodes, root) for o in proto.output]
        graph = gs.Graph(nodes, inputs, outputs, name=proto.name or "graph", opset=self.opset)
        graph.origin = proto
        return graph

    def _output(
        self,
        info: onnx.ValueInfoProto,
        visible: ChainMap[str, Tensor],
        nodes: list[Node],
        root: bool,
    ) -> Tensor:
        """A constant or an outer scope's tensor is given out through a copy."""
        tensor = _find(info.name, visible)
        if isinstance(tensor, gs.Constant) or info.name not in visible.maps[0]:
            return self._copy_out(tensor, info, nodes, keep_name=root)
        return tensor

    def _copy_out(
        self, tensor: Tensor, info: onnx.ValueInfoProto, nodes: list[Node], keep_name: bool
    ) -> Tensor:
        """Every output gets a producer in its own scope."""
        output = _declare(self.names.fresh(tensor.name), info)
        if keep_name:
            output.name, tensor.name = tensor.name, output.name
        nodes.append(gs.Node("Identity", inputs=[tensor], outputs=[output]))
        return output

    def _unique(self, name: str) -> str:
        """Sibling branches may use one name for different tensors."""
        unique = self.names.fresh(name) if name in self.defined else name
        self.defined.add(unique)
        return unique

    def _constant(self, name: str, value: onnx.TensorProto) -> Tensor:
        return gs.Constant(self._unique(name), Stored(value, self.storage))

    def _variable(
        self, name: str, infos: dict[str, onnx.ValueInfoProto], local: dict[str, Tensor]
    ) -> Tensor:
        local[name] = _declare(self._unique(name), infos.get(name))
        return local[name]

    def _node(self, proto: onnx.NodeProto, visible: ChainMap[str, Tensor]) -> Node:
        node = gs.Node(
            proto.op_type,
            proto.name,
            {a.name: self._attribute(a, visible) for a in proto.attribute[:]},
            [_find(name, visible) for name in proto.input[:]],
            [_find(name, visible) for name in proto.output[:]],
            _domain(proto.domain) or None,
        )
        node.origin = self.origins.get(proto.output[0]) if proto.output else None
        return node

    def _attribute(self, attribute: AttributeProto, visible: ChainMap[str, Tensor]) -> object:
        kind = attribute.type
        if kind == AttributeProto.GRAPH:
            return self.graph(attribute.g, visible, [])
        if kind == AttributeProto.TENSOR:
            self.storage.embed(attribute.t)
            return gs.Constant(attribute.t.name, Stored(attribute.t, self.storage))
        if kind == AttributeProto.STRING and attribute.s.isascii():
            return attribute.s.decode()
        if kind in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS):
            return helper.get_attribute_value(attribute)
        if kind == AttributeProto.FLOATS and attribute.floats:
            return list(attribute.floats)
        return attribute  # no pass reads these; they are written back as they came


def _declare(name: str, info: onnx.ValueInfoProto | None) -> Tensor:
    tensor = gs.Variable(name)
    if info is not None and info.type.tensor_type.elem_type:
        # GraphSurgeon's own import warns of each type that numpy lacks, and leaves it a number.
        tensor.dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        tensor.shape = get_onnx_tensor_shape(info)
    tensor.origin = info
    return tensor


def _find(name: str, visible: ChainMap[str, Tensor]) -> Tensor:
    if not name:
        return gs.Variable.empty()
    for scope in visible.maps:
        if name in scope:
            return scope[name]
    raise UsageError(f"the model is damaged: nothing produces its tensor {name!r}")


def _constant_value(attribute: AttributeProto) -> onnx.TensorProto:
    if attribute.name == "value":
        return attribute.t
    if attribute.name == "sparse_value":
        return _dense(attribute.sparse_tensor)
    kinds = {"float": np.float32, "int": np.int64, "string": object}
    dtype = kinds[attribute.name.removeprefix("value_").removesuffix("s")]
    return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, where = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense[np.unravel_index(where, dense.shape) if where.ndim == 1 else tuple(where.T)] = values
    return numpy_helper.from_array(dense)
