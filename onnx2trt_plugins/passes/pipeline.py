"""The passes, in running order. Where a large one declines, smaller ones still apply."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from onnx2trt_plugins.model.io import profile_metadata
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.op_classes import COMPARISONS, QUANTIZED
from onnx2trt_plugins.ops import OPS, has_size_tensor
from onnx2trt_plugins.passes.canonicalize import normalize
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.manager import (
    KeepsFacts,
    Pass,
    Refresh,
    Repeat,
    Step,
    refresh,
    run_passes,
)
from onnx2trt_plugins.passes.options import Finding, RewriteOptions

_BOX_STAGES = ("RegionProposals", "BoxDetections")


def _has_plugins(ctx: Context) -> bool:
    return any(ctx.plugins())


def _has_unknown_ops(ctx: Context) -> bool:
    return any(op not in OPS and not onnx.defs.has(op) for op in ctx.ops)


def _has_sequences(ctx: Context) -> bool:
    return any("Sequence" in op for op in ctx.ops)


def _has_loop_bodies(ctx: Context) -> bool:
    return bool(ctx.index.loop_bodies)


def _has_size_tensors(ctx: Context) -> bool:
    return any(map(has_size_tensor, ctx.plugins()))


def _places_size_tensors(ctx: Context) -> bool:
    return ctx.options.static_outputs or _has_size_tensors(ctx)


def _pads_on_rows(ctx: Context) -> int:
    """The number of DynamicPad nodes whose input has a data-dependent size."""
    return sum(ctx.facts[node.inputs[0]].data_dependent for node in ctx.plugins("DynamicPad"))


PREPARATION: list[Step] = [
    KeepsFacts(normalize.take_ranks_from_profiles),
    KeepsFacts(normalize.normalize),
    KeepsFacts(normalize.drop_stale_sizes),
]
"""What any choice of passes needs first."""

PASSES: list[Step] = [
    # Check the options against the model, and drop the checks of an earlier rewrite
    Pass("overrides:check", option="settings"),
    Pass("legalize.shape_checks:remove", "Reshape"),
    Pass("foreign.convert", when=_has_unknown_ops),
    Pass("check_batch", option="profiles"),
    # --add-nms, while the outputs are as the user knows them
    Pass("add_nms.append", option="add_nms"),
    # Canonicalize: one form for what exporters write in many
    Repeat(Pass("canonicalize.branches.fold", "If")),
    Repeat(Pass("fuse.detection.loops", "NonMaxSuppression")),
    Repeat(Pass("canonicalize.sequences", when=_has_sequences)),
    Pass("foreign.convert", when=_has_unknown_ops),  # what came from a sequence has a type only now
    Pass("foreign.convert:report_left", when=_has_unknown_ops),
    Pass("legalize.scalars", "Range"),
    Pass("size_tensors.static_outputs:fix_squeezed_axes", option="static_outputs"),
    Pass("precision.quantized", *QUANTIZED),
    KeepsFacts(Pass("legalize.uint8")),
    Pass("canonicalize.masks", "ScatterND", "GatherND"),
    Pass("fuse.detection.first_rows:bound_ranges", "NonMaxSuppression", "BoxDetections"),
    # Fuse whole stages of a detector
    Pass("fuse.attention.deformable_attention", "GridSample"),
    Pass("fuse.attention.projections", "DeformableAttention"),
    KeepsFacts(Pass("fuse.detection.region_proposals", "NonMaxSuppression")),
    KeepsFacts(Pass("fuse.detection.box_detections", "NonMaxSuppression")),
    Repeat(Pass("fuse.detection.first_rows:drop_slices", "NonMaxSuppression", "BoxDetections")),
    KeepsFacts(Pass("fuse.detection.box_decode", "Exp")),
    KeepsFacts(Pass("fuse.detection.join_decode", "BoxDetections")),
    KeepsFacts(Pass("fuse.roi.roi_align", "RoiAlign")),
    KeepsFacts(Pass("fuse.roi.paste_masks", "Loop")),
    KeepsFacts(Pass("fuse.roi.raw_masks", option="raw_masks")),
    KeepsFacts(Pass("fuse.roi.heatmap_keypoints", "Loop")),
    # Restate Loops and flags that TensorRT cannot build
    Pass("legalize.loop_batches", "Loop", option="profiles"),
    Pass("legalize.crop_loops", "Loop"),
    Pass("legalize.loop_state", "Loop"),
    Repeat(Pass("legalize.loop_windows", when=_has_loop_bodies)),
    Pass("legalize.loop_state:fix_reshapes", "Loop"),
    Pass("legalize.flag_ranks", "If"),
    Pass("legalize.counted_slices", "Slice"),
    # Take size tensors out of If branches
    Repeat(Pass("canonicalize.branches.guards", "If")),
    Pass("canonicalize.branches.speculate", "If"),
    Pass("canonicalize.branches.lift", "If"),
    Pass("canonicalize.branches.uneven", "If"),
    Pass("canonicalize.branches.ranks:check", "If"),
    # Restate the ops that TensorRT lacks
    Pass("legalize.constants"),
    Pass("legalize.float_sizes", *COMPARISONS),
    Pass("legalize.eye_like", "EyeLike"),
    Pass("legalize.deform_conv", "DeformConv"),
    Pass("legalize.unique", "Unique"),
    # Fuse what is left, a few nodes at a time
    KeepsFacts(Pass("fuse.nms", "NonMaxSuppression")),
    KeepsFacts(Pass("fuse.score_filter", "BoxNms")),
    KeepsFacts(Pass("fuse.top_k", "TopK")),
    KeepsFacts(Pass("fuse.scatter_reduce", "ScatterND", "ScatterElements")),
    Pass("legalize.compress", "Compress"),
    Pass("fuse.mask_sum", "ReduceSum"),
    KeepsFacts(Pass("fuse.nonzero", "NonZero")),
    # Apply the user's overrides, and restate what would stop a size tensor
    KeepsFacts(Pass("overrides", option="settings")),
    Pass("size_tensors.max_length", "Range"),
    Pass("fuse.pad_fold:merge", "Pad"),
    Pass("fuse.pad_fold", "Pad"),
    Pass("legalize.resize", "Resize"),
    KeepsFacts(Pass("legalize.conv_1d", "Conv", "ConvTranspose")),
    KeepsFacts(Pass("legalize.ceil_pools", "MaxPool", "AveragePool")),
    Pass("canonicalize.one_hot", "OneHot"),
    # Place size tensors, and legalize the nodes that then read them.
    # A size tensor moves past a Pad and stops at a DynamicPad, which may be a better place.
    Repeat(
        Refresh(when=_places_size_tensors),  # it must know which sizes are equal
        Repeat(Pass("size_tensors.placement", when=_places_size_tensors)),
        Pass("size_tensors.static_outputs:declare", option="static_outputs"),
        KeepsFacts(Pass("size_tensors.heads:drop_reshapes", when=_has_plugins)),
        KeepsFacts(Pass("legalize.vectors")),
        KeepsFacts(Pass("legalize.constant_norm", "BatchNormalization")),
        KeepsFacts(Pass("legalize.equal_sizes", when=_has_size_tensors)),
        KeepsFacts(Pass("legalize.bounds")),
        KeepsFacts(Pass("fuse.pad", "Pad")),
        state=_pads_on_rows,
    ),
    # Legalize for older versions of TensorRT
    KeepsFacts(Pass("legalize.slice_axes", "Slice")),
    KeepsFacts(Pass("legalize.older_versions:drop_default_reduction", "ScatterND")),
    Pass("legalize.older_versions:pad_branches", "If"),
    # Finish: types, tuning sizes, precision and the check of input shapes
    KeepsFacts(Pass("overrides:finish", option="settings")),
    KeepsFacts(Pass("layout.channels_last", "DynamicPad", "PyramidRoiAlign")),
    KeepsFacts(Pass("legalize.plugin_types", when=_has_plugins)),
    KeepsFacts(Pass("size_tensors.opt_sizes", when=_has_size_tensors)),
    KeepsFacts(Pass("precision.fp16", option="fp16")),
    KeepsFacts(Pass("precision.int8.quantize", option="int8")),
    KeepsFacts(Pass("layout.half_pads", "DynamicPad")),
    KeepsFacts(Pass("layout.channels_last:heads", *_BOX_STAGES, "AnchorDecode", "TopKDecode")),
    KeepsFacts(Pass("layout.row_heads", "BoxDetections")),
    KeepsFacts(Pass("layout.shared_values", "DeformableAttention")),
    KeepsFacts(Pass("layout.counts", *_BOX_STAGES)),
    KeepsFacts(Pass("legalize.own_workspace", when=_has_plugins)),
    KeepsFacts(Pass("legalize.shape_checks:add")),
]


def prepare(model: Model, options: RewriteOptions | None = None) -> Context:
    """The context that the first pass gets."""
    profile_metadata.mark_named_bounds(model)
    ctx = Context(model, options)
    run_passes(ctx, PREPARATION)
    return ctx


def rewrite_model(
    model: Model, options: RewriteOptions | None = None, passes: Iterable[Step] = PASSES
) -> list[Finding]:
    """Rewrite the model in place, and say what was done and declined."""
    ctx = prepare(model, options)
    run_passes(ctx, passes)
    refresh(ctx)
    return ctx.findings
