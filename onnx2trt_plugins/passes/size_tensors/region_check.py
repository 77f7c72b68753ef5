"""Runs a padded region beside the original, where that is quick."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.analysis.row_wise import can_fail, worked_axes
from onnx2trt_plugins.model.analysis.symbols import Source, source_of
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.op_classes import RANDOM
from onnx2trt_plugins.ops import has_size_tensor
from onnx2trt_plugins.passes.check import Case, Inconclusive, check, close
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Checked
from onnx2trt_plugins.passes.size_tensors.cost import is_weighted
from onnx2trt_plugins.passes.size_tensors.padded import Padding

_MOST_NODES = 200
_MOST_ELEMENTS = 2**13
"""Beyond these, the check would take a noticeable share of a rewrite's time."""


def check_region(
    edit: Edit, padding: Padding, old: list[Tensor], new: list[Tensor]
) -> Checked | None:
    """Declines if the two sides differ. None where no quick check is possible."""
    added = {id(node) for node in edit.nodes}

    def is_outside(tensor: Tensor) -> bool:
        inside = padding.covers(tensor) or tensor.name in padding.replacements
        return not inside and id(g.producer(tensor)) not in added

    nodes, inputs = g.upstream([*old, *new], is_outside)
    original = [node for node in nodes if id(node) not in added]
    if len(original) > _MOST_NODES or not all(_is_quick(edit.facts, node) for node in original):
        return None
    sample = edit.ctx.samples[0]
    if not old or sum(sample[tensor].size for tensor in inputs) > _MOST_ELEMENTS:
        return None
    tolerance = _tolerance(edit.facts, inputs, original)
    if tolerance is None:
        return None
    sides = edit.extract(inputs, old), edit.extract(inputs, new)
    try:
        return check(*sides, _cases(sample, inputs), close(tolerance, tolerance))
    except Inconclusive:
        return None


def _tolerance(facts: Facts, inputs: list[Tensor], nodes: list[Node]) -> float | None:
    """A sum over more rows is taken in another order. None for types that numpy lacks."""
    tensors = [*inputs, *(tensor for node in nodes for tensor in node.outputs)]
    dtypes = [facts[tensor].dtype for tensor in tensors]
    if any(dtype is None or dtype.kind not in "biuf" for dtype in dtypes):
        return None
    return 1e-2 if np.float16 in dtypes else 1e-4


def _is_quick(facts: Facts, node: Node) -> bool:
    """Neither a learned layer, nor a node that has no one right result or may end the process."""
    if not g.is_standard(node):
        return has_size_tensor(node)
    if inner := g.subgraphs(node):
        return all(_is_quick(facts, child) for graph in inner for child in graph.nodes)
    if node.op in RANDOM or not node.attrs.get("sorted", 1):
        return False
    if node.op in ("Div", "Mod"):
        return not can_fail(facts, node)
    if node.op == "Concat":
        return _parts_fit(facts, node)
    if node.op == "TopK":
        return facts[node.inputs[0]].rank == 1
    return not is_weighted(node)


def _parts_fit(facts: Facts, concat: Node) -> bool:
    """For any counts. ONNX Runtime takes an empty part of any shape, and leaves a gap."""
    shapes = [facts[tensor].shape or () for tensor in concat.inputs]
    others = (axis for axis in range(len(shapes[0])) if axis not in worked_axes(facts, concat))
    columns = ({shape[axis] for shape in shapes} for axis in others)
    return all(len(dims) == 1 or source_of(dims) < Source.COUNT for dims in columns)


def _cases(sample: Facts, inputs: list[Tensor]) -> Iterator[Case]:
    """Masks with all, some, few and no hits, then each with a share of its own; ties."""
    rng = np.random.default_rng(0)
    for common in (1.0, 0.5, 0.1, 0.0, None, None):
        case = {}
        for tensor in inputs:
            fact = sample[tensor]
            shape, dtype = fact.static_shape or (), np.dtype(fact.dtype)
            share = rng.choice([0, 0.3, 1]) if common is None else common
            values = rng.integers(1, 4 if dtype.kind in "iu" else 40, shape) * (
                rng.random(shape) < share
            )
            known = fact.value if fact.source < Source.DATA else None
            scaled = values / 16 if dtype.kind == "f" else values
            case[tensor.name] = np.asarray(scaled).astype(dtype) if known is None else known
        yield case
