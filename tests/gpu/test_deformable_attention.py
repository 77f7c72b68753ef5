"""DeformableAttention against its function body and against float64."""

import dataclasses

import numpy as np
import pytest

from onnx2trt_plugins.compare import host
from onnx2trt_plugins.ops import DeformableAttention
from tests.gpu.agreement import assert_agrees
from tests.gpu.test_roi_ops import run_plugin, seeds
from tests.ops import attention_cases as cases


def assert_exact_to_rounding(op, inputs, expected):
    (output,) = run_plugin(op, inputs)
    np.testing.assert_allclose(output, expected, atol=cases.tolerance(output), equal_nan=False)


def example():
    return DeformableAttention.example(np.random.default_rng(0))


@pytest.mark.parametrize("seed", seeds(120))
def test_it_agrees_with_the_body(seed):
    op, inputs = cases.draw(seed)
    assert_agrees(op, inputs, atol=2 * cases.tolerance(inputs[0]), misalign=seed % 4 == 1)


@pytest.mark.parametrize("seed", seeds(24))
def test_many_queries_are_as_few(seed):
    """With few, several lanes share out the points of a head."""
    op, inputs = cases.draw(seed, queries=37)
    repeats = (1 << 14) // (37 * inputs[0].shape[0] * inputs[0].shape[2]) * (1 + seed % 4)
    many = [inputs[0], *(x if x.ndim == 2 else np.repeat(x, repeats, 1) for x in inputs[1:])]
    assert_exact_to_rounding(op, many, np.repeat(cases.expected(op, inputs), repeats, 1))


@pytest.mark.parametrize("seed", seeds(48))
def test_a_decoder_with_few_queries(seed):
    """Heads of 32 with 9 to 16 points have their own kernel."""
    rng = np.random.default_rng(seed)
    levels, points = [(3, [3, 4, 5]), (4, [4]), (1, [9, 16]), (8, [2])][seed % 4]
    shape = rng.integers(1, 4), rng.choice([1, 3, 8]), 32
    fixed = {"sizes": rng.integers(1, 24, (levels, 2)), "points": points, "shape": shape}
    draw = cases.with_wild_locations if seed % 5 == 0 else cases.draw
    op, inputs = draw(seed, queries=int(rng.integers(1, 150)), **fixed)
    assert_exact_to_rounding(op, inputs, cases.expected(op, inputs))


@pytest.mark.parametrize("seed", range(9))
def test_wild_locations(seed):
    op, wild = cases.with_wild_locations(seed)
    assert_exact_to_rounding(op, wild, cases.expected(op, wild))


def test_a_nan_reaches_only_the_heads_that_sample_or_weigh_it():
    op, (values, locations, weights) = example()
    values[0, 0], weights[0, 5, 1, 2], locations[0, 0], locations[0, 1] = np.nan, np.nan, -1, 0.1
    (output,) = assert_agrees(op, [values, locations, weights], atol=1e-5)
    assert not output[0, 0].any() and np.isnan(output[0, 1]).all()


def test_the_softmax_takes_huge_and_masked_logits():
    op, (values, locations, weights) = example()
    weights = 1e4 * weights
    weights[..., 1] = -np.inf
    assert_agrees(dataclasses.replace(op, softmax=True), [values, locations, weights], atol=1e-5)


@pytest.mark.parametrize("size", [(0, 3), (-2, -3), (3, 3), (2**40, 2**40), (2**32 + 2, 3)])
def test_a_level_that_does_not_fit_is_empty(size):
    op, (values, locations, weights) = example()
    first = DeformableAttention(op.points[:1], op.level_sizes[:2])
    expected = cases.expected(first, [values, locations[:, :, :, :2], weights[..., :2]])
    inputs = [values, locations, weights, np.array([op.level_sizes[:2], size])]
    assert_exact_to_rounding(dataclasses.replace(op, level_sizes=()), inputs, expected)


def test_no_queries():
    op, (values, locations, weights) = example()
    assert run_plugin(op, [values, locations[:, :0], weights[:, :0]])[0].shape == (1, 0, 2, 8)


def test_heads_that_the_values_lack_are_refused():
    op, inputs = example()
    with pytest.raises(host.PluginError, match="heads ends at 3, but values has 2"):
        run_plugin(dataclasses.replace(op, heads=(1, 3)), inputs)


def test_too_few_cells_are_refused():
    op, (values, locations, weights) = example()
    with pytest.raises(host.PluginError, match="the levels have 26 cells, but values has 25"):
        run_plugin(op, [values[:, :25], locations, weights])
