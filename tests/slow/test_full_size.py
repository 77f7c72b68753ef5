"""torchvision's ResNet-50 detectors, with images from 224 to 1333 pixels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from onnx2trt_plugins import compare, convert
from tests import samples

NAMES = ["faster_rcnn_r50", "mask_rcnn_r50"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """ONNX2TRT_PLUGINS_FULL_SIZE names a folder that export_detectors.py has already filled."""
    if exported := os.environ.get("ONNX2TRT_PLUGINS_FULL_SIZE"):
        return Path(exported)
    pytest.importorskip("torchvision")
    path = tmp_path_factory.mktemp("full-size")
    script = samples.FOLDER / "export_detectors.py"
    subprocess.run([sys.executable, script, path, *NAMES], check=True)
    return path


@pytest.mark.parametrize("name", NAMES)
def test_it_converts_and_keeps_its_detections(name, folder, tmp_path):
    model, saved = folder / f"{name}.onnx", tmp_path / "rewritten.onnx"
    ends = json.loads((folder / "shapes.json").read_text())[model.name]
    shapes = {f"{end}_shapes": text for end, text in ends.items()}
    report = convert(model, tmp_path / "model.engine", save_onnx=saved, **shapes)
    assert {"RegionProposals", "PyramidRoiAlign", "BoxDetections"} <= set(report.plugins)
    assert report.plugins["TrimRows"] == 1
    assert report.engine.activation_bytes < 1e9
    comparison = compare(model, saved, opt_shapes="image:3x300x400")
    assert comparison.passed, comparison.summary
