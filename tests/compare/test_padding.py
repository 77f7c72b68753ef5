import numpy as np
import pytest

from onnx2trt_plugins.compare.criteria import Criteria
from onnx2trt_plugins.compare.outputs import compare_outputs


def padded(row, count):
    return {"y": np.int64([row]), "count": np.int32([count])}


@pytest.mark.parametrize(
    ("row", "count", "agrees"),
    [([5, 0, 0], 2, True), ([5, 0, 0], 1, False), ([5, 0, 7], 2, False), ([6, 0, 0], 2, False)],
)
def test_padding_is_cut_off_only_if_it_is_zero_and_the_count_is_right(row, count, agrees):
    checks = compare_outputs({"y": np.int64([[5, 0]])}, padded(row, count), Criteria())
    assert all(checks) == agrees


@pytest.mark.parametrize("count", [0, 1])
def test_padding_alone_is_no_evidence(count):
    checks = compare_outputs(padded([0, 0], count), padded([0, 0], count), Criteria())
    assert all(checks) and any(check.compared for check in checks) == bool(count)
