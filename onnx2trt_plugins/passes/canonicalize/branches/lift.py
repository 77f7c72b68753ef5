"""Computes each data-dependent size before its If; the branches only read the results."""

from __future__ import annotations

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.inference import Source
from onnx2trt_plugins.model.cpu_session import RunError, Session
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.op_classes import COUNTING
from onnx2trt_plugins.ops import has_size_tensor
from onnx2trt_plugins.passes.canonicalize.branches.hoisting import Hoisting
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.editor import Editor
from onnx2trt_plugins.passes.evidence import Equivalence

LIFTED_NODE = Equivalence(
    "A node may run before its If on inputs that are its own where its branch is taken, "
    "and that it cannot fail on elsewhere."
)

_BOX_AXES = {0: 1, 1: 2}
"""Along which axis each input of a NonMaxSuppression lists the boxes."""


def apply(ctx: Context) -> None:
    for node in reversed(list(ctx.nodes("If"))):  # inner ones first
        if ctx.in_loop(node) or ctx.options.static_outputs:
            continue  # its branches get padded rows, which need no size tensor
        for taken in (False, True):
            with ctx.attempt("If", node) as edit:
                _lift(edit, node, taken)


def is_sized(node: Node) -> bool:
    return has_size_tensor(node) or g.is_standard(node, *COUNTING)


def _lift(edit: Edit, node: Node, taken: bool) -> None:
    hoisting = Hoisting(edit, node, taken)
    nodes = g.upstream_within(hoisting.branch, hoisting.branch.outputs)
    sized = list(filter(is_sized, nodes))
    if not sized:
        return
    for inner in sized:
        hoist_sized(edit, hoisting, inner)
    editor = Editor(edit.ctx, LIFTED_NODE)
    editor.insert(edit.take_nodes(), edit.scope)
    for tensor in [tensor for inner in nodes for tensor in inner.outputs]:
        if tensor.name in hoisting.copies:
            editor.substitute(tensor, hoisting.copies[tensor.name])
    for inner in sized:
        edit.ctx.note("restated", "If", node, f"its {inner.op} now runs before it")


def hoist_sized(edit: Edit, hoisting: Hoisting, node: Node) -> None:
    """Copy a node with a size tensor to the front of the If."""
    if hoisting.try_openly([tensor for tensor in node.outputs if tensor.name]):
        return
    if g.is_standard(node, "NonZero"):
        hoisting.hoist(node.inputs)
        edit.clone([node], hoisting.copies)
        return
    shapes = _stand_in_shapes(edit, node)
    tensors = [node.inputs[index] for index in shapes]
    _try_stand_ins(edit, node, tensors, list(shapes.values()))
    constants = [t for t in node.inputs if t.name and all(t is not other for other in tensors)]
    hoisting.hoist(constants)
    guarded = hoisting.guard_as(tensors, list(shapes.values()))
    copies = hoisting.copies | {t.name: new for t, new in zip(tensors, guarded, strict=True)}
    edit.clone([node], copies)
    hoisting.copies.update((t.name, copies[t.name]) for t in node.outputs if t.name)


def _stand_in_shapes(edit: Edit, node: Node) -> dict[int, list[int]]:
    """By the position of each input that gets a stand-in."""
    box_axes = _BOX_AXES if g.is_standard(node, "NonMaxSuppression") else {}
    shapes = {}
    for index, tensor in enumerate(node.inputs):
        if not tensor.name or (
            edit.facts[tensor].source == Source.CONSTANT and index not in box_axes
        ):
            continue
        dims = edit.facts[tensor].shape or [None] * edit.rank(tensor)
        shapes[index] = [
            dim if isinstance(dim, int) and axis != box_axes.get(index) else 1
            for axis, dim in enumerate(dims)
        ]
    return shapes


def _try_stand_ins(edit: Edit, node: Node, tensors: list[Tensor], shapes: list[list[int]]) -> None:
    """The node gets no other inputs while its branch is not taken, so one run settles it."""
    pairs = zip(tensors, shapes, strict=True)
    feeds = {tensor.name: np.zeros(shape, edit.dtype(tensor)) for tensor, shape in pairs}
    try:
        Session(edit.extract(tensors, [t for t in node.outputs if t.name])).run(feeds)
    except RunError as error:
        raise Declined(
            f"its {node.op} node {g.label(node)!r} could fail outside its branch: {error}"
        ) from error
