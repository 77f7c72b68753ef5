"""A choice that rounding flipped is no fault, and excuses none."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnx2trt_plugins import compare, rewrite
from onnx2trt_plugins.compare.criteria import Criteria
from onnx2trt_plugins.compare.outputs import compare_outputs
from onnx2trt_plugins.model.emulation import Variant
from onnx2trt_plugins.model.io import onnx_file
from onnx2trt_plugins.passes.precision import heads
from tests import samples
from tests.compare.models import write

ROWS = 400
PROPOSALS = """objectness = MatMul(features, w) keys = Gather <axis = 1> (objectness, zero)
    best, order = TopK(keys, many) rows = Gather(features, order) places = Gather(anchors, order)"""
ALL_ROWS = "rows = Identity(features) places = Identity(anchors)"


def detector(path, proposes, shared=0.0):
    """The first feature scores the proposals, or else the boxes. `shared` comes and goes."""
    text = f"""g (float[{ROWS}, 8] x) => (float[n, 4] boxes, float[n] scores, int64[n] labels) {{
        hidden = MatMul(x, mix) raised = Add(hidden, shared) features = Sub(raised, shared)
        {PROPOSALS if proposes else ALL_ROWS}
        head = MatMul(rows, v) logits = Gather <axis = 1> (head, zero) all = Sigmoid(logits)
        offsets = Gather <axis = 1> (head, four) decoded = Add(places, offsets)
        batch = Unsqueeze(decoded, first) lines = Unsqueeze(all, both)
        found = NonMaxSuppression(batch, lines, most, overlap) kept = Gather <axis = 1> (found, two)
        boxes = Gather(decoded, kept) scores = Gather(all, kept) labels = Mod(kept, two)
    }}"""
    corners = np.column_stack(np.divmod(np.arange(ROWS) // (1 if proposes else 4), 20)) * 200.0
    corners[:, 0] += np.arange(ROWS) % 4 * 6  # in one stage, NMS keeps one of four neighbours
    mix = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0]
    floats = {"mix": mix, "w": mix.T, "v": np.roll(mix.T, int(proposes), axis=1), "overlap": 0.5}
    floats |= {"anchors": np.hstack([corners, corners + 100]), "shared": shared}
    ints = {"zero": 0, "two": 2, "four": [1, 2, 3, 4], "first": [0], "both": [0, 1]}
    ints |= {"many": [100], "most": [ROWS]}
    proto = onnx.load(write(path, text))
    for values, dtype in ((floats, np.float32), (ints, np.int64)):
        for name, value in values.items():
            proto.graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))
    onnx.save(proto, path)
    return path


def near_ties(proposes):
    x = np.random.default_rng(1).normal(size=(ROWS, 8)).astype(np.float32)
    x[:, 0] = 1 + x[:, 0] * 1e-3
    if not proposes:
        x[:, 0] += np.arange(ROWS) // 4 / 50
        x[80:, 0] += np.arange(ROWS - 80) % 4 / 10
    return {"x": x}


def converted(tmp_path, proposes, shared=0.0):
    source, half = detector(tmp_path / "a.onnx", proposes, shared), tmp_path / "b.onnx"
    report = rewrite(source, half, fp16=True, inputs=near_ties(proposes))
    return source, half, [found.node for found in report.findings if found.option == "--fp16"]


@pytest.mark.parametrize("proposes", [False, True])
def test_near_ties_keep_nothing_in_fp32_and_pass(proposes, tmp_path, monkeypatch):
    runs, run = [], Variant.run
    monkeypatch.setattr(Variant, "run", lambda *given: runs.append(1) or run(*given))
    source, half, kept = converted(tmp_path, proposes)
    assert not kept and len(runs) == (2 if proposes else 3)
    result = compare(source, half, inputs=near_ties(proposes))
    assert result and "near-ties explain this" in result.cases[0].outputs[0].message


@pytest.mark.parametrize("proposes", [False, True])
def test_near_ties_do_not_hide_a_node_that_spoils_the_heads(proposes, tmp_path):
    source, half, kept = converted(tmp_path, proposes, shared=3000.0)
    assert "raised" in kept and not {"objectness", "head"} & set(kept)
    assert compare(source, half, inputs=near_ties(proposes))


def plant(path, output, amounts):
    """Adds to the first row of an output."""
    proto = onnx.load(path)
    for node in proto.graph.node:
        for names in (node.input, node.output):
            names[:] = ["before" if name == output else name for name in names]
    constants = {"row": np.int64([[0]]), "amounts": amounts[None]}
    proto.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in constants.items())
    fault = helper.make_node("ScatterND", ["before", *constants], [output], reduction="add")
    proto.graph.node.append(fault)
    onnx.save(proto, path)


@pytest.mark.parametrize("proposes", [False, True])
@pytest.mark.parametrize(
    ("output", "amounts"),
    [
        ("boxes", np.float32([12, 12, 12, 12])),
        ("labels", np.int64(1)),
        ("scores", np.float32(-0.04)),
    ],
)
def test_near_ties_do_not_hide_one_wrong_box(output, amounts, proposes, tmp_path):
    source, half, _ = converted(tmp_path, proposes)
    plant(half, output, amounts)
    assert not compare(source, half, inputs=near_ties(proposes))


@pytest.mark.parametrize("proposes", [False, True])
def test_near_ties_do_not_hide_one_wrong_weight(proposes, tmp_path):
    source, half, _ = converted(tmp_path, proposes)
    name = "objectness" if proposes else "head"
    proto = onnx.load(half)
    head = next(node for node in proto.graph.node if node.name == name)
    weights = next(tensor for tensor in proto.graph.initializer if tensor.name == head.input[1])
    values = numpy_helper.to_array(weights).copy()
    values[0, 0] += 0.05
    weights.CopyFrom(numpy_helper.from_array(values, weights.name))
    onnx.save(proto, half)
    result = compare(source, half, inputs=near_ties(proposes))
    assert not result and f"takes off at MatMul node '{name}'" in result.summary


def test_a_keypoint_may_jump_between_near_equal_peaks(tmp_path):
    source, shapes = samples.path("tiny_keypoint_rcnn"), samples.shapes("tiny_keypoint_rcnn")
    report = rewrite(source, tmp_path / "b.onnx", fp16=True, **shapes)
    result = compare(source, tmp_path / "b.onnx", **shapes)
    messages = [c.message for case in result.cases for c in case.outputs if c.name == "keypoints"]
    assert result and report.multiply_adds == {"fp16": 1}
    assert any("near-ties explain this" in message for message in messages)


def spoil_head(path, name, row, column, amount):
    """Adds to one value of a head, through its input: the weights are a rotation."""
    proto = onnx.load(path)
    index, head = next((i, node) for i, node in enumerate(proto.graph.node) if node.name == name)
    weights = next(tensor for tensor in proto.graph.initializer if tensor.name == head.input[1])
    error = np.zeros((ROWS, 8), np.float16)
    error[row] = amount * numpy_helper.to_array(weights)[:, column]
    proto.graph.initializer.append(numpy_helper.from_array(error, "error"))
    proto.graph.node.insert(index, helper.make_node("Add", [head.input[0], "error"], ["wrong"]))
    proto.graph.node[index + 1].input[0] = "wrong"
    onnx.save(proto, path)


def small_boxes(tmp_path):
    """A hundred boxes, far apart and so small that an offset of 0.04 moves one."""
    source, half = detector(tmp_path / "a.onnx", proposes=False), tmp_path / "b.onnx"
    proto = onnx.load(source)
    anchors = next(tensor for tensor in proto.graph.initializer if tensor.name == "anchors")
    corners = np.column_stack(np.divmod(np.arange(ROWS), 20)) * 1.0
    corners[100:] = corners[99]
    values = np.hstack([corners, corners + 0.5]).astype(np.float32)
    anchors.CopyFrom(numpy_helper.from_array(values, "anchors"))
    onnx.save(proto, source)
    x = np.random.default_rng(1).normal(size=(ROWS, 8)).astype(np.float32)
    x[:, 0], x[:, 1:5] = np.linspace(2, -1, ROWS), x[:, 1:5] * 0.01
    x[100:, 0] -= 2
    rewrite(source, half, fp16=True, inputs={"x": x})
    assert compare(source, half, inputs={"x": x})
    return source, half, {"x": x}


@pytest.mark.parametrize("amount", [0.03, 0.08])
def test_a_box_that_a_head_moved_is_no_neighbour(amount, tmp_path):
    """The head as a whole agrees with the smaller error, and does not with the larger."""
    source, half, given = small_boxes(tmp_path)
    spoil_head(half, "head", 0, 1, amount)
    result = compare(source, half, inputs=given)
    assert not result and "is elsewhere" in result.summary


def test_near_ties_do_not_widen_the_users_tolerances(tmp_path):
    source, half, given = small_boxes(tmp_path)
    spoil_head(half, "head", 0, 1, 0.008)
    assert compare(source, half, inputs=given)
    assert not compare(
        source, half, inputs=given, iou=0.99, atol={"boxes": 0.003}, rtol={"boxes": 0}
    )


def test_near_ties_do_not_hide_overflow_in_a_proposal_that_only_b_has(tmp_path):
    source, half, _ = converted(tmp_path, proposes=True)
    given = near_ties(proposes=True)
    rejected = np.argsort(-given["x"][:, 0])[100:]
    proto = onnx.load(half)
    anchors = next(tensor for tensor in proto.graph.initializer if tensor.name == "anchors")
    values = numpy_helper.to_array(anchors).copy()
    values[rejected, 2] = np.inf
    anchors.CopyFrom(numpy_helper.from_array(values, "anchors"))
    onnx.save(proto, half)
    assert not compare(source, half, inputs=given)


def test_near_ties_do_not_hide_an_output_that_nothing_selects(tmp_path):
    """It enlarges the rounding of the first head, which A's values for that would remove."""
    source, half = detector(tmp_path / "a.onnx", proposes=True), tmp_path / "b.onnx"
    proto = onnx.load(source)
    proto.graph.node.append(helper.make_node("Softmax", ["sharp"], ["weights"]))
    proto.graph.node.insert(
        len(proto.graph.node) - 1, helper.make_node("Mul", ["keys", "gain"], ["sharp"])
    )
    proto.graph.initializer.append(numpy_helper.from_array(np.float32(1000), "gain"))
    proto.graph.output.append(
        helper.make_tensor_value_info("weights", onnx.TensorProto.FLOAT, [ROWS])
    )
    onnx.save(proto, source)
    given = near_ties(proposes=True)
    rewrite(source, half, fp16=True, inputs={"x": given["x"] * 0})
    result = compare(source, half, inputs=given)
    assert "weights" in [check.name for check in result.cases[0].outputs if not check.passed]
    assert rewrite(source, half, fp16=True, inputs=given).multiply_adds["fp32"]
    assert compare(source, half, inputs=given)


def test_heads_that_a_rewrite_joined_are_found(tmp_path):
    source, half = samples.path("tiny_keypoint_rcnn"), tmp_path / "b.onnx"
    shapes = samples.shapes("tiny_keypoint_rcnn")
    rewrite(source, half, fp16=True, **shapes)
    graph = onnx_file.load(half).graph
    places = heads.in_other(heads.stages(onnx_file.load(source).graph)[1], graph)
    assert len(places) == 2 and len(heads.tensors(places)) == 1

    proto = onnx.load(half)
    joined = next(node for node in proto.graph.node if heads.JOINED in node.name)
    bias = next(tensor for tensor in proto.graph.initializer if tensor.name == joined.input[2])
    values = numpy_helper.to_array(bias).copy()
    values[max(place.columns.stop for place in places.values()) - 1] += 0.5
    bias.CopyFrom(numpy_helper.from_array(values, bias.name))
    onnx.save(proto, half)
    assert not compare(source, half, **shapes)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_small_box_far_from_the_origin_may_not_move(precision):
    def passes(shift):
        boxes = np.float32([[1000, 1000, 1020, 1020]])
        a = {"boxes": boxes, "scores": np.float32([0.9])}
        return all(compare_outputs(a, a | {"boxes": boxes + shift}, Criteria(precision)))

    assert passes(1) and not passes(8 if precision == "fp16" else 80)


def test_near_ties_do_not_hide_one_wrong_box_that_has_no_score(tmp_path):
    source, half = detector(tmp_path / "a.onnx", proposes=False), tmp_path / "b.onnx"
    proto = onnx.load(source)
    del proto.graph.output[1:]
    onnx.save(proto, source)
    given = near_ties(proposes=False)
    given["x"][:, 0] += np.arange(ROWS) % 4 / 10
    given["x"][:4, 0] = 1 + np.arange(4) * 1e-6
    assert rewrite(source, half, fp16=True, inputs=given).multiply_adds == {"fp16": 1}
    assert compare(source, half, inputs=given)
    plant(half, "boxes", np.float32([12, 12, 12, 12]))
    assert not compare(source, half, inputs=given)
