"""ScatterReduce against its function body."""

import ml_dtypes
import numpy as np
import pytest

from onnx2trt_plugins.compare import host
from onnx2trt_plugins.ops import ScatterReduce
from tests.gpu.agreement import assert_agrees
from tests.gpu.tensors import assert_same_bits, node_of

REDUCTIONS = ("add", "mul", "min", "max")
DTYPES = (np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.int64)


def values(rng, shape, dtype=np.float32):
    scale = 1000 if np.dtype(dtype).kind == "i" else 1
    return (scale * rng.standard_normal(shape)).astype(dtype)


def run(op, inputs, **options):
    return host.run_node(node_of(op, inputs), inputs, **options)[0]


def check(op, inputs, **options):
    """The body runs in fp32, as ONNX Runtime takes no bf16 arrays."""
    dtype = inputs[0].dtype
    wide = [x if x.dtype.kind == "i" else x.astype(np.float32) for x in inputs]
    (expected,) = host.DefinedNode.of_op(op, wide).run_body(wide)
    with np.errstate(over="ignore"):
        assert_same_bits(run(op, inputs, **options), expected.astype(dtype))


@pytest.mark.parametrize("seed", range(60))
def test_elements(seed):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % 5]
    outer = tuple(rng.integers(1, 4, rng.integers(3)))
    inner = [(), (), (8,), (2, 12), (3,)][rng.integers(5)]
    targets = rng.integers(1, 12, rng.integers(1, 4))
    axis, lists = int(rng.integers(len(targets))), rng.integers(1, targets + 1)
    lists[axis] = rng.integers(1, 200)
    indices = rng.integers(-targets[axis], targets[axis], lists, [np.int32, np.int64][seed % 3 > 0])
    data, updates = (values(rng, (*outer, *middle, *inner), dtype) for middle in (targets, lists))
    op = ScatterReduce(REDUCTIONS[seed % 4], axis=axis, outer_axes=len(outer))
    check(op, [data, indices, updates], misalign=seed % 7 == 0)


@pytest.mark.parametrize("seed", range(20))
def test_nd(seed):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % 5]
    shape = rng.choice([1, 3, 8, 17], rng.integers(1, 5))
    width, lists = rng.integers(1, len(shape) + 1), rng.integers(1, 20, rng.integers(3))
    indices = rng.integers(-shape[:width], shape[:width], (*lists, width))
    updates = np.asarray(values(rng, (*lists, *shape[width:]), dtype))
    check(
        ScatterReduce(REDUCTIONS[seed % 4], nd=True), [values(rng, shape, dtype), indices, updates]
    )


@pytest.mark.parametrize(
    ("targets", "rows"),
    [(1, 512), (9, 2048), (9, 2049), (256, 5000), (300, 65_536), (90_000, 3000), (70_000, 200_000)],
)
def test_a_sum_has_the_bits_of_one_in_order(targets, rows):
    rng = np.random.default_rng(0)
    inputs = [values(rng, (targets, 4)), rng.integers(targets, size=rows), values(rng, (rows, 4))]
    check(ScatterReduce(), inputs)


@pytest.mark.parametrize("targets", [255, 256, 2048])
@pytest.mark.parametrize("rows", [2047, 4096, 4097, 16_384, 16_385, 65_535, 65_537])
def test_runs_of_2048_updates_merge_in_order_without_those_out_of_range(rows, targets):
    rng = np.random.default_rng(0)
    data, updates = values(rng, (targets, 2)), values(rng, (rows, 2))
    indices = rng.integers(-targets - 9, targets + 9, rows)
    indices[-1], indices[2048:4000] = targets - 1, targets
    valid, expected = (indices >= -targets) & (indices < targets), data.copy()
    np.add.at(expected, indices[valid], updates[valid])
    assert_same_bits(run(ScatterReduce(), [data, indices, updates]), expected)


@pytest.mark.parametrize("count", [0, 2047, 2049, 9000])
def test_a_count_leaves_out_whole_runs_of_updates(count):
    rng = np.random.default_rng(0)
    inputs = [values(rng, (64, 4)), rng.integers(64, size=9000), values(rng, (9000, 4))]
    check(ScatterReduce(count_input=True), [*inputs, np.array(count, np.int32)])


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.int64])
@pytest.mark.parametrize(("rows", "width"), [(513, 3), (4096, 8), (20_000, 8), (600_001, 1)])
def test_most_updates_meet_in_a_few_places(rows, width, dtype, reduction):
    """Small whole numbers have the same sum in any order."""
    rng = np.random.default_rng(rows)
    indices = rng.geometric(1 if rows < 5000 else 0.9, rows) % 7
    pool = {"add": [-2, -1, 1, 2], "mul": [-1, 1]}.get(reduction, np.arange(-2000, 2000))
    data, updates = (rng.choice(pool, (2, n, width)).astype(dtype) for n in (7, rows))
    check(ScatterReduce(reduction, outer_axes=1), [data, indices, updates])


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("targets", "rows", "width"),
    [
        *[(8200, 5000, 1), (300, 2000, 37), (1100, 3000, 8)],
        *[(8200, 30_000, 1), (1100, 30_000, 8)],  # two levels of tiles
        *[(1 << 20, 3000, 1), (140_000, 3000, 8)],  # the data is copied first
        (2100, 2000, 1001),  # a thread strides a row
    ],
)
def test_short_lists_beside_a_long_one(targets, rows, width, dtype, reduction):
    """Too many lists for a warp each."""
    rng = np.random.default_rng(rows)
    indices = np.where(rng.random(rows) < 0.3, 5, rng.integers(-targets, targets, rows))
    pool = [-1, 1] if reduction == "mul" else np.arange(-9, 10)
    data, updates = (rng.choice(pool, (2, n, width)).astype(dtype) for n in (targets, rows))
    check(ScatterReduce(reduction, outer_axes=1), [data, indices, updates])


@pytest.mark.parametrize("misalign", [False, True])
@pytest.mark.parametrize(
    ("targets", "rows", "width"), [(17_000, 1, 128), (600_000, 70_000, 4), (50_000, 9000, 86)]
)
def test_few_updates_to_a_large_tensor(targets, rows, width, misalign):
    rng = np.random.default_rng(0)
    data, updates = values(rng, (targets, width)), values(rng, (rows, width))
    indices = rng.integers(targets + 900, size=rows)
    valid, expected = indices < targets, data.copy()
    np.add.at(expected, indices[valid], updates[valid])
    assert_same_bits(run(ScatterReduce(), [data, indices, updates], misalign=misalign), expected)


def test_a_long_sum_is_close_and_repeats():
    rng = np.random.default_rng(0)
    inputs = [values(rng, (3, 4)), rng.integers(3, size=50_000), values(rng, (50_000, 4))]
    (first,) = assert_agrees(ScatterReduce(), inputs, atol=5e-3)
    assert_same_bits(run(ScatterReduce(), inputs, misalign=True), first)


def test_a_long_product_that_starts_at_zero_stays_there():
    inputs = [np.zeros(1, np.float32), np.zeros(2000, np.int64), np.full(2000, 10, np.float32)]
    check(ScatterReduce("mul"), inputs)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("targets", "rows"), [(4, 12), (4, 400), (4, 9000), (300, 9000)])
def test_nan_and_infinity(reduction, targets, rows):
    rng = np.random.default_rng(0)
    data, updates = values(rng, (targets, 64)), values(rng, (rows, 64))
    for array in (data, updates):
        array.flat[rng.integers(array.size, size=150)] = rng.choice([np.nan, np.inf, -np.inf], 150)
    inputs = [data, rng.integers(3, size=rows), updates]
    assert_agrees(ScatterReduce(reduction), inputs, atol=1e-3 * (reduction == "add"))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("nd", [False, True])
def test_an_index_out_of_range_is_left_out(nd, dtype):
    rng = np.random.default_rng(0)
    indices = rng.choice([0, 4, -5, 5, -6, 2**32, 2**63 - 1, -(2**63)], 1200)
    data, updates = values(rng, (5, 4), dtype), values(rng, (1200, 4), dtype)
    valid, expected = (indices >= -5) & (indices < 5), data.copy()
    np.add.at(expected, indices[valid], updates[valid])
    inputs = [data, indices[:, None] if nd else indices, updates]
    assert_same_bits(run(ScatterReduce(nd=nd), inputs), expected)


@pytest.mark.parametrize("count", [-1, 0, 3, 6, 99])
@pytest.mark.parametrize("count_axis", [0, 1])
def test_slices_past_the_count_are_left_out(count, count_axis):
    rng = np.random.default_rng(0)
    inputs = [values(rng, (6, 5, 4)), rng.integers(-5, 5, (6, 6)), values(rng, (6, 6, 4))]
    op = ScatterReduce(axis=1, count_input=True, count_axis=count_axis)
    check(op, [*inputs, np.array(count, np.int32)])


@pytest.mark.parametrize("nd", [False, True])
def test_negative_indices_count_back_from_the_count(nd):
    rng = np.random.default_rng(0)
    indices, updates = rng.integers(-4, 4, (9, 2)), values(rng, (9,) if nd else (9, 2))
    op = ScatterReduce(nd=nd, count_input=True, counts_data=True)
    check(op, [values(rng, (9, 5)), indices, updates, np.array(4, np.int32)])


@pytest.mark.parametrize(("targets", "rows", "width"), [(3, 0, 4), (0, 0, 4), (0, 2, 4), (3, 2, 0)])
def test_empty(targets, rows, width):
    rng = np.random.default_rng(0)
    data, updates = values(rng, (targets, width)), values(rng, (rows, width))
    assert_same_bits(run(ScatterReduce(), [data, np.zeros(rows, np.int64), updates]), data)


def test_updates_of_another_shape_are_refused():
    inputs = [np.zeros((3, 4), np.float32), np.zeros(2, np.int64), np.zeros((2, 5), np.float32)]
    with pytest.raises(host.PluginError, match="updates"):
        run(ScatterReduce(), inputs)
