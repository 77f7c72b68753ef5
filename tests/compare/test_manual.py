"""docs/compare.md states the real defaults, and its commands work."""

import os
import re
import subprocess
import sys
from pathlib import Path

from onnx2trt_plugins.compare.criteria import DEFAULTS
from tests import samples
from tests.cli.run import environment

PAGE = (samples.FOLDER.parent / "docs" / "compare.md").read_text("utf-8")


def test_the_table_of_tolerances():
    for name, (tolerance, *limits) in DEFAULTS.items():
        assert f"| {name} | " + " | ".join(f"{x:g}" for x in (*tolerance, *limits)) + " |" in PAGE


def test_plain_polygraphy_convert(tmp_path):
    (script,) = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "models").symlink_to(samples.FOLDER)
    command = 'onnx2trt-plugins() { python -m onnx2trt_plugins "$@"; }\n'
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", command + script],
        cwd=tmp_path,
        env=environment(PATH=search_path),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    engine = (tmp_path / "peaks.engine").read_bytes()
    assert b"OrderedNonZero" in engine and b"DynamicPad" in engine
