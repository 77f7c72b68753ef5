"""Seeded nodes and inputs for the box ops, shared by the CPU and the GPU tests."""

from dataclasses import replace

import numpy as np

from onnx2trt_plugins.ops._decode_base import SIZE_TESTS
from onnx2trt_plugins.ops.anchor_decode import AnchorDecode
from onnx2trt_plugins.ops.box_detections import BoxDetections
from onnx2trt_plugins.ops.box_nms import BoxNms
from onnx2trt_plugins.ops.large_top_k import LargeTopK
from onnx2trt_plugins.ops.ranking import TESTS
from onnx2trt_plugins.ops.region_proposals import RegionProposals
from onnx2trt_plugins.ops.top_k_decode import TopKDecode

f32 = np.float32
SCORE_KINDS = ("random", "ties", "equal", "special")
CLAMP = 4.135166645050049


def pick(rng, *options):
    return options[rng.integers(len(options))]


def flip(rng):
    return bool(rng.integers(2))


def scores_of(rng, shape, kind):
    """Multiples of 1/256, so that two sigmoids are equal or clearly apart on any hardware."""
    if kind == "equal":
        return np.full(shape, 0.75, f32)
    step = 256 if kind == "random" else 2
    values = (np.round(rng.normal(0, 1.5, shape).clip(-6, 6) * step) / step).astype(f32)
    if kind == "special":
        for special in (np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0):
            values[rng.random(shape) < 0.03] = special
    return values


def boxes_of(rng, shape, extent=100.0):
    """Corner boxes around a few objects, as a trained detector gives them."""
    objects = rng.uniform(0.1, 0.9, (max(shape[-1] // 8, 1), 4)) * [extent, extent, 50, 50]
    chosen = objects[rng.integers(len(objects), size=shape)] + rng.normal(0, 3, (*shape, 4))
    center, half = chosen[..., :2], np.abs(chosen[..., 2:]) / 2
    return np.concatenate([center - half, center + half], -1).astype(f32)


def base_anchors(levels, per_cell):
    values = []
    for level, a in np.ndindex(levels, per_cell):
        half = 9.3 * 1.6**level * np.sqrt([0.6 + 0.4 * a, 1 / (0.6 + 0.4 * a)])
        values += [*-half, *half]
    return tuple(float(f32(v)) for v in values)


def inputs_for(
    op, rng, maps, *, images=2, per_cell=3, classes=1, groups=1, kind="random", dtype=f32
):
    """Inputs that fit a decoding op, for feature maps of the given heights and widths."""
    scores, deltas, anchors = [], [], []
    height, width = 8.0 * maps[0][0], 8.0 * maps[0][1]
    for h, w in maps:
        rows = per_cell * h * w
        shapes = {
            "planar": ((per_cell * classes, h, w), (4 * per_cell, h, w)),
            "interleaved": ((per_cell * classes, h, w), (per_cell, h, w, 4)),
            "channels_last": ((h, w, per_cell * classes), (h, w, 4 * per_cell)),
            "rows": ((rows, classes), (rows, 4 * groups)),
        }[op.layout]
        score = scores_of(rng, (images, *shapes[0]), kind)
        if getattr(op, "activation", "") == "softmax" and kind != "equal":
            # Few distinct rows, so that probabilities are equal or clearly apart.
            score = rng.normal(0, 2, (64, classes))[rng.integers(64, size=(images, rows))]
        delta = rng.normal(0, 0.4, (images, *shapes[1]))
        if op.coding == "none":
            delta = boxes_of(rng, (images, rows * groups), width).reshape(delta.shape)
        elif op.coding == "distances":
            delta = np.abs(delta) + 0.2
        if kind == "special":
            delta[rng.random(delta.shape) < 0.004] = np.nan
        scores.append(score.astype(dtype))
        deltas.append(delta.astype(dtype))
        anchors.append(boxes_of(rng, pick(rng, (rows,), (1, rows), (images, rows)), width))
    inputs = (scores if getattr(op, "scores_input", True) else []) + deltas
    if not op.base_anchors and op.coding != "none":
        inputs += anchors
    if op.base_anchors and not op.strides:
        inputs.append(f32([[height // max(h, 1), width // max(w, 1)] for h, w in maps]))
    if not op.image_size and (op.clip != "none" or op.center_inside or op.scale_min_size):
        info = f32([[height + 5 - n, width + 9 - n, 1 + n / 2] for n in range(images or 1)])
        info = info[: pick(rng, 1, len(info))]
        inputs.append(info if op.scale_min_size or flip(rng) else info[:, :2].copy())
    if getattr(op, "count_input", False):
        inputs.append(rng.integers(0, rows + 2, pick(rng, 1, images)).astype(np.int32))
    return inputs


def random_decoding(rng, levels, *, layout=None):
    layout = layout or pick(rng, "planar", "channels_last", "interleaved", "rows")
    coding = pick(rng, "center_size", "center_size", "center_size", "distances")
    if layout == "rows" and rng.random() < 0.25:
        coding = "none"
    grid = layout != "rows" and rng.random() < 0.7
    return {
        "layout": layout,
        "anchor_order": pick(rng, "hwa", "ahw"),
        "base_anchors": base_anchors(levels, 3) if grid else (),
        "strides": (8.0, 7.0, 16.0, 15.0, 30.0, 32.0)[: 2 * levels] if grid and flip(rng) else (),
        "grid_offset": pick(rng, 0.0, 0.5),
        "anchor_format": pick(rng, "corners", "midpoint", "center_size"),
        "anchor_plus_one": flip(rng),
        "coding": coding,
        "weights": pick(rng, (), (3.0, 2.0, 1.5, 1.25)),
        "stds": pick(rng, (), (0.7, 0.9, 1.1, 1.3)),
        "means": pick(rng, (), (0.1, -0.1, 0.2, 0.05)),
        "size_clamp": pick(rng, (), (0.3,), (-0.2, 0.4)),
        "corner_minus_one": flip(rng),
        "clip": pick(rng, "none", "image", "unit"),
        "clip_minus_one": flip(rng),
        "image_size": pick(rng, (), (), (45.0, 61.0, 1.5)),
        "size_test": pick(rng, "none", *SIZE_TESTS),
        "min_size": pick(rng, 0.0, 6.0),
        "scale_min_size": flip(rng),
        "size_plus_one": flip(rng),
        "center_inside": rng.random() < 0.25,
    }


def random_suppression(rng, levels, scale):
    return {
        "levels": levels,
        "score_test": pick(rng, "none", *TESTS),
        "score_threshold": pick(rng, 0.1, 0.1, 0.5, 0.5, 7.0),
        "pre_n": pick(rng, 0, 7 * scale, 30 * scale, 1000 * scale),
        "level_pre_n": pick(rng, (), (0, 3 * scale, 9 * scale), (9 * scale, 0, 1))[:levels],
        "merged_n": pick(rng, 0, 0, 12 * scale, 1000 * scale),
        "iou_threshold": pick(rng, 0.0, 0.3, 0.3, 0.7, 1.0),
        "nms_groups": pick(rng, "none", "offsets", "separate", "ordered_offsets"),
        "group_step": pick(rng, 0.0, 0.0, 20.0),
        "max_per_group": pick(rng, 0, 0, 3 * scale),
        "nms_plus_one": flip(rng),
    }


def random_maps(rng, levels, scale):
    side = int(6 * scale**0.5)
    first = rng.integers(side // 2, side + 1, 2)
    return [tuple(int(v) for v in -(-first // 2**level)) for level in range(levels)]


def random_data(rng):
    return {
        "images": pick(rng, 1, 2, 3),
        "kind": pick(rng, *SCORE_KINDS),
        "dtype": pick(rng, f32, f32, np.float16),
    }


def anchor_decode(rng, scale):
    fields = random_decoding(rng, 1)
    filtered = fields["size_test"] != "none" or fields["center_inside"]
    op = AnchorDecode(**fields, scores_input=filtered or flip(rng))
    return op, inputs_for(op, rng, random_maps(rng, 1, scale), **random_data(rng))


def top_k_decode(rng, scale):
    op = TopKDecode(
        **random_decoding(rng, 1),
        top_n=pick(rng, 1, 20 * scale, 130 * scale),
        activation=pick(rng, "none", "sigmoid"),
        rank_logits=flip(rng),
    )
    return op, inputs_for(op, rng, random_maps(rng, 1, scale), **random_data(rng))


def region_proposals(rng, scale):
    levels = pick(rng, 1, 2, 3)
    op = RegionProposals(
        **random_decoding(rng, levels),
        **random_suppression(rng, levels, scale),
        activation=pick(rng, "none", "sigmoid"),
        post_n=pick(rng, 5, 20 * scale, 200 * scale),
        rank_logits=flip(rng),
        filter_first=flip(rng),
    )
    return op, inputs_for(op, rng, random_maps(rng, levels, scale), **random_data(rng))


def box_detections(rng, scale):
    levels, classes = pick(rng, 1, 1, 3), pick(rng, 3, 4)
    decoding = random_decoding(rng, levels, layout=pick(rng, None, "rows"))
    rows = decoding["layout"] == "rows"
    op = BoxDetections(
        **decoding,
        **random_suppression(rng, levels, scale),
        activation=pick(rng, "none", "sigmoid", "softmax" if rows else "none"),
        max_detections=pick(rng, 5, 20 * scale, 100 * scale),
        background=pick(rng, "none", "first", "last"),
        select=pick(rng, "pairs", "rows"),
        count_input=levels == 1 and flip(rng),
    )
    groups = pick(rng, 1, classes, classes - (op.background != "none")) if rows else 1
    maps = random_maps(rng, levels, scale / 2)
    return op, inputs_for(op, rng, maps, classes=classes, groups=groups, **random_data(rng))


def in_one_tensor(op, inputs, padding):
    """The same BoxDetections case with `columns`. The padding holds NaN."""
    scores, deltas, *others = inputs
    unused = np.full((*scores.shape[:2], padding), np.nan, scores.dtype)
    packed = replace(op, columns=(deltas.shape[2], scores.shape[2]))
    return packed, [np.concatenate([deltas, scores, unused], 2), *others]


def one_list_case(seed, scale=1):
    """A random BoxDetections case of one level of rows."""
    cases = (random_case("BoxDetections", 100 * seed + i, scale) for i in range(100))
    return next((op, inputs) for op, inputs in cases if op.layout == "rows" and op.levels == 1)


def box_nms(rng, scale):
    op = BoxNms(
        center_point_box=flip(rng),
        max_per_class=pick(rng, 0, 1, 4 * scale, 4 * scale, 2**31 - 1, 2**31 - 1),
        iou_threshold=pick(rng, 0.0, 0.3, 0.6, 1.0),
        score_test=pick(rng, "none", *TESTS),
        score_threshold=pick(rng, 0.0, 0.5, 0.5, np.inf),
        **{name: rng.random() < 0.3 for name in ("max_input", "iou_input", "count_input")},
        **{name: flip(rng) for name in ("int32_indices", "class_column", "padded")},
    )
    op = replace(op, score_input=op.score_test != "none" and flip(rng))
    data = random_data(rng)
    images, size = data["images"], int(rng.integers(1, 40 * scale))
    boxes = boxes_of(rng, (images, size), 100 * scale**0.5)
    if op.center_point_box:
        boxes[..., 2:] -= boxes[..., :2]
    # Swapped corners, or negative sizes.
    boxes[:, ::7] = (
        boxes[:, ::7] * f32([1, 1, -1, 1]) if op.center_point_box else boxes[:, ::7, [2, 1, 0, 3]]
    )
    if data["kind"] == "special":
        boxes[rng.random(boxes.shape) < 0.01] = np.nan
    scores = scores_of(rng, (images, pick(rng, 1, 3), size), data["kind"])
    optional = [
        (op.max_input, np.array([pick(rng, -1, 3, 2**62)], np.int64)),
        (op.iou_input, f32([pick(rng, 0.4, 0.4, 1.5)])),
        (op.score_input, f32([-0.5])),
        (op.count_input, rng.integers(0, size + 2, pick(rng, 1, images)).astype(np.int32)),
    ]
    tensors = [boxes.astype(data["dtype"]), scores.astype(data["dtype"])]
    return op, tensors + [value for there, value in optional if there]


def large_top_k(rng, scale):
    shape = (*pick(rng, (), (2,), (2, 3)), int(rng.integers(1, 300 * scale)))
    op = LargeTopK(k=pick(rng, 7, 1, 100 * scale, 100 * scale, 2**31 - 1), largest=flip(rng))
    dtype = pick(rng, f32, f32, np.float16, np.int32, np.int64)
    if np.issubdtype(dtype, np.floating):
        return op, [scores_of(rng, shape, pick(rng, *SCORE_KINDS)).astype(dtype)]
    # Neighbours at the ends of the range, which no float tells apart.
    ends = rng.choice(np.array([np.iinfo(dtype).min, 0, np.iinfo(dtype).max - 50], dtype), shape)
    return op, [ends + rng.integers(0, 50, shape, dtype)]


MAKERS = {
    "AnchorDecode": anchor_decode,
    "TopKDecode": top_k_decode,
    "RegionProposals": region_proposals,
    "BoxDetections": box_detections,
    "BoxNms": box_nms,
    "LargeTopK": large_top_k,
}


def random_case(name, seed, scale=1):
    """An op with every attribute drawn at random, and inputs; `scale` multiplies the box count."""
    return MAKERS[name](np.random.default_rng([seed, scale]), scale)


def nan_passing_case(name, seed, test):
    """A random case whose filters are all `test`, with many NaN in its first two heads."""
    op, inputs = random_case(name, seed, 3)
    rng = np.random.default_rng(seed)
    for head in inputs[0], inputs[getattr(op, "levels", 1)]:
        head[rng.random(head.shape) < 0.03] = np.nan
    tests = {"score_test": test, "size_test": pick(rng, test, f"min_{test}")}
    return replace(op, **{k: v for k, v in tests.items() if hasattr(op, k)}), inputs


def assert_same(op, actual, expected):
    """Integers must be equal. Floats may differ by the rounding of exp and of an activation."""
    assert len(actual) == len(expected)
    for index in reversed(range(len(expected))):
        got, want, note = actual[index], expected[index], f"output {index} of {op}"
        assert (got.dtype, got.shape) == (want.dtype, want.shape), note
        if got.dtype.kind != "f" or isinstance(op, LargeTopK):
            np.testing.assert_array_equal(got, want, err_msg=note)
        else:
            is_boxes = got.ndim == 3 and got.shape[2] == 4
            np.testing.assert_allclose(got, want, 2e-6, 5e-4 if is_boxes else 1e-6, err_msg=note)


def empty_cases():
    """No images, no rows, and a level with no cells, by name."""
    rng = np.random.default_rng(0)
    grid = {"base_anchors": base_anchors(1, 3), "strides": (8.0, 8.0)}
    ops = [
        AnchorDecode(**grid, scores_input=True, size_test="ge"),
        TopKDecode(**grid, top_n=4),
        RegionProposals(**grid, pre_n=5, post_n=4),
        BoxDetections(layout="rows", activation="softmax", nms_groups="separate", max_detections=4),
        BoxDetections(**grid, select="rows", pre_n=5, merged_n=4, max_detections=4),
    ]
    cases = {}
    for i, op in enumerate(ops):
        name, classes = f"{type(op).__name__}{i}", 2 if isinstance(op, BoxDetections) else 1
        cases[f"{name}-no-rows"] = op, inputs_for(op, rng, [(0, 3)], classes=classes)
        cases[f"{name}-no-images"] = op, inputs_for(op, rng, [(2, 3)], images=0, classes=classes)
    op = RegionProposals(base_anchors=base_anchors(3, 3), levels=3, pre_n=5, post_n=9)
    cases["empty-level"] = op, inputs_for(op, rng, [(4, 4), (0, 2), (1, 1)])
    for padded in (False, True):
        for images, classes, size in ((0, 2, 3), (2, 0, 3), (2, 2, 0)):
            inputs = [boxes_of(rng, (images, size)), np.ones((images, classes, size), f32)]
            cases[f"BoxNms-{images}x{classes}x{size}-{padded}"] = BoxNms(padded=padded), inputs
    for shape in ((0, 5), (2, 0)):
        cases[f"LargeTopK-{shape[0]}x{shape[1]}"] = LargeTopK(k=3), [np.ones(shape, f32)]
    return cases
