import numpy as np
import pytest

from onnx2trt_plugins.errors import ConversionError
from tests.rewrite.graphs import normal, parse, profile, rewrite

SQUEEZE = """m (float[n,c,w] x) => (float[?,?] y) {
    r = Relu(x) s = Shape<start=1, end=2>(r) single = Equal(s, one)
    t = If(single) <then_branch = a () => (p) { p = Squeeze(r, one) },
                    else_branch = b () => (q) { q = Identity(r) }>
    y = Flatten(t) }"""

GUARD = """m (float[n] x) => (float[?] y) {
    mask = Greater(x, zero) i = NonZero(mask) j = Squeeze(i, first) kept = Gather(x, j)
    k = Size(kept) none = Equal(k, nought)
    y = If(none) <then_branch = a () => (p) { p = Identity(fallback) },
                  else_branch = b () => (q) { top = ReduceMax(kept) q = Sub(kept, top) }> }"""


@pytest.mark.parametrize("channels", [(1, 1), (2, 9)])
def test_a_branch_that_the_profile_decides_is_folded(channels):
    low, high = ((2, c, 5) for c in channels)
    result = rewrite(parse(SQUEEZE, one=[1]), profiles=profile(x=(low, high)))
    assert not result.ops["If"]
    result.agrees(x=normal(*low))
    result.agrees(x=normal(*high))


def test_branches_of_two_ranks_are_refused():
    with pytest.raises(ConversionError, match="rank 2 and 3"):
        rewrite(parse(SQUEEZE, one=[1]), profiles=profile(x=((1, 1, 5), (1, 2, 5))))


@pytest.mark.parametrize("size", ["s = Shape(x)", "d = Shape(x) s = Mod(d, four)"])
def test_a_condition_met_only_inside_the_range_stays(size):
    text = f"""m (float[n] x) => (float[?] y) {{ {size} hit = Equal(s, three)
        y = If(hit) <then_branch = a () => (p) {{ p = Neg(x) }},
                     else_branch = b () => (q) {{ q = Abs(x) }}> }}"""
    result = rewrite(parse(text, three=[3], four=[4]), profiles=profile(x=((2,), (6,))))
    assert result.ops["If"] == 1
    result.agrees(x=normal(3))


@pytest.mark.parametrize(("fallback", "ifs"), [([], 0), ([7.0], 1)])
def test_a_guard_goes_only_if_it_changes_nothing(fallback, ifs):
    result = rewrite(parse(GUARD, zero=0.0, nought=0, first=[0], fallback=np.float32(fallback)))
    assert result.ops["If"] == ifs
    result.agrees(x=normal(9))
    result.agrees(x=-np.ones(4, np.float32))


def test_size_tensors_are_lifted_out_of_branches():
    text = """m (float[n] x, bool c) => (int64[1,?] y) {
        y = If(c) <then_branch = a () => (p) { m = Greater(x, zero) p = NonZero(m) },
                   else_branch = b () => (p) { m = Less(x, zero) i = NonZero(m) p = Neg(i) }> }"""
    result = rewrite(parse(text, zero=0.0))
    assert [node.op_type for node in result.proto.graph.node].count("OrderedNonZero") == 2
    for c in (True, False):
        result.agrees(x=normal(8), c=np.array(c))


UNROLLED = """m (float[n,1,h,w] x) => (int64[3,?] a, int64[3,?] b) {
    r = Relu(x) p = Gather(r, first) a = NonZero(p) q = Gather(r, second) b = NonZero(q) }"""


def test_a_batch_beyond_the_unrolled_one_is_refused():
    model = parse(UNROLLED, first=0, second=1)
    assert rewrite(model, profiles=profile(x=((2, 1, 4, 4), (2, 1, 8, 8)))).size_tensors == 2
    with pytest.raises(ConversionError, match=r"unrolled for 2 image.*allows 3"):
        rewrite(model, profiles=profile(x=((2, 1, 4, 4), (3, 1, 8, 8))))
