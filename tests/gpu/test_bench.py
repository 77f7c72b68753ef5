"""The `bench` command."""

import json

import pytest

from tests import samples
from tests.cli.run import run


@pytest.mark.unsanitized
def test_times_every_plugin_node_at_every_shape(tmp_path):
    report = tmp_path / "times.json"
    result = run("bench", samples.path("peaks"), *samples.shape_flags("peaks"), "--report", report)
    result.succeeds("OrderedNonZero", "DynamicPad", "in one CUDA graph")
    cases = json.loads(report.read_text())["cases"]
    assert [case["title"].split()[0] for case in cases] == ["min", "opt", "max"]
    for case in cases:
        assert {node["op"] for node in case["nodes"]} >= {"OrderedNonZero", "DynamicPad"}
        assert min(case["together_us"], *(node["us"] for node in case["nodes"])) > 0
