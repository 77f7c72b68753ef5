import pytest

from onnx2trt_plugins.ops import op_of
from onnx2trt_plugins.passes.layout.shared_values import ONE_PROJECTION
from onnx2trt_plugins.passes.precision.graph_rules import matches
from tests.passes.evidence import property_of
from tests.passes.graphs import normal, parse, profile, rewrite

PROJECTIONS = {
    "MatMul": "p{i} = MatMul(x, W{i}) v{i} = Add(p{i}, b{i})",
    "one bias": "p{i} = MatMul(x, W{i}) v{i} = Add(half, p{i})",
    "Gemm": "r{i} = Reshape(x, rows) v{i} = Gemm(r{i}, W{i}, b{i})",
    "transposed": "r{i} = Reshape(x, rows) v{i} = Gemm<transB=1>(r{i}, W{i}, b{i})",
}
SAMPLING = """
    c{i} = Reshape(v{i}, cells) t{i} = Transpose<perm=[0,2,3,1]>(c{i}) m{i} = Reshape(t{i}, maps)
    s{i} = GridSample(m{i}, grid) w{i} = Mul(s{i}, weights) y{i} = ReduceSum<keepdims=0>(w{i}, last)
"""
PLAIN = PROJECTIONS["MatMul"]


def decoder(*projections, outputs="", **options):
    """Each layer has 2 heads of 3 channels, on a level of 4 by 5 cells."""
    constants = {"rows": [-1, 6], "maps": [-1, 3, 4, 5], "points": [-1, 7, 4, 2], "last": [-1]}
    constants |= {"cells": [-1, 20, 2, 3], "half": [0.5], "zero": 0, "second": [1]}
    layers = ""
    for i, projection in enumerate(projections):
        layers += f" {projection} {SAMPLING}".format(i=i)
        constants |= {f"W{i}": normal(6, 6, seed=i), f"b{i}": normal(6, seed=9 + i)}
    results = ", ".join(f"y{i}" for i in range(len(projections)))
    text = f"""g (float[n,20,6] x, float[n,7,2,4,2] at) => (float[?,?,?] y{outputs}) {{
        other = Neg(x) by_head = Transpose<perm=[0,2,1,3,4]>(at) grid = Reshape(by_head, points)
        wave = Sin(grid) first = Gather<axis=3>(wave, zero) weights = Unsqueeze(first, second)
        {layers} y = Concat<axis=1>({results}) }}"""
    return rewrite(parse(text, **constants), **options)


def heads_of(result):
    return [op_of(node).heads for node in result.nodes if node.op == "DeformableAttention"]


def assert_agrees(result):
    for batch in (1, 3):
        result.agrees(1e-5, x=normal(batch, 20, 6), at=normal(batch, 7, 2, 4, 2) / 2)


@pytest.mark.parametrize("form", PROJECTIONS)
@property_of(ONE_PROJECTION)
def test_layers_read_their_heads_from_one_product(form):
    result = decoder(PROJECTIONS[form], PLAIN, PROJECTIONS[form])
    assert sorted(heads_of(result)) == [(0, 2), (2, 4), (4, 6)]
    assert result.ops["MatMul"] + result.ops["Gemm"] == 1
    assert_agrees(result)


@pytest.mark.parametrize(
    "projection",
    [
        PLAIN.replace("(x,", "(other,"),
        PLAIN.replace("v{i} = Add(p{i}, b{i})", "a{i} = Add(p{i}, b{i}) v{i} = Relu(a{i})"),
        PROJECTIONS["Gemm"].replace("Gemm", "Gemm<beta=2.0>"),
    ],
    ids=["another memory", "an activation", "a scaled bias"],
)
def test_a_layer_that_projects_otherwise_stays_apart(projection):
    result = decoder(PLAIN, projection, PLAIN)
    assert sorted(heads_of(result)) == [(), (0, 2), (2, 4)]
    assert_agrees(result)


def test_a_projection_with_another_reader_is_not_computed_twice():
    result = decoder(PLAIN, PLAIN, outputs=", float[?,?,?] p1")
    assert heads_of(result) == [(), ()]


def test_keep_holds_the_products():
    assert heads_of(decoder(PLAIN, PLAIN, keep=["MatMul"])) == [(), ()]


def test_the_product_may_not_outgrow_a_tensor():
    most = 10**7  # one layer's values fit, and two layers' do not
    shapes = profile(x=((1, 20, 6), (most, 20, 6)), at=((1, 7, 2, 4, 2), (most, 7, 2, 4, 2)))
    assert heads_of(decoder(PLAIN, PLAIN, profiles=shapes)) == [(), ()]


def test_keep_fp32_finds_the_product_by_the_name_of_each_layer():
    product = decoder(PLAIN, PLAIN).only("MatMul")
    assert all(matches(product, pattern) for pattern in ("p0", "p1", "p1*", "*0"))
    assert not matches(product, "p2")
