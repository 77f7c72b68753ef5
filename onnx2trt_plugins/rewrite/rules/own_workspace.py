"""Inside a Loop, TensorRT-RTX refuses a plugin that asks for a workspace, so it brings its own."""

from onnx2trt_plugins.ops.base import OWN_WORKSPACE_ATTRIBUTE
from onnx2trt_plugins.rewrite.context import Context


def apply(ctx: Context) -> None:
    for node in ctx.plugins():
        if ctx.in_loop(node):
            node.attrs[OWN_WORKSPACE_ATTRIBUTE] = 1
