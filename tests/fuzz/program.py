"""A program: a model, the options to rewrite it with, and inputs to run it on."""

import json
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx2trt_plugins.model.io.importer import from_proto
from onnx2trt_plugins.passes.add_nms import append
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.options import RewriteOptions


@dataclass(frozen=True)
class Program:
    model: onnx.ModelProto
    feeds: list[dict[str, np.ndarray]]
    options: dict = field(default_factory=dict)
    """Fields of RewriteOptions, but for the profiles."""
    profile: dict = field(default_factory=dict)
    """Each input's min, opt and max shapes."""
    intended: dict = field(default_factory=dict)
    """The constants that a `--set` among the options should change, and their new values."""
    earlier: dict = field(default_factory=dict)
    """A profile that the model is rewritten for first."""
    lean: bool = False
    """Whether the rewrite may make no tensor much larger than the original's largest."""
    bypassed: dict = field(default_factory=dict)
    """The tensors that `--raw-masks` should leave out, and those that their readers get."""

    def reference(self):
        """The model whose results are the right ones."""
        model = copied(self.model)
        if layout := self.options.get("add_nms"):
            # That pass alone; its own tests hold it against numpy.
            ctx = Context(from_proto(model), RewriteOptions(add_nms=layout))
            append.apply(ctx)
            ctx.cleanup()
            model = ctx.model.to_proto()
        for node in model.graph.node:
            node.input[:] = [self.bypassed.get(name, name) for name in node.input]
        _check_concats(model.graph)
        for tensor in model.graph.initializer:
            if tensor.name in self.intended:
                old = numpy_helper.to_array(tensor)
                new = np.full_like(old, self.intended[tensor.name])
                tensor.CopyFrom(numpy_helper.from_array(new, tensor.name))
        return model

    def covers(self, feed):
        return all(
            low <= size <= high
            for name, (lows, _, highs) in self.profile.items()
            for low, size, high in zip(lows, feed[name].shape, highs, strict=True)
        )

    def save(self, stem):
        """The model, its text, its options and its first feed."""
        onnx.save(self.model, stem.with_suffix(".onnx"))
        stem.with_suffix(".txt").write_text(onnx.printer.to_text(self.model))
        settings = {
            key: value for key, value in vars(self).items() if key not in ("model", "feeds")
        }
        stem.with_suffix(".json").write_text(json.dumps(settings))
        np.savez(stem.with_suffix(".npz"), **self.feeds[0])

    @classmethod
    def load(cls, stem):
        with np.load(stem.with_suffix(".npz")) as feed:
            settings = json.loads(stem.with_suffix(".json").read_text())
            return cls(onnx.load(stem.with_suffix(".onnx")), [dict(feed)], **settings)


def _check_concats(graph):
    """ONNX Runtime takes an empty input of any shape, and may leave part of the result unset.

    The standard forbids that, so a Gather fails here unless the other axes agree.
    """
    nodes = []

    def add(op, *inputs, **attributes):
        name = f"{node.output[0]}/check{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    for node in graph.node:
        for inner in subgraphs(node):
            _check_concats(inner)
        if node.op_type != "Concat" or node.attribute[0].i == 0:
            continue
        axis = add("Constant", value=numpy_helper.from_array(np.array([node.attribute[0].i])))
        for name in node.input:
            gaps = add("Abs", add("Sub", add("Shape", node.output[0]), add("Shape", name)))
            add("Gather", axis, add("Sub", add("ReduceSum", gaps), add("Gather", gaps, axis)))
    graph.node.extend(nodes)


def copied(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def subgraphs(node):
    return [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]


def walk(nodes):
    """The nodes of all scopes."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node)


def prune(graph, top=True):
    """Drops what no output needs; gives the names that are read."""
    needed = {info.name for info in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if needed.isdisjoint(node.output):
            del graph.node[index]
            continue
        needed.update(node.input)
        for inner in subgraphs(node):
            needed |= prune(inner, top=False)
    if top:
        for entries in (graph.input, graph.initializer, graph.value_info):
            for index in reversed(range(len(entries))):
                if entries[index].name not in needed:
                    del entries[index]
    return needed
