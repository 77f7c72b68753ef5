"""Stages in fp16. ONNX's reference judges them: ONNX Runtime rounds only some fp16 tensors."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from pytest import approx

from onnx2trt_plugins.passes.fuse.detection import box_decode, box_detections, region_proposals
from onnx2trt_plugins.passes.fuse.detection.check.to_fp32 import convert_to_fp32
from tests.passes.fuse.detection import detection_graphs, proposal_graphs
from tests.passes.fuse.detection.proposal_graphs import STYLES, Writer, feeds, profiles
from tests.passes.fuse.detection.rewriting import attributes, ops, rewritten, run

BOX_PASSES = region_proposals.apply, box_detections.apply, box_decode.apply
HALF, SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT
KEPT_IN_SINGLE = ("NonMaxSuppression", "TopK", "Min", "Max", "Range")


def narrowed(model):
    """As converters do it: all in fp16, with casts around the ops that they leave in fp32."""
    model = onnx.shape_inference.infer_shapes(model)
    _narrow(model.graph, set())
    return model


def _narrow(graph, floats):
    infos = (*graph.input, *graph.output, *graph.value_info)
    floats = floats | {x.name for x in graph.initializer if x.data_type == SINGLE}
    for info in infos:
        if info.type.tensor_type.elem_type == SINGLE:
            info.type.tensor_type.elem_type = HALF
            floats.add(info.name)
    constants, nodes = list(graph.initializer), []
    for node in graph.node:
        for attribute in node.attribute:
            constants += [attribute.t] * attribute.HasField("t")
            if attribute.HasField("g"):
                _narrow(attribute.g, floats)
            if (attribute.name, attribute.i) == ("to", SINGLE):
                attribute.i = HALF
        nodes += _in_single(node, floats) if node.op_type in KEPT_IN_SINGLE else [node]
    for constant in (x for x in constants if x.data_type == SINGLE):
        values = numpy_helper.to_array(constant).astype(np.float16)
        constant.CopyFrom(numpy_helper.from_array(values, constant.name))
    graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )


def _in_single(node, floats):
    before, after, stem = [], [], node.output[0]
    for index, name in enumerate(node.input):
        if name in floats:
            node.input[index] = f"{stem}/in{index}"
            before.append(helper.make_node("Cast", [name], [node.input[index]], to=SINGLE))
    if stem in floats:
        node.output[0] = f"{stem}/out"
        after.append(helper.make_node("Cast", node.output[:1], [stem], to=HALF))
    return [*before, node, *after]


def widened(model):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    convert_to_fp32(copy.graph)
    return copy


def in_reference(model, inputs):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, inputs)


def halves(inputs):
    return {name: value.astype(np.float16) for name, value in inputs.items()}


@pytest.mark.parametrize(
    ("graphs", "style", "op"),
    [
        *((proposal_graphs, style, "RegionProposals") for style in STYLES.values()),
        (proposal_graphs, replace(STYLES["torchvision"], dynamic=False), "RegionProposals"),
        (proposal_graphs, replace(STYLES["caffe2"], last="top"), "TopKDecode"),
        (proposal_graphs, replace(STYLES["caffe2"], last="decode"), "AnchorDecode"),
        (detection_graphs, detection_graphs.HEADS["retinanet"], "BoxDetections"),
    ],
)
def test_a_stage_wholly_in_half_gets_the_op_that_it_gets_in_single(graphs, style, op):
    single = graphs.build(style)
    original = narrowed(single)
    result, _ = rewritten(original, *BOX_PASSES, profiles=graphs.profiles(style))
    onnx.checker.check_model(result, full_check=True)
    assert "Exp" not in ops(result)
    wanted = attributes(rewritten(single, *BOX_PASSES, profiles=graphs.profiles(style))[0], op)
    for name, value in attributes(result, op).items():
        assert value == (wanted[name] if isinstance(value, bytes) else approx(wanted[name], 1e-3))
    inputs = halves(graphs.feeds(style, 0))
    assert [x.dtype for x in run(result, inputs)] == [x.dtype for x in run(original, inputs)]
    inputs = {name: value.astype(np.float32) for name, value in inputs.items()}
    for want, got in zip(run(widened(original), inputs), run(widened(result), inputs), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-4)


@pytest.mark.parametrize("change", ["offset after clip", "grown for NMS", "one size test"])
def test_a_change_below_the_rounding_of_half_is_still_declined(change):
    style = replace(STYLES["detectron2"], change=change, amount=2.0**-7)
    result, findings = rewritten(
        narrowed(Writer(style).model()), *BOX_PASSES, profiles=profiles(style)
    )
    assert "RegionProposals" not in ops(result)
    assert any(f.action == "declined" and f.op == "RegionProposals" for f in findings)


class RoundedAnchors(Writer):
    """A table too large to fold, which the graph itself rounds."""

    def anchors(self, level, deltas):
        b = self.b
        grid = b.facts[super().anchors(level, deltas)].value
        return b.Cast(b.Cast(grid + np.float32(0.3), to=np.float16), to=np.float32)


def test_anchors_that_are_rounded_to_half_stay_rounded():
    style = replace(STYLES["detectron2"], dynamic=False, levels=1, decode_first=False)
    original = RoundedAnchors(style).model()
    result, _ = rewritten(original, *BOX_PASSES, profiles=profiles(style))
    assert "RegionProposals" in ops(result)
    inputs = feeds(style, 0)
    np.testing.assert_allclose(
        in_reference(result, inputs)[0], in_reference(original, inputs)[0], 0, 1e-4
    )


class RoundedScores(Writer):
    """Box maths in fp32, ranked by scores that tie in fp16."""

    sigmoid = False

    def level(self, level):
        b, name = self.b, f"scores{level}"
        scores = b.Cast(self.inputs[name], to=np.float16)
        self.inputs[name] = b.Cast(b.Sigmoid(scores) if self.sigmoid else scores, to=np.float32)
        return super().level(level)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_scores_that_tie_in_half_keep_their_ties(sigmoid):
    style = STYLES["detectron2"]
    writer = RoundedScores(style)
    writer.sigmoid = sigmoid
    original = writer.model()
    result, _ = rewritten(original, *BOX_PASSES, profiles=profiles(style))
    assert "RegionProposals" in ops(result)
    inputs = feeds(style, 1)
    for name in ("scores0", "scores1"):
        inputs[name] = np.random.default_rng(0).uniform(4, 4.1, inputs[name].shape).astype("f")
    (boxes, scores), found = in_reference(original, inputs), in_reference(result, inputs)
    assert len(set(scores)) < len(scores) / 2
    np.testing.assert_array_equal(found[1], scores)
    np.testing.assert_allclose(found[0], boxes, 1e-6, 1e-4)
