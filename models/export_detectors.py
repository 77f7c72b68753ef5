"""Export torchvision detectors with seeded random weights and a dynamic image size.

    python models/export_detectors.py build/models faster_rcnn_r50 mask_rcnn_r50
    python models/export_detectors.py models tiny_rpn tiny_faster_rcnn

Needs torch, torchvision and onnx. Nothing is downloaded. Each model's name and shapes are in
shapes.json, which is written beside the files.
"""

import argparse
import io
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn, retinanet, rpn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import MultiScaleRoIAlign

CHANNELS = 8
CLASSES = 4
TINY_SIZES = {"min_size": 160, "max_size": 256}

# The spread given to the output of each last layer, by the end of its name. Untrained heads give
# scores that all tie and boxes that all equal their anchors, which would test nothing.
HEAD_SPREAD = {
    "classification_head.cls_logits": 0.5,
    "cls_logits": 1.5,
    "cls_score": 2.0,
    "bbox_ctrness": 1.0,
    "bbox_reg": 0.4,
    "head.bbox_pred": 0.3,
    "box_predictor.bbox_pred": 1.0,
    "mask_fcn_logits": 2.0,
    "kps_score_lowres": 2.0,
}


class ToyBackbone(nn.Module):
    """Three feature maps, at strides 4, 8 and 16."""

    out_channels = CHANNELS

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, CHANNELS, 3, 2, 1)
        self.stages = nn.ModuleList(nn.Conv2d(CHANNELS, CHANNELS, 3, 2, 1) for _ in range(3))

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        x = self.stem(image)
        maps = {}
        for level, stage in enumerate(self.stages):
            x = maps[str(level)] = stage(x.relu())
        return maps


class Proposals(nn.Module):
    """A backbone and a region proposal network, on a batch of one image."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = ToyBackbone()
        self.rpn = rpn.RegionProposalNetwork(
            anchors(), rpn.RPNHead(CHANNELS, 2), 0.7, 0.3, 256, 0.5,
            {"testing": 120}, {"testing": 60}, nms_thresh=0.65, score_thresh=0.2,
        )  # fmt: skip

    def forward(self, images: Tensor) -> Tensor:
        batch = ImageList(images, [(images.shape[2], images.shape[3])])
        return self.rpn(batch, self.backbone(images))[0][0]


class OneImage(nn.Module):
    """A detector that takes one CHW image and gives a tuple of tensors."""

    def __init__(self, detector: nn.Module, outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.detector = detector
        self.outputs = outputs

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        found = self.detector([image])[0]
        return tuple(found[name] for name in self.outputs)


def anchors(ratios: tuple[float, ...] = (0.6, 1.5)) -> AnchorGenerator:
    return AnchorGenerator(((24,), (56,), (120,)), (ratios,) * 3)


def pooler(size: int, sampling_ratio: int) -> MultiScaleRoIAlign:
    return MultiScaleRoIAlign(["0", "1", "2"], size, sampling_ratio, canonical_scale=96)


def two_stage() -> dict[str, Any]:
    return {
        "backbone": ToyBackbone(),
        "rpn_anchor_generator": anchors(),
        "rpn_pre_nms_top_n_test": 90,
        "rpn_post_nms_top_n_test": 40,
        "rpn_nms_thresh": 0.6,
        "box_roi_pool": pooler(3, 2),
        "box_head": faster_rcnn.TwoMLPHead(CHANNELS * 9, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, CLASSES),
        "box_score_thresh": 0.3,
        "box_nms_thresh": 0.45,
        "box_detections_per_img": 12,
        **TINY_SIZES,
    }


def tiny_mask_rcnn() -> nn.Module:
    return detection.MaskRCNN(
        mask_roi_pool=pooler(5, 1),
        mask_head=mask_rcnn.MaskRCNNHeads(CHANNELS, (CHANNELS,), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(CHANNELS, CHANNELS, CLASSES),
        **two_stage(),
    )


def tiny_keypoint_rcnn() -> nn.Module:
    return detection.KeypointRCNN(
        keypoint_roi_pool=pooler(4, 2),
        keypoint_head=keypoint_rcnn.KeypointRCNNHeads(CHANNELS, (CHANNELS,)),
        keypoint_predictor=keypoint_rcnn.KeypointRCNNPredictor(CHANNELS, 3),
        **two_stage(),
    )


def one_stage() -> dict[str, Any]:
    return {
        "backbone": ToyBackbone(),
        "num_classes": CLASSES,
        "score_thresh": 0.35,
        "nms_thresh": 0.55,
        "topk_candidates": 70,
        "detections_per_img": 25,
        **TINY_SIZES,
    }


def tiny_retinanet() -> nn.Module:
    head = retinanet.RetinaNetHead(CHANNELS, 2, CLASSES)
    return detection.RetinaNet(anchor_generator=anchors(), head=head, **one_stage())


def tiny_fcos() -> nn.Module:
    head = detection.fcos.FCOSHead(32, 1, CLASSES, num_convs=0)
    head.classification_head.conv = nn.Conv2d(CHANNELS, 32, 1)
    head.regression_head.conv = nn.Conv2d(CHANNELS, 32, 1)
    return detection.FCOS(anchor_generator=anchors((1.0,)), head=head, **one_stage())


@dataclass(frozen=True)
class Recipe:
    make: Callable[[], nn.Module]
    outputs: tuple[str, ...] = ("boxes", "labels", "scores")
    shapes: tuple[tuple[int, ...], ...] = ((3, 96, 112), (3, 150, 200), (3, 260, 230))


UNTRAINED: dict[str, Any] = {"weights": None, "weights_backbone": None}
FULL_SHAPES = ((3, 224, 224), (3, 800, 1066), (3, 1333, 1333))
WITH_MASKS = ("boxes", "labels", "scores", "masks")
RECIPES = {
    "faster_rcnn_r50": Recipe(
        lambda: detection.fasterrcnn_resnet50_fpn(**UNTRAINED), shapes=FULL_SHAPES
    ),
    "mask_rcnn_r50": Recipe(
        lambda: detection.maskrcnn_resnet50_fpn(**UNTRAINED), WITH_MASKS, FULL_SHAPES
    ),
    "tiny_rpn": Recipe(
        Proposals, ("proposals",), ((1, 3, 64, 80), (1, 3, 128, 160), (1, 3, 240, 208))
    ),
    "tiny_faster_rcnn": Recipe(lambda: detection.FasterRCNN(**two_stage())),
    "tiny_mask_rcnn": Recipe(tiny_mask_rcnn, WITH_MASKS),
    "tiny_keypoint_rcnn": Recipe(tiny_keypoint_rcnn, ("boxes", "labels", "scores", "keypoints")),
    "tiny_retinanet": Recipe(tiny_retinanet),
    "tiny_fcos": Recipe(tiny_fcos),
}


def calibrate(model: nn.Module, image: Tensor) -> None:
    """Centre and scale each layer on one image, so that signals neither vanish nor explode."""

    def normalize(layer: nn.Module, spread: float) -> Callable[..., Tensor | None]:
        def hook(_layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor | None:
            handles.pop(layer).remove()  # a head is shared by all levels: the first one decides
            mean = output.transpose(0, 1).flatten(1).mean(1)
            centred = output - mean.view(-1, *[1] * (output.dim() - 2))
            gain = spread / centred.std()
            layer.weight.mul_(gain)
            layer.bias.sub_(mean).mul_(gain)
            return centred * gain

        return hook

    handles = {}
    for name, layer in model.named_modules():
        if getattr(layer, "bias", None) is not None:
            # A small last gain in each residual block keeps rounding errors from growing.
            spreads = {**HEAD_SPREAD, "bn3": 0.2}
            spread = next((value for end, value in spreads.items() if name.endswith(end)), 1.0)
            handles[layer] = layer.register_forward_hook(normalize(layer, spread))
    model(image)


def shorten_names(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    """Number the inner tensors and nodes: their names are most of a tiny file's bytes."""

    def short(name: str) -> str:
        return names.setdefault(name, f"t{len(names)}")

    del graph.value_info[:]
    for value in (*graph.input, *graph.initializer, *graph.output):
        value.name = short(value.name)
    for node in graph.node:
        node.input[:] = map(short, node.input)
        node.output[:] = map(short, node.output)
        node.name = f"{node.op_type}_{node.output[0]}"
        for attribute in node.attribute:
            if attribute.HasField("g"):
                shorten_names(attribute.g, names)


@torch.no_grad()
def export(name: str, recipe: Recipe) -> onnx.ModelProto:
    torch.manual_seed(0)
    model = recipe.make()
    model = (model if isinstance(model, Proposals) else OneImage(model, recipe.outputs)).eval()
    image = torch.rand(recipe.shapes[1])
    calibrate(model, image)
    axes = {output: {0: "count"} for output in recipe.outputs}
    axes["image"] = {image.dim() - 2: "height", image.dim() - 1: "width"}
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer warns at every line of torchvision
        torch.onnx.export(
            model, (image,), file, dynamo=False, opset_version=17,
            input_names=["image"], output_names=list(recipe.outputs), dynamic_axes=axes,
        )  # fmt: skip
    proto = onnx.load_from_string(file.getvalue())
    if name.startswith("tiny"):
        shorten_names(proto.graph, {kept: kept for kept in ("", "image", *recipe.outputs)})
    return proto


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=RECIPES)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    index = arguments.folder / "shapes.json"
    shapes = json.loads(index.read_text()) if index.exists() else {}
    for name in arguments.names:
        recipe, path = RECIPES[name], arguments.folder / f"{name}.onnx"
        onnx.save(export(name, recipe), path)
        shapes[path.name] = {
            bound: "image:" + "x".join(map(str, shape))
            for bound, shape in zip(("min", "opt", "max"), recipe.shapes, strict=True)
        }
        index.write_text(json.dumps(shapes, indent=2, sort_keys=True) + "\n")
        print(f"{path}: {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
