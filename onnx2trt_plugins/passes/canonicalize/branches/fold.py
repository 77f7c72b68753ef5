"""An If that every shape within the profiles decides alike becomes that branch."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model.analysis.inference import Facts, Source
from onnx2trt_plugins.model.analysis.profile_bounds import ProfileBounds
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.model.io import profile_metadata
from onnx2trt_plugins.model.profiles import fixed_dims
from onnx2trt_plugins.passes.canonicalize.normalize import inline_branch
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.evidence import Equivalence

PROFILE_BRANCH = Equivalence(
    "Within a profile all of whose shapes take one branch, an If is that branch."
)


def apply(ctx: Context) -> None:
    profiles = ctx.options.profiles
    sources = (ctx.facts[node.inputs[0]].source for node in ctx.nodes("If"))
    if not profiles or all(source > Source.SHAPE for source in sources):
        return
    # Facts are inferred on first use, so each If is seen with those before it folded.
    facts, fixed = Facts(ctx.model), Facts(ctx.model, fixed_dims(profiles))
    bounds = [ProfileBounds(facts, profile, infer_sizes=True) for profile in profiles]
    for node in ctx.nodes("If"):
        condition = node.inputs[0]
        if facts[condition].source != Source.SHAPE:
            continue
        value = fixed[condition].value
        taken = _same_throughout(bounds, condition) if value is None else bool(value.item())
        if taken is not None:
            ctx.note("restated", "If", node, "every shape within the profile takes one branch")
            profile_metadata.record(ctx.model, profile_metadata.BRANCHES, profiles)
            inline_branch(ctx, node, taken, PROFILE_BRANCH)


def _same_throughout(bounds: Sequence[ProfileBounds], condition: Tensor) -> bool | None:
    try:
        values = {bool(end) for each in bounds for end in each.extremes(condition)[0]}
    except Declined:
        return None
    return values.pop() if len(values) == 1 else None
