"""The pass: calibrates, searches, and adds the nodes that TensorRT takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx2trt_plugins import scratch
from onnx2trt_plugins.errors import ConversionError
from onnx2trt_plugins.model.cpu_session import RunError
from onnx2trt_plugins.model.emulation import Emulator, noise_names, random_nodes
from onnx2trt_plugins.model.graph import Node
from onnx2trt_plugins.model.op_classes import LAYERS
from onnx2trt_plugins.model.precision import precision_of
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.options import Calibration
from onnx2trt_plugins.passes.precision import fp16, graph_rules
from onnx2trt_plugins.passes.precision.int8 import nodes, scales, search, sites
from onnx2trt_plugins.passes.precision.int8.sites import Site
from onnx2trt_plugins.passes.precision.int8.trials import Trials
from onnx2trt_plugins.passes.precision.references import References


def apply(ctx: Context) -> None:
    """With `--fp16` it does that first, since the two together must pass against fp32."""
    data = ctx.options.calibration
    if not ctx.options.int8 or data is None:
        return
    if not list(ctx.nodes(*LAYERS)) or precision_of(ctx.model) != "fp32":
        return
    kept = graph_rules.by_rules(ctx.model.graph, ctx.facts, ctx.options.keep_fp32)
    found, left = sites.find(ctx.model.graph, ctx.facts, kept)
    for node, reason in left:
        _note(ctx, node, reason)
    with scratch.folder() as first, scratch.folder() as second:
        original = lowered = Emulator(ctx.model, first)
        references = References()
        if ctx.options.fp16:
            noise, copies = noise_names(ctx.model), fp16.lower(ctx, references)
            found = [replace(site, node=copies.get(id(site.node), site.node)) for site in found]
            list(ctx.nodes())  # sorts the new nodes
            lowered = Emulator(ctx.model, second, noise)
        try:
            if any(site.is_layer for site in found):
                _quantize(ctx, data, found, original, lowered, references)
        except RunError as error:
            raise ConversionError(f"--int8 must run the model, and could not: {error}") from error


def _quantize(
    ctx: Context,
    data: Calibration,
    found: Sequence[Site],
    original: Emulator,
    lowered: Emulator,
    references: References,
) -> None:
    # Random nodes go on from one input to the next here, and start anew in a trial.
    exact = lowered is original and not random_nodes(ctx.model)
    plain, smoothed = scales.calibrate(
        lowered, data, found, ctx.facts, references if exact else None
    )
    measured = [
        site for site in sites.placed(found) if all(t.name in plain for t in site.activations)
    ]
    _note_layers(ctx, found, measured, "its input was always 0, or not finite")
    trials = Trials(ctx.model, data, original, lowered, references)
    plan, chosen = search.choose(trials, measured, nodes.Plan(plain), nodes.Plan(smoothed))
    _note_layers(ctx, measured, chosen, "int8 there spoils the outputs, or comes close to that")
    data.calibrated(trials.has_evidence())
    plan.add(ctx, chosen)


def _note_layers(ctx: Context, before: Sequence[Site], after: Sequence[Site], reason: str) -> None:
    staying = {id(site.node) for site in after}
    for site in before:
        if site.is_layer and id(site.node) not in staying:
            _note(ctx, site.node, reason)


def _note(ctx: Context, node: Node, reason: str) -> None:
    ctx.note("kept", node.op, node, f"in float, as {reason}", nodes.INT8.option)
