"""PyramidRoiAlign, PasteMasks and HeatmapKeypoints against their function bodies."""

import dataclasses

import numpy as np
import pytest

from onnx2trt_plugins.compare import host
from onnx2trt_plugins.ops.heatmap_keypoints import HeatmapKeypoints
from onnx2trt_plugins.ops.paste_masks import PasteMasks
from onnx2trt_plugins.ops.roi_align import PyramidRoiAlign
from tests.gpu.agreement import assert_agrees, assert_same
from tests.passes.fuse.roi import cases

FPN = PyramidRoiAlign(cases.FPN_SCALES, 7, 7, 2, min_areas=cases.FPN_AREAS)
WILD_BOXES = np.array(
    [
        [np.nan, 0, 9, 9],
        [0, 0, np.inf, 9],
        [-np.inf, -np.inf, np.inf, np.inf],
        [-3e38, -3e38, 3e38, 3e38],
        [-1e9, -1e9, 1e9, 1e9],
        [1e20, 1e20, 2e20, 2e20],
        [30, 5, 2, 20],
        [30, 20, 2, 5],
        [0, 0, 0, 0],
        [2, 3, 20, 17],
    ],
    np.float32,
)


def seeds(count):
    """The sanitizer, which is slow, takes the first quarter."""
    marks = [()] * (count // 4) + [pytest.mark.unsanitized] * (count - count // 4)
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]


def tolerance(values):
    return 4e-3 if values.dtype == np.float16 else 2e-5


def pyramid(rng, channels, images=1):
    sizes = [(images, channels, int(416 * s), int(608 * s)) for s in cases.FPN_SCALES]
    return [rng.standard_normal(size, np.float32) for size in sizes]


def run_plugin(op, inputs):
    return host.run_node(host.DefinedNode.of_op(op, inputs).node, inputs)


@pytest.mark.parametrize("seed", seeds(120))
def test_roi_align(seed):
    op, inputs = cases.roi_align(seed)
    assert_agrees(op, inputs, atol=tolerance(inputs[1]), misalign=seed % 2 == 1)


@pytest.mark.parametrize("seed", seeds(160))
def test_roi_align_with_channels_last(seed):
    op, inputs = cases.roi_align(seed, channel_counts=(1, 3, 8, 8, 21, 24, 72, 136))
    op, inputs = cases.with_channels_last(op, inputs, ["maps", "both"][seed % 2])
    assert_agrees(op, inputs, atol=tolerance(inputs[1]), misalign=seed % 5 == 0)


@pytest.mark.parametrize("which", ["maps", "both"])
@pytest.mark.parametrize("rows", [0, 300, 900])
def test_many_boxes_give_the_same_with_channels_last(which, rows):
    """Blocks are cut otherwise once the boxes fill the GPU."""
    rng = np.random.default_rng(rows)
    inputs = [cases.boxes(rng, rows, 416, 608), *pyramid(rng, 72)]
    (first,) = run_plugin(FPN, inputs)
    expected = np.moveaxis(first, 1, 3) if which == "both" else first
    assert_same(run_plugin(*cases.with_channels_last(FPN, inputs, which)), [expected], atol=2e-5)


@pytest.mark.parametrize("which", ["maps", "both"])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_wild_boxes_give_the_same_with_channels_last(which, mode, sampling_ratio):
    op = PyramidRoiAlign((1.0,), 3, 3, sampling_ratio, mode=mode)
    inputs = [WILD_BOXES, np.random.default_rng(0).standard_normal((1, 8, 20, 24), np.float32)]
    (first,) = run_plugin(op, inputs)
    expected = np.moveaxis(first, 1, 3) if which == "both" else first
    assert_same(run_plugin(*cases.with_channels_last(op, inputs, which)), [expected], atol=2e-5)


@pytest.mark.parametrize("seed", seeds(60))
def test_roi_align_of_many_boxes_is_as_of_few(seed):
    """Few samples take another kernel."""
    op, inputs = cases.roi_align(seed)
    op = dataclasses.replace(op, sampling_ratio=seed % 4 + 1, counted=False)
    inputs = inputs[: 1 + len(op.spatial_scales) + op.batched]
    (few,) = assert_agrees(op, inputs, atol=tolerance(inputs[1]))
    repeats = (1 << 21) // (few.size * op.sampling_ratio**2) + 1
    many = [x if x.ndim == 4 else np.repeat(x, repeats, 0) for x in inputs]
    assert_same(run_plugin(op, many), [np.repeat(few, repeats, 0)], atol=tolerance(few))


@pytest.mark.unsanitized
@pytest.mark.parametrize(("rows", "channels"), [(0, 8), (5, 0), (20, 256), (1100, 131)])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_roi_align_sizes(rows, channels, sampling_ratio):
    rng = np.random.default_rng(rows)
    op = dataclasses.replace(FPN, sampling_ratio=sampling_ratio)
    inputs = [cases.boxes(rng, rows, 416, 608), *pyramid(rng, channels)]
    if channels:
        assert_agrees(op, inputs, atol=2e-5)
    else:
        assert run_plugin(op, inputs)[0].shape == (rows, 0, 7, 7)


@pytest.mark.parametrize("name", cases.NODE_CASES)
def test_roi_align_node_case(name):
    defined, inputs, outputs = cases.onnx_node_case(name)
    assert_same(host.run_node(defined.node, inputs), outputs, rtol=1e-3, atol=1e-7)


def test_roi_align_levels_change_at_exactly_their_areas():
    areas = np.array(cases.FPN_AREAS[1:], np.float32)
    boxes = np.zeros((6, 4), np.float32)
    boxes[:, 2], boxes[:, 3] = 256, np.concatenate([np.nextafter(areas, 0), areas]) / 256
    maps = [np.full((1, 1, 200, 200), level, np.float32) for level in range(4)]
    (pooled,) = assert_agrees(FPN, [boxes, *maps], atol=1e-6)
    np.testing.assert_allclose(pooled[:, 0, 0, 0], [0, 1, 2, 1, 2, 3], atol=1e-6)


def test_roi_align_gives_zeros_for_boxes_in_no_image():
    rng = np.random.default_rng(0)
    images = np.array([-1, 2, 2**40, -(2**62), 1])
    inputs = [cases.boxes(rng, 5, 416, 608, margin=0), *pyramid(rng, 5, images=2), images]
    (pooled,) = assert_agrees(dataclasses.replace(FPN, batched=True), inputs, atol=2e-5)
    assert pooled.any(axis=(1, 2, 3)).tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_roi_align_survives_wild_boxes(mode, aligned, sampling_ratio):
    op = PyramidRoiAlign((1.0,), 3, 3, sampling_ratio, aligned, mode)
    map_ = np.random.default_rng(0).standard_normal((1, 5, 20, 24), np.float32)
    (pooled,) = run_plugin(op, [WILD_BOXES, map_])
    assert np.isfinite(pooled).all() and not pooled[:3].any()
    # The body would take a billion samples of the larger ones.
    tame = np.array([[-300, -200, 400, 300], [-900, 2, 9, 7], WILD_BOXES[-1]], np.float32)
    np.testing.assert_array_equal(assert_agrees(op, [tame, map_], atol=2e-5)[0][-1], pooled[-1])


@pytest.mark.parametrize("seed", seeds(60))
def test_paste_masks(seed):
    op, inputs = cases.paste_masks(seed)
    assert_agrees(op, inputs, atol=tolerance(inputs[0]), misalign=seed % 2 == 1)


def test_paste_masks_into_large_images():
    rng = np.random.default_rng(0)
    masks, boxes = rng.random((9, 1, 28, 28), np.float32), cases.boxes(rng, 9, 601, 1003)
    assert_agrees(PasteMasks(1), [masks, boxes, np.array([601, 1003])], atol=2e-5, misalign=True)


@pytest.mark.parametrize("rows", [0, len(WILD_BOXES)])
def test_paste_masks_with_no_boxes_and_wild_ones(rows):
    masks = np.random.default_rng(0).random((rows, 1, 28, 28), np.float32)
    assert_agrees(PasteMasks(1), [masks, WILD_BOXES[:rows], np.array([37, 45])], atol=2e-5)


@pytest.mark.parametrize("seed", seeds(60))
def test_heatmap_keypoints(seed):
    assert_agrees(HeatmapKeypoints(seed % 4 == 0), cases.heatmaps(seed), misalign=seed % 2 == 1)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_heatmap_keypoints_with_special_values(special):
    rng = np.random.default_rng(0)
    maps = rng.standard_normal((4, 2, 14, 14), np.float32)
    maps[:, 0, 5, 6], maps[0, 1] = special, special
    assert_agrees(HeatmapKeypoints(), [maps, cases.boxes(rng, 4, 90, 90)])


def test_heatmap_keypoints_with_no_boxes_and_wild_ones():
    y, x = np.ogrid[:56, :56]
    maps = np.tile(-np.hypot(y - 20, x - 30).astype(np.float32), (len(WILD_BOXES), 1, 1, 1))
    assert_agrees(HeatmapKeypoints(), [maps[:0], WILD_BOXES[:0]])
    _, scores = run_plugin(HeatmapKeypoints(), [maps, WILD_BOXES])
    np.testing.assert_allclose(scores[2:6], 0, atol=1e-3)
    tame = assert_agrees(HeatmapKeypoints(), [maps[6:], WILD_BOXES[6:]])
    np.testing.assert_array_equal(tame[1], scores[6:])


@pytest.mark.unsanitized
@pytest.mark.parametrize("op", [PasteMasks(), PyramidRoiAlign((1.0,), 64, 64, 1)])
def test_outputs_of_more_than_2_to_the_31_elements(op):
    if host.cuda.free_memory() < 6 << 30:
        pytest.skip("needs 6 GB of free GPU memory")
    rng = np.random.default_rng(0)
    boxes = cases.boxes(rng, 2100, 60, 60, margin=0)
    if isinstance(op, PasteMasks):
        masks, size = rng.random((2100, 1, 8, 8)).astype(np.float16), np.array([1024, 1024])
        inputs, last = [masks, boxes, size], [masks[-1:], boxes[-1:], size]
    else:
        map_ = rng.random((1, 256, 60, 60)).astype(np.float16)
        inputs, last = [boxes, map_], [boxes[-3:], map_]  # fewer would take another kernel
    call = host.Plugin(host.DefinedNode.of_op(op, inputs).node).prepare(inputs)
    buffers = [host.cuda.Buffer(x.nbytes) for x in (*inputs[:2], *call.outputs)]
    for buffer, x in zip(buffers, inputs[:2], strict=False):
        host.cuda.upload(buffer.address, x)
    call.bind([buffer.address for buffer in buffers[:2]], [buffers[2].address], 0)
    call.enqueue()
    (expected,) = run_plugin(op, last)
    end = buffers[2].address + call.outputs[0].nbytes
    assert expected.any()
    assert_same([host.cuda.download(end - expected.nbytes, expected.shape, np.float16)], [expected])
