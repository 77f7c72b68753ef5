"""Puts a BoxDetections node in the place of a raw head, with the outputs of EfficientNMS."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from onnx2trt_plugins.errors import ConversionError, Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.ops.attributes import require
from onnx2trt_plugins.ops.box_detections import BoxDetections
from onnx2trt_plugins.passes.add_nms.layouts import BACKGROUND, Head, Reader
from onnx2trt_plugins.passes.add_nms.outputs import Grid
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.editor import Editor
from onnx2trt_plugins.passes.evidence import Requested
from onnx2trt_plugins.passes.options import Finding

ADD_NMS = Requested("--add-nms")
SCORE, IOU, DETECTIONS = 0.25, 0.45, 100


def apply(ctx: Context) -> None:
    if not (choice := ctx.options.add_nms):
        return
    try:
        _append(ctx, Reader(ctx.model, ctx.samples).head(choice))
    except Declined as reason:
        raise ConversionError(f"--add-nms {choice}: {reason}") from None


def own_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """Those of `--set` that concern the added node."""
    return {key: x for key, x in settings.items() if key.split(".")[0].strip() == "BoxDetections"}


def op_for(layout: str, transposed: bool, classes: int = 0) -> BoxDetections:
    """With `classes`, the values after that many scores are extras."""
    return BoxDetections(
        layout="rows",
        select="best",
        packed=layout != "boxes-scores",
        transposed=transposed,
        objectness=layout in ("yolov5", "yolox"),
        center_boxes=layout in ("yolov8", "yolov5"),
        classes=classes,
        coding="center_size" if layout == "yolox" else "none",
        anchor_format="center_size" if layout == "yolox" else "corners",
        score_test="gt",
        score_threshold=SCORE,
        iou_threshold=IOU,
        # Offsets would round the IoUs of small boxes, and let large ones reach the next class.
        nms_groups="separate",
        max_detections=DETECTIONS,
    )


def _append(ctx: Context, head: Head) -> None:
    raw = head.scores.tensor
    b = Builder(ctx.model, ctx.facts, "add_nms/")
    op = op_for(head.layout, head.transposed, head.classes if head.extras else 0)
    boxes, scores, labels, _, count, *extras = op.add(b, *_inputs(b, head))
    label = g.label(b.nodes[-1])
    images = (ctx.facts[raw].shape or [None])[0]
    if not isinstance(images, int):
        images = next((dim for dim in (raw.shape or ())[:1] if isinstance(dim, str)), None)
    results = {
        "num_dets": (b.Unsqueeze(count, [1]), np.int32, [images, 1]),
        "det_boxes": (boxes, np.float32, [images, DETECTIONS, 4]),
        "det_scores": (scores, np.float32, [images, DETECTIONS]),
        "det_classes": (labels, np.int32, [images, DETECTIONS]),
    }
    if extras:
        results["det_extras"] = (extras[0], np.float32, [images, DETECTIONS, head.extras])
    story = _story(head, list(results), own_settings(ctx.options.settings))
    ctx.findings.append(Finding("set", "BoxDetections", label, story, option=ADD_NMS.option))

    consumed = {output.tensor.name for output in head.outputs}
    staying = [tensor for tensor in ctx.model.graph.outputs if tensor.name not in consumed]
    for tensor in (*ctx.model.graph.inputs, *staying):
        require(
            tensor.name not in results, f"the model has its own {tensor.name!r}; rename that one"
        )
    editor = Editor(ctx, ADD_NMS)
    editor.insert(b.nodes, ctx.model.graph)
    for output in head.outputs:
        if g.producer(output.tensor):
            output.tensor.shape = None  # it may be one that tracing froze
    for name, (tensor, dtype, shape) in results.items():
        tensor.dtype, tensor.shape = np.dtype(dtype), shape
        editor.rename(tensor, name)
    editor.set_outputs([*(tensor for tensor, _, _ in results.values()), *staying])


def _inputs(b: Builder, head: Head) -> list[Tensor]:
    tensors = [head.scores.tensor]
    if head.boxes:
        boxes = head.boxes.tensor
        if head.boxes.rank == 4:
            boxes = b.Squeeze(boxes, [2])
        elif head.boxes.fixed(2) != 4:
            boxes = b.Transpose(boxes, perm=[0, 2, 1])
        tensors.append(boxes)
    if any(b.dtype(tensor) != np.float16 for tensor in tensors):
        tensors = [b.cast(tensor, np.float32) for tensor in tensors]
    return [*tensors, _anchors(b, head.grid)] if head.grid else tensors


def _anchors(b: Builder, grid: Grid) -> Tensor:
    """`[R, 4]`: for each cell its corner, then the stride twice."""
    size = b.Shape(grid.image, start=grid.first_axis, end=grid.first_axis + 2)
    levels = []
    for stride in grid.strides:
        cells = b.Div(b.Add(size, stride - 1) if grid.rounds_up else size, stride)
        y, x = (b.Cast(b.Range(0, b.Gather(cells, axis), 1), to=np.float32) for axis in (0, 1))
        across = b.Add(b.Mul(b.Unsqueeze(x, [1]), [1.0, 0.0, 0.0, 0.0]), [0.0, 0.0, 1.0, 1.0])
        down = b.Mul(b.Unsqueeze(y, [1, 2]), [0.0, 1.0, 0.0, 0.0])
        levels.append(b.Reshape(b.Mul(b.Add(down, across), float(stride)), [-1, 4]))
    return b.Concat(*levels, axis=0)


def _story(head: Head, names: Sequence[str], settings: Mapping[str, str]) -> str:
    content = "1 class" if head.classes == 1 else f"{head.classes} classes"
    if head.extras:
        content += f" and {head.extras} extras"
    sources = " and ".join(map(str, head.outputs))
    story = f"--add-nms reads {sources} as {head.layout} with {content}, and gives "
    story += ", ".join(names)
    given = {key.partition(".")[2].strip() for key in settings}
    if head.scores.tail.has_logits and "activation" not in given:
        story += "; if the scores are logits, it needs --set BoxDetections.activation=sigmoid"
    if head.may_have_background and "background" not in given:
        story += f"; if the first class is the background, it needs {BACKGROUND}"
    return story
