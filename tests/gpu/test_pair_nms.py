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


@pytest.mark.parametrize("slots", [1, 2, 127, 128, 129])
@pytest.mark.parametrize("groups", ["offsets", "ordered_offsets", "separate"])
@pytest.mark.parametrize(("low", "high"), [(0, 129), (-300, 0), (120, 400), (63, 66)])
def test_scores_on_the_edges_of_the_bins_that_stop_a_class(low, high, groups, slots):
    """There are 128 bins from 0 to 1, and classes tie at the last slot."""
    op = BoxDetections(layout="rows", clip="image", nms_groups=groups, max_detections=slots)
    rng = np.random.default_rng(0)
    scores, *others = inputs_for(op, rng, [(100, 1)], classes=9)
    check(op, [(rng.integers(low, high, scores.shape) / 128).astype(f32), *others])


@pytest.mark.parametrize("counts", [(0, 0), (0, 300), (-1, 1), (17, 999)])
def test_rows_past_the_count_hold_nan(counts):
    op = replace(FAST_RCNN, count_input=True)
    *inputs, _ = inputs_for(op, np.random.default_rng(0), [(100, 1)], classes=5, groups=5)
    for image, count in enumerate(counts):
        inputs[0][image, max(count, 0) :] = inputs[1][image, max(count, 0) :] = np.nan
    found = check(op, [*inputs, np.int32(counts)])[-1]
    assert (found > 0).tolist() == [count > 0 for count in counts]


@pytest.mark.parametrize("classes", [5, 100])
def test_the_softmax_takes_huge_and_masked_logits(classes):
    scores, *others = inputs_for(FAST_RCNN, np.random.default_rng(0), [(20, 1)], classes=classes)
    scores[:, ::2] *= 1e6
    scores[..., 2] = -np.inf
    assert check(FAST_RCNN, [scores, *others])[-1].all()


@pytest.mark.unsanitized
@pytest.mark.parametrize("images", [300, 1024, 1025])
def test_many_images(images):
    op = replace(FAST_RCNN, max_detections=5)
    check(op, inputs_for(op, np.random.default_rng(0), [(2, 1)], images=images, classes=3))


@pytest.mark.parametrize("most_rows", [1024, 1025, 5000])
def test_the_workspace_of_a_larger_head_serves(most_rows):
    """The larger head may take the other kernels."""
    rng = np.random.default_rng(0)
    small, large = (
        inputs_for(FAST_RCNN, rng, [(rows, 1)], per_cell=1, classes=9) for rows in (1000, most_rows)
    )
    for inputs in (small, large):
        inputs[2:] = inputs[2].reshape(-1, *inputs[2].shape[-2:])[:1], f32([[8000, 8000]])
    assert_same(FAST_RCNN, *run_both(FAST_RCNN, small, largest=large))
