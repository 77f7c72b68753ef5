"""The passes, in running order. Where a large one declines, smaller ones still apply."""

from __future__ import annotations

from collections.abc import Iterable

from onnx2trt_plugins.model.io import profile_metadata
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.passes import check_batch, overrides
from onnx2trt_plugins.passes.add_nms import append
from onnx2trt_plugins.passes.canonicalize import masks, normalize, one_hot, sequences
from onnx2trt_plugins.passes.canonicalize.branches import (
    fold,
    guards,
    lift,
    ranks,
    speculate,
    uneven,
)
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.foreign import convert as foreign
from onnx2trt_plugins.passes.fuse import (
    mask_sum,
    nms,
    nonzero,
    pad,
    pad_fold,
    scatter_reduce,
    score_filter,
    top_k,
)
from onnx2trt_plugins.passes.fuse.attention import deformable_attention, projections
from onnx2trt_plugins.passes.fuse.detection import (
    box_decode,
    box_detections,
    first_rows,
    join_decode,
    loops,
    region_proposals,
)
from onnx2trt_plugins.passes.fuse.roi import heatmap_keypoints, paste_masks, raw_masks, roi_align
from onnx2trt_plugins.passes.layout import channels_last, half_pads
from onnx2trt_plugins.passes.legalize import (
    bounds,
    ceil_pools,
    compress,
    constant_norm,
    constants,
    conv_1d,
    counted_slices,
    crop_loops,
    deform_conv,
    equal_sizes,
    eye_like,
    flag_ranks,
    float_sizes,
    loop_state,
    loop_windows,
    older_versions,
    own_workspace,
    plugin_types,
    resize,
    scalars,
    shape_checks,
    slice_axes,
    uint8,
    unique,
    vectors,
)
from onnx2trt_plugins.passes.manager import KeepsFacts, Refresh, Repeat, Step, refresh, run_passes
from onnx2trt_plugins.passes.options import Finding, RewriteOptions
from onnx2trt_plugins.passes.precision import fp16, quantized
from onnx2trt_plugins.passes.precision.int8 import quantize
from onnx2trt_plugins.passes.size_tensors import (
    heads,
    max_length,
    opt_sizes,
    placement,
    static_outputs,
)

PREPARATION: list[Step] = [
    KeepsFacts(normalize.take_ranks_from_profiles),
    KeepsFacts(normalize.normalize),
    KeepsFacts(normalize.drop_stale_sizes),
]
"""What any choice of passes needs first."""

PASSES: list[Step] = [
    # Check the options against the model, and drop the checks of an earlier rewrite
    overrides.check,
    shape_checks.remove,
    foreign.apply,
    check_batch.apply,
    # --add-nms, while the outputs are as the user knows them
    append.apply,
    # Canonicalize: one form for what exporters write in many
    Repeat(fold.apply),
    Repeat(loops.apply),
    Repeat(sequences.apply),
    foreign.apply,  # what came from a sequence has a type only now
    foreign.report_left,
    scalars.apply,
    static_outputs.fix_squeezed_axes,
    quantized.apply,
    KeepsFacts(uint8.apply),
    masks.apply,
    first_rows.bound_ranges,
    # Fuse whole stages of a detector
    deformable_attention.apply,
    projections.apply,
    KeepsFacts(region_proposals.apply),
    KeepsFacts(box_detections.apply),
    Repeat(first_rows.drop_slices),
    KeepsFacts(box_decode.apply),
    KeepsFacts(join_decode.apply),
    KeepsFacts(roi_align.apply),
    KeepsFacts(paste_masks.apply),
    KeepsFacts(raw_masks.apply),
    KeepsFacts(heatmap_keypoints.apply),
    # Restate Loops and flags that TensorRT cannot build
    crop_loops.apply,
    loop_state.apply,
    Repeat(loop_windows.apply),
    loop_state.fix_reshapes,
    flag_ranks.apply,
    counted_slices.apply,
    # Take size tensors out of If branches
    Repeat(guards.apply),
    speculate.apply,
    lift.apply,
    uneven.apply,
    ranks.check,
    # Restate the ops that TensorRT lacks
    constants.apply,
    float_sizes.apply,
    eye_like.apply,
    deform_conv.apply,
    unique.apply,
    # Fuse what is left, a few nodes at a time
    KeepsFacts(nms.apply),
    KeepsFacts(score_filter.apply),
    KeepsFacts(top_k.apply),
    KeepsFacts(scatter_reduce.apply),
    compress.apply,
    mask_sum.apply,
    KeepsFacts(nonzero.apply),
    # Apply the user's overrides, and restate what would stop a size tensor
    KeepsFacts(overrides.apply),
    max_length.apply,
    pad_fold.merge,
    pad_fold.apply,
    resize.apply,
    KeepsFacts(conv_1d.apply),
    KeepsFacts(ceil_pools.apply),
    one_hot.apply,
    # Place size tensors, and legalize the nodes that then read them.
    # A size tensor moves past a Pad and stops at a DynamicPad, which may be a better place.
    Repeat(
        Refresh(when=placement.is_needed),  # it must know which sizes are equal
        Repeat(placement.apply),
        static_outputs.declare,
        KeepsFacts(heads.drop_reshapes),
        KeepsFacts(vectors.apply),
        KeepsFacts(constant_norm.apply),
        KeepsFacts(equal_sizes.apply),
        KeepsFacts(bounds.apply),
        KeepsFacts(pad.apply),
        state=pad.count_on_rows,
    ),
    # Legalize for older versions of TensorRT
    KeepsFacts(slice_axes.apply),
    KeepsFacts(older_versions.drop_default_reduction),
    older_versions.pad_branches,
    # Finish: types, tuning sizes, precision and the check of input shapes
    KeepsFacts(overrides.finish),
    KeepsFacts(channels_last.apply),
    KeepsFacts(plugin_types.apply),
    KeepsFacts(opt_sizes.apply),
    KeepsFacts(fp16.apply),
    KeepsFacts(quantize.apply),
    KeepsFacts(half_pads.apply),
    KeepsFacts(own_workspace.apply),
    KeepsFacts(shape_checks.add),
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
