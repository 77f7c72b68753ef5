"""The rules, in the order they run: where a large one declines, smaller ones still apply."""

from collections.abc import Callable

from onnx2trt_plugins.rewrite.context import Context
from onnx2trt_plugins.rewrite.rules import (
    branches,
    nonzero,
    pad,
    plugin_types,
    size_tensors,
    uint8,
    unrolled,
)

RULES: list[Callable[[Context], None]] = [
    unrolled.apply,
    branches.fold,
    uint8.apply,
    # Whole stages
    # Control flow
    branches.apply,
    # Single nodes
    nonzero.apply,
    # The model as a whole
    size_tensors.apply,
    pad.apply,
    plugin_types.apply,
]
