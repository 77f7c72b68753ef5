import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2trt_plugins
from onnx2trt_plugins.cli import COMMANDS, main
from onnx2trt_plugins.engine.library import library_path
from onnx2trt_plugins.ops import OPS
from tests.cli import models
from tests.cli.run import environment, run

ROOT = Path(__file__).parents[2]


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True, env=environment())


def test_help_imports_nothing_heavy():
    loaded = python(
        "import sys; from onnx2trt_plugins.cli import main;"
        "main(['--help'], standalone_mode=False); print(*sys.modules)"
    ).split()
    assert set(COMMANDS) <= set(loaded)
    assert not {"numpy", "onnx", "rich", "polygraphy", "tensorrt_rtx"} & set(loaded)


def test_help_lists_each_command_with_the_first_line_of_its_own_help():
    for name, summary in COMMANDS.items():
        assert main.get_command(None, name).help.splitlines()[0] == summary


def test_a_rewrite_imports_no_pass_that_cannot_apply(tmp_path):
    model = tmp_path / "relu.onnx"
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), model)
    loaded = python(
        "import sys, onnx2trt_plugins as p;"
        f"p.rewrite({str(model)!r}, {str(tmp_path / 'new.onnx')!r}); print(*sys.modules)"
    )
    assert "passes.pipeline" in loaded
    for unused in ("passes.fuse", "passes.foreign", "passes.precision", "onnxruntime"):
        assert unused not in loaded


def test_the_verbs_stay_functions_once_their_subpackages_are_imported():
    kinds = python(
        "import onnx2trt_plugins.passes.options, onnx2trt_plugins.compare.results;"
        "from onnx2trt_plugins import compare, convert, inspect, rewrite;"
        "print(*(type(verb).__name__ for verb in (compare, convert, inspect, rewrite)))"
    )
    assert kinds.split() == ["function"] * 4


def test_onnx_runtime_is_told_not_to_report_home():
    setting = python(
        "import os; os.environ.pop('ORT_DISABLE_TELEMETRY', None);"
        "import onnx2trt_plugins; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    assert setting == "1\n"


def test_the_version_is_the_projects():
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    assert onnx2trt_plugins.__version__ == version
    run("--version").succeeds(version)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_in_the_manual(name):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    flags = [p.opts[0] for p in main.get_command(None, name).params if p.opts[0][0] == "-"]
    assert [flag for flag in flags if not re.search(rf"{flag}\b", manual)] == []


def test_rewrite_gives_the_same_results_and_a_second_rewrite_the_same_file():
    models.save(models.weighted())
    run("rewrite", "model.onnx", "-o", "once.onnx", "--report=r.json").succeeds("1 OrderedNonZero")
    run("rewrite", "once.onnx", "-o", "twice.onnx", "--require=OrderedNonZero").succeeds()
    assert onnx.load("once.onnx") == onnx.load("twice.onnx")
    x = np.random.default_rng(0).standard_normal((2, 64), np.float32)
    assert np.array_equal(models.outputs("model.onnx", x=x)[0], models.outputs("once.onnx", x=x)[0])
    (finding,) = json.loads(Path("r.json").read_text())["findings"]
    assert (finding["action"], finding["op"]) == ("replaced", "OrderedNonZero")


def test_inspect_lists_replacements_and_every_refusal_and_writes_nothing():
    models.save(
        "(float[n] x) => (int64[1, k] y, float[n] a, float[n] b)"
        "{ y = NonZero(x)  a = custom.First(x)  b = custom.Second(x) }"
    )
    result = run("inspect", "model.onnx").succeeds("replaced", "would still refuse", "'x:<n>'")
    assert re.findall(r"^  (\w+) .*no such op or plugin", result.out, re.M) == ["First", "Second"]
    assert models.listing() == ["model.onnx"]


def test_the_command_that_inspect_prints_converts():
    models.nonzero("a b.onnx")
    flags = (*models.SHAPES, "--static-outputs", "--report=r.json")
    result = run("inspect", "a b.onnx", *flags).succeeds("takes the rewritten model")
    report = json.loads(Path("r.json").read_text())
    assert report["refusals"] == [] and report["convert_command"] in result.out
    assert "--static-outputs" in report["convert_command"]
    run(*shlex.split(report["convert_command"])[1:]).succeeds("Wrote a b.engine")


def test_control_characters_in_names_are_shown_and_not_obeyed():
    model = onnx.load(models.static())
    model.graph.node[0].name = "a\x1b[2J\n::error::b"
    result = run("inspect", models.save(model)).succeeds("a\\x1b[2J")
    assert "\x1b" not in result.out and "\n::" not in result.out


def test_plugins_lists_every_op_or_the_path_alone():
    result = run("plugins").succeeds("iou_threshold: float = 0.5")
    assert re.findall(r"^\w+$", result.out, re.M) == list(OPS)
    assert run("plugins", "--path").out == f"{library_path()}\n"


def test_doctor_is_content_with_a_machine_that_can_build():
    run("doctor", "--report=r.json").succeeds("no GPU", f"loads {len(OPS)} ops, builds the engines")
    assert json.loads(Path("r.json").read_text())["status"] == "ok"


def test_doctor_names_what_does_not_fit(local_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    local_gpu("NVIDIA H100", (9, 0))
    result = run("doctor", env={"ONNX2TRT_PLUGINS_LIBRARY": "missing.so"})
    result.fails(1, "library, TensorRT-RTX")
    assert "missing.so" in result.out and "does not run on this NVIDIA H100" in result.out


def test_the_self_test_builds_every_op_and_does_not_pass_without_running_them():
    result = run("doctor", "--self-test")
    result.fails(1, "every engine was built, but there is no GPU")
    assert re.findall(r"^  built +(\w+) +not run", result.out, re.M) == list(OPS)


@pytest.mark.parametrize(
    "line",
    [
        "model.onnx --opt-shapes a:[3,4] b:[1] -o new.onnx",
        "--opt-shapes a:[3, 4], b:[1] model.onnx -o new.onnx",
        "--optShapes=a:3x4 b:1 model.onnx --output=~/new.onnx",
        "--opt_shapes a:3x4, b:1 model.onnx -o new.onnx --backend tensorrt_rtx",
    ],
)
def test_flags_as_people_type_them(line, folder):
    models.save("(float[n, 4] a, float[m] b) => (float[n, 4] y) { y = Add(a, b) }")
    run("rewrite", *line.split(), "--report=r.json", env={"HOME": str(folder)}).succeeds()
    (profile,) = json.loads(Path("r.json").read_text())["profiles"]
    assert (profile["a"]["max"], profile["b"]["max"]) == ([3, 4], [1])
    assert Path("new.onnx").exists()


def test_a_folder_that_does_not_exist_does_not_become_a_file():
    run("rewrite", models.static(), "-o", "out/").fails(2, "out/ is a folder")
