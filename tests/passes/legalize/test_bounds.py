"""Bounds on computed sizes, and lengths that the data decides."""

import itertools

import numpy as np
import pytest

from onnx2trt_plugins.errors import ConversionError, UsageError
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.analysis import profile_bounds
from tests.passes.graphs import normal, parse, profile, rewrite

RESIZE = """m (float[1,1,h,w] x) => (float[?,?,?,?] y) {
    s = Shape<start=2>(x) f = Cast<to=1>(s) short = ReduceMin(f) scale = Div(eight, short)
    scaled = Mul(f, scale) whole = Floor(scaled) size = Cast<to=7>(whole)
    sizes = Concat<axis=0>(ones, size) y = Resize(x, , , sizes) }"""


def bounds_of(result):
    limits = [g.producer(node.inputs[1]) for node in result.nodes if g.is_bound(node)]
    return [limit.inputs[2].values.tolist()[2:] for limit in limits]


def bounded(model, high):
    result = rewrite(model, profiles=profile(x=((1, 1, 3, 4), (1, 1, *high))))
    return result, bounds_of(result)[0]


def test_a_bound_is_the_largest_size_and_changes_no_result():
    result, bound = bounded(parse(RESIZE, eight=8.0, ones=[1, 1]), (9, 7))
    shapes = itertools.product(range(3, 10), range(4, 8))
    sizes = [result.agrees(x=normal(1, 1, *shape))[0].shape[2:] for shape in shapes]
    assert bound == np.max(sizes, axis=0).tolist() == [18, 18]


@pytest.mark.parametrize("block", [1, 50, 2**18])
def test_a_profile_that_is_tried_in_blocks_gives_the_same_bounds(monkeypatch, block):
    """The second Resize starts from what the first was found to give, and from a side alone."""
    monkeypatch.setattr(profile_bounds, "_BLOCK", block)
    text = RESIZE.replace(
        "y = Resize(x, , , sizes)",
        """r = Resize(x, , , sizes)
        t = Shape<start=2>(r) u = Cast<to=1>(t) v = Div(u, eight) c = Ceil(v) i = Cast<to=7>(c)
        j = Add(i, s) again = Concat<axis=0>(ones, j) y = Resize(r, , , again)""",
    )
    model = parse(text, eight=8.0, ones=[1, 1])
    result = rewrite(model, profiles=profile(x=((1, 1, 3, 4), (1, 1, 41, 30))))
    assert bounds_of(result) == [[82, 80], [11 + 41, 10 + 30]]


def test_a_bound_follows_a_new_profile():
    original = parse(RESIZE, eight=8.0, ones=[1, 1])
    result, bound = bounded(bounded(original, (9, 7))[0].proto, (20, 12))
    assert bound == [40, 32]
    assert result.run(x=normal(1, 1, 20, 4))[0].shape == (1, 1, 40, 8)


def test_same_padding_with_a_clip_is_bounded():
    text = """m (float[1,1,h,w] x) => (float[?,?,?,?] y) {
        s = Shape<start=2>(x) f = Cast<to=1>(s) d = Div(f, eight) c = Ceil(d) m = Mul(c, eight)
        e = Sub(m, f) k = Clip(e, zero) i = Cast<to=7>(k) p = Concat<axis=0>(zeros, i)
        y = Pad(x, p) }"""
    result, bound = bounded(parse(text, eight=8.0, zero=0.0, zeros=[0] * 6), (90, 70))
    assert bound[-2:] == [7, 7]
    result.agrees(x=normal(1, 1, 9, 17))


def test_a_bound_of_zero_follows_a_new_profile():
    text = """m (float[1,1,h,w] x) => (float[?,?,?,?] y) {
        s = Shape<start=3>(x) m = Min(s, four) e = Sub(four, m) p = Concat<axis=0>(zeros, e)
        y = Pad(x, p) }"""
    model = parse(text, four=[4], zeros=[0] * 7)
    first = rewrite(model, profiles=profile(x=((1, 1, 3, 4), (1, 1, 9, 7))), require=["DynamicPad"])
    second = rewrite(first.proto, profiles=profile(x=((1, 1, 3, 1), (1, 1, 9, 7))))
    assert second.run(x=normal(1, 1, 3, 1))[0].shape == (1, 1, 3, 4)


def test_a_bound_that_no_size_goes_below_follows_a_new_profile():
    text = """m (float[n] x) => (float[?] y) {
        r = Slice(x, zero, three) s = Shape(r) e = Sub(twenty, s) p = Concat<axis=0>(zero, e)
        y = Pad(r, p) }"""
    model = parse(text, zero=[0], three=[3], twenty=[20])
    first = rewrite(model, profiles=profile(x=((3,), (9,))))
    second = rewrite(first.proto, profiles=profile(x=((1,), (9,))))
    assert second.run(x=normal(1))[0].shape == (20,)


SPEECH = """m (float[n] x) => (float[1,1,?] y) {
    d = Ceil(x) total = ReduceSum<keepdims=0>(d) length = Cast<to=7>(total)
    [frames] steps = Range(zero, length, one) f = Cast<to=1>(steps) wave = Unsqueeze(f, axes)
    wide = ConvTranspose<strides=[2], pads=[1,0]>(wave, w) y = Conv<pads=[1,2]>(wide, w) }"""


def speech():
    return parse(SPEECH, zero=0, one=1, axes=[0, 1], w=normal(1, 1, 3))


@pytest.mark.parametrize("name", ["", "frames"])
def test_a_length_from_data_takes_the_users_bound(name):
    result = rewrite(speech(), max_lengths={name: 12}, backend="tensorrt-rtx")
    assert result.ops["TrimRows"] == 1 and not result.ops["Range"]
    assert len(result.only("Conv").attrs["pads"]) == 4
    result.agrees(1e-5, x=np.float32([1.5, 3]))
    result.agrees(1e-5, x=np.float32([6, 6]))


def test_a_length_without_a_bound_names_the_option():
    with pytest.raises(ConversionError, match=r"'frames'.*--max-length"):
        rewrite(speech(), backend="tensorrt-rtx")
    with pytest.raises(UsageError, match="did you mean 'frames'"):
        rewrite(speech(), max_lengths={"frame": 5})
