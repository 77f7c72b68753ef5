"""The size that TensorRT tunes for must not follow from another size tensor, so a node whose input
has a data-dependent size gets it as a number: half its bound, if all before it keep half too."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.analysis.tensor_info import Fact
from onnx2trt_plugins.model.graph import Node
from onnx2trt_plugins.model.op_classes import INT32_MAX
from onnx2trt_plugins.ops import has_size_tensor, op_of
from onnx2trt_plugins.passes import overrides
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Equivalence

TUNING_ONLY = Equivalence("`typical_size` changes no result.")


def apply(ctx: Context) -> None:
    sized = list(filter(has_size_tensor, ctx.plugins()))
    if len(sized) < 2:
        return
    chained = [any(ctx.facts[t].data_dependent for t in node.inputs) for node in sized]
    if not any(chained):
        return
    opts = [{name: r.opt for name, r in profile.items()} for profile in ctx.options.profiles]
    estimates = [list(_halves(Facts(ctx.model, opt), sized)) for opt in opts or [{}]]
    given = overrides.parse(ctx.options.settings)
    for node, needed, sizes in zip(sized, chained, zip(*estimates, strict=True), strict=True):
        kept = "typical_size" in given.get(node.op, {})
        if needed and not kept and node.attrs.get("typical_size") != min(sizes):
            edit = Edit(ctx, node.op, node, ctx.scope(node))
            op = dataclasses.replace(op_of(node), typical_size=min(sizes))  # type: ignore[call-arg]
            made = op.add(edit, *node.inputs)
            edit.nodes[-1].name = node.name
            edit.apply(node.outputs[:], made, TUNING_ONLY)


def _halves(facts: Facts, sized: Sequence[Node]) -> Iterator[int]:
    for node in sized:
        bound = op_of(node).size_bound([facts[tensor].static_shape for tensor in node.inputs])
        half = min(math.ceil((bound or 1) / 2), INT32_MAX)
        for tensor in node.outputs[:-1]:
            fact = facts[tensor]
            if fact.shape is not None:
                shape = tuple(half if isinstance(dim, str) else dim for dim in fact.shape)
                facts.assume(tensor, Fact(fact.dtype, shape, fact.source))
        yield half
