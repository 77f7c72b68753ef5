"""Inputs for the box ops. NMS time depends on the data, so each comes in several arrangements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchvision.models.detection._utils import encode_boxes
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

DEVICE = "cuda"
IMAGE = (800, 1344)
OBJECTS = 30
CLAMP = math.log(1000 / 16)
ARRANGEMENTS = ("clustered", "apart", "equal")
"""Around a few objects, as a trained detector gives them; no overlap; all the same box."""


def named(case: str, arrangement: str) -> str:
    return case if arrangement == "clustered" else f"{case}-{arrangement}"


def distinct(values: torch.Tensor, low: float, high: float) -> torch.Tensor:
    """In the same order along the last axis, but with no ties, which peers break as they like."""
    places = values.argsort(-1).argsort(-1)
    return low + (high - low) * (places + 1) / (values.shape[-1] + 1)


def objects() -> torch.Tensor:
    centers = torch.rand(OBJECTS, 2, device=DEVICE) * torch.tensor(IMAGE[::-1], device=DEVICE)
    halves = 20 * 8 ** torch.rand(OBJECTS, 1, device=DEVICE) * (0.7 + torch.rand_like(centers))
    return torch.cat([centers - halves, centers + halves], 1).clamp(min=0)


def arranged(count: int, arrangement: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Boxes, and the number of the object that each belongs to."""
    place = torch.arange(count, device=DEVICE)
    owners = place % OBJECTS
    if arrangement == "equal":
        return torch.tensor([[100.0, 100, 500, 400]], device=DEVICE).repeat(count, 1), owners
    if arrangement == "apart":
        side = math.isqrt(count) + 1
        corners = torch.stack([place % side, place // side], 1) * (IMAGE[0] / side)
        return torch.cat([corners, corners + 0.9 * IMAGE[0] / side], 1), owners
    boxes = objects()[owners]
    sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    return boxes + (0.12 * torch.randn_like(boxes)).clamp(-0.4, 0.4) * sizes, owners


def class_logits(owners: torch.Tensor, classes: int, lift: float) -> torch.Tensor:
    """Noise, in which the class of each box's object stands out."""
    logits = torch.randn(len(owners), classes, device=DEVICE)
    own = torch.randint(classes, (OBJECTS,), device=DEVICE)[owners]
    return logits + lift * torch.nn.functional.one_hot(own, classes)


@dataclass(frozen=True)
class Pyramid:
    """The feature maps of a proposal stage, and their anchors."""

    maps: Sequence[tuple[int, int]]
    sizes: Sequence[tuple[int, ...]]

    @property
    def generator(self) -> Any:
        return AnchorGenerator(self.sizes, ((0.5, 1.0, 2.0),) * len(self.maps))

    def anchors(self) -> torch.Tensor:
        image = ImageList(torch.empty(1, 0, *IMAGE), [IMAGE])
        maps = [torch.empty(0, *size, device=DEVICE) for size in self.maps]
        anchors: torch.Tensor = self.generator(image, maps)[0]
        return anchors

    def fields(self) -> dict[str, Any]:
        strides = [
            side // cells for size in self.maps for side, cells in zip(IMAGE, size, strict=True)
        ]
        return {
            "base_anchors": tuple(torch.cat(self.generator.cell_anchors).ravel().tolist()),
            "strides": tuple(map(float, strides)),
            "size_clamp": (CLAMP,),
            "clip": "image",
            "image_size": tuple(map(float, IMAGE)),
        }

    def head(self, batch: int, arrangement: str) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Each level's logits and deltas."""
        anchors = self.anchors()
        logits, deltas = zip(*(_predict(anchors, arrangement) for _ in range(batch)), strict=True)
        return self._as_maps(distinct(torch.stack(logits), -8, 2)), self._as_maps(
            torch.stack(deltas)
        )

    def _as_maps(self, rows: torch.Tensor) -> list[torch.Tensor]:
        counts = [3 * len(self.sizes[0]) * height * width for height, width in self.maps]
        parts = zip(rows.split(counts, 1), self.maps, strict=True)
        return [x.reshape(len(x), *size, -1).permute(0, 3, 1, 2).contiguous() for x, size in parts]


def _predict(anchors: torch.Tensor, arrangement: str) -> tuple[torch.Tensor, torch.Tensor]:
    noise, ones = torch.randn_like(anchors), torch.ones(4, device=DEVICE)
    if arrangement != "clustered":
        return noise[:, 0], encode_boxes(arranged(len(anchors), arrangement)[0], anchors, ones)
    truth = objects()
    overlap, nearest = box_iou(anchors, truth).max(1)
    pull = (3 * overlap).clamp(max=1)[:, None]
    deltas = pull * encode_boxes(truth[nearest], anchors, ones) + 0.12 * noise
    return 10 * overlap + torch.randn_like(overlap), deltas


C4 = Pyramid([(50, 84)], [(32, 64, 128, 256, 512)])
FPN = Pyramid(
    [(200, 336), (100, 168), (50, 84), (25, 42), (13, 21)], [(32,), (64,), (128,), (256,), (512,)]
)


def close(ours: list[torch.Tensor], theirs: Any) -> None:
    """Equal but for the rounding of a decode."""
    theirs = [theirs] if isinstance(theirs, torch.Tensor) else list(theirs)
    torch.testing.assert_close(ours[: len(theirs)], theirs, rtol=1e-5, atol=1e-3, check_dtype=False)


def padded_lists(ours: list[torch.Tensor], theirs: Sequence[Sequence[torch.Tensor]]) -> None:
    """Our fixed-size outputs, the count last, hold the peer's list of tensors for each output."""
    for image, count in enumerate(ours[-1].tolist()):
        close([x[image, :count] for x in ours[:-1]], [x[image] for x in theirs])
