"""The rules, in the order they run: where a large one declines, smaller ones still apply."""

from collections.abc import Callable

from onnx2trt_plugins.rewrite.context import Context

RULES: list[Callable[[Context], None]] = [
    # Whole stages
    # Control flow
    # Single nodes
    # The model as a whole
]
