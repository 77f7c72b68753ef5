"""The function body of DeformableAttention, in ONNX Runtime."""

import numpy as np
import onnx
import pytest

from onnx2trt_plugins.ops import DeformableAttention
from tests.ops import attention_cases as cases
from tests.passes.fuse.detection.running import model_of, run_body


def run(op, inputs, opset=18):
    model = model_of(op, inputs, opset)
    onnx.checker.check_model(model, full_check=True)
    return run_body(model, inputs, optimize=True)[0]


@pytest.mark.parametrize("seed", range(16))
def test_the_body_is_the_weighted_sum_of_bilinear_samples(seed):
    op, inputs = cases.draw(seed)
    output = run(op, inputs, opset=[18, 20, 22, 25][seed % 4])
    assert output.dtype == inputs[0].dtype
    np.testing.assert_allclose(output, cases.expected(op, inputs), atol=cases.tolerance(output))


@pytest.mark.parametrize("seed", range(3))
def test_it_reads_only_its_own_heads(seed):
    op, inputs = cases.draw(seed)
    output = run(*cases.among_other_heads(op, inputs, seed, 2 - seed))
    np.testing.assert_array_equal(output, run(op, inputs))


def test_a_location_is_x_then_y_and_the_border_is_half_outside():
    values = np.float32([1, 2, 3, 4, 5, 6]).reshape(1, 6, 1, 1)
    locations = np.float32([[5 / 6, 1 / 4], [1 / 2, 1 / 2], [1, 3 / 4]]).reshape(1, 3, 1, 1, 2)
    inputs = [values, locations, np.ones((1, 3, 1, 1), np.float32)]
    output = run(DeformableAttention((1,), (2, 3)), inputs)
    np.testing.assert_allclose(output.ravel(), [3, 3.5, 3], atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_wild_locations(seed):
    op, wild = cases.with_wild_locations(seed)
    output = run(op, wild)
    np.testing.assert_allclose(output, cases.expected(op, wild), atol=cases.tolerance(output))


def test_no_queries():
    op, (values, locations, weights) = DeformableAttention.example(np.random.default_rng(0))
    assert run(op, [values, locations[:, :0], weights[:, :0]]).shape == (1, 0, 2, 8)
