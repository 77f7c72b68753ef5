"""Our ops: for each, its attributes and its meaning as an ONNX function."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from onnx2trt_plugins.model.graph import Node, is_plugin
from onnx2trt_plugins.ops.base import Op

_MODULES = {
    "OrderedNonZero": "nonzero",
    "DynamicPad": "pad",
    "AnchorDecode": "anchor_decode",
    "TopKDecode": "top_k_decode",
    "BoxNms": "box_nms",
    "RegionProposals": "region_proposals",
    "BoxDetections": "box_detections",
    "LargeTopK": "large_top_k",
    "PyramidRoiAlign": "roi_align",
    "PasteMasks": "paste_masks",
    "HeatmapKeypoints": "heatmap_keypoints",
    "DeformableAttention": "deformable_attention",
    "ScatterReduce": "scatter_reduce",
    "TrimRows": "trim",
}


class _Registry(Mapping[str, type[Op]]):
    """The classes by name. Each is imported on first use, as most models need few."""

    def __getitem__(self, name: str) -> type[Op]:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


OPS = _Registry()


def __getattr__(name: str) -> Any:
    if name not in OPS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return OPS[name]


def op_of(node: Node) -> Op:
    """The op that one of our nodes holds."""
    return OPS[node.op].from_attributes(node.attrs)


def has_slots(node: Node) -> bool:
    return is_plugin(node) and OPS[node.op].has_slots


def has_size_tensor(node: Node) -> bool:
    return is_plugin(node) and op_of(node).has_size_tensor
