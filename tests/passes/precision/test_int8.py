"""--int8: the nodes that it writes, what it leaves in float, and the inputs that it needs."""

import json
import weakref

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from onnx2trt_plugins import ConversionError, UsageError, compare, convert, rewrite
from onnx2trt_plugins.api import output_sizes
from onnx2trt_plugins.api.calibration import InputCalibration
from onnx2trt_plugins.compare import feeds
from onnx2trt_plugins.model.emulation import Emulator, Variant
from onnx2trt_plugins.model.io import onnx_file
from onnx2trt_plugins.passes.precision.int8 import search
from onnx2trt_plugins.passes.precision.int8.scales import Quantizer, quantized_weights
from onnx2trt_plugins.passes.precision.int8.sites import Site
from tests.cli.run import run
from tests.passes.precision.test_what_stays import model

SHAPE = (1, 16, 8, 8)
CONV = "Conv <pads = [1, 1, 1, 1]>"
BLOCK = f"""
    [first] a = {CONV} (x, k1) r = Relu(a)
    [second] b = {CONV} (r, k2) [skip] s = Add(b, r) t = Relu(s)
    [pool] p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (t)
    [third] y = {CONV} (p, k3)
"""


def network(tmp_path, body=BLOCK, rank=4, **constants):
    kernels = np.random.default_rng(0).normal(size=(3, 16, 16, 3, 3)) / 12
    constants = dict(zip(("k1", "k2", "k3"), kernels, strict=True)) | constants
    return model(tmp_path, body, f"float{list(SHAPE)} x", rank, **constants)


def inputs(count=8, shape=SHAPE):
    values = np.random.default_rng(1).uniform(-1, 1, (count, *shape)).astype(np.float32)
    return [{"x": x} for x in values]


def quantize(source, given=None, **keywords):
    """The report and the graph of a file that has passed `compare`."""
    target, given = source.with_name("b.onnx"), given or inputs()
    report = rewrite(source, target, int8=True, inputs=given, **keywords)
    onnx.checker.check_model(target, full_check=True)
    assert compare(source, target, inputs=given).passed
    return report, onnx.load(target).graph


def kept(report):
    return {f.node: f.reason for f in report.findings if f.option == "--int8"}


def dequantized(graph):
    """For each node that has any, the inputs that come from a DequantizeLinear."""
    results = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    slots = {n.name: [i for i, name in enumerate(n.input) if name in results] for n in graph.node}
    return {name: found for name, found in slots.items() if found}


def scales(graph):
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return [stored[node.input[1]] for node in graph.node if node.op_type == "QuantizeLinear"]


@pytest.mark.parametrize("fp16", [False, True])
def test_the_nodes_are_those_that_tensorrt_takes(fp16, tmp_path, capsys):
    source = network(tmp_path)
    report, graph = quantize(source, fp16=fp16)
    assert (report.precision, report.multiply_adds) == ("int8", {"int8": 1})
    layers = {"first": [0, 1], "second": [0, 1], "third": [0, 1]}
    assert dequantized(graph) == layers | {"skip": [1], "pool": [0]}
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in (node for node in graph.node if node.op_type.endswith("Linear")):
        scale, zero = stored[node.input[1]], stored[node.input[2]]
        assert scale.dtype == (np.float16 if fp16 else np.float32)
        assert zero.dtype == np.int8 and not zero.any()
        assert scale.shape == ((16,) if node.input[0] in stored else ())
    assert not capsys.readouterr().out

    (unseen,) = inputs(9)[8:]
    want = ReferenceEvaluator(str(source)).run(None, unseen)[0]
    got = ort.InferenceSession(tmp_path / "b.onnx").run(None, unseen)[0]
    assert 0.002 < np.linalg.norm(got - want) / np.linalg.norm(want) < 0.05


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        ("MatMul(x, k)", (16, 24), 1),
        ("Gemm(x, k)", (16, 24), 1),
        ("Gemm <transB = 1> (x, k)", (24, 16), 0),
        ("ConvTranspose(x, k)", (16, 24, 1, 1), 1),
    ],
)
def test_each_output_channel_has_its_scale(layer, shape, axis, tmp_path):
    gains = np.r_[0, np.geomspace(1e-4, 1, 23)].reshape(
        [-1 if other == axis else 1 for other in range(len(shape))]
    )
    weights, given = (
        np.random.default_rng(0).normal(size=shape) * gains,
        [4, 16, 2, 2][: len(shape)],
    )
    source = model(tmp_path, f"y = {layer}", f"float{given} x", len(shape), k=weights)
    report, graph = quantize(source, inputs(shape=given))
    assert report.multiply_adds == {"int8": 1}
    (steps,) = (numpy_helper.to_array(t) for t in graph.initializer if tuple(t.dims) == shape)
    peaks = np.abs(np.moveaxis(steps, axis, 0)).reshape(24, -1).max(1)
    assert peaks.tolist() == [0] + [127] * 23


def uneven(tmp_path, second, weights, rank=4):
    """One channel of `r` is so large that a common scale rounds the others to 0."""
    gains = np.r_[300, np.ones(15)].reshape(16, 1, 1)
    body = f"[first] a = {CONV} (x, k1) q = Relu(a) r = Mul(q, gains) {second}"
    return network(tmp_path, body, rank, gains=gains, k=weights, bias=np.linspace(-1, 1, 16))


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize(
    ("second", "shape", "axis"),
    [
        (f"y = {CONV} (r, k)", (16, 16, 3, 3), 1),
        ("y = Conv(r, k, bias)", (16, 16, 1, 1), 1),
        ("y = Conv <group = 16> (r, k)", (16, 1, 3, 3), 0),
        ("y = ConvTranspose(r, k)", (16, 24, 2, 2), 0),
        ("t = Transpose <perm = [0, 2, 3, 1]> (r) y = MatMul(t, k)", (16, 24), 0),
    ],
)
def test_smoothing_saves_small_channels(second, shape, axis, fp16, tmp_path):
    weights = np.random.default_rng(2).normal(size=shape) / 12
    np.moveaxis(weights, axis, 0)[0] /= 300
    source = uneven(tmp_path, second, weights)
    report, graph = quantize(source, fp16=fp16)
    assert report.multiply_adds == {"int8": 1}
    assert all(scale.ndim == 0 for scale in scales(graph))
    assert compare(source, tmp_path / "b.onnx", inputs=inputs(16)[8:]).passed


@pytest.mark.parametrize(("attribute", "shifted"), [("", True), ("<pads = [1, 1, 1, 1]>", False)])
def test_a_relus_unused_steps_are_taken_where_nothing_is_padded(attribute, shifted, tmp_path):
    weights = np.random.default_rng(2).normal(size=(16, 16, 3, 3)) / 12
    weights[:, 0] /= 300
    _, graph = quantize(uneven(tmp_path, f"y = Conv {attribute} (r, k)", weights))
    assert ("Sub" in {node.op_type for node in graph.node}) == shifted


def test_no_node_is_added_where_plain_scales_do(tmp_path):
    _, graph = quantize(network(tmp_path))
    assert not {"Mul", "Sub"} & {node.op_type for node in graph.node}


def fragile(tmp_path):
    """`second` reads a constant map that dwarfs its input in every channel."""
    body = f"""[first] a = {CONV} (x, k1) r = Add(a, board)
        [second] b = Conv(r, k) c = Conv(board, k) d = Sub(b, c) [third] y = {CONV} (d, k3)"""
    random = np.random.default_rng(2)
    board, weights = random.normal(size=SHAPE) * 15, random.normal(size=(16, 16, 1, 1)) / 4
    return network(tmp_path, body, board=board, k=weights)


@pytest.mark.parametrize("fp16", [False, True])
def test_the_layer_that_hurts_goes_back_to_float(fp16, tmp_path):
    report, graph = quantize(fragile(tmp_path), fp16=fp16)
    reason = "in float, as int8 there spoils the outputs, or comes close to that"
    assert kept(report)["second"] == reason
    assert set(dequantized(graph)) == {"first", "third"}
    assert report.multiply_adds["int8"] >= 0.9


def test_layers_that_share_a_trial_do_not_share_the_blame(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_MOST_GROUPS", 1)
    _, graph = quantize(fragile(tmp_path))
    assert set(dequantized(graph)) == {"first", "third"}


def test_a_dear_layer_is_not_given_up_for_many_cheap_ones(tmp_path):
    """Each small layer is harmless alone, and does little of the work."""
    steps = [f"[small{i}] t{i + 1} = Conv <group = 16> (u{i}, ones)" for i in range(6)]
    steps = [
        f"u{i} = Add(v{i}, board) {step} v{i + 1} = Sub(t{i + 1}, board)"
        for i, step in enumerate(steps)
    ]
    body = f"[dear] v0 = {CONV} (x, k1) {' '.join(steps)} y = Identity(v6)"
    ones = np.zeros((16, 1, 1, 3))
    ones[..., 1] = 1
    board = np.random.default_rng(2).normal(size=SHAPE) * 3
    body = body.replace("group = 16", "group = 16, pads = [0, 1, 0, 1]")
    report, _ = quantize(network(tmp_path, body, ones=ones, board=board))
    assert kept(report) and "dear" not in kept(report)


@pytest.mark.parametrize("fp16", [False, True])
def test_a_trial_computes_what_the_file_does(fp16, tmp_path, monkeypatch):
    """Exactly: one rounding that differed could flip an output that the search had passed."""
    judged, real = [], InputCalibration.error

    def error(self, expected, actual, precision):
        judged.append(actual["y"])
        return real(self, expected, actual, precision)

    monkeypatch.setattr(InputCalibration, "error", error)
    weights = np.random.default_rng(2).normal(size=(16, 16, 1, 1)) / 4
    weights[:, 0] /= 300
    source = uneven(tmp_path, "b = Conv(r, k, bias) [skip] y = Add(b, r)", weights)
    _, graph = quantize(source, fp16=fp16)
    assert "Sub" in {node.op_type for node in graph.node}
    written = Emulator(onnx_file.load(tmp_path / "b.onnx"), tmp_path).variant()
    for case in inputs():
        result = written.run(case)[0]["y"]
        assert any(np.array_equal(result, one) for one in judged)


def test_the_bias_undoes_the_weights_mean_error():
    random = np.random.default_rng(0)
    weights = random.normal(size=(8, 4, 3, 3)).astype(np.float32)
    node = gs.Node("Conv", attrs={"group": 2}, inputs=[gs.Variable("x"), gs.Constant("w", weights)])
    mean, factors, offsets = random.uniform(1, 5, (3, 8)).astype(np.float32)
    found = quantized_weights(Site(node, [0], 0), Quantizer(np.ones(()), factors, offsets, mean, 0))

    def result(kernels, values):
        return (kernels.sum((2, 3)) * np.repeat(values.reshape(2, 4), 4, axis=0)).sum(1)

    got = result(found.steps, mean * factors - offsets) * found.scales + found.bias
    np.testing.assert_allclose(got, result(weights, mean), atol=1e-4)


def test_held_out_inputs_set_no_scale_and_must_pass(tmp_path):
    source, given = network(tmp_path), inputs()
    usual = scales(quantize(source, given)[1])
    given[3]["x"] = given[3]["x"] * 1.02
    given[7]["x"] = given[7]["x"] * 1.02
    assert scales(quantize(source, given)[1]) == usual
    given[7]["x"] = given[7]["x"] * 20
    report, _ = quantize(source, given)
    assert set(kept(report)) == {"first", "second", "third"}
    assert "--int8 changed nothing: every learned layer must stay float." in report.notes


def test_a_failure_on_other_inputs_names_the_next_step(tmp_path):
    source = network(tmp_path)
    quantize(source)
    comparison = compare(source, tmp_path / "b.onnx", inputs="x=20")
    assert not comparison.passed and "with --int8, and these inputs" in comparison.summary


def test_a_dark_first_input(tmp_path):
    given = inputs()
    given[0]["x"] = given[0]["x"] * 1e-9
    assert quantize(network(tmp_path), given)[0].multiply_adds == {"int8": 1}


def test_a_layer_without_a_range_stays(tmp_path):
    body = f"""[first] a = {CONV} (x, k1) z = Mul(a, zero)
        [second] b = {CONV} (z, k2) y = Add(a, b)"""
    report, _ = quantize(network(tmp_path, body, zero=0.0))
    assert kept(report) == {"second": "in float, as its input was always 0, or not finite"}


@pytest.mark.parametrize("fp16", [False, True])
def test_keep_fp32(fp16, tmp_path):
    report, graph = quantize(network(tmp_path), keep_fp32="sec*", fp16=fp16)
    assert kept(report) == {"second": "in float, as it matches --keep-fp32 sec*"}
    assert report.multiply_adds["fp32"] == pytest.approx(4 / 9)
    assert not {"second", "skip"} & set(dequantized(graph))


@pytest.mark.parametrize("fp16", [False, True])
def test_box_maths_and_plugins_stay_out(fp16, tmp_path):
    body = f"""[first] a = {CONV} (x, k1) p = Pad(a, pads)
        [second] b = {CONV} (p, k2) s = Softmax <axis = 1> (b)
        [bins] d = Conv(s, steps) [anchors] y = Add(d, d)"""
    steps, pads = np.arange(16.0).reshape(1, 16, 1, 1), [0, 0, 1, 1, 0, 0, 1, 1]
    source = network(
        tmp_path, body.replace("Pad(", 'Pad <mode = "wrap"> ('), steps=steps, pads=pads
    )
    report, graph = quantize(source, fp16=fp16)
    assert report.plugins
    assert set(dequantized(graph)) == {"first", "second"}
    assert list(kept(report)) == ["bins"]


def test_layers_in_a_branch_stay(tmp_path):
    body = f"""[first] a = {CONV} (x, k1) m = ReduceMax <keepdims = 0> (x) c = Greater(m, zero)
        y = If(c) <then_branch = t () => (float[1, 16, 8, 8] i) {{ [inner] i = {CONV} (a, k2) }},
        else_branch = e () => (float[1, 16, 8, 8] j) {{ j = Identity(a) }}>"""
    report, _ = quantize(network(tmp_path, body, zero=0.0), keep="If")
    assert kept(report) == {"inner": "in float, as it is inside a Loop or an If"}


def test_a_quantized_file_is_left_alone(tmp_path):
    _, graph = quantize(network(tmp_path))
    report = rewrite(tmp_path / "b.onnx", tmp_path / "c.onnx", int8=True, inputs=inputs())
    assert len(onnx.load(tmp_path / "c.onnx").graph.node) == len(graph.node)
    assert any("chosen its own precision" in note for note in report.notes)


@pytest.mark.parametrize(("count", "told"), [(0, "there is no --input"), (7, "--input gives 7")])
def test_too_few_inputs(count, told, tmp_path):
    with pytest.raises(UsageError, match=f"at least 8 real inputs.*{told}"):
        rewrite(network(tmp_path), tmp_path / "b.onnx", int8=True, inputs=inputs(count))


def test_empty_results_are_no_evidence(tmp_path):
    body = f"a = {CONV} (x, k1) m = Greater(a, high) i = NonZero(m) y = Cast <to = 1> (i)"
    with pytest.raises(UsageError, match="every result was empty"):
        quantize(network(tmp_path, body, rank=2, high=100.0))


def test_a_model_that_does_not_run(tmp_path):
    body = f"a = {CONV} (x, k1) m = Mul(x, high) i = Cast <to = 7> (m) y = GatherElements(a, i)"
    with pytest.raises(ConversionError, match="--int8 must run the model"):
        quantize(network(tmp_path, body, high=100.0))


def test_few_inputs_are_held_at_once(tmp_path, monkeypatch):
    real, alive, most = feeds._feeds, [], []

    def watched(*arguments):
        case = {name: value.copy() for name, value in real(*arguments).items()}
        alive.append(weakref.ref(case["x"]))
        most.append(sum(one() is not None for one in alive))
        return case

    monkeypatch.setattr(feeds, "_feeds", watched)
    rewrite(network(tmp_path), tmp_path / "b.onnx", int8=True, inputs=inputs(24))
    assert len(most) > 24 and max(most) <= 4


@pytest.mark.parametrize(("fp16", "before"), [(False, 2), (True, 16)])
def test_the_fp32_model_runs_once_an_input(fp16, before, tmp_path, monkeypatch):
    """Six inputs are run twice for the scales, and all eight are tried in int8."""
    runs, real = [], Variant.run
    monkeypatch.setattr(Variant, "run", lambda *given: runs.append(1) or real(*given))
    rewrite(network(tmp_path), tmp_path / "b.onnx", int8=True, fp16=fp16, inputs=inputs())
    assert len(runs) == before + 2 * 6 + 8


def test_verify(tmp_path):
    source, engine = network(tmp_path), tmp_path / "a.engine"
    report = convert(source, engine, int8=True, fp16=True, inputs=inputs(), verify=True)
    assert len(report.verification[0]["cases"]) == 8 and report.multiply_adds == {"int8": 1}


def test_command_line(tmp_path):
    given = []
    for index, case in enumerate(inputs()):
        np.save(tmp_path / f"{index}.npy", case["x"])
        given += ["--input", tmp_path / f"{index}.npy"]
    report = tmp_path / "report.json"
    source, target = network(tmp_path), tmp_path / "b.onnx"
    run("rewrite", source, "-o", target, "--int8", *given, "--report", report).succeeds(
        "Multiply-adds: 100.0% in int8", "scales from 6 inputs", "2 held out"
    )
    assert json.loads(report.read_text())["multiply_adds"] == {"int8": 1}


@pytest.mark.parametrize("fp16", [False, True])
def test_the_engines_convs_read_int8(fp16, tmp_path, monkeypatch):
    listed = []
    monkeypatch.setattr(output_sizes, "layer_totals", lambda *given: listed.extend(given[-1]))
    convert(network(tmp_path), tmp_path / "a.engine", int8=True, fp16=fp16, inputs=inputs())
    convs = [layer for layer in listed if layer.kind == "correlation"]
    assert [layer.inputs[0].bits for layer in convs] == [8, 8, 8]
