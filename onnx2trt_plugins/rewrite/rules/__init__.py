"""The rules, in the order they run: where a large one declines, smaller ones still apply."""

from collections.abc import Callable

from onnx2trt_plugins.rewrite import settings
from onnx2trt_plugins.rewrite.context import Context
from onnx2trt_plugins.rewrite.rules import (
    box_decode,
    box_detections,
    branches,
    heatmap_keypoints,
    idioms,
    lengths,
    nms,
    nonzero,
    own_workspace,
    paste_masks,
    plugin_types,
    region_proposals,
    roi_align,
    scatter_add,
    score_filter,
    sequences,
    settling,
    spellings,
    top_k,
    typical_sizes,
    uint8,
    unrolled,
)

RULES: list[Callable[[Context], None]] = [
    settings.check,
    unrolled.apply,
    branches.fold,
    sequences.apply,
    uint8.apply,
    idioms.apply,
    scatter_add.apply,
    # Whole stages
    region_proposals.apply,
    box_detections.apply,
    box_decode.apply,
    roi_align.apply,
    paste_masks.apply,
    heatmap_keypoints.apply,
    # Control flow
    branches.apply,
    # Single nodes
    score_filter.apply,
    nms.apply,
    top_k.apply,
    nonzero.apply,
    # The model as a whole
    settings.apply,
    lengths.apply,
    lengths.widen_convolutions,
    spellings.expose_counts,
    settling.apply,
    settings.finish,
    plugin_types.apply,
    typical_sizes.apply,
    own_workspace.apply,
]
