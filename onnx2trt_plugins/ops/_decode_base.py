"""What the four decoding ops share: their inputs, anchors, decode, clip and size filter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.ops._functional import both, count_up, dim, shaped
from onnx2trt_plugins.ops.attributes import (
    Choice,
    DependsOn,
    Enables,
    Length,
    require,
)
from onnx2trt_plugins.ops.base import Op
from onnx2trt_plugins.ops.ranking import TESTS, compare

MAX_BASE_ANCHORS = 128
SIZE_TESTS = (*TESTS, "min_not_lt", "min_not_le")
CLIPS = ("none", "image", "unit")
FAR_CORNER = (0.0, 0.0, 1.0, 1.0)
_RANKS = {"planar": (4, 4), "interleaved": (4, 5), "rows": (3, 3), "channels_last": (4, 4)}
"""Of the scores and the deltas, in each layout."""


@dataclass(frozen=True)
class DecodedRows:
    """The rows of all levels, end to end, in fp32."""

    images: Tensor
    """N, as a vector of one element."""
    sizes: Tensor
    """The number of rows of each level."""
    scores: Tensor
    """`[N, R, C]`, as given."""
    boxes: Tensor
    """`[N, R * Q, 4]`, decoded and clipped."""
    groups: Tensor
    """Q, the number of boxes of a row, as a vector of one element."""
    image_info: Tensor | None
    """`[N or 1, 1, 2 or 3]`."""


@dataclass(frozen=True)
class Decoding(Op):
    """An op that turns anchors and deltas into boxes.

    Its inputs are scores, then deltas (fp32 or fp16 alike, one of each a level), then in fp32:
    anchors `[R, 4]` or `[N, R, 4]` for each level, without `base_anchors`; strides `[levels, 2]`,
    with `base_anchors` and no `strides`; image info `[N or 1, 2 or 3]` as height, width and
    scale, where a clip or filter needs it and there is no `image_size`.
    """

    layout: Annotated[str, Choice(*_RANKS)] = "planar"
    """`planar`: deltas `[N, 4A, H, W]` and scores `[N, A*C, H, W]`. `interleaved`: deltas
    `[N, A, H, W, 4]`, the same scores. `rows`: deltas `[N, R, 4]` and scores `[N, R, C]`.
    `channels_last`: deltas `[N, H, W, 4A]` and scores `[N, H, W, A*C]`, which may differ in
    type."""
    anchor_order: Annotated[str, Choice("hwa", "ahw")] = "hwa"
    """How a map's anchors are numbered as rows, slowest axis first: `hwa` or `ahw`."""
    base_anchors: tuple[float, ...] = ()
    """The anchors of the first cell, four values each, equally many for each level."""
    strides: tuple[float, ...] = ()
    """The distance between cells, y then x, for each level."""
    grid_offset: float = 0.0
    """Cell x shifts the base anchors by `(x + grid_offset) * stride`."""
    anchor_format: Annotated[str, Choice("corners", "midpoint", "center_size")] = "corners"
    """`corners` has its centre at `x1 + w / 2`, `midpoint` at `(x1 + x2) / 2`; `center_size` is
    `cx, cy, w, h`."""
    anchor_plus_one: bool = False
    """An anchor's width is `x2 - x1 + 1`."""
    coding: Annotated[str, Choice("center_size", "distances", "none")] = "center_size"
    """`center_size`: a shift of the centre and the log of a scale. `distances`: from the centre to
    each side, in anchor sizes. `none`: the deltas are corner boxes, and there are no anchors."""
    weights: Annotated[tuple[float, ...], Length(0, 4)] = ()
    """Four divisors: a delta counts as `delta / weight * std + mean`."""
    stds: Annotated[tuple[float, ...], Length(0, 4)] = ()
    """Four factors, such as SSD's variances."""
    means: Annotated[tuple[float, ...], Length(0, 4)] = ()
    """Four offsets."""
    size_clamp: Annotated[tuple[float, ...], Length(0, 1, 2), DependsOn("coding")] = ()
    """The highest log of a scale, or the lowest and the highest."""
    corner_minus_one: bool = False
    """Subtract 1 from the decoded x2 and y2."""
    clip: Annotated[str, Choice(*CLIPS)] = "none"
    """`image` clips to the image; `unit` does so in units of the image's size, as mmdeploy."""
    clip_minus_one: Annotated[bool, DependsOn("clip")] = False
    """Clip to the image's size less 1."""
    clip_limit_first: Annotated[bool, DependsOn("clip")] = False
    """With `image`, apply the limit and then the 0, so that a limit below 0 gives 0."""
    image_size: Annotated[tuple[float, ...], Length(0, 2, 3)] = ()
    """Height, width and optionally scale, in place of the image info input."""
    size_test: Annotated[str, Choice(*SIZE_TESTS)] = "none"
    """How a clipped box's width and height must compare with `min_size`: `ge` or `gt`, or to pass
    NaN too, `not_lt` or `not_le`. `min_not_lt` and `min_not_le` test the lesser of the two, which
    is NaN if either is."""
    min_size: Annotated[float, Enables("size_test", "ge")] = 0.0
    """The threshold of `size_test`."""
    scale_min_size: bool = False
    """Multiply `min_size` by the image's scale."""
    size_plus_one: bool = False
    """The filters see a width of `x2 - x1 + 1`."""
    center_inside: bool = False
    """A box also needs `x1 + width / 2` below the image's width, and the same in y."""

    def validate(self) -> None:
        strides = 2 * self.level_count
        require(len(self.strides) in (0, strides), f"strides must hold {strides} values")
        require(
            len(self.image_size) != 2 or not self.scale_min_size, "image_size must hold 3 values"
        )
        if self.base_anchors:
            self._check_grid()
        require(self.base_anchors or not self.strides, "strides needs base_anchors")

    def _check_grid(self) -> None:
        values = len(self.base_anchors)
        require(self.layout != "rows", "the rows layout takes its anchors as a tensor")
        require(self.coding != "none", "coding 'none' takes no anchors")
        require(
            values % (4 * self.level_count) == 0,
            "base_anchors must hold four values an anchor, and equally many for each level",
        )
        require(
            values <= 4 * MAX_BASE_ANCHORS,
            f"base_anchors holds at most {MAX_BASE_ANCHORS} anchors; give more as a tensor",
        )

    @property
    def level_count(self) -> int:
        return 1

    @property
    def takes_anchors(self) -> bool:
        return not self.base_anchors and self.coding != "none"

    @property
    def takes_strides(self) -> bool:
        return bool(self.base_anchors) and not self.strides

    @property
    def takes_image_info(self) -> bool:
        needed = self.clip != "none" or self.center_inside or self.scale_min_size
        return needed and not self.image_size

    def input_names(self) -> list[str]:
        """What each input of the node is."""
        per_level = ["scores", "deltas", "anchors"] if self.takes_anchors else ["scores", "deltas"]
        names = [name for name in per_level for _ in range(self.level_count)]
        if self.takes_strides:
            names.append("strides")
        if self.takes_image_info:
            names.append("image_info")
        return names

    def fp16_inputs(self) -> Sequence[int]:
        return [i for i, name in enumerate(self.input_names()) if name in ("scores", "deltas")]

    def score_inputs(self) -> Sequence[int]:
        return [i for i, name in enumerate(self.input_names()) if name == "scores"]

    def row_axes(self, b: Builder, inputs: Sequence[Tensor]) -> dict[int, int] | None:
        """The axis of the rows in each input that has them; None unless there is one plain list."""
        if self.layout != "rows" or self.level_count != 1:
            return None
        names = enumerate(self.input_names())
        return {i: b.rank(inputs[i]) - 2 for i, n in names if n in ("scores", "deltas", "anchors")}

    def read(self, b: Builder, inputs: Sequence[Tensor]) -> DecodedRows:
        """Decodes every row."""
        given = self._sort_inputs(b, inputs)
        if self.layout != "channels_last":
            return self._read(b, given)
        for name in ("scores", "deltas"):
            if name in given:
                given[name] = [b.Transpose(x, perm=[0, 3, 1, 2]) for x in given[name]]
        return replace(self, layout="planar")._read(b, given)

    def _read(self, b: Builder, given: dict[str, list[Tensor]]) -> DecodedRows:
        images = dim(b, given["deltas"][0], 0)
        sizes = [self._row_count(b, deltas) for deltas in given["deltas"]]
        groups = b.Div(dim(b, given["deltas"][0], 2), 4) if self.layout == "rows" else b.tensor([1])

        def join(name: str, width: Tensor | int) -> Tensor:
            pairs = zip(given[name], sizes, strict=True)
            parts = [self._as_rows(b, x, name, images, size, width) for x, size in pairs]
            return b.Concat(*parts, axis=1)

        deltas = join("deltas", b.Mul(groups, 4))
        rows = dim(b, deltas, 1)
        scores = join("scores", self._class_count(b, given)) if "scores" in given else deltas
        boxes = self.converted(b, shaped(b, deltas, images, rows, groups, 4))
        boxes = self._normalize(b, boxes)
        if self.coding != "none":
            anchors = [self._anchors(b, given, i, images, size) for i, size in enumerate(sizes)]
            boxes = self._decode(b, b.Unsqueeze(b.Concat(*anchors, axis=1), [2]), boxes)
        info = None
        if self.image_size or self.takes_image_info:
            info = b.Unsqueeze(given.get("image_info", [[self.image_size]])[0], [1])
        boxes = self._clip(b, shaped(b, boxes, images, b.Mul(rows, groups), 4), info)
        return DecodedRows(images, b.Concat(*sizes, axis=0), scores, boxes, groups, info)

    def converted(self, b: Builder, deltas: Tensor) -> Tensor:
        """The deltas as decoding is to see them."""
        return deltas

    def large_enough(self, b: Builder, boxes: Tensor, info: Tensor | None) -> Tensor | None:
        """Which of `[N, M, 4]` boxes pass the size filter; None if there is none."""
        if self.size_test == "none" and not self.center_inside:
            return None
        near, far = halves(b, boxes)
        size = b.Add(b.Sub(far, near), 1.0) if self.size_plus_one else b.Sub(far, near)
        least = b.tensor(self.min_size)
        if self.scale_min_size:
            least = b.Mul(least, b.Gather(info, [2], axis=2))
        tested = size
        if self.size_test.startswith("min_"):
            tested = b.Where(b.IsNaN(b.Gather(size, [1, 0], axis=2)), np.nan, size)
        passes = compare(b, self.size_test.removeprefix("min_"), tested, least)
        if self.center_inside:
            center = b.Add(near, b.Mul(size, 0.5))
            passes = both(b, passes, b.Less(center, b.Gather(info, [1, 0], axis=2)))
        return b.And(b.Gather(passes, 0, axis=2), b.Gather(passes, 1, axis=2))

    def _sort_inputs(self, b: Builder, inputs: Sequence[Tensor]) -> dict[str, list[Tensor]]:
        names = self.input_names()
        op = type(self).__name__
        require(len(inputs) == len(names), f"this {op} takes the inputs {', '.join(names)}")
        scores, deltas = _RANKS[self.layout]
        ranks = {"scores": [scores], "deltas": [deltas], "anchors": [2, 3], "count": [0, 1]}
        head = b.dtype(inputs[0])
        types = {"scores": head, "deltas": head, "count": np.dtype(np.int32)}
        if self.layout == "channels_last":
            types["deltas"] = b.dtype(inputs[names.index("deltas")])
        for kind in (head, types["deltas"]):
            require(kind in (np.float32, np.float16), f"{op} takes float32 or float16, not {kind}")
        given: dict[str, list[Tensor]] = {}
        for name, tensor in zip(names, inputs, strict=True):
            dtype, allowed = types.get(name, np.dtype(np.float32)), ranks.get(name, [2])
            require(
                b.dtype(tensor) == dtype and b.rank(tensor) in allowed,
                f"the {name} of this {op} must be {dtype} of rank {' or '.join(map(str, allowed))}",
            )
            given.setdefault(name, []).append(tensor)
        return given

    def _row_count(self, b: Builder, deltas: Tensor) -> Tensor:
        if self.layout == "rows":
            return dim(b, deltas, 1)
        return b.Mul(self._anchors_per_cell(b, deltas), b.Mul(dim(b, deltas, 2), dim(b, deltas, 3)))

    def _anchors_per_cell(self, b: Builder, deltas: Tensor) -> Tensor:
        return b.Div(dim(b, deltas, 1), 4) if self.layout == "planar" else dim(b, deltas, 1)

    def _class_count(self, b: Builder, given: dict[str, list[Tensor]]) -> Tensor:
        if self.layout == "rows":
            return dim(b, given["scores"][0], 2)
        per_cell = self._anchors_per_cell(b, given["deltas"][0])
        return b.Div(dim(b, given["scores"][0], 1), b.Max(per_cell, 1))

    def _as_rows(
        self, b: Builder, x: Tensor, name: str, images: Tensor, rows: Tensor, width: Tensor | int
    ) -> Tensor:
        if self.layout == "rows":
            return b.cast(x, np.float32)
        is_wide = b.dtype(x) == np.float32  # quicker to infer here than after the moves
        if self.layout == "interleaved" and name == "deltas":
            x = b.Transpose(x, perm=[0, 2, 3, 1, 4]) if self.anchor_order == "hwa" else x
        elif self.anchor_order == "hwa":
            x = b.Transpose(x, perm=[0, 2, 3, 1])
        else:
            x = shaped(
                b, x, images, b.Div(dim(b, x, 1), b.Max(width, 1)), width, b.Shape(x, start=2)
            )
            x = b.Transpose(x, perm=[0, 1, 3, 4, 2])
        x = shaped(b, x, images, rows, width)
        # Cast last: ONNX Runtime would not round a layer's fp16 output that is widened at once.
        return x if is_wide else b.Cast(x, to=np.float32)

    def _anchors(
        self, b: Builder, given: dict[str, list[Tensor]], level: int, images: Tensor, rows: Tensor
    ) -> Tensor:
        """One level's anchors, `[N or 1, R, 4]`."""
        if self.takes_anchors:
            return b.Expand(given["anchors"][level], b.Concat(images, [1, 1], axis=0))
        strides = given.get("strides", [np.array(self.strides, np.float32).reshape(-1, 2)])[0]
        stride = b.Gather(strides, level)
        far = 0.0 if self.anchor_format == "center_size" else 1.0

        def shifts(axis: int, coordinates: list[float]) -> Tensor:
            cells = b.Cast(count_up(b, dim(b, given["deltas"][level], 2 + axis)), to=np.float32)
            moved = b.Mul(b.Add(cells, self.grid_offset), b.Gather(stride, axis))
            return b.Mul(b.Unsqueeze(moved, [1, 2, 3][: 3 - axis]), coordinates)

        shift = b.Add(shifts(0, [0.0, 1.0, 0.0, far]), shifts(1, [1.0, 0.0, far, 0.0]))
        base = np.array(self.base_anchors, np.float32).reshape(self.level_count, -1, 4)
        grid = b.Add(shift, base[level])
        if self.anchor_order == "ahw":
            grid = b.Transpose(grid, perm=[2, 0, 1, 3])
        return shaped(b, grid, 1, rows, 4)

    def _normalize(self, b: Builder, deltas: Tensor) -> Tensor:
        for op, values in (("Div", self.weights), ("Mul", self.stds), ("Add", self.means)):
            if values:
                deltas = b.one(op, deltas, values)
        return deltas

    def _decode(self, b: Builder, anchors: Tensor, deltas: Tensor) -> Tensor:
        center, size = near, far = halves(b, anchors)
        if self.anchor_format != "center_size":
            size = b.Add(b.Sub(far, near), 1.0) if self.anchor_plus_one else b.Sub(far, near)
            center = b.Add(near, b.Mul(size, 0.5))
        if self.anchor_format == "midpoint":
            center = b.Mul(b.Add(near, far), 0.5)
        first, second = halves(b, deltas)
        if self.coding == "distances":
            before, after = b.Mul(first, size), b.Mul(second, size)
        else:
            if len(self.size_clamp) == 2:
                second = b.Max(second, self.size_clamp[0])
            if self.size_clamp:
                second = b.Min(second, self.size_clamp[-1])
            center = b.Add(b.Mul(first, size), center)
            before = after = b.Mul(b.Mul(b.Exp(second), size), 0.5)
        return b.Concat(b.Sub(center, before), b.Add(center, after), axis=-1)

    def _clip(self, b: Builder, boxes: Tensor, info: Tensor | None) -> Tensor:
        if self.corner_minus_one:
            boxes = b.Sub(boxes, FAR_CORNER)
        if self.clip == "none":
            return boxes
        limit = b.Gather(info, [1, 0, 1, 0], axis=2)
        if self.clip_minus_one:
            limit = b.Sub(limit, 1.0)
        if self.clip == "unit":
            return b.Mul(b.Min(b.Max(b.Div(boxes, limit), 0.0), 1.0), limit)
        if self.clip_limit_first:
            return b.Max(b.Min(boxes, limit), 0.0)
        return b.Min(b.Max(boxes, 0.0), limit)


def activate(b: Builder, activation: str, scores: Tensor) -> Tensor:
    """`[N, R, C]` scores from the raw ones."""
    if activation == "softmax":
        return b.Softmax(scores, axis=-1)
    return b.Sigmoid(scores) if activation == "sigmoid" else scores


def halves(b: Builder, boxes: Tensor) -> tuple[Tensor, Tensor]:
    return b.Slice(boxes, [0], [2], [-1]), b.Slice(boxes, [2], [4], [-1])
