"""`run`, on models that find a red patch, so that every box has a known place in its photo."""

import json
import os
import pickle
import re
import subprocess
import sys
import tracemalloc
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import polygraphy.backend.trt
import pytest
from PIL import Image

import onnx2trt_plugins
from onnx2trt_plugins.api import run as api
from onnx2trt_plugins.engine import child, gpu
from onnx2trt_plugins.model.cpu_session import Session
from tests import samples
from tests.cli.run import COMMAND, environment, run
from tests.compare.engine_stand_in import install_engine
from tests.compare.models import write

PATCH = (40, 20, 120, 60)
#: A [n, 3, 64, 64] image's pixels that are bright in the first channel, as one row of a YOLO.
FINDER = """
    start = Constant<value_ints=[0]>()  one = Constant<value_ints=[1]>()
    two = Constant<value_ints=[2]>()  half = Constant<value_float=0.6>()
    red = Gather<axis=1>(x, start)  bright = Greater(red, half)  hot = Cast<to=1>(bright)
    three = Constant<value_ints=[3]>()
    across = ReduceMax<keepdims=0>(hot, two)  down = ReduceMax<keepdims=0>(hot, three)
    x1 = ArgMax<axis=2>(across)  x2 = ArgMax<axis=2, select_last_index=1>(across)
    y1 = ArgMax<axis=2>(down)  y2 = ArgMax<axis=2, select_last_index=1>(down)
    ends = Concat<axis=2>(x1, y1, x2, y2, x1, x1)  floats = Cast<to=1>(ends)
    keep = Constant<value_floats=[1.0, 1.0, 1.0, 1.0, 0.0, 0.0]>()
    more = Constant<value_floats=[0.0, 0.0, 1.0, 1.0, 0.9, 1.0]>()
    kept = Mul(floats, keep)  y = Add(kept, more)
"""


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    photo().save("photos/a.png")


def photo(patch=PATCH):
    image = Image.new("RGB", (256, 128))
    image.paste("white", patch)
    return image


def described(model, **metadata):
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "m.onnx")
    return "m.onnx"


def finder(image="float[1, 3, 64, 64] x", first="", **metadata):
    write("m.onnx", f"g ({image}) => (float[n, 1, 6] y) {{ {first} {FINDER} }}")
    return described(onnx.load("m.onnx"), **metadata)


def constant(outputs, image=(1, 3, 64, 64), **metadata):
    arrays = {n: x if isinstance(x, np.ndarray) else np.float32(x) for n, x in outputs.items()}
    tensors = [onnx.numpy_helper.from_array(x, name) for name, x in arrays.items()]
    info = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Constant", [], [t.name], value=t) for t in tensors],
        "g",
        [info("x", 1, image)],
        [info(t.name, t.data_type, t.dims) for t in tensors],
    )
    opsets = [onnx.helper.make_opsetid("", 18)]
    return described(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), **metadata)


def found(model, inputs="photos", **keywords):
    (result,) = onnx2trt_plugins.run(model, inputs=inputs, **keywords).results
    return result.detections


def near(box):
    return pytest.approx(box, abs=0.01)


@pytest.mark.parametrize("letterbox", [False, True])
@pytest.mark.parametrize("kind", ["RGB", "L", "RGBA", "P", "rotated"])
def test_boxes_are_in_the_upright_photos_pixels(kind, letterbox):
    if kind == "rotated":
        exif = Image.Exif()
        exif[0x112] = 6
        photo().rotate(90, expand=True).save("photos/a.png", exif=exif)
    else:
        photo().convert(kind).save("photos/a.png")
    (one,) = found(finder(), letterbox=letterbox, draw="out")
    assert one.box == near(PATCH)
    drawn = Image.open("out/a.png")
    assert drawn.size == (256, 128) and 0x112 not in drawn.getexif()
    assert len(set(drawn.getpixel((80, 60)))) > 1 and drawn.getpixel((80, 45)) == (255, 255, 255)


def test_uint8_with_channels_last():
    first = "f = Cast<to=1>(image) x = Transpose<perm=[0, 3, 1, 2]>(f)"
    (one,) = found(finder("uint8[1, 64, 64, 3] image", first), letterbox=True, mean=[200])
    assert one.box == near(PATCH)


def test_letterbox_centres_on_grey_for_every_command():
    write("m.onnx", "g (uint8[1, 3, 8, 8] x) => (uint8[1, 3, 8, 8] y) { y = Identity(x) }")
    Image.new("RGB", (40, 20), "white").save("photos/a.png")
    y = onnx2trt_plugins.run("m.onnx", inputs="photos", letterbox=True).outputs["y"]
    assert y[0, 0, :, 0].tolist() == [114, 114, 255, 255, 255, 255, 114, 114]
    write(
        "b.onnx",
        "g (uint8[1,3,8,8] x) => (uint8[1,3,8,8] y) <uint8 k = {255}> { y = BitwiseOr(x, k) }",
    )
    run("compare", "m.onnx", "b.onnx", "--input=photos").succeeds()
    run("compare", "m.onnx", "b.onnx", "--input=photos", "--letterbox").fails(1, "differs")


def test_a_fixed_batch_reports_each_photo_once():
    photo((8, 8, 16, 16)).save("photos/b.png")
    photo((128, 64, 256, 128)).save("photos/c.png")
    run("run", finder("float[2, 3, 64, 64] x"), "--input=photos", "-o", "r.npz").succeeds()
    saved = np.load("r.npz")
    assert len(saved.files) == 3 * 4 and saved["b.png/y"].shape == (1, 1, 6)
    boxes = [saved[f"{name}.png/detections.boxes"].tolist() for name in "abc"]
    assert boxes == [[list(PATCH)], [[8, 8, 16, 16]], [[128, 64, 256, 128]]]


def test_a_list_of_boxes_for_each_image():
    photo().save("photos/b.png")
    outputs = {
        "boxes0": [[0, 0, 8, 8]] * 2,
        "scores0": [0.9, 0.8],
        "boxes1": [[8, 8, 16, 16]],
        "scores1": [0.7],
    }
    done = onnx2trt_plugins.run(constant(outputs, image=(2, 3, 64, 64)), inputs="photos")
    assert [[x.score for x in r.detections] for r in done.results] == [[0.9, 0.8], [0.7]]
    assert done.outputs["boxes0"].shape == (2, 4)


def test_an_open_size_comes_from_the_metadata():
    for image, right in (("float[1, 3, h, w] x", 15), ("float[1, 3, 64, 64] x", 30)):
        done = onnx2trt_plugins.run(finder(image, imgsz="[16, 32]"), inputs="photos")
        assert done.outputs["y"][0, 0, 2] == right


def test_compare_and_fp16_take_that_size_too():
    model = finder("float[1, 3, h, w] x", imgsz="[16, 32]")
    compared = onnx2trt_plugins.compare(model, model, inputs="photos")
    assert compared.cases[0].shapes == {"x": (1, 3, 16, 32)}
    text = """g (float[1, 3, h, w] x) => (float[1, 512] y)
        <float[1, 3, 1, 1] k = {1, 2, 3}, int64[2] flat = {1, 512}>
        { c = Conv(x, k) y = Reshape(c, flat) }"""
    proto = onnx.load(write(Path("fixed.onnx"), text))
    onnx.helper.set_model_props(proto, {"imgsz": "[16, 32]"})
    onnx.save(proto, "fixed.onnx")
    report = onnx2trt_plugins.rewrite("fixed.onnx", "half.onnx", fp16=True, inputs="photos")
    assert "--fp16 tried the model on 1 input." in report.notes


def test_a_closed_pipe_does_not_cost_the_saved_file():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "run", finder(), "--input=photos", "-o", "r.json"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment())
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
    assert len(json.loads(Path("r.json").read_text())["results"]) == 1


def test_names_stay_text():
    model = finder(names=repr({0: "cat", 1: "\x1b[2J<b>猫"}))
    result = run("run", model, "--input=photos", "-o", "r.json", "--draw=out")
    result.succeeds("1 detection", r"\x1b[2J<b>猫  0.900  [40, 20, 120, 60]")
    (saved,) = json.loads(Path("r.json").read_text())["results"]
    assert saved["detections"] == [
        {"box": list(PATCH), "score": 0.9, "label": 1, "name": "\x1b[2J<b>猫"}
    ]
    assert found(finder(names="[open('made', 'w'), 1]"))[0].name is None
    assert not Path("made").exists()
    Path("names.txt").write_bytes(b"\xef\xbb\xbfcat\r\ndog\r\n")
    assert found(finder(), names="names.txt")[0].name == "dog"


def test_rows_past_the_count_and_low_scores_are_left_out():
    model = constant(
        {
            "num_dets": np.int32([[2]]),
            "det_boxes": [[[1, 2, 30, 40], [5, 5, 9, 9], [50, 50, 7, 7]]],
            "det_scores": [[0.8, 0.1, 0.9]],
            "det_classes": np.int32([[3, 4, 5]]),
        }
    )
    assert [(x.box, x.label) for x in found(model)] == [((4, 4, 120, 80), 3)]
    assert len(found(model, score_threshold=0)) == 2
    run("run", model, "--input=photos").succeeds("1 detection, and 1 below")


def test_detrs_queries():
    logits = [[[-4, 5, 0], [-4, -4, 6], [-4, -4, 6]]]
    model = constant({"logits": logits, "pred_boxes": [[[0.5, 0.5, 0.25, 0.25]] * 3]})
    (one,) = found(model, letterbox=True)
    assert (one.box, one.label) == ((96, 32, 160, 96), 1) and one.score > 0.99


def test_tensorflows_y_comes_first():
    outputs = {"boxes": [[[0, 0.5, 0.25, 1]]], "classes": [[2]], "scores": [[0.7]]}
    model = constant(outputs, image=(1, 64, 64, 3))
    assert found(model)[0].box == (128, 0, 256, 32)
    assert found(model, box_format="xyxy")[0].box == (0, 64, 64, 128)
    run("compare", model, model, "--input=photos", "--html=p.html").succeeds()
    assert 'x="32.00" y="0.00" width="32.00" height="16.00"' in Path("p.html").read_text()


def test_an_input_for_the_images_size():
    write(
        "m.onnx",
        """g (float[1, 3, 64, 64] x, int64[1, 2] orig_target_sizes) => (float[1, 1, 4] boxes)
        <float[1, 1, 4] k = {0.25, 0.25, 0.5, 0.5}> { f = Cast<to=1>(orig_target_sizes)
        both = Concat<axis=1>(f, f)  boxes = Mul(k, both) }""",
    )
    for more in ([], ["orig_target_sizes=[[256,128]]"]):
        assert found("m.onnx", ["photos", *more])[0].box == (64, 32, 128, 64)


@pytest.mark.parametrize("form", ["input", "box", "prototypes"])
def test_masks(form):
    """Each covers the left half of the box."""
    outputs = {"boxes": [[[16, 24, 48, 40]]], "scores": [[0.9]], "labels": np.int64([[1]])}
    whole = np.zeros((1, 1, 64, 64), np.float32)
    whole[..., 24:40, 16:32] = 1
    if form == "prototypes":
        prototypes = np.concatenate([whole * 2 - 1, -whole], axis=1)
        outputs = {"output0": [[[16, 24, 48, 40, 0.9, 1, 1, 0]]], "output1": prototypes}
    else:
        outputs["masks"] = whole if form == "input" else whole[..., 24:40, 18:46]
    (one,) = found(constant(outputs), letterbox=True, draw="out")
    expected = np.zeros((128, 256), bool)
    expected[32:96, 64:128] = True
    assert (one.mask.to_array() != expected).sum() <= 4  # resizing rounds the corners
    drawn = Image.open("out/a.png")
    assert any(drawn.getpixel((100, 80))) and not any(drawn.getpixel((160, 80)))


def test_keypoints_and_rotated_boxes():
    model = constant({"y": [[[8, 16, 56, 48, 0.9, 0, 20, 40, 40, 44]]]}, kpt_shape="[2, 2]")
    assert found(model, letterbox=True, draw="out")[0].keypoints == ((80, 96), (160, 112))
    assert any(Image.open("out/a.png").getpixel((80, 96)))
    model = constant({"y": [[[32, 32, 20, 10, 0.9, 0, np.pi / 2]]]}, task="obb")
    assert found(model, letterbox=True, draw="out")[0].box == near((108, 24, 148, 104))


def test_what_add_nms_gives():
    head = np.zeros((1, 4 + 2 + 6, 84), np.float32)
    head[0, :, :2] = np.array([[32, 32, 16, 8, 0.1, 0.8, 30, 30, 1, 34, 34, 0]]).T
    constant({"y": head}, names="['a', 'b']", task="pose", kpt_shape="[2, 3]")
    assert found("m.onnx") is None
    onnx2trt_plugins.rewrite("m.onnx", "nms.onnx", add_nms="yolov8")
    (one,) = found("nms.onnx", letterbox=True)
    assert (one.name, one.box, one.keypoints[0]) == ("b", (96, 48, 160, 80), (120, 56, 1))


def test_other_outputs_are_summarized_and_saved():
    outputs = {"y": [[1, 2, 3, 4]], "z": [np.nan, 2]}
    model = constant(outputs, names="['a', 'b', 'c', 'd']")
    result = run("run", model, "-o", "r.json")
    result.succeeds("min 1, max 4, mean 2.5; highest: d 4, c 3", "1 NaN", "were random")
    (saved,) = json.loads(Path("r.json").read_text())["results"]
    assert saved["detections"] is None and saved["outputs"]["z"]["values"] == [None, 2]
    run("run", model, "-o", "r.npz").succeeds()
    assert np.load("r.npz")["y"].tolist() == outputs["y"]


def test_a_mask_or_a_list_of_candidates_is_no_detection():
    assert found(constant({"y": np.ones((1, 64, 64), np.float32)})) is None
    assert found(constant({"boxes": [[[0, 0, 9, 9]] * 3], "scores": [[[0.5] * 3] * 2]})) is None


def test_another_librarys_plugin_needs_a_rewrite():
    write(
        "m.onnx",
        "g (float[1, 9, 4] b, float[1, 9, 2] s) => (float y) { y = EfficientNMS_TRT(b, s) }",
    )
    run("run", "m.onnx").fails(2, "EfficientNMS_TRT", "`rewrite`")


def test_no_input_is_overwritten():
    model, before = finder(), Path("photos/a.png").read_bytes()
    np.savez("x.npz", x=np.zeros((1, 3, 64, 64), np.float32))
    Path("link").symlink_to("photos")
    for folder in ("photos", "link"):
        run("run", model, "--input=photos", "--draw", folder).fails(2, "also an input")
    run("run", model, "--input=x.npz", "-o", "x.npz").fails(2, "also an input")
    run("run", model, "--input=photos", "-o", "r.txt").fails(2, ".json or .npz")
    assert Path("photos/a.png").read_bytes() == before


def test_photos_of_one_name_each_get_a_picture():
    photo().save("a.png")
    run("run", finder(), "--input=photos", "--input=a.png", "--draw=out").succeeds()
    assert sorted(path.name for path in Path("out").iterdir()) == ["a-2.png", "a.png"]


def test_a_broken_photo_leaves_the_older_file():
    Path("photos/b.jpg").write_text("no photo")
    Path("r.json").write_text("older")
    run("run", finder(), "--input=photos", "-o", "r.json").fails(2, "b.jpg")
    assert Path("r.json").read_text() == "older"


def test_no_photos_arrays_are_kept():
    write("m.onnx", "g (float[1, 3, 128, 256] x) => (float[1, 3, 128, 256] y) { y = Neg(x) }")
    for index in range(20):
        photo().save(f"photos/{index}.png")
    held = []
    tracemalloc.start()
    try:
        onnx2trt_plugins.run(
            "m.onnx",
            inputs="photos",
            output="r.npz",
            on_result=lambda *_: held.append(tracemalloc.get_traced_memory()[0]),
        )
    finally:
        tracemalloc.stop()
    assert held[-1] - held[2] < 3 * 128 * 256 * 4


def test_the_page_draws_only_confident_boxes():
    rows = np.float32([[i, i, i + 9, i + 9, 0.9 if i > 396 else 0.01, 0] for i in range(400)])
    model = constant({"dets": rows[None]})
    run("compare", model, model, "--input=photos", "--html=p.html").succeeds()
    assert Path("p.html").read_text().count('<rect class="A') == 3


@pytest.fixture
def engine(monkeypatch):
    """A stand-in for Polygraphy's TrtRunner: no engine runs in CI."""
    Path("m.engine").touch()
    session = Session(onnx.load(finder(names="['cat', 'dog']")))
    loaded = SimpleNamespace(
        name="m",
        num_io_tensors=2,
        num_optimization_profiles=1,
        get_tensor_name="xy".__getitem__,
        get_tensor_mode={"x": "in", "y": "out"}.get,
        get_tensor_dtype=lambda name: np.float32,
        get_tensor_shape=lambda name: (1, 3, -1, -1),
        is_shape_inference_io=lambda name: False,
        get_tensor_profile_shape=lambda *_: [(1, 3, side, side) for side in (32, 64, 96)],
    )

    class Runner:
        activate = deactivate = set_profile = __init__ = lambda *_, **__: None

        def infer(self, feeds):
            return {"y": session.run(feeds)[0]}

    install_engine(monkeypatch, loaded, Runner)


def test_an_engine_at_its_opt_shape(engine, monkeypatch):
    def run_here(job, backend, report):
        monkeypatch.setattr(
            child, "send", lambda _, sent: report(*pickle.loads(pickle.dumps(sent)))
        )
        api.send_engine_batches(pickle.loads(pickle.dumps(job)))

    monkeypatch.setattr(api, "_run_engine", run_here)
    (one,) = found("m.engine", letterbox=True, names="m.onnx")
    assert (one.name, one.box) == ("dog", PATCH)


def test_an_engine_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "local_gpu", lambda: None)
    Path("m.engine").touch()
    run("run", "m.engine", "--input=photos").fails(1, "no GPU", "--save-onnx")


def test_the_manuals_program(monkeypatch, capsys):
    """With a stand-in for the engine, which leaves the letterbox and the way back to test."""
    page = (samples.FOLDER.parent / "docs" / "deployment.md").read_text("utf-8")
    (program,) = (x for x in re.findall(r"```python\n(.*?)```", page, re.S) if "Image" in x)

    def infer(feeds):
        y, x = np.nonzero(feeds["images"][0, 0] > 0.5)
        box = np.float32([[[x.min(), y.min(), x.max() + 1, y.max() + 1]]])
        return {
            "num_dets": np.int32([[1]]),
            "det_boxes": box,
            "det_scores": [[0.9]],
            "det_classes": [[1]],
        }

    runner = nullcontext(SimpleNamespace(infer=infer))
    monkeypatch.setattr(polygraphy.backend.trt, "TrtRunner", lambda engine: runner)
    monkeypatch.setattr(polygraphy.backend.trt, "engine_from_bytes", bytes)
    monkeypatch.setattr("ctypes.CDLL", str)
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace())
    monkeypatch.setattr(sys, "argv", ["detect.py", "photos/a.png"])
    Path("model.engine").touch()
    exec(program, {})
    assert capsys.readouterr().out == "1 0.90 [40, 20, 120, 60]\n"
