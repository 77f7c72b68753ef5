from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.model.op_classes import INT32_MAX
from onnx2trt_plugins.ops import _examples
from onnx2trt_plugins.ops._decode_base import DecodedRows, activate, halves
from onnx2trt_plugins.ops._functional import (
    append,
    below_count,
    both,
    count_up,
    dim,
    shaped,
    take,
    take_boxes,
)
from onnx2trt_plugins.ops._nms_base import Candidates, Suppression
from onnx2trt_plugins.ops.attributes import Choice, Count, Length, Range, Structural, require
from onnx2trt_plugins.ops.base import Example
from onnx2trt_plugins.ops.ranking import rank_key


@dataclass(frozen=True)
class BoxDetections(Suppression):
    """A detector's last stage: class scores, decode, clip, filters, NMS by class, the best few.

    Inputs: those of RegionProposals, with C scores a row, then the count. In the `rows` layout
    the anchors may be each image's proposals, and a row may have four deltas for each class, with
    or without the background.
    Outputs, best first and zero in unused slots, for D = `max_detections`: fp32 boxes `[N, D, 4]`,
    fp32 scores `[N, D]`, int32 labels `[N, D]` (the score's column), int32 rows `[N, D]` (counted
    through the levels), and the int32 count `[N]`. With `classes`, then fp32 extras `[N, D, E]`.
    """

    max_detections: Annotated[int, Range(1), Count(of_input_rows=False)] = 100
    """The number of slots."""
    background: Annotated[str, Choice("none", "first", "last")] = "none"
    """The score column that is no class: `first` or `last`."""
    select: Annotated[str, Choice("pairs", "rows", "best")] = "pairs"
    """What `pre_n` and `merged_n` count: `pairs` of row and class that pass `score_test`, or
    `rows`, ranked by their best class. With `best` a row is one candidate, of its best class (the
    first of equal ones), and equal scores go row by row; that needs one level of `rows`."""
    count_input: bool = False
    """Take the int32 number of valid rows, for each image or one for all. Needs one level."""
    packed: Annotated[bool, Structural()] = False
    """With `best`: one input, `[N, R, 4 + C]`, holds the deltas and then the scores."""
    transposed: Annotated[bool, Structural()] = False
    """With `best`: the first input has its rows last, as `[N, C, R]`."""
    objectness: Annotated[bool, Structural()] = False
    """With `packed`: a value between the deltas and the scores, which multiplies the scores."""
    center_boxes: bool = False
    """With `best` and coding `none`: the deltas are `cx, cy, w, h`."""
    classes: Annotated[int, Range(0), Structural()] = 0
    """With `packed`: C, if E extra values follow the scores; 0 if none do."""
    columns: Annotated[tuple[int, ...], Length(0, 2), Range(1), Structural()] = ()
    """With one level of `rows`, and not with `best`: one input, `[N, R, W]`, holds this many deltas
    and then this many scores. Any further values are padding."""

    count_output = 4

    def validate(self) -> None:
        super().validate()
        require(self.activation != "softmax" or self.layout == "rows", "softmax needs layout rows")
        require(self.levels == 1 or not self.count_input, "count_input needs a single level")
        require(
            self.packed or not (self.objectness or self.classes),
            "objectness and classes need packed",
        )
        if self.columns:
            require(self.columns[0] % 4 == 0, "columns must give four deltas a box")
            require(
                self.layout == "rows" and self.levels == 1 and self.select != "best",
                "columns needs layout rows, a single level, and select pairs or rows",
            )
        if self.select != "best":
            require(
                not (self.packed or self.transposed or self.center_boxes),
                "packed, transposed and center_boxes need select best",
            )
            return
        require(
            self.layout == "rows" and self.levels == 1,
            "select best needs layout rows and a single level",
        )
        require(self.activation != "softmax", "select best takes no softmax")
        require(self.nms_groups != "ordered_offsets", "select best takes no ordered_offsets")
        require(self.coding == "none" or not self.center_boxes, "center_boxes needs coding none")

    @property
    def ties_go_by_group(self) -> bool:
        return self.select != "best"

    @property
    def shortlists_rows(self) -> bool:
        return self.select == "rows"

    @property
    def takes_stage_count(self) -> bool:
        return self.count_input

    def input_names(self) -> list[str]:
        names = super().input_names()
        if self.packed or self.columns:
            names.remove("deltas")
        return [*names, "count"] if self.count_input else names

    @classmethod
    def example(cls, rng: np.random.Generator) -> Example:
        return Example(cls(**_examples.GRID, max_detections=10), _examples.head(rng, classes=3))

    def body(self, b: Builder, *inputs: Tensor) -> Sequence[Tensor]:
        if self.select == "best":
            return self._on_best_classes(b, *inputs)
        if self.columns:
            return replace(self, columns=()).body(b, *self._unpacked(b, inputs[0]), *inputs[1:])
        rows = self.read(b, inputs)
        first = int(self.background == "first")
        scores = self._foreground(b, activate(b, self.activation, rows.scores))
        classes = dim(b, scores, 2)
        count = inputs[-1] if self.count_input else None
        index = self._pairs(b, rows, scores, count)
        row, column = b.Div(index, b.Max(classes, 1)), b.Mod(index, b.Max(classes, 1))
        labels = b.Add(column, first)
        own = b.Where(b.Equal(rows.groups, classes), column, b.Mod(labels, b.Max(rows.groups, 1)))
        boxes = take_boxes(b, rows.boxes, b.Add(b.Mul(row, rows.groups), own))
        scores = take(b, _flat(b, scores), index)
        items = Candidates(boxes, scores, labels, dim(b, rows.scores, 2), None)
        return self._detect(b, items, row, rows.image_info, count)

    def _unpacked(self, b: Builder, head: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and the deltas."""
        _require_one_head(b, head)
        deltas, scores = self.columns
        return _columns(b, head, deltas, deltas + scores), _columns(b, head, 0, deltas)

    def _foreground(self, b: Builder, scores: Tensor) -> Tensor:
        end = -1 if self.background == "last" else INT32_MAX
        return b.Slice(scores, [int(self.background == "first")], [end], [2])

    def _detect(
        self, b: Builder, items: Candidates, row: Tensor, info: Tensor | None, count: Tensor | None
    ) -> list[Tensor]:
        passed = both(b, self.high_enough(b, items.scores), self.large_enough(b, items.boxes, info))
        if count is not None:
            passed = both(b, passed, below_count(b, row, count))
        carried = [b.Cast(x, to=np.int32) for x in (items.groups, row)]
        return self.suppress(b, replace(items, passed=passed), self.max_detections, carried)

    def _on_best_classes(self, b: Builder, head: Tensor, *others: Tensor) -> list[Tensor]:
        _require_one_head(b, head)
        values = b.Transpose(head, perm=[0, 2, 1]) if self.transposed else head
        start = 4 + int(self.objectness) if self.packed else 0
        end = start + self.classes if self.classes else INT32_MAX
        deltas = [_columns(b, values, 0, 4)] if self.packed else []
        plain = replace(self, packed=False, objectness=False, classes=0)
        rows = plain.read(b, [_columns(b, values, start, end), *deltas, *others])
        scores = self._foreground(b, activate(b, self.activation, rows.scores))
        if self.objectness:
            factor = b.cast(_columns(b, values, 4, 5), np.float32)
            scores = b.Mul(scores, activate(b, self.activation, factor))
        column = b.ArgMax(rank_key(b, scores), axis=2)
        scores = b.GatherElements(scores, column, axis=2)
        count = others[-1] if self.count_input else None
        row = self._pairs(b, rows, scores, count)
        labels = b.Add(take(b, _flat(b, column), row), int(self.background == "first"))
        boxes, scores = take_boxes(b, rows.boxes, row), take(b, _flat(b, scores), row)
        items = Candidates(boxes, scores, labels, dim(b, rows.scores, 2), None)
        outputs = self._detect(b, items, row, rows.image_info, count)
        if self.classes:
            outputs.append(self._extras(b, _columns(b, values, end, INT32_MAX), *outputs[3:]))
        return outputs

    def _extras(self, b: Builder, extras: Tensor, row: Tensor, count: Tensor) -> Tensor:
        used = below_count(b, count_up(b, dim(b, row, 1)), count)
        # Unused slots take a row of zeros, one past the last.
        row = b.Where(used, b.Cast(row, to=np.int64), dim(b, extras, 1))
        index = b.Expand(b.Unsqueeze(row, [2]), b.Concat([1, 1], dim(b, extras, 2), axis=0))
        return take(b, append(b, b.cast(extras, np.float32), 1), index)

    def converted(self, b: Builder, deltas: Tensor) -> Tensor:
        if not self.center_boxes:
            return deltas
        center, size = halves(b, deltas)
        half = b.Mul(size, 0.5)
        return b.Concat(b.Sub(center, half), b.Add(center, half), axis=-1)

    def _pairs(self, b: Builder, rows: DecodedRows, scores: Tensor, count: Tensor | None) -> Tensor:
        """The selected pairs of row and class, as flat indices into the scores."""
        classes, present = dim(b, scores, 2), None
        if count is not None:
            present = b.Unsqueeze(below_count(b, count_up(b, rows.sizes), count), [2])
        if self.select != "rows":
            present = both(b, self.high_enough(b, scores), present)
            # Where NaN and -inf fail the test, these many scores need no wider keys.
            plain = self.score_test in ("ge", "gt") and self.score_threshold > -np.inf
            key = b.Where(present, scores, -np.inf) if plain else rank_key(b, scores, present)
            return self.shortlist(b, _flat(b, key), b.Mul(rows.sizes, classes))
        key = b.ReduceMax(rank_key(b, scores, present), [2], keepdims=0)
        chosen = b.Unsqueeze(self.shortlist(b, key, rows.sizes), [2])
        return _flat(b, b.Add(b.Mul(chosen, classes), count_up(b, classes)))

    def on_padded_rows(
        self, b: Builder, inputs: Sequence[Tensor], axes: Mapping[int, int], count: Tensor
    ) -> Sequence[tuple[Tensor, int | None]] | None:
        if self.transposed or axes != self.row_axes(b, inputs):
            return None
        if self.count_input:
            *inputs, own = inputs
            count = b.Min(own, count)
        return [(x, None) for x in replace(self, count_input=True).add(b, *inputs, count)]


def _require_one_head(b: Builder, head: Tensor) -> None:
    require(
        b.rank(head) == 3 and b.dtype(head) in (np.float32, np.float16),
        "the first input of this BoxDetections must be float32 or float16 of rank 3",
    )


def _columns(b: Builder, x: Tensor, start: int, end: int) -> Tensor:
    return b.Slice(x, [start], [end], [2])


def _flat(b: Builder, x: Tensor) -> Tensor:
    return shaped(b, x, dim(b, x, 0), b.Mul(dim(b, x, 1), dim(b, x, 2)))
