"""Finds where samples are weighted and summed: by a Mul and ReduceSums, an Einsum or a MatMul."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass

import numpy as np

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model import query
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.op_classes import REARRANGING
from onnx2trt_plugins.passes.context import Context

CARRYING = REARRANGING | {"Cast"}
_EQUATIONS = {"Mul": "...,...->...", "MatMul": "...mk,...kn->...mn"}

Labels = list[Hashable]
"""A name for each axis. A product pairs the axes of one name, and sums those its result lacks."""


@dataclass(frozen=True)
class WeightedSum:
    sampler: Node
    samples: Tensor
    product: Node
    total: Node
    """The first node that sums, which may be the product."""

    @property
    def weights(self) -> Tensor:
        return self.product.inputs[1 if self.samples is self.product.inputs[0] else 0]

    def labels(self, samples_rank: int, weights_rank: int) -> tuple[Labels, Labels, Labels] | None:
        """Of the samples, the weights and the product; None for a diagonal or an implied result."""
        equation = _EQUATIONS.get(self.product.op) or self.product.attrs["equation"]
        operands, arrow, result = equation.replace(" ", "").partition("->")
        first, _, second = operands.partition(",")
        if self.weights is self.product.inputs[0]:
            first, second = second, first
        own, theirs = _labels(first, samples_rank), _labels(second, weights_rank)
        if not arrow or (len(set(own)), len(set(theirs))) != (samples_rank, weights_rank):
            return None
        unnamed = sum(isinstance(label, int) for label in {*own, *theirs})
        return own, theirs, _labels(result, len(result.replace("...", "")) + unnamed)


def _labels(term: str, rank: int) -> Labels:
    """The axes of an ellipsis are counted from its end, as they are broadcast."""
    before, dots, after = term.partition("...")
    unnamed = rank - len(before) - len(after) if dots else 0
    return [*before, *range(-unnamed, 0), *after]


def find(ctx: Context, sampler: Node) -> WeightedSum | None:
    for samples in carried(sampler.outputs[0], {*CARRYING, "Concat"}):
        for product in samples.outputs:
            if len(product.inputs) != 2 or product.inputs[0] is product.inputs[1]:
                continue
            if g.is_standard(product, "Mul") and (total := next_sum(product.outputs[0])):
                return WeightedSum(sampler, samples, product, total)
            found = WeightedSum(sampler, samples, product, product)
            if g.is_standard(product, "Einsum", "MatMul") and _only_weighs(ctx, found):
                return found
    return None


def _only_weighs(ctx: Context, found: WeightedSum) -> bool:
    """A linear layer on the samples has an axis of its own."""
    rank, shape = ctx.facts[found.samples].rank, ctx.facts[found.weights].shape
    if rank is None or shape is None or (labels := found.labels(rank, len(shape))) is None:
        return False
    own, theirs, _ = labels
    return all(label in own or size == 1 for label, size in zip(theirs, shape, strict=True))


def next_sum(tensor: Tensor) -> Node | None:
    readers = (node for each in carried(tensor, CARRYING) for node in each.outputs)
    return next((node for node in readers if g.is_standard(node, "ReduceSum")), None)


def carried(start: Tensor, ops: Collection[str]) -> list[Tensor]:
    return list(query.descendants([start], lambda tensor: g.is_standard(g.producer(tensor), *ops)))


def rounded(ctx: Context, total: Node) -> Tensor:
    """The sum in the model's own type: dynamo sums fp16 values in fp32, and casts back."""
    summed = total.outputs[0]
    cast = query.sole_reader(summed, ctx.is_output, "Cast")
    if cast is None or ctx.scope(cast) is not ctx.scope(total):
        return summed
    types = ctx.facts[summed].dtype, ctx.facts[cast.outputs[0]].dtype
    return cast.outputs[0] if types == (np.float32, np.float16) else summed
