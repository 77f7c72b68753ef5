"""Last stages that are read from what the model does with the rows that NMS keeps."""

import random

import numpy as np
import pytest

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.io.importer import from_proto
from onnx2trt_plugins.ops import has_size_tensor
from onnx2trt_plugins.passes.fuse.detection import first_rows, join_decode, loops
from onnx2trt_plugins.passes.fuse.detection.kept import stage
from onnx2trt_plugins.passes.pipeline import PASSES
from tests.fuzz.fragments import last_stages as stages
from tests.fuzz.generate import finish
from tests.fuzz.writer import FLOAT, Writer
from tests.passes.evidence import property_of
from tests.passes.fuse.detection.rewriting import rewritten, run

RANGES = {"n": (1, 9, 30), "h": (3, 9, 30), "b": (1, 2, 3)}


def program(write, opset=17, seed=0, **options):
    w = Writer(random.Random(seed), opset)
    return finish(w, write(w, **options), RANGES)


def converted(made, **options):
    """The nodes and findings of the rewritten program, whose results are the original's."""
    result, findings = rewritten(made.model, *PASSES, **options)
    for feeds in made.feeds:
        for want, got in zip(run(made.model, feeds), run(result, feeds), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
    return g.all_nodes(from_proto(result).graph), findings


def count(nodes, *ops):
    return sum(node.op in ops for node in nodes)


FUSED = [
    (stages.top_of_all_classes, {}, 1),
    (stages.top_of_all_classes, {"opset": 11, "pad": True}, 1),
    (stages.top_of_all_classes, {"centered": 1, "threshold": None, "count": 50}, 1),
    (stages.top_of_all_classes, {"change": "plus one"}, 1),
    (stages.top_of_all_classes, {"change": "without 0"}, 1),
    (stages.top_of_all_classes, {"change": "without 2"}, 1),
    (stages.nms_for_each_class, {}, 1),
    (stages.nms_for_each_class, {"change": "sorted whole"}, 1),
    (stages.nms_for_each_class, {"own_boxes": False, "test": "GreaterOrEqual", "most": 2}, 1),
    (stages.nms_for_each_class, {"test": "", "opset": 11}, 1),
    (stages.best_of_each_image, {}, 0),
    (stages.best_of_each_image, {"images": 1, "count": 12, "threshold": 0.0}, 0),
    (stages.list_over_batch, {}, 1),
    (stages.list_over_batch, {"images": 2, "centered": 1}, 1),
    (stages.map_over_images, {}, 0),
    (stages.map_over_images, {"images": 1}, 0),
]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("write", "options", "size_tensors"), FUSED)
def test_each_spelling_gets_one_op(write, options, size_tensors, seed):
    nodes, findings = converted(program(write, seed=seed, **options))
    assert (count(nodes, "BoxDetections"), count(nodes, "BoxNms")) == (1, 0), findings
    assert sum(map(has_size_tensor, nodes)) == size_tensors


NEAR_MISSES = [
    (stages.top_of_all_classes, {"change": "without 1"}, "neither the first nor the last"),
    (stages.top_of_all_classes, {"change": "negated keys"}, "uses"),
    (stages.top_of_all_classes, {"change": "swapped index"}, "does not sort by the scores"),
    (stages.top_of_all_classes, {"change": "worst first"}, "does not give the largest"),
    (stages.top_of_all_classes, {"change": "all kept"}, "counts boxes that the op would not"),
    (stages.top_of_all_classes, {"change": "order"}, "where the boxes stood"),
    (stages.best_of_each_image, {"threshold": -0.5}, "among the padding"),
    (stages.best_of_each_image, {"change": "counted backwards"}, "where the boxes stood"),
]


@pytest.mark.parametrize(("write", "options", "reason"), NEAR_MISSES)
def test_a_near_miss_stays_and_says_why(write, options, reason):
    nodes, findings = converted(program(write, **options))
    assert not count(nodes, "BoxDetections")
    assert any(f.op == "BoxDetections" and reason in f.reason for f in findings), findings


@pytest.mark.parametrize("change", ["other mask", "one threshold", "one overlap", "one moved"])
def test_classes_that_differ_are_not_ranked_by_one_op(change):
    nodes, _ = converted(program(stages.nms_for_each_class, most=3, change=change))
    assert count(nodes, "TopK", "LargeTopK") == 1


@pytest.mark.parametrize(
    "wrong",
    [{"score_test": "ge"}, {"iou_threshold": 0.3}, {"nms_groups": "none"}, {"max_detections": 4}],
    ids=str,
)
def test_the_check_alone_stops_a_misread_attribute(wrong, monkeypatch):
    op = stage.BoxDetections
    monkeypatch.setattr(stage, "BoxDetections", lambda **a: op(**a | wrong))
    nodes, findings = converted(program(stages.top_of_all_classes, most=20, count=40))
    assert not count(nodes, "BoxDetections")
    assert any("the check failed" in finding.reason for finding in findings), findings


def test_static_outputs_pass_a_ranking_for_each_image():
    nodes, _ = converted(program(stages.best_of_each_image), static_outputs=True)
    assert count(nodes, "BoxDetections") == 1


@pytest.mark.parametrize(("images", "stop_after"), [(1, 9), (3, 9), (3, 2)])
@property_of(loops.UNROLLED)
def test_a_loop_over_a_fixed_batch_is_unrolled(images, stop_after):
    nodes, _ = converted(program(stages.map_over_images, images=images, stop_after=stop_after))
    assert not count(nodes, "Loop")


@pytest.mark.parametrize("seed", range(3))
@property_of(first_rows.FIRST_ROWS)
def test_a_range_up_to_a_number_from_the_data_becomes_a_filter(seed):
    def write(w):
        boxes, scores = w.input(FLOAT, "h", 4, kind="boxes"), w.input(FLOAT, "h", stages.CLASSES)
        return [stages.padded_classes(w, boxes, scores, most=1 + seed, count=2 + 3 * seed)]

    nodes, _ = converted(program(write, seed=seed))
    assert not any(map(has_size_tensor, nodes))


@pytest.mark.parametrize("seed", range(3))
@property_of(join_decode.OWN_DECODE)
def test_the_op_takes_over_a_decode_that_nothing_else_reads(seed, monkeypatch):
    anchors = np.random.default_rng(seed).uniform(1, 4, (2, 40, 2)).astype(np.float32)

    def decoded_heads(w, images=1, rows=40):
        deltas, scores = (w.input(FLOAT, images, 40, n) for n in (4, stages.CLASSES))
        shift, scale = (w.Slice(deltas, [start], [start + 2], [2]) for start in (0, 2))
        center = w.Add(w.Mul(w.Mul(shift, 0.125), anchors[1]), anchors[0])
        half = w.Mul(w.Mul(w.Exp(w.Mul(scale, 0.25)), anchors[1]), 0.5)
        return w.Concat(w.Sub(center, half), w.Add(center, half), axis=2), scores

    monkeypatch.setattr(stages, "heads", decoded_heads)
    nodes, _ = converted(program(stages.best_of_each_image, seed=seed, images=1 + seed))
    assert (count(nodes, "BoxDetections"), count(nodes, "AnchorDecode", "Exp")) == (1, 0)


def test_a_filter_that_is_to_be_kept_stays():
    nodes, _ = converted(program(stages.nms_for_each_class), keep=frozenset({"NonZero"}))
    assert count(nodes, "NonZero")


def test_a_top_k_across_images_stays_and_says_why():
    def write(w):
        boxes, scores = stages.heads(w, "b")
        lines = w.Transpose(scores, perm=[0, 2, 1])
        found = w.NonMaxSuppression(boxes, lines, [3], [0.5], [0.25])
        rows = w.Gather(found, stages.best(w, w.GatherND(lines, found), 5, ""))
        return [w.GatherND(boxes, w.Gather(rows, [0, 2], axis=1)).typed(FLOAT, w.fresh(), 4)]

    nodes, findings = converted(program(write))
    assert count(nodes, "BoxNms") == 1
    assert any("does not fix its batch at 1" in finding.reason for finding in findings), findings
