import pytest

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.passes.fuse.attention.projections import LINEAR_ON_ROWS
from tests.passes.evidence import property_of
from tests.passes.graphs import normal, parse, rewrite

LINEARS = {
    "MatMul": "a = MatMul(q, A) o = Add(a, a0) b = MatMul(q, B) s = Add(b0, b)",
    "Gemm": "r = Reshape(q, rows) o = Gemm(r, A, a0) s = Gemm(r, B, b0)",
    "transposed": "r = Reshape(q, rows) o = Gemm(r, A, a0) s = Gemm<transB=1>(r, BT, b0)",
}


def layer(linears, **options):
    text = f"""g (float[n,3,4,6] x, float[n,5,7] q) => (float[?,?,?] y) {{
        {linears} at = Reshape(o, points) logits = Reshape(s, shares) weights = Softmax(logits)
        twice = Mul(at, two) grid = Sub(twice, one) samples = GridSample(x, grid)
        product = Mul(samples, weights) y = ReduceSum<keepdims=0>(product, last) }}"""
    weights = {"A": normal(7, 8) / 9, "a0": normal(8) / 9, "B": normal(7, 4), "b0": normal(4)}
    shapes = {"rows": [-1, 7], "points": [-1, 5, 4, 2], "shares": [-1, 1, 5, 4]}
    others = {"BT": normal(4, 7), "column": normal(7, 1), "two": 2.0, "one": 1.0, "last": [-1]}
    result = rewrite(parse(text, **weights, **shapes, **others), **options)
    assert result.ops["DeformableAttention"] == 1
    for batch in (1, 3):
        result.agrees(1e-5, x=normal(batch, 3, 4, 6), q=normal(batch, 5, 7))
    return result


def inputs_of_products(result):
    return {node.inputs[0].name for node in result.nodes if g.is_standard(node, "Gemm", "MatMul")}


@pytest.mark.parametrize("form", LINEARS)
@property_of(LINEAR_ON_ROWS)
def test_offsets_and_weights_read_different_views_of_the_queries(form):
    assert len(inputs_of_products(layer(LINEARS[form]))) == 2


def test_a_scaled_gemm_stays():
    scaled = LINEARS["Gemm"].replace("s = Gemm", "s = Gemm<alpha=2.0>")
    assert len(inputs_of_products(layer(scaled))) == 1


def test_a_bias_that_is_wider_than_its_product_stays():
    widened = LINEARS["MatMul"].replace("MatMul(q, B)", "MatMul(q, column)")
    assert len(inputs_of_products(layer(widened))) == 1


def test_keep_holds_the_gemms():
    assert layer(LINEARS["Gemm"], keep=["Gemm"]).ops["Gemm"] == 2
