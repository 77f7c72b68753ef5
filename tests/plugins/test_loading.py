"""The library inside real TensorRT runtimes, which need no GPU to create plugins."""

import dataclasses
import importlib.util
import json
import os
import shutil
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


def assert_creates_every_plugin(module, how, library, environment=None):
    plugins = json.dumps({name: scenarios.op(name).attributes() for name in OPS})
    command = [sys.executable, SCRIPT, module, how, library, plugins]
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


@pytest.mark.parametrize("how", ["dlopen", "load_library"])
def test_the_runtime_creates_every_plugin(runtime, how):
    module, environment = runtime
    assert_creates_every_plugin(module, how, library_path(), environment)


@pytest.mark.parametrize("found", ["beside the package", "on the loader's path"])
def test_the_library_can_be_opened_before_tensorrt(found, tmp_path):
    if not (wheel := importlib.util.find_spec("tensorrt_rtx_libs")):
        pytest.skip("tensorrt_rtx is not installed")
    folder, environment = Path(wheel.origin).parent, None
    if found == "beside the package":
        (tmp_path / folder.name).symlink_to(folder)
    else:
        environment = {**os.environ, "LD_LIBRARY_PATH": str(folder)}
    (lib := tmp_path / "onnx2trt_plugins" / "lib").mkdir(parents=True)
    library = shutil.copy(library_path(), lib)
    assert_creates_every_plugin("tensorrt_rtx", "dlopen_first", library, environment)
