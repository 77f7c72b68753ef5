"""A fixed part of the int8 fuzzer, and that it can fail."""

import onnx
import pytest

from tests.fuzz import int8


def test_random_nets(tmp_path):
    outcomes = [int8.judge(seed, tmp_path) for seed in range(30)]
    assert {"plain", "smoothed"} <= set(outcomes) and outcomes.count("float") < 10


def test_a_scale_on_the_wrong_axis_is_found(tmp_path):
    next(seed for seed in range(30) if int8.judge(seed, tmp_path) == "plain")
    graph = onnx.load(tmp_path / "int8.onnx").graph
    node = next(n for n in graph.node if n.op_type == "DequantizeLinear" and n.attribute)
    node.attribute[0].i ^= 1
    with pytest.raises(AssertionError):
        int8.check_forms(graph)
