"""DeformableAttention with four points a level and many queries, which has its own kernel."""

import dataclasses

import numpy as np
import pytest

from tests.gpu.agreement import assert_agrees
from tests.gpu.test_deformable_attention import assert_exact_to_rounding
from tests.gpu.test_roi_ops import run_plugin, seeds
from tests.ops import attention_cases as cases

PYRAMID = [(27, 35), (14, 18), (7, 9), (2, 2)]


def four_points(sizes=PYRAMID, queries=None, shape=(1, 8, 32)):
    queries = queries or int(np.prod(sizes, 1).sum())
    return {"queries": queries, "sizes": sizes, "points": [4], "shape": shape}


@pytest.mark.parametrize("seed", seeds(48))
def test_encoders_and_decoders(seed):
    rng = np.random.default_rng(seed)
    shape = [(2, 8, 32), (3, 6, 16), (2, 3, 64), (4, 2, 32)][seed % 4]
    coarse = rng.integers(1 if seed % 5 == 0 else 2, 20, (rng.choice([0, 1, 2, 3, 3, 7]), 2))
    sizes = rng.permutation([rng.integers(32, 45, 2), *coarse])
    queries = None if seed % 3 else int(rng.integers(1024, 1500))
    op, inputs = cases.draw(seed, **four_points(sizes, queries, shape))
    assert_exact_to_rounding(op, inputs, cases.expected(op, inputs))


@pytest.mark.parametrize("seed", seeds(4))
@pytest.mark.parametrize("queries", [None, 1111])
def test_a_block_takes_many_turns_and_repeats_its_result(queries, seed):
    op, inputs = cases.draw(seed, **four_points(queries=queries, shape=(17, 2, 32)))
    assert_exact_to_rounding(op, inputs, cases.expected(op, inputs))
    np.testing.assert_array_equal(run_plugin(op, inputs)[0], run_plugin(op, inputs)[0])


@pytest.mark.unsanitized
def test_more_blocks_than_multiprocessors():
    op, inputs = cases.draw(1, **four_points([(33, 31), (5, 4)], shape=(140, 2, 32)))
    assert_exact_to_rounding(op, inputs, cases.expected(op, inputs))


@pytest.mark.parametrize("seed", seeds(8))
def test_wild_locations(seed):
    op, wild = cases.with_wild_locations(seed, **four_points())
    assert_exact_to_rounding(op, wild, cases.expected(op, wild))


@pytest.mark.parametrize("seed", seeds(8))
@pytest.mark.parametrize(("queries", "width"), [(None, 32), (40, 32), (40, 24)])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_what_samples_it(poison, queries, width, seed):
    """In this kernel and in both others."""
    op, inputs = cases.draw(seed, **four_points(queries=queries, shape=(1, 8, width)))
    # These places are exact in fp32 and are no cell's centre, so both sides take the same corners.
    inputs[1] = np.round(inputs[1] * 16) / 16 + inputs[1].dtype.type(1 / 32)
    op = dataclasses.replace(op, reference="none", offset_scales=(), softmax=False)
    values, locations, weights = inputs[:3]
    weights = abs(weights) / 8 + weights.dtype.type(0.01)
    values[0, :1200:97, :, 3] = poison
    weights[0, 7, 2], locations[0, 7, 2] = np.nan, -5
    inputs = [values, locations, weights, *([] if op.level_sizes else inputs[-1:])]
    (output,) = assert_agrees(op, inputs, atol=4 * cases.tolerance(values))
    assert np.isnan(output[0, 7, 2]).all()
    assert 0.5 < np.isfinite(output[..., 3]).mean() < 0.99


@pytest.mark.parametrize("size", [(0, 3), (40, 40)])
def test_an_encoder_with_a_level_that_does_not_fit(size):
    op, (values, locations, weights, *_) = cases.draw(2, **four_points())
    op = dataclasses.replace(op, reference="none", offset_scales=(), softmax=False, level_sizes=())
    first = [values, locations[:, :, :, :12], weights[..., :12], np.array(PYRAMID[:3])]
    expected = cases.expected(dataclasses.replace(op, points=(4, 4, 4)), first)
    inputs = [values, locations, weights, np.array([*PYRAMID[:3], size])]
    assert_exact_to_rounding(op, inputs, expected)
