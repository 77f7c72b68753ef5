"""Pad on data becomes DynamicPad or joins the next Conv; on constants or shapes it is restated."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.tensor_info import MAX_TERMS, Dim, Source
from onnx2trt_plugins.model.evaluate import evaluate
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.op_classes import QUANTIZING
from onnx2trt_plugins.ops.base import MAX_RANK, PLUGIN_TYPES
from onnx2trt_plugins.ops.pad import DynamicPad
from onnx2trt_plugins.passes.canonicalize.normalize import CONSTANT_FOLDING, NO_OP
from onnx2trt_plugins.passes.check import Case, random_values
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.conv_cases import conv_cases, conv_tolerance
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.shape_uses import shape_user


@dataclass(frozen=True)
class Pad:
    """A Pad node, read."""

    node: Node
    mode: str
    rank: int
    amounts: list[Dim]
    """The elements of the `pads` input."""
    places: dict[int, tuple[int, int]]
    """For each axis that may change, ascending: where its two amounts stand in `amounts`."""
    fill: Tensor | None
    value: np.ndarray | None
    """The fill, if it is constant."""

    @property
    def data(self) -> Tensor:
        return self.node.inputs[0]

    def constants(self, side: int) -> tuple[int, ...]:
        """The amounts before (0) or after (1) each axis; empty unless all are constant."""
        amounts = [self.amounts[place[side]] for place in self.places.values()]
        numbers = tuple(amount for amount in amounts if isinstance(amount, int))
        return numbers if len(numbers) == len(amounts) else ()


def read(ctx: Context, node: Node) -> Pad:
    data, amounts = ctx.facts[node.inputs[0]], ctx.facts[node.inputs[1]].elements()
    given = g.optional_input(node, 3)
    axes = None if given is None else ctx.facts[given].value
    if given is not None and axes is None:
        raise Declined("its axes are not constant")
    rank = len(amounts) // 2 if data.rank is None and amounts and axes is None else data.rank
    if rank is None or amounts is None:
        raise Declined("the rank of its input or the number of its amounts is not known")
    order = range(rank) if axes is None else [axis % rank for axis in axes.tolist()]
    if len(amounts) != 2 * len(order):
        raise Declined(f"it has {len(amounts)} amounts for {len(order)} axes")
    places = {axis: (i, i + len(order)) for i, axis in enumerate(order)}
    places = {a: p for a, p in sorted(places.items()) if (amounts[p[0]], amounts[p[1]]) != (0, 0)}
    mode = node.attrs.get("mode", "constant")
    fill = g.optional_input(node, 2) if mode == "constant" else None
    value = np.zeros((), data.dtype) if fill is None else ctx.facts[fill].value
    return Pad(node, mode, rank, amounts, places, fill, value)


def apply(ctx: Context) -> None:
    for node in ctx.nodes("Pad"):
        if "Pad" in ctx.options.keep:
            ctx.note("kept", "Pad", node, "--keep names it", "--keep")
            continue
        if g.producer(node.inputs[1]) and ctx.facts[node.inputs[1]].source == Source.CONSTANT:
            # Only these constants are left unfolded, so that they follow a later `--set`.
            ctx.note("kept", "Pad", node, "its amounts follow from the number of boxes kept")
            continue
        with ctx.attempt("DynamicPad", node) as edit:
            pad = read(ctx, node)
            if not pad.places:
                edit.commit(node.outputs[:], [pad.data], NO_OP, "it pads nothing")
            elif ctx.facts[pad.data].source < Source.DATA:
                _restate(ctx, edit, pad)
            elif folds_into_conv(ctx, pad):
                _fold(ctx, edit, pad)
            elif reason := _why_native(ctx, pad):
                ctx.note("kept", "Pad", node, reason)
            else:
                _replace(ctx, edit, pad)


def _why_native(ctx: Context, pad: Pad) -> str | None:
    output = pad.node.outputs[0]
    if output.name in ctx.idle_pads:
        return "it adds nothing within the profile, and stays for wider shapes"
    if any(g.is_standard(n, *QUANTIZING) for n in (g.producer(pad.data), *output.outputs)):
        return "it lies between quantized layers, which TensorRT fuses"
    if (user := shape_user(ctx, output)) is not None:
        return f"its result decides the shape of {g.label(user)!r}"
    if ctx.facts[pad.node.inputs[1]].source == Source.COUNT:
        return "its amounts follow a size that the data decides"
    return None if ctx.wants("Pad") else "the back end builds it"


def _replace(ctx: Context, edit: Edit, pad: Pad) -> None:
    amounts = pad.node.inputs[1]
    if ctx.facts[amounts].source == Source.DATA:
        raise Declined("its amounts come from data, not from constants or shapes")
    if edit.dtype(pad.data) not in PLUGIN_TYPES or pad.rank > MAX_RANK:
        raise Declined(f"TensorRT gives no plugin {edit.dtype(pad.data)} of rank {pad.rank}")
    value = _as_attribute(pad.value)
    begin, end = pad.constants(0), pad.constants(1)
    op = DynamicPad(
        tuple(pad.places), begin, end, pad.mode, 0.0 if value is None else value, value is None
    )
    inputs = [pad.data] + [pad.fill] * op.value_input
    if not begin:
        inputs += [edit.Gather(amounts, [place[0] for place in pad.places.values()])] * 2
    if not end:
        inputs += [edit.Gather(amounts, [place[1] for place in pad.places.values()])]
    new = op.add(edit, *inputs)
    edit.replace(pad.node.outputs[:], new, inputs=_variables(ctx, pad), cases=_cases(ctx, pad))


def _variables(ctx: Context, pad: Pad) -> list[Tensor]:
    return [t for t in pad.node.inputs[:3] if t.name and ctx.facts[t].source != Source.CONSTANT]


def _as_attribute(value: np.ndarray | None) -> float | None:
    """The fill as a float attribute, where that holds it exactly."""
    if value is None or value.size != 1:
        return None
    number = value.item()
    small = isinstance(number, float) or abs(number) <= 2**24
    return float(number) if small else None


def _cases(ctx: Context, pad: Pad) -> Iterator[Case]:
    """Small tensors; computed amounts take positive, zero and negative values."""
    rng = np.random.default_rng(0)
    dtype = ctx.facts[pad.data].dtype
    assert dtype is not None
    for low, high in ((0, 1), (1, 4), (0, 6), (-2, 3), (-2, 0), (3, 9)):
        amounts = [a if isinstance(a, int) else int(rng.integers(low, high)) for a in pad.amounts]
        shape = rng.integers(1, 3, pad.rank)
        for axis, place in pad.places.items():
            sides = [amounts[i] for i in place]
            cropped = -sum(min(amount, 0) for amount in sides)
            shape[axis] += cropped + max(*sides, 0) * (pad.mode == "reflect") + rng.integers(3)
        case = {t.name: random_values(dtype, (), rng) for t in pad.node.inputs[2:3]}
        case[pad.data.name] = random_values(dtype, tuple(shape), rng)
        yield {**case, pad.node.inputs[1].name: np.array(amounts, np.int64)}


def folds_into_conv(ctx: Context, pad: Pad) -> bool:
    output = pad.node.outputs[0]
    begin, end = pad.constants(0), pad.constants(1)
    zeros = pad.mode == "constant" and pad.value is not None and not pad.value.any()
    spatial = bool(begin and end) and min(begin + end) >= 0 and min(pad.places) >= 2
    readers = all(
        g.is_standard(node, "Conv")
        and node.inputs[0] is output
        and node.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
        and ctx.facts[node.inputs[1]].static_shape is not None
        and ctx.scope(node) is ctx.scope(pad.node)
        for node in output.outputs
    )
    return zeros and spatial and readers and not ctx.is_output(output)


def _fold(ctx: Context, edit: Edit, pad: Pad) -> None:
    extra = np.zeros((2, pad.rank), np.int64)
    extra[:, list(pad.places)] = pad.constants(0), pad.constants(1)
    convs = list(pad.node.outputs[0].outputs)
    new = []
    for conv in convs:
        attributes = {name: value for name, value in conv.attrs.items() if name != "auto_pad"}
        attributes["pads"] = (extra[:, 2:].ravel() + attributes.get("pads", 0)).tolist()
        new.append(edit.Conv(pad.data, *conv.inputs[1:], **attributes))
    edit.op = "Pad"
    edit.replace(
        [conv.outputs[0] for conv in convs],
        new,
        inputs=[pad.data, *(tensor for conv in convs for tensor in conv.inputs[1:] if tensor.name)],
        cases=conv_cases(edit, pad.data, convs),
        compare=conv_tolerance(edit, convs[0]),
        reason="its zeros are the next Conv's own padding",
    )


def _restate(ctx: Context, edit: Edit, pad: Pad) -> None:
    """A plugin's output cannot serve as a shape, and TensorRT has no Pad for shape tensors."""
    node, fact = pad.node, ctx.facts[pad.data]
    edit.op = "Pad"
    if (value := ctx.facts[node.outputs[0]].value) is not None:
        edit.commit(
            node.outputs[:], [edit.tensor(value)], CONSTANT_FOLDING, "its input is constant"
        )
        return
    shape, amounts = fact.static_shape, ctx.facts[node.inputs[1]].value
    if shape is None or fact.size > MAX_TERMS or amounts is None:
        ctx.note("kept", "Pad", node, "its input follows from shapes")
        return
    size, axes = int(fact.size), g.optional_input(node, 3)
    positions = [np.arange(size).reshape(shape), amounts, np.array(size)]
    positions += [] if axes is None else [ctx.facts[axes].value]  # type: ignore[list-item]
    (index,) = evaluate(node, positions, edit.opset)
    fill = edit.Reshape(pad.value if pad.fill is None else pad.fill, [1])
    result = edit.Gather(edit.Concat(edit.Reshape(pad.data, [size]), fill, axis=0), index)
    free, rng = _variables(ctx, pad), np.random.default_rng(0)
    case = {
        t.name: random_values(edit.dtype(t), ctx.facts[t].static_shape or (), rng) for t in free
    }
    reason = "its input follows from shapes"
    edit.replace(node.outputs[:], [result], inputs=free, cases=[case], reason=reason)
