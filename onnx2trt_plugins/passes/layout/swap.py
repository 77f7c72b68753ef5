from __future__ import annotations

from collections.abc import Sequence

from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.ops.base import Op
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Equivalence


def swap(edit: Edit, node: Node, op: Op, inputs: Sequence[Tensor], evidence: Equivalence) -> None:
    """Puts `op` in the place of a plugin node, under its name."""
    results = op.add(edit, *inputs)
    edit.nodes[-1].name = node.name
    edit.apply(node.outputs[:], results, evidence)
