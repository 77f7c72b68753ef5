"""Our ops: for each, its attributes and its meaning as an ONNX function."""

from onnx2trt_plugins.model.graph import Node, is_plugin
from onnx2trt_plugins.ops.anchor_decode import AnchorDecode
from onnx2trt_plugins.ops.base import Op
from onnx2trt_plugins.ops.box_detections import BoxDetections
from onnx2trt_plugins.ops.box_nms import BoxNms
from onnx2trt_plugins.ops.deformable_attention import DeformableAttention
from onnx2trt_plugins.ops.heatmap_keypoints import HeatmapKeypoints
from onnx2trt_plugins.ops.large_top_k import LargeTopK
from onnx2trt_plugins.ops.nonzero import OrderedNonZero
from onnx2trt_plugins.ops.pad import DynamicPad
from onnx2trt_plugins.ops.paste_masks import PasteMasks
from onnx2trt_plugins.ops.region_proposals import RegionProposals
from onnx2trt_plugins.ops.roi_align import PyramidRoiAlign
from onnx2trt_plugins.ops.scatter_reduce import ScatterReduce
from onnx2trt_plugins.ops.top_k_decode import TopKDecode
from onnx2trt_plugins.ops.trim import TrimRows

OPS: dict[str, type[Op]] = {
    op.__name__: op
    for op in (
        OrderedNonZero,
        DynamicPad,
        AnchorDecode,
        TopKDecode,
        BoxNms,
        RegionProposals,
        BoxDetections,
        LargeTopK,
        PyramidRoiAlign,
        PasteMasks,
        HeatmapKeypoints,
        DeformableAttention,
        ScatterReduce,
        TrimRows,
    )
}


def op_of(node: Node) -> Op:
    """The op that one of our nodes holds."""
    return OPS[node.op].from_attributes(node.attrs)


def has_size_tensor(node: Node) -> bool:
    return is_plugin(node) and op_of(node).has_size_tensor
