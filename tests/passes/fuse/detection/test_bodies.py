"""The function bodies of the box ops against a second statement of their meaning."""

import numpy as np
import onnx
import pytest

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.ops import (
    AnchorDecode,
    BoxDetections,
    BoxNms,
    LargeTopK,
    RegionProposals,
    TopKDecode,
)
from tests.passes.fuse.detection.cases import (
    MAKERS,
    assert_same,
    empty_cases,
    f32,
    in_one_tensor,
    nan_passing_case,
    one_list_case,
    random_case,
)
from tests.passes.fuse.detection.reference import expected
from tests.passes.fuse.detection.running import model_of, run_body

EMPTY = empty_cases()
NEWEST_OPSET = 28


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("name", MAKERS)
def test_random_attributes(name, seed):
    op, inputs = random_case(name, seed)
    proto = model_of(op, inputs, 18 + seed % (NEWEST_OPSET - 17))
    onnx.checker.check_model(proto, full_check=True)
    assert_same(op, run_body(proto, inputs, optimize=seed % 3 == 0), expected(op, inputs))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["TopKDecode", "RegionProposals", "BoxDetections", "BoxNms"])
def test_filters_that_pass_nan(name, seed):
    op, inputs = nan_passing_case(name, seed, ("not_lt", "not_le")[seed % 2])
    assert_same(op, run_body(model_of(op, inputs), inputs), expected(op, inputs))


@pytest.mark.parametrize("seed", range(8))
def test_scores_beside_deltas(seed):
    op, inputs = one_list_case(seed)
    packed, joined = in_one_tensor(op, inputs, padding=seed % 3)
    assert_same(op, run_body(model_of(packed, joined), joined), expected(op, inputs))


@pytest.mark.parametrize("name", EMPTY)
def test_empty_tensors(name):
    op, inputs = EMPTY[name]
    assert_same(op, run_body(model_of(op, inputs), inputs), expected(op, inputs))


def run(op, *inputs):
    return run_body(model_of(op, inputs), inputs)


def test_nan_ranks_highest_and_ties_go_to_the_lower_index():
    x = f32([-0.0, np.inf, 0.0, np.nan, -np.inf, -np.nan])
    assert run(LargeTopK(), x)[1].tolist() == [3, 5, 1, 0, 2, 4]
    assert run(LargeTopK(largest=False), x)[1].tolist() == [4, 0, 2, 1, 3, 5]


@pytest.mark.parametrize(("groups", "count"), [("offsets", 1), ("separate", 2)])
def test_offsets_let_classes_meet_at_negative_coordinates(groups, count):
    op = BoxDetections(layout="rows", coding="none", nms_groups=groups, score_test="gt")
    boxes = f32([[[0, 0, 9, 9], [-10, -10, -1, -1]]])
    assert run(op, f32([[[0.9, 0], [0, 0.8]]]), boxes)[-1].tolist() == [count]


@pytest.mark.parametrize("name", ["TopKDecode", "RegionProposals", "BoxDetections"])
def test_output_shapes_are_known_without_running(name):
    op, inputs = random_case(name, 0)
    proto = model_of(op, inputs)
    declared = [[d.dim_value for d in o.type.tensor_type.shape.dim] for o in proto.graph.output]
    assert declared == [list(output.shape) for output in run_body(proto, inputs)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AnchorDecode(layout="nchw"), "one of planar, interleaved, rows"),
        (lambda: AnchorDecode(size_test="ge"), "needs scores_input"),
        (lambda: AnchorDecode(weights=(1.0, 2.0)), "weights must hold 4"),
        (lambda: TopKDecode(base_anchors=(0.0,) * 6), "four values an anchor"),
        (lambda: TopKDecode(top_n=0), "top_n is 0"),
        (lambda: RegionProposals(levels=9), "from 1 to 8"),
        (lambda: RegionProposals(levels=2, level_pre_n=(5,)), "level_pre_n must hold 2"),
        (lambda: BoxDetections(activation="softmax"), "softmax needs layout rows"),
        (lambda: BoxNms(iou_threshold=float("nan")), "iou_threshold is nan"),
        (lambda: run(TopKDecode(), f32([1])), "scores, deltas, anchors, image_info"),
        (lambda: run(BoxNms(), np.zeros((1, 1, 4)), np.zeros((1, 1, 1))), "both be float32"),
    ],
)
def test_wrong_attributes_and_inputs_are_named(make, message):
    with pytest.raises(Declined, match=message):
        make()
