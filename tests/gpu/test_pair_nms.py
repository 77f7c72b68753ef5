"""BoxDetections on few rows whose classes cannot meet, where a block takes each class."""

from dataclasses import replace

import numpy as np
import pytest

from onnx2trt_plugins.ops import BoxDetections
from tests.gpu.agreement import assert_agrees, run_both
from tests.passes.fuse.detection.cases import (
    SCORE_KINDS,
    assert_same,
    f32,
    in_one_tensor,
    inputs_for,
    one_list_case,
    pick,
)

FAST_RCNN = BoxDetections(
    layout="rows",
    activation="softmax",
    background="first",
    clip="image",
    size_test="ge",
    score_test="gt",
    score_threshold=0.05,
)


def check(op, inputs, misalign=False):
    actual, expected = run_both(op, inputs, misalign=misalign)
    assert_same(op, actual, expected)
    return actual


@pytest.mark.parametrize("seed", range(40))
def test_random_attributes(seed):
    op, inputs = one_list_case(seed, scale=1 + 9 * (seed % 3 == 0))
    groups = pick(np.random.default_rng(seed), "offsets", "ordered_offsets")
    if op.clip == "none" or seed % 4 == 0:
        op = replace(op, nms_groups="separate")
    else:
        op = replace(op, nms_groups=groups, group_step=0.0, nms_plus_one=False)
    slots = min(op.max_detections, 128)
    op = replace(op, pre_n=0, merged_n=0, max_per_group=0, max_detections=slots)
    case = in_one_tensor(op, inputs, padding=3) if seed % 2 else (op, inputs)
    check(*case, misalign=seed % 5 == 0)


@pytest.mark.parametrize(
    ("rows", "classes"),
    [(1, 2), (700, 2), (1024, 5), (1025, 5), (99, 32), (99, 96), (99, 97), (9, 256), (9, 257)],
)
def test_sizes_around_each_limit(rows, classes):
    op, rng = replace(FAST_RCNN, score_threshold=1e-3), np.random.default_rng(0)
    sizes = {"per_cell": 1, "classes": classes, "groups": classes}
    inputs = inputs_for(op, rng, [(rows, 1)], **sizes, dtype=np.float16)
    assert check(*in_one_tensor(op, inputs, padding=1))[-1].any()


@pytest.mark.parametrize("kind", SCORE_KINDS)
@pytest.mark.parametrize("groups", ["offsets", "ordered_offsets", "separate"])
def test_ties_and_special_scores(groups, kind):
    op = replace(FAST_RCNN, activation="none", nms_groups=groups, count_input=True)
    check(op, inputs_for(op, np.random.default_rng(1), [(15, 20)], classes=7, kind=kind))


def test_more_kept_than_shared_memory_holds():
    """No boxes overlap and all scores tie, so no class can stop early."""
    boxes = np.arange(130, dtype=f32)[:, None] * f32([10, 0, 10, 0]) + f32([0, 0, 9, 9])
    op = BoxDetections(layout="rows", coding="none", nms_groups="separate")
    outputs = assert_agrees(op, [np.ones((1, 130, 70), f32), boxes[None]])
    assert outputs[3].tolist() == [list(range(100))]


@pytest.mark.parametrize("select", ["pairs", "best"])
@pytest.mark.parametrize("order", ["random", "falling", "one warp", "one bin"])
@pytest.mark.parametrize("step", [0, 2, 10])
def test_a_crowded_class(step, order, select):
    """The boxes are equal, a chain in which each waits for the one before, or apart."""
    rng, place = np.random.default_rng(0), np.arange(1000, dtype=f32)
    scores = {
        "random": rng.random(1000),
        "falling": 1 - place / 1001,
        "one warp": (rng.random(1000) + (place % 16 == 0)) / 2,
        "one bin": 0.999 + rng.random(1000) / 1000,
    }[order]
    scores = np.stack([scores, rng.random(1000) ** 8], 1).astype(f32)
    boxes = place[:, None] * f32([step, 0, step, 0]) + f32([0, 0, 9, 9])
    op = BoxDetections(layout="rows", coding="none", nms_groups="separate", select=select)
    assert_agrees(op, [scores[None], boxes[None]])
