import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from onnx2trt_plugins import compare
from onnx2trt_plugins.engine import gpu
from tests import samples
from tests.cli.run import run
from tests.compare.models import with_added, with_weight_changed, write

DETECTOR = samples.path("tiny_faster_rcnn")
ONE_SIZE = "--opt-shapes=image:3x96x112"
POLYGRAPHY = Path(sys.executable).with_name("polygraphy")
LAST = np.arange(12) == 11


@pytest.mark.parametrize("name", ["peaks", "tiny_mask_rcnn"])
def test_a_model_agrees_with_its_rewrite(name, tmp_path):
    rewritten = tmp_path / "a b é.onnx"
    assert run("rewrite", samples.path(name), "-o", rewritten).code == 0
    result = run("compare", samples.path(name), rewritten, *samples.shape_flags(name))
    assert result.code == 0, result.err
    assert "agree on 3 inputs at fp32" in result.out


@pytest.mark.parametrize("name", ["peaks", "tiny_faster_rcnn"])
def test_one_weight_changed(name, tmp_path):
    result = run("compare", samples.path(name), with_weight_changed(name, tmp_path / "b.onnx"))
    assert result.code == 1 and "differs" in result.err


def test_one_label_changed(tmp_path):
    b = with_added("tiny_faster_rcnn", tmp_path / "b.onnx", "labels", LAST.astype(np.int64))
    result = run("compare", DETECTOR, b, ONE_SIZE)
    assert result.code == 1 and "labels it" in result.err


def test_one_box_moved_and_its_reports(tmp_path):
    shift = np.outer(LAST, np.float32([3, 0, 3, 0]))
    b = with_added("tiny_faster_rcnn", tmp_path / "b.onnx", "boxes", shift)
    report, junit, html = (tmp_path / name for name in ("r.json", "r.xml", "r.html"))
    flags = ("--report", report, "--junit", junit, "--html", html)
    result = run("compare", DETECTOR, b, ONE_SIZE, *flags)
    assert result.code == 1 and "A row 11" in result.err

    found = json.loads(report.read_text())
    assert (found["command"], found["passed"], found["engine_ran"]) == ("compare", False, False)
    unpaired = found["cases"][0]["outputs"][0]["unpaired_boxes"]
    assert [(box["side"], box["row"]) for box in unpaired] == [("A", 11), ("B", 11)]
    suites = ElementTree.parse(junit).getroot()
    assert (suites.get("tests"), suites.get("failures")) == ("3", "1")
    page = html.read_text()
    assert page.count('matched" x=') == 24 and page.count('unmatched" x=') == 2
    assert "data:image/jpeg" in page and "http" not in page

    assert run("compare", DETECTOR, b, ONE_SIZE, "--iou", "0.3").code == 0


def test_empty_results_are_no_evidence(tmp_path):
    peaks, junit = samples.path("peaks"), tmp_path / "r.xml"
    result = run("compare", peaks, peaks, "--input", "image=0.5", "--junit", junit)
    assert result.code == 1 and "no evidence" in result.err
    assert ElementTree.parse(junit).getroot().get("failures") == "1"


def test_names_stay_text(tmp_path):
    name = '<script>"&\x1b'
    path = write(tmp_path / "a.onnx", "g (float[2] x) => (float[2] y) { y = Relu(x) }")
    model = onnx.load(path)
    model.graph.node[0].output[0] = model.graph.output[0].name = name
    onnx.save(model, path)
    result = run("compare", path, path, "--html", tmp_path / "p", "--junit", tmp_path / "j")
    assert result.code == 0 and "\x1b" not in result.out
    assert "<script>" not in (tmp_path / "p").read_text()
    assert ElementTree.parse(tmp_path / "j").find(".//testcase").get("name") == '<script>"&\\x1b'


def test_the_score_threshold_comes_from_the_graph(tmp_path):
    def detector(name, threshold):
        return write(
            tmp_path / name,
            f"""g (float[3, 4] all, float[3] s) => (float[k, 4] boxes, float[k] scores) {{
                t = Constant <value_float = {threshold}> ()
                keep = Greater(s, t)
                boxes = Compress <axis = 0> (all, keep)
                scores = Compress(s, keep)
            }}""",
        )

    def passes(threshold):
        inputs = {"all": [[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]], "s": [0.9, 0.6, 0.50001]}
        return compare(detector("a", 0.5), detector("b", threshold), inputs=inputs).passed

    assert passes(0.50002)
    assert not passes(0.7)


def test_tolerance_options_and_odd_models(tmp_path):
    def model(name, factor):
        return write(
            tmp_path / name,
            f"""g (float[] x, float bias) => (float[] y, seq(float[]) parts) {{
                k = Constant <value_float = {factor}> ()
                scaled = Mul(x, k)
                y = Add(scaled, bias)
                parts = SplitToSequence(x)
            }}""",
        )

    a, b, shape = model("a", 1.0), model("b", 1.01), "--opt-shapes=x:3x2"
    assert "no declared shape" in run("compare", a, b).err
    assert run("compare", a, b, shape).code == 1
    assert run("compare", a, b, shape, "--rtol", "y=0.02").code == 0
    assert run("compare", a, b, shape, "--precision", "FP16").code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.onnx"], "cannot read"),
        ([__file__], "not an ONNX model"),
        ([samples.path("peaks")], "input 'image' is"),
        ([DETECTOR, "--atol", "nan"], "does not fit"),
        ([DETECTOR, "--image-size", "0x4"], "does not fit HxW"),
        ([DETECTOR, ONE_SIZE, "--atol", "box=1"], "no output 'box'"),
        ([DETECTOR, "--html", DETECTOR], "also an input"),
    ],
)
def test_wrong_calls(arguments, message):
    result = run("compare", DETECTOR, *arguments)
    assert result.code == 2 and message in result.err and result.err.count("\n") == 1


def test_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "local_gpu", lambda: None)
    (tmp_path / "m.bin").write_bytes(b"vtrt")
    for arguments in ([tmp_path / "m.bin"], [DETECTOR, "--plugins"]):
        result = run("compare", DETECTOR, *arguments)
        assert result.code == 1 and "GPU" in result.err


def test_the_compare_function_in_polygraphy_run(tmp_path):
    script = tmp_path / "sets.py"
    script.write_text("from onnx2trt_plugins import CompareFunc\ncompare_outputs = CompareFunc()\n")
    moved = with_added("tiny_faster_rcnn", tmp_path / "b.onnx", "boxes", np.float32(5))

    def polygraphy(model, *flags):
        tool = [POLYGRAPHY, "run", model, "--onnxrt", *flags]
        shapes = ["--input-shapes", "image:[3,96,112]"]
        return subprocess.run([*tool, *shapes], capture_output=True, text=True, cwd=tmp_path)

    assert polygraphy(DETECTOR, "--save-outputs", "a.json").returncode == 0
    result = polygraphy(moved, "--load-outputs", "a.json", "--compare-func-script", script)
    assert result.returncode == 1 and "unmatched" in result.stdout


def test_sample_sizes_that_the_model_rejects_are_left_out(tmp_path):
    def blocks(size):
        return write(
            tmp_path / "a.onnx",
            f"""g (float[h, w] x) => (float[n, {size}] y) <int64[2] to = {{-1, {size}}}> {{
                y = Reshape(x, to)
            }}""",
        )

    run("compare", blocks(32), blocks(32)).succeeds("agree on 2 inputs", "Left out")
    run("compare", blocks(997), blocks(997)).fails(2, "give --opt-shapes")
    flags = ("--opt-shapes=x:3x3", "--report", tmp_path / "r.json")
    run("compare", blocks(32), blocks(32), *flags).fails(1, "does not run")
    assert json.loads((tmp_path / "r.json").read_text())["passed"] is False
