from dataclasses import replace

import numpy as np
import pytest

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.passes.layout import channels_last
from tests.passes.evidence import property_of
from tests.passes.fuse.detection import detection_graphs, proposal_graphs
from tests.passes.graphs import normal, parse, rewrite

IMAGE = "m (float[n,3,h,w] x) => (float[?,?,?,?] y)"
WEIGHTS = {"k": normal(3, 3, 3, 3), "rows": normal(3 * 4 * 5, 2)}


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@property_of(channels_last.PAD_LAST)
def test_a_pad_between_convs(mode):
    text = f"""{{ c = Conv(x, k) r = Relu(c) s = Shape<start=2>(x) odd = Mod(s, two)
        p = Concat<axis=0>(start, odd) t = Pad<mode="{mode}">(r, p, v) y = Conv(t, k) }}"""
    result = rewrite(parse(IMAGE + text, 19, start=[0, 0, 2, 1, 0, 0], two=2, v=1.5, **WEIGHTS))
    assert result.only("DynamicPad").attrs["axes"] == [1, 2]
    for seed in range(4):
        result.agrees(1e-5, x=normal(2, 3, 7 + seed, 9 + seed // 2, seed=seed))


@pytest.mark.parametrize(
    "text", ["t = Pad(x, p, v) y = Conv(t, k)", "c = Conv(x, k) y = Pad(c, p, v)"]
)
def test_one_conv_is_no_reason(text):
    result = rewrite(parse(f"{IMAGE} {{ {text} }}", p=[0, 0, 1, 1] * 2, v=1.0, **WEIGHTS))
    assert (result.ops["DynamicPad"], result.ops["Transpose"]) == (1, 0)


def pooled(maps, head):
    text = f"""m (float[2,3,h,w] x, float[n,4] boxes, int64[n] images) => (float[?,?] y) {{
        c = {maps} r = RoiAlign<output_height=4, output_width=5>(c, boxes, images) {head} }}"""
    return rewrite(parse(text, **WEIGHTS))


@pytest.mark.parametrize(
    ("head", "layout"),
    [("d = Conv(r, k) y = Flatten(d)", "both"), ("f = Flatten(r) y = Gemm(f, rows)", "maps")],
)
@property_of(channels_last.ROI_ALIGN_LAST)
def test_roi_align_reads_maps_as_convs_leave_them(head, layout):
    result = pooled("Conv(x, k)", head)
    assert result.only("PyramidRoiAlign").attrs["channels_last"] == layout
    rng = np.random.default_rng(0)
    for count in (0, 1, 7):
        boxes = np.sort(rng.uniform(0, 12, (count, 2, 2)), 1).reshape(-1, 4).astype(np.float32)
        result.agrees(1e-4, x=normal(2, 3, 11, 14), boxes=boxes, images=rng.integers(2, size=count))


def test_maps_that_are_inputs_stay_as_they_are():
    result = pooled("Neg(x)", "y = Flatten(r)")
    assert (result.ops["PyramidRoiAlign"], result.ops["Transpose"]) == (1, 0)


PROPOSALS = proposal_graphs.STYLES["torchvision"]
PROFILES = proposal_graphs.profiles(PROPOSALS)
STAGES = {
    "RegionProposals": (proposal_graphs, PROPOSALS),
    "TopKDecode": (proposal_graphs, proposal_graphs.Style(last="top", size_test="")),
    "AnchorDecode": (proposal_graphs, proposal_graphs.Style(last="decode")),
    "BoxDetections": (detection_graphs, detection_graphs.HEADS["retinanet"]),
}


@pytest.mark.parametrize("op", STAGES)
@property_of(channels_last.HEADS_LAST)
def test_box_stages_read_heads_as_convs_leave_them(op):
    graphs, style = STAGES[op]
    result = rewrite(graphs.build(replace(style, layers=True)), profiles=graphs.profiles(style))
    assert result.only(op).attrs["layout"] == "channels_last"
    for seed in range(4):
        result.agrees(1e-4, **graphs.feeds(style, seed))


def test_heads_that_are_inputs_stay_as_they_are():
    result = rewrite(proposal_graphs.build(PROPOSALS), profiles=PROFILES)
    assert result.only("RegionProposals").attrs["layout"] == "planar"


@pytest.mark.parametrize(("sigmoid", "scores"), [("after", "Conv"), ("before", "Sigmoid")])
@pytest.mark.parametrize("rewritten_before", [False, True])
@property_of(channels_last.HEADS_LAST)
def test_half_precision_heads_are_not_widened(rewritten_before, sigmoid, scores):
    style = replace(PROPOSALS, layers=True, sigmoid=sigmoid)
    model = proposal_graphs.build(style)
    model = rewrite(model, profiles=PROFILES).proto if rewritten_before else model
    result = rewrite(model, profiles=PROFILES, fp16=True)
    heads = result.only("RegionProposals").inputs[:4]
    sources = [g.producer(g.producer(x).inputs[0]).op for x in heads]
    assert sources == [scores, scores, "Conv", "Conv"]
    for seed in range(2):
        feeds = proposal_graphs.feeds(style, seed).items()
        result.agrees(1e-4, **{name: np.round(x * 256) / 256 for name, x in feeds})
