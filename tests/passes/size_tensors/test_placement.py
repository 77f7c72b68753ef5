import numpy as np
import pytest

from onnx2trt_plugins.errors import ConversionError
from onnx2trt_plugins.model.cpu_session import Session
from tests.passes.graphs import normal, parse, rewrite

CONSTANTS = {
    "zero": 0.0,
    "nought": 0,
    "first": [0],
    "second": [1],
    "third": [3],
    "last": [-1],
    "ten": [10],
    "pair": 2,
    "half_way": 0.5,
    "unit": [[1.0]],
    "column": [-1, 1],
    "w": normal(4, 4),
}
ROWS = """score = Gather<axis=1>(x, nought) mask = Greater(score, zero) i = NonZero(mask)
    j = Squeeze(i, first) r = Gather(x, j)"""


def model(body, rank):
    dims = ",".join("?" * rank)
    return parse(f"m (float[n,4] x) => (float[{dims}] y) {{ {ROWS} {body} }}", **CONSTANTS)


def inputs():
    """Some rows, every row and no row."""
    x = normal(9, 4)
    return x, np.abs(x), -np.abs(x)


PADDABLE = {
    "layers": ("a = Gemm(r, w) b = Relu(a) y = Softmax<axis=1>(b)", 2),
    "transposed": ("a = Transpose(r) y = MatMul(w, a)", 2),
    "flattened": ("y = Reshape(r, last)", 1),
    "first rows": ("y = Slice(r, first, third)", 2),
    "divided by their number": ("s = Size(r) k = Cast<to=1>(s) y = Div(r, k)", 2),
    "joined across images and parted": (
        "a = Transpose(r) s = Shape(a) b = Reshape(a, column) c = Exp(b)"
        " d = Reshape<allowzero=1>(c, s) y = Transpose(d)",
        2,
    ),
    "largest": ("a = ReduceMax(r) y = Sub(r, a)", 2),
    "joined": ("a = Neg(r) y = Concat<axis=0>(r, w, a)", 2),
    "filtered again": (
        "a = Greater(r, zero) b = NonZero(a) c = Transpose(b) d = Reshape(r, last)"
        " e = Greater(d, zero) f = NonZero(e) h = Squeeze(f, first) y = Gather(d, h)",
        1,
    ),
    "numbered": (
        "s = Shape(r) k = Gather(s, nought) o = Squeeze(second) a = Range(nought, k, o)"
        " y = Cast<to=1>(a)",
        1,
    ),
    "scattered": ("a = Transpose(i) b = Neg(r) y = ScatterND(x, a, b)", 2),
    "filled up": (
        "s = Shape<end=1>(r) e = Sub(ten, s) p = Concat<axis=0>(first, first, e, first)"
        " v = Exp(zero) y = Pad(r, p, v)",
        2,
    ),
}
PADDABLE |= {
    "normalized": ("y = Softmax<axis=0>(r)", 2),
    "summed up": ("y = CumSum<reverse=1>(r, nought)", 2),
    "centred": ("a = ReduceMean(r, first) b = ReduceL2(r) c = Sub(r, a) y = Mul(c, b)", 2),
    "without the first": ("y = Slice(r, second, ten)", 2),
    "best few": ("s = Shape<end=1>(r) k = Min(s, third) y, z = TopK<axis=0>(r, k)", 2),
    "sorted": ("a = Gather(score, j) k = Shape(a) y, z = TopK<largest=0>(a, k)", 1),
    "numbered by image": (
        "s = Shape<end=1>(r) v = Concat<axis=0>(second, s) h = OneHot(first, pair, v)"
        " t = Reshape(h, last) c = Tile(unit, t) y = Concat<axis=1>(c, r)",
        2,
    ),
    "as many others": ("s = Shape<end=1>(r) y = Slice(x, first, s)", 2),
    "before all": ("y = Concat<axis=0>(r, x)", 2),
    "changed in place": (
        "a = Gather<axis=1>(r, nought) m = Greater(a, half_way) k = NonZero(m) t = Transpose(k)"
        " u = GatherND(r, t) v = Neg(u) y = ScatterND(r, t, v)",
        2,
    ),
    "framed": ("p = Concat<axis=0>(third, first, second, first) y = Pad(r, p)", 2),
}
LACKING = "s = Shape<end=1>(r) e = Sub(ten, s)"
FIXED = {
    "multiplied": ("a = Transpose(r) y = MatMul(a, r)", 2),
    "sum by count": ("s = Size(r) k = Cast<to=1>(s) a = ReduceSum(r) y = Add(a, k)", 2),
    "winner": ("a = Concat<axis=0>(r, w) b = ArgMax(a) y = Cast<to=1>(b)", 2),
    "first of more": ("a = Concat<axis=0>(r, w) y = Slice(a, first, third)", 2),
    "filled in front": (LACKING + " p = Concat<axis=0>(e, first, first, first) y = Pad(r, p)", 2),
    "filled by joining": (
        LACKING + " d = Shape<start=1>(r) p = Concat<axis=0>(e, d) f = ConstantOfShape(p)"
        " y = Concat<axis=0>(r, f)",
        2,
    ),
    "cut and filled": (
        "a = Slice(r, first, third) s = Shape<end=1>(a) e = Sub(third, s) m = Max(e, first)"
        " p = Concat<axis=0>(first, first, m, first) y = Pad(a, p)",
        2,
    ),
    "put back": ("a = Gather(score, j) b = Exp(a) y = ScatterElements(score, j, b)", 1),
    **{name: PADDABLE[name] for name in ("scattered", "filled up")},
}
PADDABLE |= FIXED


@pytest.mark.parametrize("name", PADDABLE)
def test_static_outputs_hold_the_rows_then_zeros(name):
    original = model(*PADDABLE[name])
    result = rewrite(original, static_outputs=True)
    assert result.size_tensors == 0
    shapes = set()
    for x in inputs():
        (want,), (got, *count) = Session(original).run({"x": x}), result.run(x=x)
        used = tuple(map(slice, want.shape))
        np.testing.assert_allclose(got[used], want, 1e-5, 1e-6)
        shapes.add(got.shape)
        if name not in FIXED:
            assert count[0].tolist() == [want.shape[name == "transposed"]]
        got[used] = 0
        assert not got.any()
    assert len(shapes) == 1


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(r, last, ten)",
        "s = Shape<end=1>(r) e = Sub(ten, s) y = Slice(r, first, e)",
        "a = Transpose(r) y = MatMul(r, a)",
        "a = Concat<axis=1>(r, r) b = Transpose(a) y = Reshape(b, column)",
        "a = Transpose(r) b = Reshape(a, last) y = Unsqueeze(b, second)",
    ],
)
def test_static_outputs_are_refused_where_rows_mix(body):
    with pytest.raises(ConversionError, match="drop --static-outputs"):
        rewrite(model(body, 2), static_outputs=True)


def test_a_size_that_is_an_output_stays_true():
    text = f"m (float[n,4] x) => (int64[2] y) {{ {ROWS} y = Shape(r) }}"
    result = rewrite(parse(text, **CONSTANTS), static_outputs=True)
    assert result.size_tensors == 0
    for x in inputs():
        result.agrees(x=x)


def loop(body):
    text = f"""m (float[b,n,4] batch) => (float[?,?,?] out) {{
        dims = Shape(batch) trips = Gather(dims, nought) go = Equal(nought, nought)
        out = Loop(trips, go) <body = body (int64 t, bool c) => (bool d, float[?,?] y) {{
            d = Identity(c) x = Gather(batch, t) {ROWS} {body} }}> }}"""
    return parse(text, **CONSTANTS)


def test_a_loop_gets_no_size_tensor():
    result = rewrite(loop(PADDABLE["filled up"][0]))
    assert result.only("OrderedNonZero").attrs["padded"] and result.size_tensors == 0
    result.agrees(batch=np.stack(inputs()))


def test_a_loop_filters_its_carried_state():
    text = f"""m (float[n,4] start) => (float[n,4] out) {{
        trips = Squeeze(third) go = Equal(nought, nought)
        out = Loop(trips, go, start) <body = body (int64 t, bool c, float[?,?] x) => (bool d, y) {{
            {ROWS} found = Size(j) d = Greater(found, nought)
            a = Transpose(i) b = MatMul(r, w) y = ScatterND(x, a, b) }}> }}"""
    result = rewrite(parse(text, **CONSTANTS))
    assert result.only("OrderedNonZero").attrs["padded"]
    for x in inputs():
        result.agrees(1e-5, start=x)


def test_a_loop_whose_state_grows_is_refused():
    text = f"""m (float[n,4] start) => (float[?,4] out) {{
        trips = Squeeze(third) go = Equal(nought, nought)
        out = Loop(trips, go, start) <body = body (int64 t, bool c, float[?,4] x) => (bool d, y) {{
            d = Identity(c) {ROWS} y = Concat<axis=0>(x, r) }}> }}"""
    with pytest.raises(ConversionError, match="inside a Loop"):
        rewrite(parse(text, **CONSTANTS))


def test_a_guard_inside_a_loop_gets_no_size_tensor():
    guard = """found = Size(j) some = Greater(found, nought) y = If(some) <
        then_branch = a () => (p) { p = ReduceMin(r, first) },
        else_branch = e () => (q) { q = Slice(w, first, second) }>"""
    result = rewrite(loop(guard))
    assert result.size_tensors == 0
    result.agrees(batch=np.stack(inputs()))


def test_a_loop_that_needs_one_is_refused():
    with pytest.raises(ConversionError, match=r"Relu node 'y'.* inside a Loop"):
        rewrite(loop("y = Relu(r)"))


def test_a_filter_and_its_nms_share_one():
    body = """a = Unsqueeze(r, first) b = Gather(score, j) c = Unsqueeze(b, first)
        d = Unsqueeze(c, first) k = NonMaxSuppression(a, d, ten, half)
        e = Gather<axis=1>(k, two) y = Gather(r, e)"""
    original = parse(
        f"m (float[n,4] x) => (float[?,4] y) {{ {ROWS} {body} }}", half=[0.1], two=2, **CONSTANTS
    )
    result = rewrite(original)
    assert result.size_tensors == result.ops["TrimRows"] == 1
    for x in inputs():
        result.agrees(x=x)


def test_an_output_that_only_counts_boxes_needs_no_size_tensor():
    text = """m (float[1,n,4] boxes, float[1,1,n] scores) => (int64[1] y) {
        kept = NonMaxSuppression(boxes, scores, ten, half_way, zero) y = Shape<end=1>(kept) }"""
    result = rewrite(parse(text, **CONSTANTS))
    assert [node.attrs["padded"] for node in result.nodes if node.domain] == [1]
    for scores in (normal(1, 1, 9), -np.abs(normal(1, 1, 9))):
        feeds = {"boxes": normal(1, 9, 4), "scores": scores}
        assert Session(result.proto).run(feeds) == Session(result.original).run(feeds)
