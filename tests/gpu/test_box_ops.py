"""Each box plugin against its function body."""

import numpy as np
import pytest

from onnx2trt_plugins.compare import host
from onnx2trt_plugins.ops import AnchorDecode, BoxDetections, BoxNms, LargeTopK
from onnx2trt_plugins.ops.ranking import NAN_PASSING
from tests.gpu.agreement import assert_agrees, run_both
from tests.passes.fuse.detection.cases import (
    MAKERS,
    SCORE_KINDS,
    assert_same,
    boxes_of,
    empty_cases,
    f32,
    inputs_for,
    nan_passing_case,
    random_case,
    scores_of,
)
from tests.passes.fuse.detection.reference import expected
from tests.passes.fuse.detection.stages import STAGES, stage

EMPTY = empty_cases()
SLOW = pytest.mark.unsanitized
KINDS = [pytest.param(kind, marks=() if kind == "special" else SLOW) for kind in SCORE_KINDS]


def check(op, inputs, misalign=False):
    assert_same(op, *run_both(op, inputs, misalign=misalign))


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("name", MAKERS)
def test_small(name, seed):
    check(*random_case(name, seed), misalign=seed % 4 == 0)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("scale", [12, pytest.param(150, marks=SLOW)])
@pytest.mark.parametrize("name", MAKERS)
def test_larger(name, scale, seed):
    check(*random_case(name, seed, scale))


@pytest.mark.parametrize("limit_first", [False, True])
def test_a_limit_below_zero(limit_first):
    op = AnchorDecode(
        clip="image",
        clip_minus_one=True,
        clip_limit_first=limit_first,
        layout="rows",
        coding="none",
    )
    boxes = boxes_of(np.random.default_rng(0), (1, 50), 40)
    (clipped,) = assert_agrees(op, [boxes, f32([[0.25, 30]])])
    assert (clipped[..., 1::2] == (0 if limit_first else -0.75)).all()


@pytest.mark.parametrize("test", NAN_PASSING)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["TopKDecode", "RegionProposals", "BoxDetections", "BoxNms"])
def test_filters_that_pass_nan(name, seed, test):
    check(*nan_passing_case(name, seed, test))


@pytest.mark.parametrize("step", [0.0, 512.0])
@pytest.mark.parametrize("kind", ["ties", "equal", "special"])
def test_ties_class_by_class_without_a_selection(kind, step):
    op = BoxDetections(
        layout="rows", nms_groups="ordered_offsets", group_step=step, score_test="gt"
    )
    check(op, inputs_for(op, np.random.default_rng(0), [(20, 30)], classes=7, kind=kind))


@pytest.mark.parametrize("name", EMPTY)
def test_empty_tensors(name):
    # Older releases of ONNX Runtime cannot run a TopK on no rows.
    op, inputs = EMPTY[name]
    node = host.DefinedNode.of_op(op, inputs).node
    assert_same(op, host.run_node(node, inputs), expected(op, inputs))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", STAGES)
def test_full_size(name, kind):
    check(*stage(name, kind))


@pytest.mark.parametrize("size", [1000, 4819, pytest.param(20000, marks=SLOW)])
@pytest.mark.parametrize("layout", ["clustered", "apart", "equal", "chain"])
def test_nms_layouts(layout, size):
    rng = np.random.default_rng(size)
    scores, place = rng.random(size, f32), np.arange(size, dtype=f32)[:, None]
    boxes = {
        "clustered": boxes_of(rng, (size,), 1000),
        "apart": place * f32([10, 0, 10, 0]) + f32([0, 0, 9, 9]),
        "equal": place * 0 + f32([0, 0, 9, 9]),
        # Each box overlaps only its neighbours, so each decision waits for the one before.
        "chain": place * f32([2, 0, 2, 0]) + f32([0, 0, 9, 9]),
    }[layout]
    scores = -place[:, 0] if layout == "chain" else scores
    check(BoxNms(), [boxes[None], scores[None, None]])


@pytest.mark.parametrize("threshold", [np.nextafter(f32(1 / 3), f32(side)) for side in (0, 1 / 3)])
def test_iou_at_the_threshold(threshold):
    boxes = f32([[[0, 0, 2, 1], [1, 0, 3, 1]]])
    check(BoxNms(iou_threshold=float(threshold)), [boxes, f32([[[2, 1]]])])


@pytest.mark.parametrize("kind", KINDS)
def test_nms_of_many_classes(kind):
    rng = np.random.default_rng(0)
    op = BoxNms(max_per_class=100, score_test="gt", score_threshold=0.5)
    check(op, [boxes_of(rng, (2, 8400), 640), scores_of(rng, (2, 80, 8400), kind)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("length", "k"), [(20000, 5000), (1_000_003, 12000), (70001, 70001)])
def test_long_top_k(length, k, kind):
    check(LargeTopK(k=k), [scores_of(np.random.default_rng(0), (2, length), kind)])
