"""Reads the four coordinates of a box as deltas applied to anchors, then a clip."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model.analysis.inference import Source
from onnx2trt_plugins.model.evaluate import Array
from onnx2trt_plugins.passes.fuse.detection.attributes import Coding
from onnx2trt_plugins.passes.fuse.detection.trace.algebra import Algebra, Atom, Poly


@dataclass(frozen=True)
class Delta:
    """`scale * element + mean`."""

    ids: Array
    scale: float = 1.0
    mean: float = 0.0


@dataclass(frozen=True)
class AxisDecode:
    """How the near and the far side of a box come about, along x or y."""

    coding: str
    deltas: tuple[Delta, Delta]
    center: Poly
    """The anchor's."""
    size: Poly
    clamp: tuple[float, ...] = ()
    far_shift: float = 0.0


@dataclass(frozen=True)
class Decode:
    box: list[Poly]
    """x1, y1, x2, y2, as they come out."""
    axes: tuple[AxisDecode, AxisDecode]
    """x, then y."""
    limits: tuple[Poly, Poly] | None
    """What x and y are clipped to."""
    clip: str
    limit_first: bool

    @property
    def deltas(self) -> list[Delta]:
        x, y = self.axes
        return [x.deltas[0], y.deltas[0], x.deltas[1], y.deltas[1]]

    @property
    def unclipped(self) -> list[Poly]:
        return [_unclip(corner)[0] for corner in self.box]

    @property
    def delta_ids(self) -> Array:
        return np.stack([delta.ids for delta in self.deltas], axis=1)

    def attributes(self) -> Coding:
        scales = np.array([delta.scale for delta in self.deltas])
        means = tuple(_single(delta.mean) for delta in self.deltas)
        # A factor that no float32 holds came from a division.
        divided = np.abs(scales.astype(np.float32) / scales - 1) > 1e-12
        weights = tuple(map(_single, np.where(divided, 1 / scales, 1)))
        stds = tuple(map(_single, np.where(divided, 1, scales)))
        return Coding(
            coding=self.axes[0].coding,
            weights=() if set(weights) == {1} else weights,
            stds=() if set(stds) == {1} else stds,
            means=means if any(means) else (),
            size_clamp=self.axes[0].clamp,
            corner_minus_one=bool(self.axes[0].far_shift),
            clip=self.clip,
            clip_limit_first=self.limit_first,
        )


def read_decode(algebra: Algebra, box: Array) -> Decode:
    """`box` holds the ids of `[rows, 4]` corners."""
    corners = [algebra(np.ascontiguousarray(column)) for column in box.T]
    inner, limits, clips = zip(*map(_unclip, corners), strict=True)
    if len(set(clips)) != 1:
        raise Declined("the four coordinates of a box are not clipped alike")
    if clips[0] != "none" and not all(limits[i].equals(limits[i + 2]) for i in (0, 1)):
        raise Declined("the two corners of a box are clipped to different limits")
    x, y = (_read_axis(algebra, inner[i], inner[i + 2]) for i in (0, 1))
    if (x.coding, x.clamp, x.far_shift) != (y.coding, y.clamp, y.far_shift):
        raise Declined("widths and heights are not decoded or clamped alike")
    limit_first = clips[0] == "image" and _limit_comes_first(corners)
    return Decode(
        corners, (x, y), None if clips[0] == "none" else limits[:2], clips[0], limit_first
    )


def _limit_comes_first(corners: list[Poly]) -> bool:
    """The order of a clip's two steps shows only where data gives a limit below 0."""
    orders = {
        atom.high_first
        for corner in corners
        for atom in corner.atoms
        if atom.high and any(part.source == Source.DATA for part in atom.high.atoms)
    }
    if len(orders) > 1:
        raise Declined("the four coordinates of a box are not clipped alike")
    return orders == {True}


def _single(number: float) -> float:
    return float(np.float32(number))


def _unclip(corner: Poly) -> tuple[Poly, Poly, str]:
    """The coordinate before its clip, the upper limit, and the kind of clip."""
    for atom in corner.atoms:
        scale, rest = corner.factor(atom)
        if atom.kind != "clamp" or atom.source < Source.DATA or rest.terms or not scale.terms:
            continue
        assert atom.argument is not None
        if atom.low is None or atom.high is None or atom.low.terms:
            raise Declined("a coordinate is clamped, but not to the range from 0 to a limit")
        limit = atom.high * scale
        if any(np.any(np.less(number, 0)) for number in scale.terms.values()):
            break
        kind = "unit" if atom.high.number == 1 and scale.number != 1 else "image"
        return atom.argument * scale, limit, kind
    return corner, Poly({}), "none"


def _read_axis(algebra: Algebra, near: Poly, far: Poly) -> AxisDecode:
    if (corners := _corners(near, far)) is not None:
        return corners
    if any(atom.kind == "exp" and not far.factor(atom)[1].terms for atom in far.atoms):
        raise Declined("the boxes come out as centre and size, and the ops give corners")
    extent = far - near
    for atom in extent.atoms:
        size, rest = extent.factor(atom)
        if atom.kind == "exp" and rest.number is not None:
            return _center_size(algebra, near + size * atom * 0.5, size, atom, rest.number)
    if any(atom.kind == "exp" for atom in extent.atoms):
        raise Declined("a box's size is not the exponential of a delta times its anchor's size")
    return _distances(near, far)


def _corners(near: Poly, far: Poly) -> AxisDecode | None:
    """Boxes that are given as they are, or scaled."""
    first, second = near.affine(), far.affine()
    if not first or not second or first[1] is second[1] or first[0] * second[0] <= 0:
        return None
    if "exp" in (first[1].kind, second[1].kind):
        return None
    low, high = (Delta(atom.ids, scale, mean) for scale, atom, mean in (first, second))
    return AxisDecode("none", (low, high), Poly({}), Poly({}))


def _center_size(
    algebra: Algebra, middle: Poly, size: Poly, growth: Atom, shift: float
) -> AxisDecode:
    if abs(shift) > 1e-9 and abs(shift + 1) > 1e-9:
        raise Declined(f"the far corner is moved by {shift:g}")
    if growth in middle.atoms:
        raise Declined("a box does not reach equally far to both sides of its centre")
    assert growth.argument is not None
    scaling, clamp = _log_scale(growth.argument)
    owner = algebra.trace.only_block(scaling.ids[:1])
    # With anchors of one size, an input that holds their centres would fit as well as a delta.
    atoms = sorted(middle.atoms, key=lambda a: algebra.trace.only_block(a.ids[:1]) is not owner)
    for atom in atoms:
        factor, center = middle.factor(atom)
        if atom.source == Source.DATA and (scale := factor.ratio(size)):
            mean = _mean(algebra, atom, scale)
            deltas = (Delta(atom.ids, scale, mean), scaling)
            return AxisDecode(
                "center_size", deltas, center - size * mean, size, clamp, round(shift)
            )
    raise Declined("a box's centre does not move by a delta times its anchor's size")


def _log_scale(argument: Poly) -> tuple[Delta, tuple[float, ...]]:
    outer = argument.affine()
    if outer is None:
        raise Declined("what is exponentiated is not one delta, scaled alike in every row")
    scale, atom, mean = outer
    if atom.kind != "clamp":
        return Delta(atom.ids, scale, mean), ()
    assert atom.argument is not None
    inner = atom.argument.affine()
    low = -math.inf if atom.low is None else atom.low.number
    high = math.inf if atom.high is None else atom.high.number
    if inner is None or low is None or high is None or low > high:
        raise Declined("a delta's clamp is not a pair of constants")
    low, high = sorted(_single(scale * bound + mean) for bound in (low, high))
    delta = Delta(inner[1].ids, scale * inner[0], scale * inner[2] + mean)
    return delta, (high,) if low == -math.inf else (low, high)


def _mean(algebra: Algebra, delta: Atom, scale: float) -> float:
    """A mean cannot be told from a shift of the anchor, except by the graph having added it."""
    for _, poly in algebra.computed():
        found = poly.affine() if len(poly.terms) == 2 else None
        if found and found[1] is delta and math.isclose(found[0], scale):
            return found[2]
    return 0.0


def _distances(near: Poly, far: Poly) -> AxisDecode:
    atoms = [[atom for atom in side.atoms if atom.source == Source.DATA] for side in (near, far)]
    if [len(found) for found in atoms] == [1, 1] and atoms[0] != atoms[1]:
        (back, center), (ahead, same) = near.factor(atoms[0][0]), far.factor(atoms[1][0])
        if center.equals(same) and ahead.equals(back * -1.0):
            deltas = (Delta(atoms[0][0].ids), Delta(atoms[1][0].ids))
            return AxisDecode("distances", deltas, center, ahead)
    raise Declined("the boxes are not decoded from deltas and anchors in a known way")
