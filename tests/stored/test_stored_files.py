"""Files that each release's `rewrite` wrote. Never regenerate them: users hold the like."""

from pathlib import Path

import pytest

from onnx2trt_plugins import convert
from tests import samples

STORED = sorted(Path(__file__).parent.glob("*/*.onnx"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_file_converts_and_keeps_its_results(stored, tmp_path):
    report = convert(stored, tmp_path / "m.engine", verify=True, **samples.shapes(stored.stem))
    assert report.engine.plugin_layers
