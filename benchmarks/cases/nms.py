"""BoxNms and BoxDetections beside torchvision."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.ops import box_convert, nms

from benchmarks.case import Case, Peer, Trial, equal, log_uniform, pick
from benchmarks.scenes import (
    ARRANGEMENTS,
    CLAMP,
    DEVICE,
    IMAGE,
    arranged,
    class_logits,
    distinct,
    named,
    padded_lists,
)
from benchmarks.targets import faster, on_hopper, recorded
from onnx2trt_plugins.ops import BoxDetections, BoxNms
from onnx2trt_plugins.passes.add_nms.append import op_for

IOU = 0.5
SCORE = 0.25
CLASS_STEP = 4096.0


def one_class(count: int, arrangement: str, batch: int = 1, tied: bool = False) -> Trial:
    boxes = torch.stack([arranged(count, arrangement)[0] for _ in range(batch)])
    scores = distinct(torch.rand(batch, 1, count, device=DEVICE), 0, 1)
    scores = torch.ones_like(scores) if tied else scores
    peer = Peer(
        "torchvision",
        lambda: [nms(*image, IOU) for image in zip(boxes, scores[:, 0], strict=True)],
        lambda ours, theirs: equal([ours[0][:, 2]], torch.cat(theirs)),
        graph=False,
    )
    return Trial(BoxNms(iou_threshold=IOU), [boxes, scores], [peer])


def _dense_head(
    batch: int, count: int, classes: int, arrangement: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Boxes and `[N, B, C]` scores, of which two a box pass the threshold on average."""
    boxes, owners = zip(*(arranged(count, arrangement) for _ in range(batch)), strict=True)
    logits = torch.stack([class_logits(x, classes, 3) for x in owners])
    scores = distinct(logits.flatten(1), 1 - (1 - SCORE) * classes / 2, 1).clamp(min=0)
    return torch.stack(boxes), scores.view_as(logits)


def _class_nms(boxes: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows and classes that are kept, best first: one NMS on offset boxes, as in YOLO."""
    rows, labels = torch.where(scores > SCORE)
    kept = nms(boxes[rows] + CLASS_STEP * labels[:, None], scores[rows, labels], IOU)
    return rows[kept], labels[kept]


def best_of_classes(batch: int, count: int, classes: int, limit: int, arrangement: str) -> Trial:
    boxes, scores = _dense_head(batch, count, classes, arrangement)

    def run() -> Sequence[Sequence[torch.Tensor]]:
        images = []
        for image_boxes, image_scores in zip(boxes, scores, strict=True):
            rows, labels = (x[:limit] for x in _class_nms(image_boxes, image_scores))
            images.append((image_boxes[rows], image_scores[rows, labels], labels))
        return list(zip(*images, strict=True))

    op = BoxDetections(
        layout="rows",
        coding="none",
        score_test="gt",
        score_threshold=SCORE,
        iou_threshold=IOU,
        group_step=CLASS_STEP,
        max_detections=limit,
    )
    return Trial(op, [scores, boxes], [Peer("torchvision", run, padded_lists, graph=False)])


def yolo_head(batch: int, count: int, classes: int, arrangement: str) -> Trial:
    """The node of `--add-nms yolov8` on an fp16 head."""
    boxes, scores = _dense_head(batch, count, classes, arrangement)
    values = torch.cat([box_convert(boxes, "xyxy", "cxcywh"), scores], 2)
    head, op = values.transpose(1, 2).contiguous().half(), op_for("yolov8", transposed=True)

    def run(dtype: torch.dtype = torch.float32) -> list[Any]:
        images = []
        for rows in head.transpose(1, 2):
            rows = rows[rows[:, 4:].amax(1) > SCORE].float()
            corners, (best, labels) = box_convert(rows[:, :4], "cxcywh", "xyxy"), rows[:, 4:].max(1)
            apart = corners.to(dtype) + CLASS_STEP * labels[:, None]
            kept = nms(apart, best.to(dtype), op.iou_threshold)[: op.max_detections]
            images.append((corners[kept], best[kept], labels[kept]))
        return list(zip(*images, strict=True))

    def check(ours: list[torch.Tensor], _: object) -> None:
        # In fp32 the peer's offsets round its IoUs.
        padded_lists([*ours[:3], ours[-1]], run(dtype=torch.float64))

    return Trial(op, [head], [Peer("torchvision", run, check, graph=False)])


def best_in_each_class(batch: int, count: int, classes: int, limit: int, arrangement: str) -> Trial:
    """ONNX's own operator, whose limit is for each class."""
    boxes, scores = _dense_head(batch, count, classes, arrangement)
    by_class = scores.transpose(1, 2).contiguous()

    def check(ours: list[torch.Tensor], _: object) -> None:
        # The peer's offsets round its IoUs, so the first image is checked class by class.
        rows = ours[0][ours[0][:, 0] == 0]
        for label, own in enumerate(by_class[0]):
            (passed,) = torch.where(own > SCORE)
            kept = passed[nms(boxes[0, passed], own[passed], IOU)[:limit]]
            equal([rows[rows[:, 1] == label, 2]], kept)

    def run() -> object:
        return [_class_nms(*image) for image in zip(boxes, scores, strict=True)]

    op = BoxNms(max_per_class=limit, iou_threshold=IOU, score_test="gt", score_threshold=SCORE)
    return Trial(op, [boxes, by_class], [Peer("torchvision", run, check, graph=False)])


def detections(batch: int, count: int, classes: int, limit: int, arrangement: str) -> Trial:
    boxes, owners = zip(*(arranged(count, arrangement) for _ in range(batch)), strict=True)
    logits = torch.stack([class_logits(x, classes, 4) for x in owners])
    deltas = torch.randn(batch, count, 4 * classes, device=DEVICE) * (arrangement == "clustered")
    head = RoIHeads(None, None, None, 0.5, 0.5, 1, 0.5, None, 0.05, IOU, limit)
    flat = logits.flatten(0, 1), deltas.flatten(0, 1)
    run = partial(head.postprocess_detections, *flat, list(boxes), [IMAGE] * batch)
    op = BoxDetections(
        layout="rows",
        weights=head.box_coder.weights,
        size_clamp=(CLAMP,),
        clip="image",
        image_size=tuple(map(float, IMAGE)),
        size_test="ge",
        min_size=0.01,
        activation="softmax",
        background="first",
        score_test="gt",
        score_threshold=head.score_thresh,
        iou_threshold=IOU,
        max_detections=limit,
    )
    peer = Peer("torchvision", run, padded_lists, graph=False)
    return Trial(op, [logits, deltas, torch.stack(boxes)], [peer], 4 * logits.numel())


def _cases(arrangement: str) -> Iterator[Case]:
    for name, count in (("nms-1k", 1000), ("nms-5k", 4819), ("nms-20k", 20000)):
        build = partial(one_class, count, arrangement)
        yield Case(named(name, arrangement), build, faster(10, "torchvision"))
    for batch, target in ((1, on_hopper(30)), (8, recorded(3, "EfficientNMS", 211))):
        build = partial(yolo_head, batch, 8400, 80, arrangement)
        yield Case(named("yolo-head-f16", arrangement), build, target, batch)
    for batch, us in ((1, 183), (8, 211)):
        build = partial(best_of_classes, batch, 8400, 80, 100, arrangement)
        yield Case(named("nms-classes", arrangement), build, recorded(3, "EfficientNMS", us), batch)
        build = partial(best_in_each_class, batch, 8400, 80, 100, arrangement)
        yield Case(named("nms-each-class", arrangement), build, faster(10, "torchvision"), batch)
        build = partial(detections, batch, 1000, 91, 100, arrangement)
        yield Case(named("detections", arrangement), build, faster(20, "torchvision"), batch)


CASES = [
    *(case for arrangement in ARRANGEMENTS for case in _cases(arrangement)),
    # One class fills every slot, which is the most work for a single block.
    Case(
        "detections-crowd", partial(detections, 1, 1000, 2, 100, "apart"), faster(20, "torchvision")
    ),
]


def sweep(rng: np.random.Generator) -> Iterator[Case]:
    for arrangement in ARRANGEMENTS * 4:
        count, batch = log_uniform(rng, 10, 12000), log_uniform(rng, 1, 32)
        tied = bool(rng.random() < 0.35)
        build = partial(one_class, count, arrangement, batch, tied)
        yield Case(f"nms {count} {arrangement}" + " tied" * tied, build, batch=batch)
    for kind in (best_of_classes, best_in_each_class, detections):
        for arrangement in ARRANGEMENTS:
            count = log_uniform(rng, 100, 2000 if kind is detections else 12000)
            batch, limit = log_uniform(rng, 1, 32), log_uniform(rng, 10, 1000)
            classes = pick(rng, [3, 21, 80, 365])
            name = f"{kind.__name__.replace('_', ' ')} {count}x{classes} to {limit} {arrangement}"
            yield Case(name, partial(kind, batch, count, classes, limit, arrangement), batch=batch)
