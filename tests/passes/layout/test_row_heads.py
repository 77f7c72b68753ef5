from dataclasses import replace

import numpy as np
import pytest

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.ops import BoxDetections
from onnx2trt_plugins.passes.layout import row_heads
from tests.passes.evidence import property_of
from tests.passes.fuse.detection import detection_graphs
from tests.passes.fuse.detection.cases import boxes_of
from tests.passes.graphs import normal, rewrite
from tests.passes.layout.graphs import model_of

ROWS, CLASSES, FEATURES = 40, 5, 6
OP = BoxDetections(layout="rows", background="first", max_detections=30)


def eighths(*shape, seed=0):
    """Sums of their products are exact, in any order and in half precision."""
    return np.round(normal(*shape, seed=seed) * 2) / np.float32(8)


def feeds(seed):
    rois = boxes_of(np.random.default_rng(seed), (ROWS,))
    return {"x": eighths(ROWS, FEATURES, seed=seed), "rois": rois}


def rewritten(write, **options):
    result = rewrite(model_of(write, **feeds(0)), **options)
    for seed in range(3):
        assert result.agrees(1e-5, **feeds(seed))[4].all()
    return result


def second_stage(activation="Softmax", groups=CLASSES, change="", **options):
    def write(b, x, rois):
        weights, bias = eighths(CLASSES, FEATURES, seed=1), eighths(CLASSES, seed=2)
        bias = eighths(ROWS, CLASSES) if change == "a bias for each row" else bias
        logits = b.Gemm(x, weights, bias, transB=1, alpha=0.5 if change == "alpha" else 1.0)
        deltas = b.Gemm(b.Neg(x) if change == "other input" else x, eighths(FEATURES, 4 * groups))
        scores = b.Cast(logits, to=np.float16) if change == "half activation" else logits
        scores = b.Softmax(scores, axis=0) if change == "across rows" else scores
        scores = b.one(activation, scores) if activation else scores
        deltas = b.Sigmoid(deltas) if change == "activated deltas" else deltas
        heads = [b.Unsqueeze(b.cast(x, np.float32), [0]) for x in (scores, deltas)]
        return [*OP.add(b, *heads, rois), *([logits] if change == "other reader" else [])]

    return rewritten(write, **options)


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("groups", [1, CLASSES - 1, CLASSES])
@pytest.mark.parametrize("activation", ["Softmax", "Sigmoid", ""])
@property_of(row_heads.ONE_LAYER)
def test_the_op_reads_one_layer(activation, groups, fp16):
    result = second_stage(activation, groups, fp16=fp16)
    node = result.only("BoxDetections")
    assert node.attrs["columns"] == [4 * groups, CLASSES]
    assert node.attrs["activation"] == (activation.lower() or "none")
    assert g.producer(g.producer(node.inputs[0]).inputs[0]) is result.only("Gemm")
    weights = result.only("Gemm").inputs[1]
    assert weights.dtype == (np.float16 if fp16 else np.float32)
    assert weights.shape[0] % 8 == 0


@pytest.mark.parametrize(
    "change",
    [
        "alpha",
        "a bias for each row",
        "other input",
        "other reader",
        "activated deltas",
        "half activation",
    ],
)
def test_layers_that_stay_apart(change):
    assert second_stage(change=change).ops["Gemm"] == 2


@pytest.mark.parametrize(("op", "count"), [("Gemm", 2), ("Softmax", 1)])
def test_keep_holds_the_layers_and_the_activation(op, count):
    assert second_stage(keep=[op]).ops[op] == count


@property_of(row_heads.WIDENED)
def test_a_rewritten_file_gets_a_half_precision_head_later():
    result = rewrite(second_stage().proto, fp16=True)
    head = result.only("BoxDetections").inputs[0]
    assert g.producer(g.producer(head).inputs[0]) is result.only("Gemm")
    assert result.only("Gemm").inputs[1].dtype == np.float16
    for seed in range(3):
        result.agrees(1e-5, **feeds(seed))


def test_a_softmax_across_rows_stays():
    assert second_stage("", change="across rows").ops["Softmax"] == 1


def test_a_whole_second_stage():
    head = replace(detection_graphs.HEADS["torchvision"], layers=True)
    result = rewrite(detection_graphs.build(head), profiles=detection_graphs.profiles(head))
    assert result.ops["Gemm"] == 1
    for seed in range(3):
        result.agrees(1e-4, **detection_graphs.feeds(head, seed))


def from_centres(order=(0, 1, 2, 3), factor=0.5, start=0, commuted=False):
    def write(b, x, rois):
        corners = [b.Gather(rois, column, axis=1) for column in order]
        sizes = [b.Sub(corners[axis + 2], corners[axis]) for axis in (0, 1)]
        step = -1 if commuted else 1
        halves = [b.Mul(*[size, b.tensor(factor)][::step]) for size in sizes]
        centers = [b.Add(*[corners[start + axis], halves[axis]][::step]) for axis in (0, 1)]
        anchors = b.Concat(*(b.Reshape(part, [-1, 1]) for part in centers + sizes), axis=1)
        heads = b.Unsqueeze(x, [0]), b.Unsqueeze(b.Slice(x, [0], [4], [1]), [0])
        op = replace(OP, anchor_format="center_size", anchor_plus_one=True)
        return op.add(b, *heads, anchors)

    return write


def anchor_format(**change):
    return rewritten(from_centres(**change)).only("BoxDetections").attrs["anchor_format"]


@pytest.mark.parametrize("commuted", [False, True])
@property_of(row_heads.CORNERS)
def test_the_op_finds_the_centres(commuted):
    assert anchor_format(commuted=commuted) == "corners"


@pytest.mark.parametrize("change", [{"order": (1, 0, 3, 2)}, {"factor": 0.25}, {"start": 2}])
def test_other_centres_stay(change):
    assert anchor_format(**change) == "center_size"
