from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.ops import _examples
from onnx2trt_plugins.ops.attributes import (
    Choice,
    DependsOn,
    Range,
    Structural,
    require,
)
from onnx2trt_plugins.ops.base import MAX_RANK, Example, Op

MODES = ("constant", "reflect", "edge", "wrap")


@dataclass(frozen=True)
class DynamicPad(Op):
    """Pads or crops a tensor by amounts that are constant or computed from shapes.

    Negative amounts crop first, and the rest pad what is left. `reflect` and `wrap` repeat as
    often as needed.

    Inputs: the data; the fill value if `value_input`; if `begin` is empty, those amounts twice
    (for the kernel, and as a shape input); if `end` is empty, those amounts (a shape input).
    Amounts are int64, one for each of `axes`. Output: the padded tensor.
    """

    axes: Annotated[tuple[int, ...], Range(0, MAX_RANK - 1), Structural()]
    """The axes to pad: ascending, not negative."""
    begin: tuple[int, ...] = ()
    """The amount before each axis."""
    end: tuple[int, ...] = ()
    """The amount after each axis."""
    mode: Annotated[str, Choice(*MODES)] = "constant"
    """`constant`, `reflect`, `edge` or `wrap`."""
    value: Annotated[float, DependsOn("mode", "value_input")] = 0.0
    """The fill of `constant` mode."""
    value_input: bool = False
    """Take the fill from a one-element tensor of the data's type."""

    optional = True
    exact = fp16_outputs = True

    def validate(self) -> None:
        require(list(self.axes) == sorted(set(self.axes)), "axes must ascend")
        for name, amounts in (("begin", self.begin), ("end", self.end)):
            require(len(amounts) in (0, len(self.axes)), f"{name} needs an amount for each axis")

    def fp16_inputs(self) -> Sequence[int]:
        return range(1 + self.value_input)

    def shape_inputs(self) -> tuple[int, ...]:
        first = 1 + self.value_input + (not self.begin)
        return tuple(range(first, first + (not self.begin) + (not self.end)))

    @classmethod
    def example(cls, rng: np.random.Generator) -> Example:
        op = cls(axes=(0, 1), begin=(1, 2), end=(2, -1), mode="reflect")
        return Example(op, [_examples.values(rng, 5, 7)])

    def body(self, b: Builder, *inputs: Tensor) -> Sequence[Tensor]:
        data = inputs[0]
        begin = b.tensor(self.begin or inputs[1 + self.value_input])
        end = b.tensor(self.end or inputs[-1])
        dtype = b.dtype(data)
        for position, axis in enumerate(self.axes):
            size = b.Gather(b.Shape(data), axis)
            before, after = b.Gather(begin, position), b.Gather(end, position)
            first = b.Max(b.Neg(before), 0)
            kept = b.Sub(b.Add(size, b.Min(after, 0)), first)
            length = b.Add(b.Add(size, before), after)
            offset = b.Sub(b.Range(0, length, 1), b.Max(before, 0))
            if self.mode == "constant":
                # One more slice holds the fill, and every position outside reads that.
                fill = inputs[1] if self.value_input else np.array(self.value).astype(dtype)
                shape = b.ScatterElements(b.Shape(data), [axis], [1])
                data = b.Concat(data, b.Expand(b.Reshape(fill, [1]), shape), axis=axis)
                inside = b.And(b.GreaterOrEqual(offset, 0), b.Less(offset, kept))
                index = b.Where(inside, b.Add(offset, first), size)
            else:
                index = b.Add(self._fold(b, offset, kept), first)
            data = b.Gather(data, index, axis=axis)
        if self.begin and self.end and (rank := b.facts[inputs[0]].rank):
            growth = np.zeros(rank, np.int64)
            growth[list(self.axes)] = np.add(self.begin, self.end)
            data = b.Reshape(data, b.Add(b.Shape(inputs[0]), growth), allowzero=1)
        return (data,)

    def _fold(self, b: Builder, offset: Tensor, size: Tensor) -> Tensor:
        """Bring positions outside `0..size-1` back inside."""
        last = b.Sub(size, 1)
        if self.mode == "edge":
            return b.Min(b.Max(offset, 0), last)
        if self.mode == "wrap":
            return b.Mod(offset, b.Max(size, 1))
        phase = b.Mod(offset, b.Max(b.Mul(last, 2), 1))
        return b.Sub(last, b.Abs(b.Sub(phase, last)))
