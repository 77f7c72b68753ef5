"""Rewrites a model with chosen rules."""

import onnx

from onnx2trt_plugins.model.importing import from_proto
from onnx2trt_plugins.model.runtime import Session
from onnx2trt_plugins.rewrite.normalize import normalize
from onnx2trt_plugins.rewrite.options import RewriteOptions
from onnx2trt_plugins.rewrite.pipeline import prepare


def rewritten(proto, *rules, **options):
    """The new model and the findings."""
    model = from_proto(onnx.ModelProto.FromString(proto.SerializeToString()))
    ctx = prepare(model, RewriteOptions(**options))
    for rule in rules:
        rule(ctx)
    ctx.forget()
    normalize(ctx)
    return model.to_proto(), ctx.findings


def ops(proto):
    return [node.op_type for node in proto.graph.node]


def attributes(proto, op):
    (node,) = (node for node in proto.graph.node if node.op_type == op)
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def run(proto, feeds):
    return Session(proto).run(feeds)
