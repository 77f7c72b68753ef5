"""Heads that are read as the layers leave them: channels last, or scores beside deltas."""

from dataclasses import replace

import numpy as np
import pytest

from onnx2trt_plugins.compare import host
from onnx2trt_plugins.ops import AnchorDecode, BoxDetections, RegionProposals, TopKDecode
from tests.gpu.agreement import run_both
from tests.passes.fuse.detection.cases import (
    assert_same,
    base_anchors,
    in_one_tensor,
    inputs_for,
    one_list_case,
)

MAPS = [(37, 53), (19, 27), (10, 14)]


def check(op, inputs, misalign=False):
    actual, expected = run_both(op, inputs, misalign=misalign)
    assert_same(op, actual, expected)
    return actual


def grid(levels, order, per_cell=3):
    anchors = base_anchors(levels, per_cell)
    return {"layout": "channels_last", "anchor_order": order, "base_anchors": anchors}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("order", ["hwa", "ahw"])
@pytest.mark.parametrize(("per_cell", "scored"), [(1, True), (9, False), (15, True), (40, True)])
def test_every_box(per_cell, scored, order, dtype):
    op = AnchorDecode(**grid(1, order, per_cell), clip="image", scores_input=scored)
    op = replace(op, size_test="ge", min_size=12.0) if scored else op
    rng = np.random.default_rng(0)
    check(op, inputs_for(op, rng, MAPS[1:2], per_cell=per_cell, dtype=dtype), misalign=True)


@pytest.mark.parametrize("kind", ["random", "ties"])
@pytest.mark.parametrize("order", ["hwa", "ahw"])
@pytest.mark.parametrize("name", ["best", "proposals", "pairs", "rows"])
def test_selections_break_ties_in_the_order_of_the_anchors(name, order, kind):
    pyramid = {**grid(3, order), "levels": 3, "pre_n": 200, "clip": "image"}
    op, maps, classes = {
        "best": (TopKDecode(**grid(1, order), top_n=300), MAPS[:1], 1),
        "proposals": (RegionProposals(**pyramid, post_n=150), MAPS, 1),
        "pairs": (BoxDetections(**pyramid, score_test="gt"), MAPS, 5),
        "rows": (BoxDetections(**pyramid, select="rows"), MAPS, 40),
    }[name]
    rng = np.random.default_rng(0)
    check(op, inputs_for(op, rng, maps, classes=classes, kind=kind, dtype=np.float16))


@pytest.mark.parametrize("narrow", ["scores", "deltas"])
@pytest.mark.parametrize(
    "op",
    [
        AnchorDecode(**grid(1, "hwa"), scores_input=True),
        TopKDecode(**grid(1, "hwa"), top_n=50),
        RegionProposals(**grid(3, "hwa"), levels=3, pre_n=50, clip="image"),
        BoxDetections(**grid(3, "hwa"), levels=3, pre_n=50),
    ],
)
def test_heads_of_two_types(op, narrow):
    inputs = inputs_for(op, np.random.default_rng(0), MAPS[-op.level_count :])
    pairs = zip(op.input_names(), inputs, strict=True)
    check(op, [x.astype(np.float16) if name == narrow else x for name, x in pairs])


@pytest.mark.parametrize("seed", range(24))
def test_scores_beside_deltas(seed):
    op, inputs = one_list_case(seed, scale=1 + 11 * (seed % 4 == 0))
    check(*in_one_tensor(op, inputs, padding=seed % 3), misalign=seed % 2 == 0)


def test_rows_that_are_shorter_than_their_columns():
    op, (head, *others) = in_one_tensor(*one_list_case(0), padding=0)
    node = host.DefinedNode.of_op(op, [head, *others]).node
    with pytest.raises(host.PluginError, match="fewer than columns asks for"):
        host.run_node(node, [head[..., 1:].copy(), *others])
