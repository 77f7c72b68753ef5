"""A Pad that needs no layer of its own: it adds nothing, or the next node can do the padding."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis.image_shapes import Window, windows_of
from onnx2trt_plugins.model.analysis.profile_bounds import ProfileBounds
from onnx2trt_plugins.model.analysis.tensor_info import Source, source_of
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.io import profile_metadata
from onnx2trt_plugins.model.op_classes import REARRANGING
from onnx2trt_plugins.model.query import skip_back, sole_reader
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.evidence import Equivalence
from onnx2trt_plugins.passes.fuse.pad import Pad, folds_into_conv, read

ONE_PAD = Equivalence("Two Pads of one mode and fill, on different axes, are one.")
FIXED_AMOUNTS = Equivalence("Within a profile that gives a Pad one set of amounts, it has those.")
POOL_PADDING = Equivalence(
    "A MaxPool of unsigned integers can pad itself in place of a fill up to 0, and an AveragePool "
    "that counts its padding in place of zeros."
)
SAME_PADDING = Equivalence(
    "Within a profile all of whose shapes give a Pad the amounts of `auto_pad`, it is that."
)


def merge(ctx: Context) -> None:
    if not _is_on(ctx):
        return
    for node in ctx.nodes("Pad"):
        before = g.producer(node.inputs[0])
        if not g.is_standard(before, "Pad") or not sole_reader(node.inputs[0], ctx.is_output):
            continue
        first, second = _on_data(ctx, before), _on_data(ctx, node)
        if first and second and _can_merge(ctx, first, second):
            with ctx.attempt("Pad", node) as edit:
                _merge(edit, first, second)


def apply(ctx: Context) -> None:
    """Constant amounts before a Conv, and constant zeros, are left for `pad.apply`."""
    if not _is_on(ctx):
        return
    profiles = _Profiles(ctx)
    for node in ctx.nodes("Pad"):
        pad = _on_data(ctx, node)
        if pad is None or not pad.places:
            continue
        with ctx.attempt("Pad", node) as edit:
            if ctx.facts[node.inputs[1]].value is not None:
                _join_pool(edit, pad)
            elif ctx.options.profiles:
                profiles.earlier.append(node.inputs[1])
                _fold_in_profiles(edit, pad, profiles)
    if ctx.idle_pads and _is_confined(ctx):  # by a Pad that came after them
        for node in ctx.nodes("Pad"):
            if node.outputs[0].name in ctx.idle_pads:
                with ctx.attempt("Pad", node) as edit:
                    _fix_amounts(edit, read(ctx, node), profiles)


def _is_on(ctx: Context) -> bool:
    return ctx.wants("Pad") and "DynamicPad" not in ctx.options.require


def _on_data(ctx: Context, node: Node) -> Pad | None:
    """None too for one that cannot be read, which `pad.apply` reports."""
    data, amounts = ctx.facts[node.inputs[0]], ctx.facts[node.inputs[1]]
    follows_set = g.producer(node.inputs[1]) and amounts.source == Source.CONSTANT
    if data.source < Source.DATA or amounts.source > Source.SHAPE or follows_set:
        return None
    try:
        pad = read(ctx, node)
    except Declined:
        return None
    if data.shape is None or source_of(data.shape[axis] for axis in pad.places) > Source.SHAPE:
        return None
    return pad


def _can_merge(ctx: Context, first: Pad, second: Pad) -> bool:
    if first.value is None or second.value is None:
        return False
    return (
        first.mode == second.mode
        and first.value.tobytes() == second.value.tobytes()
        and first.places.keys().isdisjoint(second.places)
        and ctx.scope(first.node) is ctx.scope(second.node)
    )


def _merge(edit: Edit, first: Pad, second: Pad) -> None:
    index = np.full((2, first.rank), len(first.amounts) + len(second.amounts))
    for pad, start in ((first, 0), (second, len(first.amounts))):
        for axis, place in pad.places.items():
            index[:, axis] = np.add(place, start)
    joined = edit.Concat(first.node.inputs[1], second.node.inputs[1], [0], axis=0)
    amounts = edit.Gather(joined, index.ravel())
    value = edit.facts[amounts].value
    fill = [] if first.fill is None else [first.fill]
    new = edit.Pad(first.data, amounts if value is None else value, *fill, mode=first.mode)
    g.node_of(new).name = second.node.name or g.node_of(new).name
    edit.commit(second.node.outputs[:], [new], ONE_PAD, "it and the Pad before it are one")


class _Profiles:
    """What a small tensor holds at every shape within the profiles."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.earlier: list[Tensor] = []
        """Amounts that later sizes may follow from, and that have not been tried."""

    @cached_property
    def _bounds(self) -> list[ProfileBounds]:
        facts, profiles = self._ctx.facts, self._ctx.options.profiles
        return [ProfileBounds(facts, profile, infer_sizes=True) for profile in profiles]

    def likely(self, tensor: Tensor) -> np.ndarray | None:
        """Its value if the sample shapes agree on one. That only spares trying them all."""
        first, *others = (sample[tensor].value for sample in self._ctx.samples)
        return first if first is not None and all(np.all(first == v) for v in others) else None

    def always(self, tensor: Tensor, value: np.ndarray) -> bool:
        if not np.all(value == self.likely(tensor)):
            return False
        if len(self._ctx.samples) == 1 and self._cover_all_inputs():
            return True
        while self.earlier:
            self._extremes(self.earlier.pop(0))
        expected = [(number, number) for number in value.ravel().tolist()]
        return self._extremes(tensor) == [expected] * len(self._bounds)

    def _cover_all_inputs(self) -> bool:
        facts, profiles = self._ctx.facts, self._ctx.options.profiles
        varying = [t.name for t in self._ctx.model.graph.inputs if facts[t].static_shape is None]
        return all(name in profile for name in varying for profile in profiles)

    def _extremes(self, tensor: Tensor) -> list[list[tuple[float, float]]] | None:
        try:
            return [bounds.extremes(tensor) for bounds in self._bounds]
        except Declined:
            return None


def _fold_in_profiles(edit: Edit, pad: Pad, profiles: _Profiles) -> None:
    if _fix_amounts(edit, pad, profiles) or _join_as_same(edit, pad, profiles):
        profile_metadata.record(edit.model, profile_metadata.BRANCHES, edit.ctx.options.profiles)


def _is_confined(ctx: Context) -> bool:
    """Whether the file has lost something that other shapes need, so that no more is at stake."""
    return bool(profile_metadata.recorded(ctx.model, [profile_metadata.BRANCHES]))


def _has_one_size(ctx: Context, pad: Pad) -> bool:
    shapes = [sample[pad.data].static_shape or () for sample in ctx.samples]
    return all(len({shape[axis : axis + 1] for shape in shapes}) == 1 for axis in pad.places)


def _fix_amounts(edit: Edit, pad: Pad, profiles: _Profiles) -> bool:
    """Only where the Pad then goes, as the file no longer holds for other shapes."""
    ctx, node = edit.ctx, pad.node
    value = profiles.likely(node.inputs[1])
    if value is None:
        return False
    fixed = replace(pad, amounts=value.tolist())
    goes = not value.any() or folds_into_conv(ctx, fixed) or _pool_attributes(ctx, fixed)
    if not goes or not profiles.always(node.inputs[1], value):
        return False
    if not value.any() and not _has_one_size(ctx, pad) and not _is_confined(ctx):
        ctx.idle_pads.add(node.outputs[0].name)
        return False
    new = edit.Pad(pad.data, value, *node.inputs[2:], mode=pad.mode)
    made = g.node_of(new)
    made.name = node.name or made.name
    reason = "every shape within the profile gives it the same amounts"
    edit.commit(node.outputs[:], [new], FIXED_AMOUNTS, reason)
    _join_pool(edit, read(ctx, made))
    return True


def _reader(ctx: Context, pad: Pad, *ops: str) -> Node | None:
    """The only reader, if its own padding would do as the fill does."""
    node = sole_reader(pad.node.outputs[0], ctx.is_output, *ops)
    if node is None or node.inputs[0] is not pad.node.outputs[0] or len(node.outputs) > 1:
        return None
    if pad.mode != "constant" or pad.value is None or min(pad.places, default=0) < 2:
        return None
    if node.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    if node.attrs.get("ceil_mode") or ctx.scope(node) is not ctx.scope(pad.node):
        return None
    if node.op != "MaxPool":
        return None if pad.value.any() else node
    return node if pad.value.item() <= 0 and _is_from_unsigned(ctx, pad.data) else None


def _is_from_unsigned(ctx: Context, tensor: Tensor) -> bool:
    """A mask or bytes. Other floats may hold NaN or -inf, after a Relu still NaN.

    ONNX does not say what a MaxPool makes of NaN. In ONNX Runtime that depends on where the window
    lies in its row, which a Pad shifts, and its own padding raises -inf to the lowest number.
    """
    node = g.producer(skip_back(tensor, {*REARRANGING, "MaxPool"}))
    if not g.is_standard(node, "Cast"):
        return False
    source, result = (ctx.facts[t].dtype for t in (node.inputs[0], node.outputs[0]))
    wraps = result == np.int8 and source != np.bool_
    return source is not None and source.kind in "bu" and not wraps


def _is_dilated(node: Node) -> bool:
    return any(step != 1 for step in node.attrs.get("dilations", ()))


def _pool_attributes(ctx: Context, pad: Pad) -> dict[str, Any] | None:
    """For the pool that can take over these constant amounts."""
    pool = _reader(ctx, pad, "MaxPool", "AveragePool")
    if pool is None or _is_dilated(pool) or min(pad.constants(0) + pad.constants(1)) < 0:
        return None
    kernel = pool.attrs["kernel_shape"]
    own = np.array([(w.before, w.after) for w in windows_of(pool, kernel)]).T
    total = own.copy()
    total[:, [axis - 2 for axis in pad.places]] += pad.constants(0), pad.constants(1)
    if (total >= kernel).any():  # a window would hold nothing but padding
        return None
    attributes = {**pool.attrs, "auto_pad": "NOTSET", "pads": total.ravel().tolist()}
    if pool.op == "MaxPool":
        return attributes
    uncounted = own.any() and not pool.attrs.get("count_include_pad")
    # Runtimes differ in how they count uneven padding.
    if uncounted or (total[0] != total[1]).any():
        return None
    return {**attributes, "count_include_pad": 1}


def _join_pool(edit: Edit, pad: Pad) -> None:
    if attributes := _pool_attributes(edit.ctx, pad):
        _join(edit, pad, attributes, POOL_PADDING)


def _join(edit: Edit, pad: Pad, attributes: dict[str, Any], evidence: Equivalence) -> None:
    reader = pad.node.outputs[0].outputs[0]
    new = edit.one(reader.op, pad.data, *reader.inputs[1:], **attributes)
    g.node_of(new).name = reader.name or g.node_of(new).name  # for --keep-fp32
    edit.commit(reader.outputs[:], [new], evidence, f"it is the next {reader.op}'s own padding")


def _join_as_same(edit: Edit, pad: Pad, profiles: _Profiles) -> bool:
    """ONNX Runtime has no `auto_pad` with dilation, and crops where a stride exceeds the kernel."""
    reader = _reader(edit.ctx, pad, "Conv", "MaxPool")
    if reader is None or _is_dilated(reader):
        return False
    kernel = (
        reader.attrs.get("kernel_shape") or (edit.facts[reader.inputs[1]].static_shape or ())[2:]
    )
    windows = windows_of(reader, kernel)
    if not windows or any(w.before or w.after or w.stride > w.span for w in windows):
        return False
    padded = [pad.places.get(axis, (-1, -1)) for axis in range(2, pad.rank)]
    amounts = edit.Gather(edit.Concat(pad.node.inputs[1], [0], axis=0), np.ravel(padded, "F"))
    less, more = _same_amounts(edit, pad.data, windows)
    for mode, sides in (("SAME_UPPER", (less, more)), ("SAME_LOWER", (more, less))):
        difference = edit.Sub(amounts, edit.Concat(*sides, axis=0))
        if profiles.always(difference, np.zeros(2 * len(windows), np.int64)):
            attributes = {name: value for name, value in reader.attrs.items() if name != "pads"}
            _join(edit, pad, {**attributes, "auto_pad": mode}, SAME_PADDING)
            return True
    return False


def _same_amounts(edit: Edit, data: Tensor, windows: list[Window]) -> tuple[Tensor, Tensor]:
    """The smaller and the larger half of what `auto_pad` adds to each axis."""
    past_last_start = edit.Mod(edit.Sub(edit.Shape(data, start=2), 1), [w.stride for w in windows])
    total = edit.Sub([w.span - 1 for w in windows], past_last_start)
    less = edit.Div(total, 2)
    return less, edit.Sub(total, less)
