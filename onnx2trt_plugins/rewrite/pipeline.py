"""Normalize, then find, prove and replace with each rule in turn."""

from __future__ import annotations

from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.rewrite.context import Context
from onnx2trt_plugins.rewrite.normalize import normalize
from onnx2trt_plugins.rewrite.options import Finding, RewriteOptions
from onnx2trt_plugins.rewrite.rules import RULES


def prepare(model: Model, options: RewriteOptions | None = None) -> Context:
    """The context that rules start from."""
    ctx = Context(model, options)
    for tensor in model.graph.inputs:
        for profile in ctx.options.profiles:
            if tensor.shape is None and tensor.name in profile:
                tensor.shape = [None] * len(profile[tensor.name].min)
    normalize(ctx)
    return ctx


def rewrite_model(model: Model, options: RewriteOptions | None = None) -> list[Finding]:
    """Rewrite the model in place, and say what was done and declined."""
    ctx = prepare(model, options)
    for rule in RULES:
        rule(ctx)
    ctx.forget()
    normalize(ctx)
    return ctx.findings
