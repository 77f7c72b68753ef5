import numpy as np
import pytest

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.ops import BoxDetections, PyramidRoiAlign, RegionProposals
from onnx2trt_plugins.passes.layout import counts
from tests.passes.evidence import property_of
from tests.passes.fuse.detection.cases import boxes_of
from tests.passes.graphs import normal, rewrite
from tests.passes.layout.graphs import model_of

SLOTS = 8
BOXES = {"layout": "rows", "coding": "none", "score_test": "gt"}
POOLER = PyramidRoiAlign(output_height=2, output_width=2, spatial_scales=(0.1,), counted=True)
STAGES = [RegionProposals(**BOXES, post_n=SLOTS), BoxDetections(**BOXES, max_detections=SLOTS)]


def model_and_feeds(stage, images=1, least=0, rows=None):
    """The first stage keeps no boxes, a few, or as many as it has slots."""

    def write(b, scores, boxes, maps):
        found, *_, count = stage.add(b, scores, boxes)
        own = b.Gather(found, images - 1)
        own = own if rows is None else b.Slice(own, [0], [rows])
        slots = b.Cast(b.Gather(b.Shape(own), 0), to=np.int32)
        count = b.Min(b.Max(b.Gather(count, images - 1), np.int32(least)), slots)
        pooled = POOLER.add(b, own, maps, count)
        heads = b.Unsqueeze(b.Slice(own, [0], [1], [1]), [0]), b.Unsqueeze(own, [0])
        last = BoxDetections(**BOXES, count_input=True).add(b, *heads, count)
        return [*pooled, *last, b.Neg(count)]

    boxes = boxes_of(np.random.default_rng(0), (images, 90))
    feeds = {"scores": normal(images, 90, 1), "boxes": boxes, "maps": normal(1, 2, 9, 9)}
    shifted = [feeds | {"scores": feeds["scores"] + np.float32(shift)} for shift in (-9, -1.8, 9)]
    return model_of(write, **feeds), shifted


def two_stages(*args, **change):
    model, all_feeds = model_and_feeds(*args, **change)
    result = rewrite(model)
    for feeds in all_feeds:
        result.agrees(**feeds)
    return result


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize("stage", STAGES)
@property_of(counts.WITHIN_SLOTS)
def test_the_clamp_goes(stage, images):
    assert two_stages(stage, images).ops["Min"] == 0


@pytest.mark.parametrize("change", [{"least": 1}, {"rows": SLOTS - 1}])
def test_a_tighter_clamp_stays(change):
    assert two_stages(STAGES[0], **change).ops["Min"] == 1


@property_of(counts.ONE_COUNT)
def test_plugins_read_the_count_of_a_single_image():
    result = two_stages(STAGES[0])
    for op in ("PyramidRoiAlign", "BoxDetections"):
        assert g.producer(result.only(op).inputs[-1]).op == "RegionProposals"
