"""The last commit, installed and run outside the checkout. Needs a package index."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import samples

SOURCE = f"git+{Path(__file__).parents[2].as_uri()}"


@pytest.mark.parametrize("route", ["git", "wheel"])
def test_an_installed_package_converts_a_model(route, tmp_path):
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("ONNX2TRT", "PYTHONPATH"))
    }
    environment["SKBUILD_CMAKE_DEFINE"] = "ARCHS=75"  # one architecture compiles in a minute

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    run(sys.executable, "-m", "venv", "my env")
    python, program = (tmp_path / "my env/bin" / name for name in ("python", "onnx2trt-plugins"))
    if route == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", SOURCE)
    run(python, "-m", "pip", "install", *(list(tmp_path.glob("*.whl")) or [SOURCE]))

    library = Path(run(program, "plugins", "--path").strip())
    assert tmp_path in library.parents
    model = "tiny_faster_rcnn"
    run(program, "convert", samples.path(model), "-o", "m.engine", *samples.shape_flags(model))
    assert b"RegionProposals" in (tmp_path / "m.engine").read_bytes()
    assert (tmp_path / library.name).read_bytes() == library.read_bytes()
