"""The passes for RegionProposals, TopKDecode and AnchorDecode on unchanged stages."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from onnx2trt_plugins.model.profiles import sample_shapes
from onnx2trt_plugins.passes.fuse.detection import box_decode, region_proposals
from tests import samples
from tests.passes.fuse.detection.proposal_graphs import BASE, STYLES, Writer, build, feeds, profiles
from tests.passes.fuse.detection.rewriting import attributes, ops, rewritten, run
from tests.passes.graphs import normal, parse, rewrite

BOX_PASSES = region_proposals.apply, box_decode.apply
READ = {
    "torchvision": {
        "activation": b"sigmoid", "rank_logits": 1, "score_test": b"ge", "score_threshold": 0.375,
        "nms_groups": b"offsets", "size_test": b"ge", "min_size": 16, "size_clamp": [1.5],
    },
    "detectron2": {"stds": [0.5, 0.5, 0.25, 0.25], "size_test": b"gt", "score_test": b"none"},
    "mmdeploy": {"clip": b"unit", "size_clamp": [-1.5, 1.5], "score_test": b"gt"},
    "py-faster-rcnn": {"filter_first": 1, "scale_min_size": 1, "nms_plus_one": 1, "min_size": 13},
    "caffe2": {"corner_minus_one": 1, "center_inside": 1, "clip_minus_one": 1, "filter_first": 0},
}  # fmt: skip


def agree(original, result, inputs):
    expected = run(original, inputs)
    for want, got in zip(expected, run(result, inputs), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    return expected


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("name", STYLES)
def test_each_convention_becomes_one_node_with_its_numbers(name, dynamic):
    style = replace(STYLES[name], dynamic=dynamic)
    done = rewrite(build(style), profiles=profiles(style))
    assert not {"Exp", "TopK", "NonZero", "NonMaxSuppression", "If"} & set(done.ops)
    found = attributes(done.proto, "RegionProposals")
    wanted = READ[name] | {"pre_n": 60, "post_n": 50, "iou_threshold": 0.625}
    assert {key: found[key] for key in wanted} == wanted
    assert found["strides"] == [8, 8, 16, 16][: 2 * style.levels]
    for seed in range(3):
        assert agree(done.original, done.proto, feeds(style, seed))[0].size
    nothing = {k: np.full_like(v, -99) if k[0] in "sd" else v for k, v in feeds(style, 0).items()}
    assert not agree(done.original, done.proto, nothing)[0].any()


@pytest.mark.parametrize("clip", ["image", "limit first"])
@pytest.mark.parametrize("name", ["py-faster-rcnn", "caffe2"])
def test_an_image_under_a_pixel_is_clipped_in_the_graphs_order(name, clip):
    """Seeded inputs give such a size, and the limit is then below 0."""
    style = replace(STYLES[name], clip=clip)
    done = rewrite(build(style), profiles=profiles(style))
    assert "RegionProposals" in done.ops
    tiny = feeds(style, 0) | {"info": np.float32([[0.9, 0.7, 0.01]])}
    assert agree(done.original, done.proto, tiny)[0].size


@pytest.mark.parametrize("name", ["torchvision", "mmdeploy"])
def test_half_precision_heads_are_taken_before_their_cast(name):
    style = STYLES[name]
    original = build(style)
    for head in original.graph.input[1:]:
        cast = onnx.helper.make_node("Cast", [f"{head.name}.half"], [head.name], to=1)
        original.graph.node.insert(0, cast)
        head.name, head.type.tensor_type.elem_type = cast.input[0], onnx.TensorProto.FLOAT16
    ranges = [{k if k == "image" else f"{k}.half": v for k, v in profiles(style)[0].items()}]
    result, _ = rewritten(original, *BOX_PASSES, profiles=ranges)
    assert "RegionProposals" in ops(result)
    inputs = feeds(style, 0)
    agree(original, result, inputs | {f"{k}.half": np.float16(v) for k, v in inputs.items()})


class LevelByLevel(Writer):
    """An NMS for each level, then the best of all that they keep."""

    def stage(self):
        b, kept = self.b, []
        for level in range(self.s.levels):
            boxes, scores = self.filtered(*self.level(level))
            found = b.NonMaxSuppression(boxes, b.Unsqueeze(scores, [1]), [20], [self.s.iou])
            kept.append([b.Gather(b.Gather(x, 0), self.column(found, 2)) for x in (boxes, scores)])
        boxes, scores = (b.Concat(*parts, axis=0) for parts in zip(*kept, strict=True))
        scores, index = b.many("TopK", 2, scores, b.Min(b.Shape(scores), [30]))
        return [b.Gather(boxes, index), scores]


def test_levels_with_an_nms_each_get_an_op_each():
    style = STYLES["detectron2"]
    done = rewrite(LevelByLevel(style).model(), profiles=profiles(style))
    assert done.ops["RegionProposals"] == 2
    assert len(agree(done.original, done.proto, feeds(style, 1))[0]) == 30


def test_base_anchors_are_those_of_the_graph():
    style = STYLES["py-faster-rcnn"]
    found = attributes(
        rewritten(build(style), *BOX_PASSES, profiles=profiles(style))[0], "RegionProposals"
    )
    assert found["anchor_plus_one"]
    assert found["base_anchors"] == (BASE - [0, 0, 1, 1]).ravel().tolist()


def test_strides_that_follow_the_image_size_are_an_input():
    original = onnx.load(samples.path("tiny_rpn"))
    result, _ = rewritten(original, *BOX_PASSES)
    assert "strides" not in attributes(result, "RegionProposals")
    # 70 // 9 cells is a stride of 7, where multiples of 16 give 8.
    for size in ((64, 80), (70, 131)):
        image = np.random.default_rng(0).random((1, 3, *size), np.float32)
        assert len(agree(original, result, {"image": image})[0])


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize("decode_first", [True, False])
def test_the_best_without_nms_become_top_k_decode(images, decode_first):
    plain = replace(STYLES["detectron2"], levels=1, last="top", pre_n=150)
    style = replace(plain, images=images, decode_first=decode_first)
    done = rewrite(build(style), profiles=profiles(style))
    assert attributes(done.proto, "TopKDecode")["top_n"] == 150
    assert not {"Exp", "TopK"} & set(done.ops)
    rows = [agree(done.original, done.proto, feeds(style, seed))[0].shape[1] for seed in range(2)]
    assert rows == [144, 150]


def test_caffe_s_decode_with_its_masked_scores_becomes_anchor_decode():
    style = replace(STYLES["py-faster-rcnn"], last="decode", images=2)
    done = rewrite(build(style), profiles=profiles(style))
    assert set(done.ops) <= {"AnchorDecode", "Identity"}
    _, scores = agree(done.original, done.proto, feeds(style, 0))
    assert 0 < np.isneginf(scores).sum() < scores.size


SSD = """
    ssd ({0}[N, 40, 4] deltas, {0}[40, 4] priors) => ({0}[N, 40, 4] boxes) {{
        centre, size = Split <axis = -1, num_outputs = 2> (priors)
        scaled = Mul(deltas, variances)
        shift, growth = Split <axis = -1, num_outputs = 2> (scaled)
        moved = Mul(shift, size)
        middle = Add(centre, moved)
        factor = Exp(growth)
        extent = Mul(size, factor)
        half = Div(extent, two)
        near = Sub(middle, half)
        far = Add(near, extent)
        boxes = Concat <axis = -1> (near, far)
    }}
"""


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_priors_that_are_an_input_go_in_as_a_tensor(name, dtype):
    variances = np.array([0.1, 0.1, 0.2, 0.2], dtype)
    done = rewrite(parse(SSD.format(name), variances=variances, two=dtype(2)))
    found = attributes(done.proto, "AnchorDecode")
    assert (found["anchor_format"], found["stds"]) == (b"center_size", variances.tolist())
    inputs = {"deltas": normal(3, 40, 4), "priors": np.abs(normal(40, 4, seed=1))}
    done.agrees(8 * np.finfo(dtype).eps, **{k: v.astype(dtype) for k, v in inputs.items()})


def test_an_exponential_that_decodes_nothing_is_left_without_a_word():
    text = "f (float[N, 7] x) => (float[N, 7] y) { e = Exp(x) y = Mul(e, x) }"
    assert not rewrite(parse(text)).findings


def test_a_declined_stage_still_loses_what_cannot_be_built():
    style = replace(STYLES["torchvision"], change="one clamp")
    done = rewrite(build(style), profiles=profiles(style))
    assert "not decoded or clamped alike" in done.reasons("declined")
    assert done.ops["BoxNms"] + done.ops["BoxDetections"] == 1
    assert not {"NonZero", "NonMaxSuppression"} & set(done.ops)
    agree(done.original, done.proto, feeds(style, 0))


@pytest.mark.parametrize("kept", ["NonMaxSuppression", "TopK", "NonZero"])
def test_an_op_that_is_to_be_kept_stays(kept):
    style = STYLES["caffe2"]
    result, _ = rewritten(build(style), *BOX_PASSES, profiles=profiles(style), keep=[kept])
    assert kept in ops(result) and "RegionProposals" not in ops(result)


def test_only_needed_leaves_a_decode_native():
    style = replace(STYLES["detectron2"], levels=1, last="top")
    result, findings = rewritten(
        build(style), *BOX_PASSES, profiles=profiles(style), only_needed=True
    )
    assert "Exp" in ops(result) and not findings


class CornersInOrder(Writer):
    def passes(self, boxes, scores):
        x1, y1, x2, y2 = (self.column(boxes, i) for i in range(4))
        return self.b.And(self.b.Greater(x2, x1), self.b.Less(y1, y2))


def test_a_comparison_of_corners_is_a_size_filter():
    style = STYLES["detectron2"]
    done = rewrite(CornersInOrder(style).model(), profiles=profiles(style))
    found = attributes(done.proto, "RegionProposals")
    assert (found["size_test"], found["min_size"]) == (b"gt", 0)
    agree(done.original, done.proto, feeds(style, 0))


class FlattenedAndMeasured(Writer):
    def stage(self):
        boxes, _ = self.level(0)
        return [self.b.Reshape(boxes, [-1, 4]), self.b.Shape(boxes)]


def test_boxes_that_are_measured_and_reshaped_are_decoded_once():
    style = replace(STYLES["detectron2"], levels=1, images=2, last="decode")
    done = rewrite(FlattenedAndMeasured(style).model(), profiles=profiles(style))
    assert (done.ops["AnchorDecode"], done.ops["Exp"]) == (1, 0)
    agree(done.original, done.proto, feeds(style, 0))


class ImageByImage(Writer):
    def stage(self):
        b, deltas = self.b, self.inputs["deltas0"]
        anchors = b.Gather(self.anchors(0, deltas), [0])
        rows = b.Reshape(b.Transpose(deltas, perm=[0, 2, 3, 1]), [self.s.images, -1, 4])
        return [self.decode(anchors, b.Gather(rows, [n])) for n in range(self.s.images)]


def test_a_decode_of_one_image_of_a_batch_gets_only_its_deltas():
    style = replace(STYLES["detectron2"], levels=1, images=2, last="decode")
    done = rewrite(ImageByImage(style).model(), profiles=profiles(style))
    assert (done.ops["AnchorDecode"], done.ops["Exp"]) == (2, 0)
    agree(done.original, done.proto, feeds(style, 0))


class SortedAgain(Writer):
    def filtered(self, boxes, scores, *others):
        lists = super().filtered(boxes, scores, *others)
        index = self.best(0, lists[1], 2**40)
        return [self.take(x, index) for x in lists]


@pytest.mark.parametrize("name", ["torchvision", "caffe2"])
def test_a_last_sort_before_nms_changes_nothing(name):
    style = STYLES[name]
    done = rewrite(SortedAgain(style).model(), profiles=profiles(style))
    assert not attributes(done.proto, "RegionProposals")["merged_n"]
    agree(done.original, done.proto, feeds(style, 0))


def test_levels_that_are_decoded_and_then_joined_all_get_their_op():
    style = replace(STYLES["detectron2"], last="decode", size_test="")
    done = rewrite(build(style), profiles=profiles(style))
    assert (done.ops["AnchorDecode"], done.ops["Exp"]) == (2, 0)
    agree(done.original, done.proto, feeds(style, 0))


def test_sample_shapes_give_image_info_a_row_for_each_image():
    shapes = {"image": ["n", 3, "h", "w"], "info": ["m", 3], "boxes": ["k", 4]}
    inputs = [gs.Variable(name, np.float32, shape) for name, shape in shapes.items()]
    for sample in sample_shapes(inputs, []):
        assert sample["image"][0] == sample["info"][0] < sample["boxes"][0]


class CoordinatesFirst(Writer):
    """Boxes as `[N, 4, R]`, as corners or as centre and size."""

    def decode(self, anchors, deltas):
        b = self.b
        (near, far), (shift, scale) = (
            b.many("Split", 2, b.Transpose(x, perm=[0, 2, 1]), [2, 2], axis=1)
            for x in (anchors, deltas)
        )
        size = b.Sub(far, near)
        center = b.Add(b.Mul(shift, size), b.Add(near, b.Mul(size, 0.5)))
        size = b.Mul(b.Exp(scale), size)
        if self.changed("centred"):
            return b.Concat(center, size, axis=1)
        return b.Concat(b.Sub(center, b.Mul(size, 0.5)), b.Add(center, b.Mul(size, 0.5)), axis=1)


def test_boxes_with_their_coordinates_first_become_anchor_decode():
    style = replace(STYLES["mmdeploy"], levels=1, last="decode")
    done = rewrite(CoordinatesFirst(style).model(), profiles=profiles(style))
    assert done.ops["AnchorDecode"] == 1 and "Exp" not in done.ops
    assert agree(done.original, done.proto, feeds(style, 0))[0].shape[:2] == (2, 4)


class SortedAndReversed(Writer):
    def best(self, level, scores):
        b = self.b
        rising = b.many("TopK", 2, scores, b.Shape(scores, start=1), largest=0)[1]
        return b.Slice(b.Slice(rising, [-1], [-(2**62)], [1], [-1]), [0], [self.s.pre_n], [1])


@pytest.mark.parametrize(
    ("writer", "changes", "reason"),
    [
        (CoordinatesFirst, {"last": "decode", "size_test": "", "change": "centred"}, "and size"),
        (SortedAndReversed, {}, "on a tie"),
        (Writer, {"pre_n": 1}, "keeps only 1"),
    ],
)
def test_what_the_ops_cannot_give_is_declined_with_its_reason(writer, changes, reason):
    style = replace(STYLES["detectron2"], levels=1, **changes)
    _, findings = rewritten(writer(style).model(), *BOX_PASSES, profiles=profiles(style))
    assert findings[0].action == "declined" and reason in findings[0].reason
