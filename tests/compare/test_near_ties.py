"""A choice that rounding flipped is no fault, and excuses none."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnx2trt_plugins import compare, rewrite
from onnx2trt_plugins.model.emulation import Variant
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
