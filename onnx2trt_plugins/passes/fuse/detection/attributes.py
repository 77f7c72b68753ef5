"""What each reader finds, as a group of the decoding ops' attributes.

A field has the name and the meaning of the op's attribute; `make_op` puts the groups together.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TypeVar

OpType = TypeVar("OpType")


@dataclass(frozen=True)
class Attributes:
    pass


@dataclass(frozen=True)
class Coding(Attributes):
    coding: str
    weights: tuple[float, ...]
    stds: tuple[float, ...]
    means: tuple[float, ...]
    size_clamp: tuple[float, ...]
    corner_minus_one: bool
    clip: str
    clip_limit_first: bool


@dataclass(frozen=True)
class Geometry(Attributes):
    layout: str
    anchor_order: str
    base_anchors: tuple[float, ...]
    strides: tuple[float, ...]
    grid_offset: float
    image_size: tuple[float, ...]
    clip_minus_one: bool


@dataclass(frozen=True)
class SizeFilter(Attributes):
    size_test: str
    min_size: float
    scale_min_size: bool
    size_plus_one: bool
    center_inside: bool


@dataclass(frozen=True)
class ScoreFilter(Attributes):
    score_test: str
    score_threshold: float


@dataclass(frozen=True)
class TopKCounts(Attributes):
    levels: int
    pre_n: int
    level_pre_n: tuple[int, ...]
    merged_n: int


@dataclass(frozen=True)
class NmsAttributes(Attributes):
    iou_threshold: float
    max_per_group: int
    nms_groups: str
    group_step: float
    nms_plus_one: bool


def make_op(op_type: Callable[..., OpType], *groups: Attributes, **own: object) -> OpType:
    """The op with the attributes of these groups, and those that it alone has."""
    shared = {name: value for group in groups for name, value in asdict(group).items()}
    return op_type(**shared, **own)
