from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.ops import _examples
from onnx2trt_plugins.ops._decode_base import DecodedRows, activate
from onnx2trt_plugins.ops._functional import both, take, take_boxes
from onnx2trt_plugins.ops._nms_base import Candidates, Suppression
from onnx2trt_plugins.ops.attributes import Count, DependsOn, Range, require
from onnx2trt_plugins.ops.base import Example
from onnx2trt_plugins.ops.ranking import rank_key


@dataclass(frozen=True)
class RegionProposals(Suppression):
    """A whole proposal stage: top-k of each level, decode, clip, filters, NMS, the best `post_n`.

    Inputs: the scores of each level, the deltas of each level, then the optional inputs of
    AnchorDecode: anchors for each level, strides `[levels, 2]`, image info.
    Outputs, best first and zero in unused slots: fp32 boxes `[N, post_n, 4]`, fp32 scores
    `[N, post_n]`, and the int32 count `[N]`.
    """

    post_n: Annotated[int, Range(1), Count()] = 1000
    """The number of slots."""
    rank_logits: Annotated[bool, DependsOn("activation")] = False
    """`pre_n` and `merged_n` select on the scores as given, before the activation."""
    filter_first: bool = False
    """Apply the score and size filters before `pre_n`, and not after it."""

    count_output = 2

    def validate(self) -> None:
        super().validate()
        require(self.activation != "softmax", "softmax needs BoxDetections with layout rows")

    @classmethod
    def example(cls, rng: np.random.Generator) -> Example:
        return Example(cls(**_examples.GRID, pre_n=30, post_n=10), _examples.head(rng))

    def body(self, b: Builder, *inputs: Tensor) -> Sequence[Tensor]:
        rows = self.read(b, inputs)
        raw = b.Squeeze(rows.scores, [2])
        scores = activate(b, self.activation, raw)
        early = self._passed(b, rows, rows.boxes, scores) if self.filter_first else None
        key = rank_key(b, raw if self.rank_logits else scores, early)
        index = self.shortlist(b, key, rows.sizes)
        boxes, scores = take_boxes(b, rows.boxes, index), take(b, scores, index)
        past = b.GreaterOrEqual(b.Unsqueeze(index, [2]), b.CumSum(rows.sizes, 0))
        levels = b.ReduceSum(b.Cast(past, to=np.int64), [2], keepdims=0)
        passed = self._passed(b, rows, boxes, scores)
        items = Candidates(boxes, scores, levels, b.tensor([self.levels]), passed)
        return self.suppress(b, items, self.post_n)

    def _passed(
        self, b: Builder, rows: DecodedRows, boxes: Tensor, scores: Tensor
    ) -> Tensor | None:
        return both(b, self.high_enough(b, scores), self.large_enough(b, boxes, rows.image_info))
