"""A damaged engine must give an error, never a crash. FUZZ_ROUNDS makes the run longer."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from onnx2trt_plugins.engine.library import OVERRIDE
from onnx2trt_plugins.ops import OPS

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 500))


def test_damaged_fields_are_clean_under_the_sanitizers(build_folder):
    library = build_folder / "libonnx2trt_plugins_asan.so"
    needed = subprocess.check_output(["ldd", library], text=True)
    environment = {
        **os.environ,
        OVERRIDE: str(library),
        # Python links neither, and the sanitizer must come first to intercept exceptions.
        "LD_PRELOAD": " ".join(
            re.search(rf"/\S+/{x}\S+", needed)[0] for x in ("libasan", "libstdc")
        ),
        "ASAN_OPTIONS": "detect_leaks=0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "tests.plugins.fuzzer", str(ROUNDS), *OPS]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=root)
    assert done.returncode == 0, done.stderr[:5000]
    for name, reached in json.loads(done.stdout).items():
        assert 0 < reached["deserialized"] < ROUNDS, name
        assert 0 < reached["enqueued"] <= reached["created"], name
