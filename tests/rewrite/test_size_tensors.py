import numpy as np
import pytest

from onnx2trt_plugins.errors import ConversionError
from onnx2trt_plugins.model.runtime import Session
from tests.rewrite.graphs import normal, parse, rewrite

CONSTANTS = {
    "zero": 0.0,
    "nought": 0,
    "first": [0],
    "second": [1],
    "third": [3],
    "last": [-1],
    "ten": [10],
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
        if name not in ("scattered", "filled up"):
            assert count[0].tolist() == [want.shape[name == "transposed"]]
        got[used] = 0
        assert not got.any()
    assert len(shapes) == 1


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=0>(r)",
        "y = ReduceMean(r, first)",
        "y = Slice(r, second, ten)",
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


def test_a_loop_that_needs_one_is_refused():
    with pytest.raises(ConversionError, match=r"Softmax node .* inside a Loop"):
        rewrite(loop("y = Softmax<axis=0>(r)"))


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
