"""TrimRows against numpy and its function body."""

import numpy as np
import pytest

from onnx2trt_plugins.compare import host
from onnx2trt_plugins.ops import TrimRows
from tests.gpu.agreement import assert_agrees
from tests.gpu.tensors import DTYPES, assert_same_bits, node_of, noise, random_shape


def check(count, tensors, axes, **options):
    inputs = [np.array([count], np.int32), *tensors]
    *actual, size = host.run_node(node_of(TrimRows(tuple(axes)), inputs), inputs, **options)
    assert size == np.clip(count, 0, tensors[0].shape[axes[0]])
    for trimmed, x, axis in zip(actual, tensors, axes, strict=True):
        assert_same_bits(trimmed, x.take(np.arange(size), axis))


@pytest.mark.parametrize("seed", range(40))
def test_random(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([1, 7, 100, 1001]))
    tensors, axes = [], []
    for _ in range(rng.choice([1, 3, 19])):
        shape = list(random_shape(rng, rng.choice([10, 10, 300_000 / rows])))[:7]
        axes.append(int(rng.integers(len(shape) + 1)))
        shape.insert(axes[-1], rows)
        tensors.append(noise(rng, shape, DTYPES[rng.integers(len(DTYPES))]))
    check(rng.integers(rows + 1), tensors, axes, misalign=seed % 3 == 0)


@pytest.mark.parametrize("axis", [0, 1])
def test_more_than_one_pass_of_the_grid(axis):
    check(2999, [noise(np.random.default_rng(0), (3001, 3001, 2), np.float32)], [axis])


@pytest.mark.parametrize("count", [-3, 0, 2, 5, 2**31 - 1])
def test_count_is_clamped(count):
    x = np.arange(20, dtype=np.float32).reshape(5, 4)
    assert_agrees(TrimRows((0, 1)), [np.array(count, np.int32), x, x.T.copy()])


@pytest.mark.parametrize("shape", [(0, 0), (0, 4), (4, 0)])
def test_empty(shape):
    check(3, [np.zeros(shape, np.int64)], [1])
