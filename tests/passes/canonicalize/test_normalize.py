"""The statements that normalizing rests on, each on seeded random graphs."""

import numpy as np
import pytest

from onnx2trt_plugins.passes.canonicalize import normalize
from tests.passes.evidence import property_of
from tests.passes.graphs import normal, parse, rewrite

BINARY = ["Add", "Sub", "Mul", "Div", "Min", "Max", "Mod<fmod=1>"]


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
@pytest.mark.parametrize("op", BINARY)
@property_of(normalize.CONSTANT_FOLDING)
def test_constants_fold(op, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(1, 99, s) * rng.choice([-1, 1], s) for s in ((5, 1), (7,)))
    text = f"m (float x) => (float[5,7] y) {{ t = {op}(a, b) f = Cast<to=1>(t) y = Pow(f, x) }}"
    result = rewrite(parse(text, a=a.astype(dtype), b=b.astype(dtype)))
    assert dict(result.ops) == {"Pow": 1}
    result.agrees(x=np.array(1, np.float32))


@pytest.mark.parametrize("width", [2, 3, 4])
@property_of(normalize.DECIDED_BRANCH)
def test_a_decided_if_is_its_branch(width):
    text = f"""m (float[n,{width}] x) => (float[?,?] y) {{ s = Shape<start=1>(x) c = Less(s, three)
        y = If(c) <then_branch = t () => (float[?,?] a) {{ a = Neg(x) }},
                   else_branch = e () => (float[?,?] b) {{ b = Relu(x) }}> }}"""
    result = rewrite(parse(text, three=[3]))
    assert not result.ops["If"]
    for rows in (0, 1, 5):
        result.agrees(x=normal(rows, width))


NO_OPS = [
    "t = Identity(x)",
    "t = Concat<axis=0>(x)",
    "t = Cast<to=1>(x)",
    "s = Shape(x) t = Reshape(x, s)",
    "s = Shape(x) t = Expand(x, s)",
    "t = Slice(x, zero, end)",
    "s = Shape<end=1>(x) t = Slice(x, zero, s)",
    't = Resize<coordinate_transformation_mode="asymmetric">(x, , ones)',
]
CHANGES = [
    "t = Slice(x, last, before, zero, last)",
    "t = Slice(x, zero, last)",
    "s = Shape(x) r = Gather(s, swap) t = Reshape(x, r)",
    "s = Shape<start=1>(x) c = Concat<axis=0>(s, s) t = Expand(x, c)",
]
NUMBERS = {"zero": [0], "end": [2**63 - 1], "last": [-1], "before": [-(2**63)], "swap": [1, 0]}


def through(body):
    text = f"m (float[n,k] x) => (float[?,?] y) {{ {body} y = Neg(t) }}"
    return rewrite(parse(text, ones=[1.0, 1.0], **NUMBERS))


@pytest.mark.parametrize("body", NO_OPS)
@property_of(normalize.NO_OP)
def test_no_ops_go(body):
    result = through(body)
    assert dict(result.ops) == {"Neg": 1}
    for shape in ((1, 1), (1, 4), (3, 2)):
        result.agrees(x=normal(*shape))


@pytest.mark.parametrize("body", CHANGES)
def test_look_alikes_stay(body):
    result = through(body)
    assert len(result.nodes) > 1
    for shape in ((1, 4), (4, 4)):
        result.agrees(x=normal(*shape))


@pytest.mark.parametrize("seed", range(10))
@property_of(normalize.COMMON_SUBEXPRESSION)
def test_repeated_nodes_merge(seed):
    rng = np.random.default_rng(seed)
    forms = ["LeakyRelu<alpha=0.1>({})", "LeakyRelu<alpha=0.2>({})", "Sub({}, x)", "Sub(x, {})"]
    names, lines = ["x"], []
    for i in range(20):
        lines.append(f"t{i} = " + rng.choice(forms).format(rng.choice(names[:3])))
        names.append(f"t{i}")
    body = f"{' '.join(lines)} y = Concat<axis=0>({', '.join(names)})"
    rewrite(parse(f"m (float[n] x) => (float[?] y) {{ {body} }}")).agrees(x=normal(6))


def test_random_nodes_never_merge():
    draw = """If(c) <then_branch = t () => (float[?] u) { u = RandomUniformLike(x) },
        else_branch = e () => (float[?] v) { v = RandomNormalLike(x) }>"""
    text = f"m (float[n] x, bool c) => (float[?] y) {{ a = {draw} b = {draw} y = Sub(a, b) }}"
    result = rewrite(parse(text))
    assert (result.ops["RandomUniformLike"], result.ops["RandomNormalLike"]) == (2, 2)


def test_a_node_is_not_merged_with_one_in_the_other_branch():
    text = """m (float[n] x, bool c) => (float[?] y) {
        y = If(c) <then_branch = t () => (float[?] a) { p = Neg(x) a = Relu(p) },
                   else_branch = e () => (float[?] b) { q = Neg(x) b = Abs(q) }> }"""
    result = rewrite(parse(text))
    for taken in (True, False):
        result.agrees(x=normal(5), c=np.array(taken))


def test_an_input_of_four_axes_that_is_no_image_may_be_empty():
    """An entry of 0 in a Reshape copies a size, so the result's is not the entry."""
    text = """m (float[n,2,past,4] x) => (bool[1] y) {
        n = Shape<end=1>(x) p = Shape<start=2, end=3>(x) to = Concat<axis=0>(n, p, eight)
        r = Reshape(x, to) s = Shape<start=1, end=2>(r) y = Equal(s, p) }"""
    result = rewrite(parse(text, eight=[8]))
    assert not result.agrees(x=normal(0, 2, 0, 4))[0].item()


def test_a_long_chain_of_minima_is_no_deep_recursion():
    steps = " ".join(f"l{i} = Add(a{i}, one) a{i + 1} = Min(l{i}, most)" for i in range(600))
    text = f"m (float[n] x) => (int64[1] y) {{ a0 = Shape(x) {steps} y = Neg(a600) }}"
    rewrite(parse(text, one=[1], most=[1000])).agrees(x=normal(3))


def test_a_stale_size_inside_a_branch_is_dropped():
    text = """m (bool c, float[n] x) => (float[?] y) {
        y = If(c) <then_branch = a () => (float[?] p) <float[0] t> { t = Neg(x) p = Relu(t) },
                   else_branch = b () => (float[?] q) { q = Abs(x) }> }"""
    result = rewrite(parse(text))
    assert result.only("Neg").outputs[0].shape == [None]


@pytest.mark.parametrize(("scale", "folded"), [(0.9, False), (0.5, True)])
def test_scales_stay_computed_where_onnx_would_infer_another_size(scale, folded):
    text = """m (float[1,2,7,10] x, bool c) => (float[?,?,?,?] y) {
        scales = Concat<axis=0>(ones, rest) r = Resize<mode="linear">(x, , scales)
        y = If(c) <then_branch = t () => (float[?,?,?,?] a) { a = Neg(r) },
                   else_branch = e () => (float[?,?,?,?] b) { b = Relu(r) }> }"""
    result = rewrite(parse(text, ones=np.float32([1, 1]), rest=np.float32([1, scale])))
    assert result.ops["Concat"] == (0 if folded else 1)
    result.agrees(x=normal(1, 2, 7, 10), c=np.array(True))


@pytest.mark.parametrize("copy", ["Identity", "Cast<to=1>"])
def test_such_scales_keep_the_no_op_that_hides_them_from_inference(copy):
    text = f"""m (float[1,2,7,10] x, bool c) => (float[?,?,?,?] y) {{
        scales = {copy}(stored) r = Resize<mode="linear">(x, , scales)
        y = If(c) <then_branch = t () => (float[?,?,?,?] a) {{ a = Neg(r) }},
                   else_branch = e () => (float[?,?,?,?] b) {{ b = Relu(r) }}> }}"""
    result = rewrite(parse(text, stored=np.float32([1, 1, 1, 0.9])))
    result.agrees(x=normal(1, 2, 7, 10), c=np.array(True))
