"""What --fp16 leaves in fp32: by the graph, by the data, and by request."""

import json
import weakref

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.inliner import inline_local_functions
from onnx.reference import ReferenceEvaluator

from onnx2trt_plugins import compare, convert, rewrite
from onnx2trt_plugins.compare import feeds
from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.emulation import Narrowed
from onnx2trt_plugins.model.io import onnx_file
from onnx2trt_plugins.model.multiply_adds import multiply_adds
from onnx2trt_plugins.passes.options import RewriteOptions
from onnx2trt_plugins.passes.pipeline import rewrite_model
from onnx2trt_plugins.passes.precision import calibrate
from tests import samples
from tests.cli.run import run
from tests.compare.models import write


def model(tmp_path, body, inputs="float[4, 8] x", rank=2, **constants):
    """`w`, `v` and `u` are weights that keep a row's length."""
    output = f"float[{', '.join('?' * rank)}] y"
    proto = onnx.load(write(tmp_path / "a.onnx", f"g ({inputs}) => ({output}) {{ {body} }}"))
    rotations = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 8, 8)))[0]
    for name, value in (dict(zip("wvu", rotations, strict=True)) | constants).items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(proto, tmp_path / "a.onnx")
    return tmp_path / "a.onnx"


def kept(findings):
    return {f.node: f.reason for f in findings if f.option == "--fp16"}


def assert_right(source, half, **given):
    """By ONNX's reference, which computes in fp16 itself."""
    onnx.checker.check_model(half, full_check=True)
    protos = (inline_local_functions(onnx.load(path)) for path in (source, half))
    want, got = (ReferenceEvaluator(proto).run(None, given)[0] for proto in protos)
    assert np.linalg.norm(got - want) < 0.01 * np.linalg.norm(want)


def by_graph(source, **given):
    loaded, half = onnx_file.load(source), source.with_name("b.onnx")
    findings = rewrite_model(loaded, RewriteOptions(fp16=True, keep=["Pad"]))
    onnx_file.save(loaded, half)
    assert_right(source, half, **given)
    return kept(findings)


def by_data(source, x, **keywords):
    half = source.with_name("b.onnx")
    report = rewrite(source, half, fp16=True, inputs={"x": x}, **keywords)
    assert_right(source, half, x=x)
    return report


X = np.random.default_rng(1).random((4, 8), np.float32)


@pytest.mark.parametrize("product", ["MatMul(p, f)", 'Einsum <equation = "ij,jk->ik"> (p, f)'])
def test_angles(product, tmp_path):
    source = model(
        tmp_path,
        f"""angle = {product} s = Sin(angle) a = MatMul(s, down) b = MatMul(x, w)
            c = Mul(a, b) y = MatMul(c, v)""",
        "float[4, 8] x, float[4, 1] p",
        f=np.geomspace(1, 0.01, 32)[None],
        down=np.eye(32, 8),
    )
    assert list(by_graph(source, x=X, p=4001 + X[:, :1])) == ["angle"]


def test_sampling_coordinates(tmp_path):
    source = model(
        tmp_path,
        """grid = MatMul(base, theta) a = MatMul(x, w) s = GridSample(a, grid) y = MatMul(s, v)""",
        "float[1, 1, 900, 8] x, float[3, 2] theta",
        rank=4,
        base=np.random.default_rng(0).uniform(-1, 1, (1, 2, 8, 3)),
    )
    x = np.random.default_rng(0).standard_normal((1, 1, 900, 8), np.float32)
    assert list(by_graph(source, x=x, theta=X[:3, :2] / 2)) == ["grid"]


@pytest.mark.parametrize(
    "guard", ["d = Clip(n, e)", "d = Max(e, n)", "m = Add(n, e) d = Sqrt(m)", "d = Add(n, e)"]
)
def test_a_guarding_epsilon(guard, tmp_path):
    body = f"a = MatMul(x, w) n = ReduceL2(a, one) {guard} q = Div(a, d) y = MatMul(q, v)"
    x = X * np.float32([[0], [1], [1], [1]])
    assert "epsilon" in by_graph(model(tmp_path, body, e=1e-18, one=[1]), x=x)["q"]


def test_a_norm_whose_epsilon_rounds_to_zero(tmp_path):
    body = "a = MatMul(x, w) n = LayerNormalization <epsilon = 1e-12> (a, s) y = MatMul(n, v)"
    x = X * np.float32([[0], [1], [1], [1]])
    assert list(by_graph(model(tmp_path, body, s=np.ones(8)), x=x)) == ["n"]


@pytest.mark.parametrize(
    "quotient",
    [
        "p = Mul(h, h) q = Div(p, d)",
        "p = Mul(h, h) r = Reciprocal(d) q = Mul(r, p)",
        "p = Mul(h, h) n = Neg(p) s = Sub(p, minus_tiny) q = Div(n, s)",
        "t = Transpose(h) p = MatMul(h, t) c = Concat <axis = 1> (p, p) q = Div(c, d)",
        "t = Transpose(h) p = MatMul(t, h) o = MatMul(h, p) e = Div(d, large) q = Div(o, e)",
    ],
)
def test_a_square_over_a_guarded_divisor(quotient, tmp_path):
    body = f"""h = MatMul(x, w) m = ReduceSumSquare(h, last) d = Max(m, tiny) {quotient}
        y = MatMul(q, v)"""
    source = model(tmp_path, body, last=[-1], tiny=1e-14, minus_tiny=-1e-14, large=1e4)
    assert "p" in by_graph(source, x=X * np.float32(2e-4))


def test_a_guard_leaves_earlier_products_alone(tmp_path):
    body = """h = MatMul(x, w) s = Sigmoid(h) gated = Mul(h, s) square = Mul(h, h)
        sum = Add(gated, square) n = ReduceL2(sum, last) d = Max(n, tiny) q = Div(gated, d)
        y = MatMul(q, v)"""
    assert by_graph(model(tmp_path, body, last=[-1], tiny=1e-12), x=X).keys() <= {"d", "q"}


def test_a_batch_norm_with_a_dead_channel_and_a_tiny_epsilon(tmp_path):
    body = (
        "a = MatMul(x, w) n = BatchNormalization <epsilon = 1e-7> (a, s, s, s, z) y = MatMul(n, v)"
    )
    assert list(by_graph(model(tmp_path, body, s=np.full(8, 0.1), z=np.arange(8.0)), x=X)) == ["n"]


def test_a_fill_that_a_sum_takes_out_of_range(tmp_path):
    body = """a = MatMul(x, w) c = Less(x, half) f = Where(c, fill, a) s = Add(f, f) t = Tanh(s)
        y = MatMul(t, v)"""
    assert list(by_graph(model(tmp_path, body, half=0.5, fill=-6e4), x=X)) == ["f", "s", "t"]


def test_an_angle_from_a_first_convolution_or_a_branch(tmp_path):
    body = (
        """angle = Conv(x, k) s = Sin(angle) later = Conv(s, k) t = Cos(later) y = MatMul(t, v)"""
    )
    source = model(tmp_path, body, "float[1, 1, 8] x", 3, k=[[[0.7]]])
    assert list(by_graph(source, x=4001 + X[None, :1])) == ["angle"]
    body = """sum = ReduceSum <keepdims = 0> (x) yes = Greater(sum, zero)
        z = If (yes) <then_branch = t () => (float[4, 8] angle) { angle = MatMul(x, w) },
                      else_branch = e () => (float[4, 8] n) { n = Neg(x) }>
        s = Sin(z) y = MatMul(s, v)"""
    assert list(by_graph(model(tmp_path, body, zero=0.0), x=4001 + X)) == ["angle"]


@pytest.mark.parametrize("keep", [(), "Pad"])
def test_a_huge_fill(keep, tmp_path):
    body = "a = MatMul(x, w) p = Pad(a, pads, fill) t = Tanh(p) b = MatMul(t, v) y = MatMul(b, u)"
    report = by_data(model(tmp_path, body, pads=[1, 0, 0, 0], fill=1e5), X, keep=keep)
    assert len(kept(report.findings)) == 2 and report.multiply_adds == {"fp16": 1}
    assert all("fill" in reason for reason in kept(report.findings).values())


CHAIN = """first = MatMul(x, w) a = MatMul(first, up) r = Relu(a) b = MatMul(r, down)
    y = MatMul(b, u)"""


@pytest.mark.parametrize(("gain", "reason"), [(2e4, "overflow"), (2e-4, "vanish")])
def test_values_out_of_range(gain, reason, tmp_path):
    source = model(tmp_path, CHAIN, up=np.eye(8) * gain, down=np.eye(8) / gain)
    report = by_data(source, X * np.float32(20 if gain > 1 else 0.01))
    assert list(kept(report.findings)) == ["a", "r", "b"]
    assert reason in kept(report.findings)["a"]
    assert report.multiply_adds == {"fp16": 0.5, "fp32": 0.5}


def test_only_the_nodes_that_spoil_the_outputs(tmp_path):
    before = " ".join(f"x{i + 1} = MatMul(x{i}, w)" for i in range(9))
    body = f"x0 = MatMul(x, v) {before} a = Add(x9, far) b = Sub(a, far) y = MatMul(b, u)"
    report = by_data(model(tmp_path, body, far=3000.0), X)
    assert list(kept(report.findings)) == ["a"] and report.multiply_adds == {"fp16": 1}


def test_overflow_inside_a_branch(tmp_path):
    body = f"""sum = ReduceSum <keepdims = 0> (x) yes = Greater(sum, zero)
        y = If (yes) <then_branch = t () => (float[4, 8] z) {{ {CHAIN.replace("y =", "z =")} }},
                      else_branch = e () => (float[4, 8] n) {{ n = Neg(x) }}>"""
    source = model(tmp_path, body, up=np.eye(8) * 2e4, down=np.eye(8) / 2e4, zero=0.0)
    assert {"a", "r", "b"} == kept(by_data(source, X * 20).findings).keys()


def test_every_input_counts_and_none_is_held(tmp_path, monkeypatch):
    source = model(tmp_path, CHAIN, up=np.eye(8) * 1e3, down=np.eye(8) / 1e3)
    cases, seen, steps = feeds.cases, [], []

    def watched(*arguments):
        for name, case in cases(*arguments):
            assert sum(value() is not None for value in seen) <= 2
            seen.append(weakref.ref(case["x"]))
            yield name, case

    monkeypatch.setattr(feeds, "cases", watched)
    inputs = [{"x": X * scale} for scale in (1, 2, 3, 4, 500, 5)]
    keywords = {"inputs": inputs, "progress": lambda step, share: steps.append(share)}
    report = rewrite(source, tmp_path / "b.onnx", fp16=True, **keywords)
    assert len(kept(report.findings)) == 3 and "--fp16 tried the model on 6 inputs." in report.notes
    assert steps[:6] == [index / 6 for index in range(6)]
    assert compare(source, tmp_path / "b.onnx", inputs=inputs)


def test_verify_and_fp16_share_their_inputs(tmp_path):
    source = model(tmp_path, CHAIN, up=np.eye(8) * 1e3, down=np.eye(8) / 1e3)
    report = convert(source, tmp_path / "a.engine", fp16=True, inputs="x=500", verify=True)
    assert kept(report.findings) and report.verification[0]["cases"][0]["name"] == "given input"
    flags = ("--fp16", "--verify", "--input", "x=500")
    run("convert", source, "-o", tmp_path / "a.engine", *flags).succeeds("overflow", "Verified")


def test_the_command_says_what_stayed(tmp_path):
    source = model(tmp_path, CHAIN, up=np.eye(8), down=np.eye(8))
    command = ("rewrite", source, "-o", tmp_path / "b.onnx")
    flags = ("--fp16", "--keep-fp32", "fir*,Relu", "--report", tmp_path / "r.json")
    run(*command, *flags).succeeds("seeded values", "kept MatMul at 'first'", "75.0% in fp16")
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["multiply_adds"] == {"fp16": 0.75, "fp32": 0.25}
    assert [found["node"] for found in report["findings"]] == ["first", "r"]
    run(*command, "--fp16", "--keep-fp32=*").succeeds("every learned layer must stay fp32")
    run(*command, "--fp16", "--keep-fp32=frist").fails(2, "no node", "first")
    run(*command, "--keep-fp32=first").fails(2, "--fp16")
    run(*command, "--input=x=1").fails(2, "--fp16")
    run(*command, "--fp16", "--input=x=[1,2]").fails(2, "does not fit")
    np.save(tmp_path / "x.npy", X)
    data = tmp_path / "x.npy"
    run("rewrite", source, "-o", data, "--fp16", "--input", data).fails(2, "also an input")


def test_a_model_that_does_not_run_goes_by_its_graph(tmp_path):
    source = model(tmp_path, "a = MatMul(x, w) y = Unknown(a)")
    proto = onnx.load(source)
    proto.graph.node[1].domain = "other"
    proto.opset_import.add(domain="other", version=1)
    onnx.save(proto, source)
    report = rewrite(source, tmp_path / "b.onnx", fp16=True)
    assert report.precision == "fp16" and "by the graph alone" in report.notes[0]


@pytest.mark.parametrize(
    ("node", "x", "weights", "count"),
    [
        ("Conv <group = 2> (x, k)", "1, 4, 5, 5", (6, 2, 3, 3), 6 * 9 * 18),
        ("ConvTranspose(x, k)", "1, 4, 5, 5", (4, 3, 2, 2), 100 * 12),
        ("Gemm <transB = 1> (x, k)", "3, 5", (7, 5), 105),
        ("MatMul(x, k)", "2, 3, 5", (5, 7), 210),
        ('Einsum <equation = "...i,ij->...j"> (x, k)', "2, 3, 5", (5, 7), 210),
    ],
)
def test_multiply_adds(node, x, weights, count, tmp_path):
    source = model(tmp_path, f"y = {node}", f"float[{x}] x", x.count(",") + 1, k=np.ones(weights))
    loaded = onnx_file.load(source)
    assert multiply_adds(loaded.graph.nodes[0], Facts(loaded)) == count


def test_multiply_adds_are_counted_at_the_datas_size(tmp_path):
    body = """a = MatMul(x, w) mean = ReduceMean(a, first) b = MatMul(mean, v) y = Add(a, b)"""
    source = model(tmp_path, body, "float[n, 8] x", first=[0])
    report = by_data(source, X[:3], keep_fp32=["b"])
    assert report.multiply_adds == {"fp16": 0.75, "fp32": 0.25}


@pytest.mark.parametrize(
    "normalize",
    [
        "r = Reciprocal(s) n = Mul(h, r)",
        "r = Pow(a, minus_half) n = Mul(h, r)",
        "r = Div(one, s) k = Mul(r, one) n = Mul(k, h)",
        "both = Mul(s, s) n = Div(h, both)",
    ],
)
def test_a_guard_reaches_over_a_product(normalize, tmp_path):
    body = f"""h = MatMul(x, w) m = ReduceSumSquare(h, last) a = Max(m, tiny) s = Sqrt(a)
        {normalize} y = MatMul(n, v)"""
    source = model(tmp_path, body, last=[-1], tiny=1e-12, one=1.0, minus_half=-0.5)
    by_graph(source, x=X * np.float32([[0], [1], [1], [1]]))


def test_a_pattern_reaches_a_layer_that_runs_on_padded_rows(tmp_path):
    source, shapes = samples.path("tiny_faster_rcnn"), samples.shapes("tiny_faster_rcnn")
    last = [node.name for node in onnx.load(source).graph.node if node.op_type == "Gemm"][-1]
    report = rewrite(source, tmp_path / "b.onnx", fp16=True, keep_fp32=[last], **shapes)
    assert list(kept(report.findings)) == [f"{last}/padded"]


def test_a_dear_layer_does_not_stay_with_the_cheap_nodes_around_it(monkeypatch):
    members = [Narrowed(place, [0], [0]) for place in range(400)]
    monkeypatch.setattr(calibrate, "multiply_adds", lambda place, _: 1000 * (place % 8 == 0))

    def with_only(items):
        return float(np.linalg.norm([0.15 if one.node % 8 else 0.01 for one in items]))

    def without(items):
        return with_only([one for one in members if one not in items])

    found = calibrate._culprits(members, None, without(()), with_only, without)
    assert without(found) <= 1 and all(one.node % 8 for one in found)


@pytest.mark.parametrize("between", ["Identity(first)", "Add(first, one)"])
def test_an_angle_from_two_layers_in_a_row(between, tmp_path):
    body = f"""early = MatMul(x, u) r = Relu(x) first = MatMul(r, w) b = {between}
        angle = MatMul(b, v) s = Sin(angle) t = Tanh(early) c = Add(s, t) y = MatMul(c, u)"""
    stayed = by_graph(model(tmp_path, body, one=1.0), x=4001 + X)
    assert stayed.keys() - {"b"} == {"first", "angle"}


def test_an_activation_ends_an_angle(tmp_path):
    body = "a = MatMul(x, w) r = Relu(a) angle = MatMul(r, v) s = Sin(angle) y = MatMul(s, u)"
    assert list(by_graph(model(tmp_path, body), x=X)) == ["angle"]


@pytest.mark.parametrize(
    "masked",
    [
        "k = Cast <to = 1> (c) m = Mul(k, e3) f = Mul(m, e3) s = Sub(a, f) n = Softmax(s)",
        "k = Cast <to = 1> (c) f = Mul(k, minus_e4) s = Add(a, f) n = Softmax(s)",
        "k = Sub(one, mask) f = Mul(k, minus_e4) s = Add(a, f) n = Softmax(s)",
        "f = Where(c, e6, a) s = MatMul(f, u) n = Relu(s)",
        "f = Where(c, e4, a) s = MatMul(f, large) r = Relu(s) n = Div(r, e3)",
    ],
)
def test_a_fill_that_no_seeded_value_would_set(masked, tmp_path):
    body = f"a = MatMul(x, w) c = Less(mask, one) {masked} y = MatMul(n, v)"
    numbers = {"one": 1.0, "e3": 1e3, "e4": 1e4, "e6": 1e6, "minus_e4": -1e4}
    source = model(
        tmp_path, body, "float[4, 8] x, float[4, 1] mask", large=np.eye(8) * 9, **numbers
    )
    stayed = by_graph(source, x=X, mask=np.float32([[0], [1], [0], [1]]))
    assert "s" in stayed and "a" not in stayed


@pytest.mark.parametrize("ending", ["Relu(f)", "MaxPool <kernel_shape = [1]> (f)", "Softmax(f)"])
def test_a_fill_that_is_there_to_be_dropped_keeps_no_later_layer(ending, tmp_path):
    body = f"""a = MatMul(x, w) c = Less(x, zero) f = Where(c, fill, a) n = {ending}
        b = MatMul(n, v) r = Relu(b) y = MatMul(r, u)"""
    source = model(tmp_path, body, "float[1, 4, 8] x", 3, zero=0.0, fill=-1e9)
    assert not {"r", "y"} & by_graph(source, x=X[None]).keys()
