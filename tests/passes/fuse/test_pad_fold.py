import itertools

import numpy as np
import pytest
from onnx import numpy_helper

from onnx2trt_plugins.model.cpu_session import RunError
from onnx2trt_plugins.passes.fuse import pad_fold
from tests.passes.evidence import property_of
from tests.passes.graphs import normal, parse, profile, rewrite

IMAGE = "m (float[n,2,h,w] x) => (float[?,?,?,?] y)"
SIZES = profile(x=((1, 2, 8, 8), (2, 2, 40, 40)))
BORDER = [0, 0, 1, 1, 0, 0, 1, 1]
MASK = "mirrored = Neg(x) positive = Greater(x, mirrored) r = Cast<to=1>(positive)"


def pads(result):
    return result.ops["Pad"] + result.ops["DynamicPad"]


def same(source, target, sides="less{0}, none, more{0}"):
    """TensorFlow's "same" as timm computes it, for the constants `stride` and `span`."""
    return f"""s{{0}} = Shape<start=2>({source}) f{{0}} = Cast<to=1>(s{{0}})
        g{{0}} = Cast<to=1>(stride) q{{0}} = Div(f{{0}}, g{{0}}) c{{0}} = Ceil(q{{0}})
        i{{0}} = Cast<to=7>(c{{0}}) j{{0}} = Sub(i{{0}}, one) k{{0}} = Mul(j{{0}}, stride)
        l{{0}} = Add(k{{0}}, span) m{{0}} = Sub(l{{0}}, s{{0}}) total{{0}} = Max(m{{0}}, none)
        less{{0}} = Div(total{{0}}, two) more{{0}} = Sub(total{{0}}, less{{0}})
        p{{0}} = Concat<axis=0>(none, {sides}) {target} = Pad({source}, p{{0}}, v)
        """.format(target)


def same_model(text, stride=(2, 2), span=(3, 3), v=0.0, kernel=None):
    constants = {"one": 1, "two": 2, "none": [0, 0], "filters": normal(2, 2, *(kernel or span))}
    return parse(f"{IMAGE} {{ {text} }}", stride=stride, span=span, v=v, **constants)


def agrees_throughout(result):
    for height, width in itertools.product((8, 9, 10, 11), (13, 14, 15, 40)):
        result.agrees(1e-5, x=normal(1, 2, height, width))


@pytest.mark.parametrize("sides", ["less{0}, none, more{0}", "more{0}, none, less{0}"])
@pytest.mark.parametrize("reader", ["Conv", "MaxPool"])
@pytest.mark.parametrize(("stride", "span"), [([2, 2], [3, 5]), ([3, 1], [4, 2]), ([4, 2], [4, 2])])
@property_of(pad_fold.SAME_PADDING)
def test_same_amounts_become_auto_pad(sides, reader, stride, span):
    node = f"{reader}<strides={stride}, kernel_shape={span}>"
    node += "({}, filters)" if reader == "Conv" else "({})"
    text = f"{MASK} {same('r', 't', sides)} z = {node.format('t')}"
    text += f" {same('z', 'u', sides)} y = {node.format('u')}"
    model = same_model(text, stride, span, 0.0 if reader == "Conv" else -np.inf)
    result = rewrite(model, profiles=SIZES)
    assert pads(result) == 0
    agrees_throughout(result)
    with pytest.raises(RunError, match="outside"):
        result.run(x=normal(1, 2, 41, 9))


@pytest.mark.parametrize(
    ("node", "constants"),
    [
        ("Conv<strides=[2,2], dilations=[2,2]>(t, filters)", {"span": (5, 5), "kernel": (3, 3)}),
        ("Conv<strides=[2,2], pads=[1,0,0,0]>(t, filters)", {}),
        ("Conv<strides=[3,3]>(t, filters)", {"stride": (3, 3), "span": (2, 2)}),
        ("Conv<strides=[2,2]>(t, filters)", {"span": (5, 5), "kernel": (3, 3)}),
        ("Conv<strides=[2,2]>(t, filters)", {"v": 1.0}),
        ("MaxPool<strides=[2,2], kernel_shape=[3,3]>(t)", {}),
        ("AveragePool<strides=[2,2], kernel_shape=[3,3]>(t)", {}),
    ],
)
def test_what_auto_pad_would_change_stays_a_plugin(node, constants):
    result = rewrite(same_model(f"{same('x', 't')} y = {node}", **constants), profiles=SIZES)
    assert result.ops["DynamicPad"] == 1
    agrees_throughout(result)


@pytest.mark.parametrize("options", [{}, {"profiles": SIZES, "require": ["DynamicPad"]}])
def test_it_needs_a_profile_and_yields_to_require(options):
    model = same_model(f"{same('x', 't')} y = Conv<strides=[2,2]>(t, filters)")
    result = rewrite(model, **options)
    assert result.ops["DynamicPad"] == 1
    result.agrees(1e-5, x=normal(1, 2, 51, 9))


def to_a_multiple(after):
    text = """s = Shape<start=2>(x) less = Neg(s) more = Mod(less, multiple)
        p = Concat<axis=0>(none, more) t = Pad(x, p)"""
    return parse(
        f"{IMAGE} {{ {text} y = {after} }}", none=[0] * 6, multiple=4, k=normal(2, 2, 4, 4)
    )


@pytest.mark.parametrize(
    ("size", "after"),
    [
        ((8, 12), "Tanh(t)"),
        ((9, 14), "Conv<strides=[4,4]>(t, k)"),
        ((9, 14), "Conv<dilations=[2,2]>(t, k)"),
    ],
)
@property_of(pad_fold.FIXED_AMOUNTS)
def test_amounts_that_the_profile_fixes(size, after):
    result = rewrite(to_a_multiple(after), profiles=profile(x=((1, 2, *size), (3, 2, *size))))
    assert pads(result) == 0
    for batch in (1, 2, 3):
        result.agrees(1e-5, x=normal(batch, 2, *size))
    with pytest.raises(RunError, match="outside"):
        result.run(x=normal(1, 2, 11, 11))


IDLE = """size = Shape<start=2>(x) short = Sub(least, size) lack = Max(short, none)
    amounts = Concat<axis=0>(none, none, none, lack) r = Pad(x, amounts)"""


def with_an_idle_pad(text):
    model = same_model(f"{IDLE} {text}")
    model.graph.initializer.append(numpy_helper.from_array(np.array(8), "least"))
    return model


def test_a_pad_that_adds_nothing_within_the_profile_is_no_plugin_and_serves_other_shapes():
    result = rewrite(with_an_idle_pad("y = Tanh(r)"), profiles=SIZES)
    assert (result.ops["Pad"], result.ops["DynamicPad"]) == (1, 0)
    agrees_throughout(result)
    wider = rewrite(result.proto, profiles=profile(x=((1, 2, 2, 2), (2, 2, 40, 40))))
    assert wider.ops["DynamicPad"] == 1
    assert wider.run(x=normal(1, 2, 3, 9))[0].shape == (1, 2, 8, 9)


def test_it_goes_from_a_file_that_is_confined_to_the_profile_anyway():
    text = f"{same('r', 't')} y = Conv<strides=[2,2]>(t, filters)"
    result = rewrite(with_an_idle_pad(text), profiles=SIZES)
    assert pads(result) == 0
    agrees_throughout(result)
    with pytest.raises(RunError, match="outside"):
        result.run(x=normal(1, 2, 7, 9))


def test_sizes_between_the_samples_count():
    result = rewrite(to_a_multiple("Tanh(t)"), profiles=SIZES)
    assert result.ops["DynamicPad"] == 1
    agrees_throughout(result)


def pooled(before, pool, v=0.0, p=BORDER):
    text = f"{IMAGE} {{ {before} t = Pad(r, p, v) y = {pool}, kernel_shape=[3,3]>(t) }}"
    return rewrite(parse(text, p=p, v=v))


@pytest.mark.parametrize(
    "case",
    [
        (MASK, "MaxPool<strides=[2,2]"),
        (MASK, "MaxPool<pads=[1,0,0,1]"),
        (MASK, "MaxPool<strides=[2,3]", -np.inf, [0, 0, 0, 2, 0, 0, 1, 2]),
        ("r = Neg(x)", "AveragePool<strides=[2,2]"),
        ("r = Neg(x)", "AveragePool<pads=[1,0,1,0], count_include_pad=1"),
    ],
)
@property_of(pad_fold.POOL_PADDING)
def test_a_pool_pads_itself(case):
    result = pooled(*case)
    assert pads(result) == 0
    agrees_throughout(result)


@pytest.mark.parametrize(
    "case",
    [
        ("r = Neg(x)", "MaxPool<strides=[2,2]"),
        ("i = Cast<to=6>(x) r = Cast<to=1>(i)", "MaxPool<strides=[2,2]"),
        (MASK, "MaxPool<strides=[2,2]", 0.5),
        (MASK, "MaxPool<pads=[2,0,0,0]"),
        (MASK, "MaxPool<strides=[2,2], ceil_mode=1"),
        (MASK, "MaxPool<dilations=[2,2]"),
        ("r = Neg(x)", "AveragePool<pads=[1,1,1,1]"),
    ],
)
def test_what_a_pool_would_change_stays_a_plugin(case):
    result = pooled(*case)
    assert result.ops["DynamicPad"] == 1
    agrees_throughout(result)


def test_integers_that_wrap_to_negative_numbers_keep_their_fill():
    text = """m (uint16[1,1,4,4] x) => (int8[?,?,?,?] y) {
        r = Cast<to=3>(x) t = Pad(r, p) y = MaxPool<kernel_shape=[3,3]>(t) }"""
    (y,) = rewrite(parse(text, p=BORDER)).agrees(x=np.full((1, 1, 4, 4), 200, np.uint16))
    assert (y.min(), y.max()) == (-56, 0)


@pytest.mark.parametrize("special", [np.nan, -np.inf])
@pytest.mark.parametrize(("before", "fill"), [("r = Relu(x)", 0.0), ("r = Identity(x)", -np.inf)])
def test_a_max_pool_keeps_its_results_on_nan_and_infinity(before, fill, special):
    x = normal(2, 2, 9, 40)
    x[normal(*x.shape, seed=1) < 0.5] = special
    pooled(before, "MaxPool<strides=[2,2]", fill).agrees(x=x)
    text = f"{before} {same('r', 't')} y = MaxPool<strides=[2,2], kernel_shape=[3,3]>(t)"
    rewrite(same_model(text, v=fill), profiles=SIZES).agrees(x=x)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
@property_of(pad_fold.ONE_PAD)
def test_pads_on_different_axes_merge(mode):
    text = f"""{{ s = Shape<start=3>(x) odd = Mod(s, two) p = Concat<axis=0>(two, odd)
        t = Pad<mode="{mode}">(x, p, v, last) y = Pad<mode="{mode}">(t, q, v) }}"""
    result = rewrite(parse(IMAGE + text, two=[2], last=[-1], q=[0, 0, -1, 0, 0, 0, 3, 0], v=1.5))
    assert pads(result) == 1
    agrees_throughout(result)


@pytest.mark.parametrize(("second", "fill"), [([0, 0, -1, 0] * 2, 1.0), ([0, 1, 0, 0] * 2, 2.0)])
def test_the_same_axis_or_another_fill_keeps_two(second, fill):
    text = "{ t = Pad(x, p, v) y = Pad(t, q, u) }"
    result = rewrite(parse(IMAGE + text, p=BORDER, v=1.0, q=second, u=fill))
    assert pads(result) == 2
    agrees_throughout(result)
