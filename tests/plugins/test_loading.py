"""The library inside real TensorRT runtimes, which need no GPU to create plugins."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from onnx2trt_plugins.engine.library import library_path
from onnx2trt_plugins.ops import OPS
from tests.plugins import scenarios

SCRIPT = Path(__file__).with_name("load_in_runtime.py")


@pytest.fixture(params=["rtx", "lean-11", "lean-10"])
def runtime(request):
    """The module to import, and the environment in which it is found."""
    module = "tensorrt_rtx" if request.param == "rtx" else "tensorrt_lean_bindings"
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")
    if request.param != "lean-10":
        return module, None
    folder = request.getfixturevalue("build_folder").parent / "tensorrt-10"
    assert list(folder.glob("*/libnvinfer_lean.so.10"))
    return module, {**os.environ, "PYTHONPATH": str(folder)}


@pytest.mark.parametrize("how", ["dlopen", "load_library"])
def test_the_runtime_creates_every_plugin(runtime, how):
    module, environment = runtime
    plugins = json.dumps({name: scenarios.op(name).attributes() for name in OPS})
    command = [sys.executable, SCRIPT, module, how, library_path(), plugins]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        name: {
            "name": name,
            "outputs": len(scenarios.defined(name).node.output),
            "fields": sorted(["own_workspace", *(field.name for field in dataclasses.fields(op))]),
        }
        for name, op in OPS.items()
    }
    for name in OPS:
        assert f"[onnx2trt-plugins] {name}: the engine holds plugin format 99" in done.stderr
