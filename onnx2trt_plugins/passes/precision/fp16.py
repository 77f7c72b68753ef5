"""Half precision for the learned layers and what lies between them, as far as that is safe."""

from __future__ import annotations

from collections.abc import Container

import numpy as np
import onnx_graphsurgeon as gs

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.emulation import Narrowed
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.op_classes import LAYERS
from onnx2trt_plugins.model.precision import precision_of
from onnx2trt_plugins.ops import op_of
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Requested
from onnx2trt_plugins.passes.precision import calibrate, graph_rules
from onnx2trt_plugins.passes.precision.references import References
from onnx2trt_plugins.passes.precision.region import Region

FP16 = Requested("--fp16")


def apply(ctx: Context) -> None:
    if ctx.options.fp16 and not ctx.options.int8:  # that calls `lower` itself
        lower(ctx)


def lower(ctx: Context, references: References | None = None) -> dict[int, Node]:
    """Gives the fp16 copies, by their originals' `id`. I/O, box maths and shape maths stay fp32.

    A model that has chosen its own precision, by half-precision tensors or by quantizing, is left
    alone.
    """
    layers = list(ctx.nodes(*LAYERS))
    if not layers or precision_of(ctx.model) != "fp32":
        return {}
    regions = [Region(scope, ctx.facts) for scope in g.scopes(ctx.model.graph)]

    def plan(kept: Container[int]) -> list[Narrowed]:
        return [member for region in regions for member in region.members(kept)]

    kept = graph_rules.by_rules(ctx.model.graph, ctx.facts, ctx.options.keep_fp32)
    if ctx.options.calibration and plan(kept):
        kept = calibrate.with_data(ctx, ctx.options.calibration, plan, kept, references)
    for node in (member.node for member in plan(()) if id(member.node) in kept):
        ctx.note("kept", node.op, node, f"in fp32, as {kept[id(node)]}", FP16.option)
    copies: dict[int, Node] = {}
    for scope, members in [(region.scope, region.members(kept)) for region in regions]:
        if members:
            copies |= _convert(Edit(ctx, "Cast", members[0].node, scope), members)
    return copies


def _convert(edit: Edit, members: list[Narrowed]) -> dict[int, Node]:
    """Copies the members in fp16. Of the Casts back, those that nothing reads are dropped."""
    halves: dict[str, Tensor] = {}
    old, new, copies = [], [], {}
    for member in members:
        tensors = [member.node.inputs[index] for index in member.inputs]
        for tensor in tensors:
            if tensor.name not in halves:
                halves[tensor.name] = _narrowed(edit, tensor)
        outputs = _copy(edit, member.node, {tensor.name: halves[tensor.name] for tensor in tensors})
        copies[id(member.node)] = edit.nodes[-1]
        for index, (before, after) in enumerate(zip(member.node.outputs, outputs, strict=True)):
            if index in member.outputs:
                halves[before.name] = after
                after = edit.Cast(after, to=np.float32)
            if before.name:
                old.append(before)
                new.append(after)
    edit.apply(old, new, FP16)
    return copies


def _narrowed(edit: Edit, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, gs.Constant):
        return edit.Cast(tensor, to=np.float16)
    wide = tensor.values
    half = np.array(wide, np.float16)
    lost = (half == 0) & (wide != 0)  # a divisor must not become 0
    half[lost] = np.copysign(np.finfo(np.float16).smallest_subnormal, wide[lost])
    return gs.Constant(edit.model.names.fresh(tensor.name), half)


def _copy(edit: Edit, node: Node, halves: dict[str, Tensor]) -> list[Tensor]:
    if g.is_plugin(node):  # its function depends on the types
        op_of(node).add(edit, *(halves.get(tensor.name, tensor) for tensor in node.inputs))
    else:
        edit.clone([node], halves)
    edit.nodes[-1].name = g.label(node)
    return list(edit.nodes[-1].outputs)
