"""`--add-nms` against an independent numpy version, and what it refuses."""

import numpy as np
import onnx
import pytest

from onnx2trt_plugins.errors import ConversionError
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.cpu_session import Session
from onnx2trt_plugins.passes.add_nms.suggestion import suggestion_of_nms
from onnx2trt_plugins.passes.options import RewriteOptions
from onnx2trt_plugins.passes.pipeline import rewrite_model
from tests.passes.add_nms import heads
from tests.passes.add_nms.heads import described, detector, f32, names, passthrough
from tests.passes.graphs import Rewritten, load, normal, parse, profile

OUTPUTS = ["num_dets", "det_boxes", "det_scores", "det_classes"]
STATIC = "1,3,64,96"
RANGE = profile(images=((1, 3, 32, 32), (4, 3, 128, 160)))


def add(original, layout, **options):
    model = load(original)
    findings = rewrite_model(model, RewriteOptions(add_nms=layout, **options))
    proto = model.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    return Rewritten(original, proto, g.all_nodes(model.graph), findings)


def refusal(original, layout):
    with pytest.raises(ConversionError, match=f"^--add-nms {layout}: ") as caught:
        add(original, layout)
    return str(caught.value)


def assert_same(actual, expected, tolerance=0.0):
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, 100 * tolerance)


def declared(result):
    dims = {x.name: x.type.tensor_type.shape.dim for x in result.proto.graph.output}
    return {name: [d.dim_param or d.dim_value for d in shape] for name, shape in dims.items()}


@pytest.mark.parametrize("profiles", [(), RANGE])
@pytest.mark.parametrize("layout", ["yolov8", "yolov5", "yolox"])
def test_any_batch_and_size(layout, profiles):
    result = add(detector(layout), layout, profiles=profiles)
    assert list(declared(result)) == [*OUTPUTS, "output1"]
    assert result.size_tensors == 0
    for shape in ((1, 3, 32, 32), (3, 3, 64, 160), (2, 3, 128, 96)):
        images = normal(*shape)
        head, other = Session(result.original).run({"images": images})
        wanted = heads.expected(layout, head, size=shape[2:])
        assert wanted[0].all()
        assert_same(result.run(images=images), [*wanted, other], 1e-6)


def test_yolox_at_a_size_that_its_strides_do_not_divide():
    model, images = detector("yolox"), normal(1, 3, 75, 50)
    wanted = heads.expected("yolox", Session(model).run({"images": images})[0], size=(75, 50))
    assert_same(add(model, "yolox").run(images=images)[:4], wanted, 1e-6)


@pytest.mark.parametrize(("kind", "dtype"), [("float", f32), ("float16", np.float16)])
@pytest.mark.parametrize("classes", [0, 1, 5])
@pytest.mark.parametrize(("layout", "shape"), [("yolov8", "N,12,R"), ("yolov5", "N,R,12")])
def test_ties_thresholds_extras_and_empty_images(layout, shape, classes, kind, dtype):
    result = add(passthrough(kind, x=shape), f"{layout}:{classes}" if classes else layout)
    assert set(result.ops) == {"BoxDetections", "Unsqueeze"}
    for rows in (0, 1, 40, 700):
        head = heads.random_head(np.random.default_rng(rows), layout, 3, rows, 8, dtype)
        head[1] = np.minimum(head[1], 0.25)  # none is above the threshold
        assert_same(result.run(given_x=head), heads.expected(layout, head, classes))


def test_a_row_with_a_nan_score_is_dropped():
    head = f32([[[9, 9, 4, 4, np.nan, 0.9], [30, 30, 4, 4, 0.1, 0.8]]]).transpose(0, 2, 1)
    count, boxes, *_ = add(passthrough(x="1,6,R"), "yolov8").run(given_x=head.copy())
    assert count == 1 and boxes[0, 0].tolist() == [28, 28, 32, 32]


@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_classes_stay_apart_in_any_unit(scale):
    head = heads.random_head(np.random.default_rng(0), "yolov8", 1, 400, 80)
    head[:, :4] *= scale
    result = add(passthrough(x="1,84,400"), "yolov8")
    assert_same(result.run(given_x=head), heads.expected("yolov8", head))


@pytest.mark.parametrize("layout", ["boxes-scores", "auto"])
@pytest.mark.parametrize(
    "shapes",
    [
        {"a": "N,50,4", "b": "N,50,7"},
        {"b": "N,50,7", "a": "N,50,4"},
        {"a": "N,50,1,4", "b": "N,7,50"},
        {"b": "N,7,50", "a": "N,4,50"},
    ],
)
def test_boxes_and_scores_either_way_round(shapes, layout):
    head = heads.random_head(np.random.default_rng(0), "yolov5", 2, 50, 7)
    boxes, scores = heads.corners(head), head[..., 4:]
    forms = {"N,50,4": boxes, "N,50,1,4": boxes[:, :, None], "N,4,50": boxes.transpose(0, 2, 1)}
    forms |= {"N,50,7": scores, "N,7,50": scores.transpose(0, 2, 1)}
    feeds = {f"given_{name}": forms[shape].copy() for name, shape in shapes.items()}
    assert_same(add(passthrough(**shapes), layout).run(**feeds), heads.detections(boxes, scores))


def test_four_classes_are_told_from_boxes_by_name_or_not_at_all():
    head = heads.random_head(np.random.default_rng(0), "yolov5", 1, 50, 4)
    boxes, scores = heads.corners(head), head[..., 4:].copy()
    result = add(passthrough(det_scores="1,50,4", det_boxes="1,50,4"), "boxes-scores")
    assert list(declared(result)) == OUTPUTS
    actual = result.run(given_det_boxes=boxes, given_det_scores=scores)
    assert_same(actual, heads.detections(boxes, scores))
    assert "could hold the scores" in refusal(passthrough(a="1,50,4", b="1,50,4"), "boxes-scores")


def test_settings_change_the_defaults_and_the_declared_sizes():
    values = {"score_threshold": 0.5, "iou_threshold": 0.2, "max_detections": 300}
    settings = {f"BoxDetections.{name}": str(value) for name, value in values.items()}
    settings["BoxDetections.nms_groups"] = "none"
    result = add(passthrough(x="N,12,700"), "yolov8:5", settings=settings)
    shapes = [["N", 1], ["N", 300, 4], ["N", 300], ["N", 300], ["N", 300, 3]]
    assert declared(result) == dict(zip([*OUTPUTS, "det_extras"], shapes, strict=True))
    head = heads.random_head(np.random.default_rng(0), "yolov8", 2, 700, 8)
    wanted = heads.expected("yolov8", head, 5, score=0.5, overlap=0.2, slots=300, agnostic=True)
    assert_same(result.run(given_x=head), wanted)


def test_fp16_leaves_the_head_in_place():
    result = add(detector("yolov8", image=STATIC), "yolov8", fp16=True)
    assert g.producer(result.only("BoxDetections").inputs[0]).op == "Concat"
    assert result.only("Relu") and result.ops["Cast"]
    assert result.run(images=normal(1, 3, 64, 96))[0] > 0


@pytest.mark.parametrize("image", [STATIC, "N,3,H,W"])
@pytest.mark.parametrize(
    ("layout", "form", "story"),
    [
        ("yolov8", {}, "as yolov8 with 3 classes,"),
        ("yolov8", {"classes": 200}, "as yolov8 with 200 classes,"),
        ("yolov5", {}, "as yolov5 with 3 classes,"),
        ("yolov5", {"task": "detect", "names": names(3)}, "as yolov5 with 3 classes,"),
        ("yolov8", {"extras": 4, "task": "segment", "names": names(3)}, "3 classes and 4 extras"),
        ("yolov8", {"classes": 1, "extras": 6, "names": '["a"]'}, "1 class and 6 extras"),
        ("yolov8", {"task": "detect", "names": "{0: broken"}, "with 3 classes,"),
    ],
)
def test_auto_takes_the_one_layout_that_fits(layout, form, story, image):
    assert story in add(detector(layout, image=image, **form), "auto").reasons("set")


LEVELS = """g (float[1,3,8,8,14] x) => (float[1,384,14] y) {
    xy, wh, s, m = Split<axis=4>(x, sizes) p = Sigmoid(s) c = Concat<axis=4>(xy, wh, p, m)
    r = Reshape(c, flat) y = Concat<axis=1>(r, r) }"""


@pytest.mark.parametrize(
    ("model", "choices"),
    [
        (detector("yolox", image=STATIC), "yolov5, yolox"),
        (detector("yolov8", extras=4), "yolov8, yolov8:3"),
        (passthrough(x="1,84,84"), "yolov8, yolov5"),
        (passthrough(x="1,84,50"), "yolov8, yolov5"),
        (detector("yolov5", extras=32), "yolov5, yolov5:3"),
        (parse(LEVELS, sizes=[2, 2, 4, 6], flat=[1, -1, 14]), "yolov5, yolov5:3"),
    ],
)
def test_auto_lists_the_choices(model, choices):
    assert refusal(model, "auto").endswith(f"give one of {choices}")


ROTATED = """g (float[1,4,50] b, float[1,1,50] a) => (float[1,6,50] y) {
    c = Cos(a) s = Sin(a) u = Mul(b, c) v = Mul(u, s) y = Concat<axis=1>(v, a, a) }"""
TOP_ROWS = """g (float[1,900,6] x) => (float[1,300,6] y) { y, i = TopK<axis=1>(x, k) }"""
WITH_NMS = """g (float[1,50,4] b, float[1,2,50] s) => (int64[?,3] y) {
    y = NonMaxSuppression(b, s, k) }"""
LOGITS = """g (float[1,50,4] x) => (float[1,50,4] b, float[1,50,9] s) {
    b = Sigmoid(x) s = MatMul(x, w) }"""
CENTERS = LOGITS.replace("s = MatMul(x, w)", "t = MatMul(x, w) s = Softmax(t)")
FEATURES = "g (float[1,50,4] x) => (float[1,50,9] y) { y = MatMul(x, w) }"
SSD = """g (float[1,3,8,8] x) => (float[1,48,4] b, float[1,48,9] s) {
    r = Reshape(x, rows) b = Abs(r) t = MatMul(r, w) s = Softmax(t) }"""


def ssd(old="", new=""):
    return parse(SSD.replace(old, new), rows=[1, 48, 4], w=normal(4, 9), v=normal(9, 4), last=[2])


@pytest.mark.parametrize(
    ("model", "layout", "reason"),
    [
        (detector("yolov8", extras=1, task="obb"), "yolov8:3", "rotated boxes"),
        (parse(ROTATED), "yolov8", "rotated boxes"),
        (described(passthrough(x="1,300,6"), end2end=True), "auto", "end-to-end"),
        (described(passthrough(x="1,300,6"), args={"nms": True}), "yolov5", "end-to-end"),
        (parse(TOP_ROWS, k=[300]), "yolov5", "end-to-end: TopK node 'y'"),
        (parse(WITH_NMS, k=[9]), "auto", "has its NMS already, NonMaxSuppression node 'y'"),
        (parse(LOGITS, w=normal(4, 9)), "auto", "logits"),
        (parse(CENTERS, w=normal(4, 9)), "auto", "centres and sizes"),
        (parse(FEATURES, w=normal(4, 9)), "auto", "holds no scores"),
        (ssd(), "auto", "BoxDetections.background=first"),
        (ssd("b = Abs(r)", "u = MatMul(r, w) b = MatMul(u, v)"), "auto", "offsets from anchors"),
        (ssd("Softmax(t)", "ReduceMax(r, last)"), "auto", "each row's best score"),
        (detector("yolov8", extras=1, task='"obb"', names=names(3)), "auto", "rotated boxes"),
        (detector("yolov8", task="detect", names=names(2)), "auto", "yolov8:3 or yolov8:2"),
        (detector("yolov8", extras=4, task="pose", names="a,b,c"), "auto", "yolov8:CLASSES"),
        (passthrough(b="1,50,4", s="1,50,50"), "boxes-scores", "either axis"),
        (passthrough(b="1,50,4", s="2,50,3"), "boxes-scores", "two outputs"),
        (passthrough(boxes="1,9,4", scores="1,9,1", labels="1,9,1"), "auto", "could hold"),
        (passthrough(x="1,300,7"), "yolov8", "try yolov5"),
        (detector("yolov5", image=STATIC), "yolov8", "[1,378,8], 'output1' [1,24,2,3]; try yolov5"),
        (detector("yolov5", image=STATIC), "yolov8:3", "try yolov5"),
        (detector("yolov5"), "yolox", "try yolov5"),
        (detector("yolov8"), "yolov5", "try yolov8"),
        (detector("yolov8"), "yolov8:4", "with C = 4"),
        (detector("yolov8"), "boxes-scores", "two outputs"),
        (passthrough(x="1,1000"), "auto", "no layout fits"),
        (passthrough(x="1,7,50", y="1,7,50"), "yolov8", "one head"),
        (passthrough(x="1,7,50", num_dets="1"), "yolov8", "its own 'num_dets'"),
    ],
)
def test_refusals(model, layout, reason):
    assert reason in refusal(model, layout)


def test_nms_is_not_added_twice():
    assert "has its NMS already" in refusal(add(detector("yolov8"), "yolov8").proto, "auto")


def test_only_raw_heads_get_the_suggestion():
    def hint(model):
        return suggestion_of_nms(load(model), ())

    assert "`--add-nms yolov8` adds" in hint(detector("yolov8"))
    assert "`--add-nms yolov5` or `--add-nms yolox`" in hint(detector("yolox"))
    assert hint(detector("yolov8", extras=1, task="obb")) is None
    assert hint(add(detector("yolov8"), "yolov8").proto) is None
    tokens = """g (float[1,3,32,32] x) => (float[1,96,32] y) {
        t = Reshape(x, s) a = Softmax(t) y = MatMul(a, w) }"""
    assert hint(parse(tokens, s=[1, 96, 32], w=normal(32, 32))) is None


def test_no_suggestion_that_would_be_wrong_or_refused():
    text = """g (float[1,3,32,32] x) => (float[1,192,16] y) { t = Reshape(x, s) y = Softmax(t) }"""
    levels = """g (float[1,3,32,32] x) => (float[1,192,16] y, float[1,192,16] z) {
        z = Reshape(x, s) y = Sigmoid(z) }"""
    for form in (text, levels):
        assert suggestion_of_nms(load(parse(form, s=[1, 192, 16])), ()) is None


def test_the_metadata_alone_gets_the_suggestion():
    model = described(passthrough(x="1,7,50"), task="detect", names=names(3))
    assert "`--add-nms yolov8`" in suggestion_of_nms(load(model), ())
    assert suggestion_of_nms(load(described(model, task="text-generation")), ()) is None


def test_a_softmax_may_have_a_background():
    flag, image = "BoxDetections.background", normal(1, 3, 8, 8)
    assert flag in suggestion_of_nms(load(ssd()), ())
    assert flag in add(ssd(), "boxes-scores").reasons("set")
    result = add(ssd(), "boxes-scores", settings={flag: "first"})
    assert flag not in result.reasons("set")
    count, _, _, labels = result.run(x=image)
    assert count > 0 and labels[0, : count.item()].min() > 0


@pytest.mark.parametrize("rows", [1, 5, 50])
@pytest.mark.parametrize("layout", ["yolov8", "yolov5"])
def test_a_layout_that_is_asked_for_may_have_fewer_rows_than_values(layout, rows):
    head = heads.random_head(np.random.default_rng(0), layout, 2, rows, 80)
    result = add(passthrough(x=",".join(map(str, head.shape))), layout)
    assert_same(result.run(given_x=head), heads.expected(layout, head))


def test_names_tell_scores_from_landmarks():
    model = passthrough(landmarks="N,50,10", boxes="N,50,4", scores="N,50,2")
    assert list(declared(add(model, "auto"))) == [*OUTPUTS, "landmarks"]
