"""The rules for sizes and Pad, which each change what the others find."""

from __future__ import annotations

from onnx2trt_plugins.rewrite.context import Context
from onnx2trt_plugins.rewrite.rules import bounds, pad, size_tensors, spellings


def apply(ctx: Context) -> None:
    """A size tensor moves past a Pad and stops at a DynamicPad, which may be a better place."""
    while True:
        first = len(ctx.findings)
        size_tensors.apply(ctx)
        spellings.apply(ctx)
        bounds.apply(ctx)
        before = _pads_on_rows(ctx)
        pad.apply(ctx)
        if _pads_on_rows(ctx) == before:
            return
        # The next round says anew what it leaves.
        done = [f for f in ctx.findings[first:] if f.action not in ("kept", "declined")]
        ctx.findings[first:] = done


def _pads_on_rows(ctx: Context) -> int:
    return sum(ctx.facts[node.inputs[0]].data_dependent for node in ctx.plugins("DynamicPad"))
