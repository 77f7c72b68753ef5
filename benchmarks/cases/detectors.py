"""All the plugin nodes of a full-size detector, beside the same stages in torchvision.

Each model is exported, rewritten and run on the CPU. Both sides get the tensors that the model
really gives its plugin nodes; the learned layers between them are not timed.
"""

from __future__ import annotations

import atexit
import pickle
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.models.detection import roi_heads, rpn
from torchvision.models.detection.image_list import ImageList

from benchmarks.case import Case, Check, Peer, Trial, equal
from benchmarks.targets import faster, on_hopper
from models.export_detectors import RECIPES, export
from onnx2trt_plugins import ops
from onnx2trt_plugins.compare.host.capture import capture, plugin_nodes
from onnx2trt_plugins.model.io.importer import from_proto
from onnx2trt_plugins.model.profiles import ShapeRange
from onnx2trt_plugins.passes.options import RewriteOptions
from onnx2trt_plugins.passes.pipeline import rewrite_model

SIZE = (800, 1066)
PADDED_SIZE = (800, 1088)
Calls = list[tuple[ops.Op, list[np.ndarray], list[np.ndarray]]]
"""Each op, with its inputs and what its body gives."""

# Made before the processes fork, so that one can warm it for another.
_CACHE = Path(tempfile.mkdtemp(prefix="onnx2trt-"))
atexit.register(shutil.rmtree, _CACHE)


def plugin_calls(name: str, fp16: bool) -> Calls:
    path = _CACHE / f"{name}-{fp16}"
    if not path.exists():
        torch.set_num_threads(6)  # other cases are warming too
        model = from_proto(export(name, RECIPES[name]))
        rewrite_model(
            model, RewriteOptions([{"image": ShapeRange(*RECIPES[name].shapes)}], fp16=fp16)
        )
        calls = capture(model, {"image": np.random.default_rng(0).random((3, *SIZE), np.float32)})
        nodes = zip(plugin_nodes(model.graph), calls, strict=True)
        path.write_bytes(
            pickle.dumps([(ops.op_of(node), call.inputs, call.expected) for node, call in nodes])
        )
    return pickle.loads(path.read_bytes())


def close_to_rows(ours: list[torch.Tensor], theirs: torch.Tensor) -> None:
    torch.testing.assert_close(ours[0][: len(theirs)], theirs, rtol=2e-3, atol=2e-3)


def close_to_pixels(ours: list[torch.Tensor], theirs: torch.Tensor) -> None:
    close_to_rows(ours, theirs.movedim(1, 3))


def same_image(ours: list[torch.Tensor], theirs: torch.Tensor) -> None:
    equal(ours, theirs[0])


def same_boxes(ours: list[torch.Tensor], theirs: Sequence[list[torch.Tensor]]) -> None:
    """As sets: scores within rounding of each other may swap, also across the cut-off."""
    a = torch.column_stack([x[0, : int(ours[-1])] for x in ours[: len(theirs)]])
    b = torch.column_stack([x[0] for x in theirs])
    unmatched = int(((a[:, None] - b).abs().amax(2).amin(1) > 2e-3).sum())
    assert len(a) == len(b) and unmatched <= len(a) // 100, f"{unmatched} of {len(a)} boxes differ"


class Torchvision:
    """The stages of a detector, to be asked for in the model's order."""

    def __init__(self, name: str) -> None:
        with torch.device("meta"):  # no stage has weights
            self.detector = RECIPES[name].make().eval()
        anchors = self.detector.rpn.anchor_generator
        self.detector.rpn.anchor_generator = type(anchors)(anchors.sizes, anchors.aspect_ratios)
        self.poolers = [self.detector.roi_heads.box_roi_pool, self.detector.roi_heads.mask_roi_pool]
        self.rois = self.batch = torch.empty(0)

    def peers(self, op: ops.Op, x: Sequence[torch.Tensor]) -> list[Peer]:
        check: Check = close_to_rows
        if isinstance(op, ops.TrimRows):
            return []  # torchvision's tensors have their real size already
        if isinstance(op, ops.DynamicPad):
            run, check = partial(self.detector.transform.batch_images, [x[0]]), same_image
            self.batch = run()
        elif isinstance(op, ops.RegionProposals):
            channel_axis = 3 if op.layout == "channels_last" else 1
            heads = [head.movedim(channel_axis, 1).contiguous() for head in x[:10]]
            run, check = partial(self._proposals, heads[:5], heads[5:]), same_boxes
        elif isinstance(op, ops.PyramidRoiAlign):
            self.rois = x[0][: int(x[-1])] if op.counted else x[0]
            channel_axis = 1 if op.channels_last == "none" else 3
            maps = {str(i): x[1 + i].movedim(channel_axis, 1).contiguous() for i in range(4)}
            check = close_to_pixels if op.channels_last == "both" else close_to_rows
            run = partial(self.poolers.pop(0), maps, [self.rois], [SIZE])
        elif isinstance(op, ops.BoxDetections):
            used = x[0][0, : len(self.rois), : sum(op.columns)]
            deltas, logits = (part.contiguous() for part in used.split(list(op.columns), 1))
            finish = self.detector.roi_heads.postprocess_detections
            run, check = partial(finish, logits, deltas, [self.rois], [SIZE]), same_boxes
        else:
            run = partial(self._paste, *x[:2])
        return [Peer("torchvision", run, check, graph=False)]

    def _proposals(self, scores: Any, deltas: Any) -> Any:
        network = self.detector.rpn
        anchors = network.anchor_generator(ImageList(self.batch, [SIZE]), scores)
        logits, rows = rpn.concat_box_prediction_layers(scores, deltas)
        boxes = network.box_coder.decode(rows, anchors).view(1, -1, 4)
        return network.filter_proposals(boxes, logits, [SIZE], [x.numel() for x in scores])

    @staticmethod
    def _paste(masks: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """`paste_masks_in_image`, given boxes that are expanded already."""
        pairs = zip(roi_heads.expand_masks(masks, 1)[0], boxes.long(), strict=True)
        pasted = [roi_heads.paste_mask_in_image(mask[0], box, *SIZE) for mask, box in pairs]
        return torch.stack(pasted)[:, None]


def as_the_body(op: ops.Op, expected: list[np.ndarray], ours: list[torch.Tensor], _: Any) -> None:
    body = [torch.as_tensor(x, device="cuda") for x in expected]
    if op.reorders_rows:
        same_boxes(ours, [[body[0][0, : int(body[-1])]]])
    else:
        close_to_rows(ours, body[0])


def learned_layers(name: str) -> Callable[[], Any]:
    """In torch at its best: fp16, channels-last, and with no batch norms, which an engine folds."""
    detector = RECIPES[name].make().eval()
    for parent in list(detector.modules()):
        for key, child in list(parent.named_children()):
            if "BatchNorm" in type(child).__name__:
                setattr(parent, key, torch.nn.Identity())
    detector.to("cuda", torch.float16, memory_format=torch.channels_last)
    image = torch.rand(1, *PADDED_SIZE, 3, device="cuda").half().movedim(3, 1)
    pooled = torch.randn(1000, 256, 7, 7, device="cuda").half()

    def run() -> None:
        detector.rpn.head(list(detector.backbone(image).values()))
        detector.roi_heads.box_predictor(detector.roi_heads.box_head(pooled))

    return run


def stages(name: str, fp16: bool = False) -> list[Trial]:
    torchvision, trials = Torchvision(name), []
    for op, arrays, expected in plugin_calls(name, fp16):
        inputs = [
            x if index in op.shape_inputs() else torch.as_tensor(x, device="cuda").contiguous()
            for index, x in enumerate(arrays)
        ]
        wide = [x.float() if x.dtype is torch.float16 else x for x in inputs]
        peers = torchvision.peers(op, wide)
        if fp16:  # its scores tie, and torchvision breaks ties as it likes
            peers = [replace(peer, check=partial(as_the_body, op, expected)) for peer in peers]
        trials.append(Trial(op, inputs, peers))
    if fp16:
        trials[0] = replace(trials[0], learned_layers=learned_layers(name))
    return trials


CASES = [
    Case(name, partial(stages, recipe, fp16), target, compiles=True)
    for name, recipe, fp16, target in [
        ("faster-rcnn", "faster_rcnn_r50", False, faster(2)),
        ("faster-rcnn-f16", "faster_rcnn_r50", True, on_hopper(95)),
        ("mask-rcnn", "mask_rcnn_r50", False, faster(2)),
    ]
]
