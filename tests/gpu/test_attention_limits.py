"""DeformableAttention's kernels for encoders and for decoders, at the edges of what they take."""

from dataclasses import replace

import numpy as np
import pytest

from onnx2trt_plugins.ops import DeformableAttention
from tests.gpu.agreement import assert_agrees
from tests.gpu.test_attention_four_points import PYRAMID, four_points
from tests.gpu.test_deformable_attention import assert_exact_to_rounding
from tests.ops import attention_cases as cases

each_kernel = pytest.mark.parametrize("queries", [None, 1111, 41])
each_type = pytest.mark.parametrize("dtype", [np.float32, np.float16])


def plain_case(sizes, queries, dtype, shape=(1, 8, 32)):
    """With no references and no softmax; the sizes are an attribute."""
    _, (values, locations, weights, *_) = cases.draw(0, **four_points(sizes, queries, shape))
    op = DeformableAttention((4,) * len(sizes), tuple(np.ravel(sizes).tolist()))
    return op, [values.astype(dtype), locations.astype(np.float32), weights / abs(weights).max()]


@each_type
@pytest.mark.parametrize("spare", [1, 1500])
@pytest.mark.parametrize("sizes_are_an_input", [False, True])
def test_an_encoder_with_cells_of_no_level(sizes_are_an_input, spare, dtype):
    op, (values, *others) = plain_case(PYRAMID, 1264 + spare, dtype)
    expected = cases.expected(op, [values, *others])
    inputs = [np.pad(values, [(0, 0), (0, spare), (0, 0), (0, 0)], constant_values=np.nan), *others]
    if sizes_are_an_input:
        op, inputs = replace(op, level_sizes=()), [*inputs, np.array(PYRAMID)]
    assert_exact_to_rounding(op, inputs, expected)


@each_kernel
@pytest.mark.parametrize("cells", [0, 3, 1264])
def test_no_level_fits(cells, queries):
    op, (values, *others) = plain_case(PYRAMID, queries, np.float32)
    inputs = [values[:, :cells], *others, np.full((4, 2), 40)]
    assert_exact_to_rounding(replace(op, level_sizes=()), inputs, 0)


@each_type
@each_kernel
@pytest.mark.parametrize("first", [(2, 550), (550, 2), (1, 1100), (1100, 1), (13, 85)])
def test_thin_levels(first, queries, dtype):
    op, inputs = plain_case([first, (2, 2), (3, 2)], queries, dtype)
    inputs[1] = np.round(inputs[1] * 1024) / 1024  # fp32 places these exactly on a long side
    assert_exact_to_rounding(op, inputs, cases.expected(op, inputs))


@each_type
@each_kernel
def test_samples_on_the_centres_and_edges_of_cells(queries, dtype):
    op, inputs = plain_case([(32, 32), (8, 4), (2, 2)], queries, dtype)
    steps = np.random.default_rng(0).integers(-2, 3, inputs[1].shape)
    half_cells = np.repeat(0.5 / np.float32([[32, 32], [4, 8], [2, 2]]), 4, axis=0)
    inputs[1] = ((inputs[1] > 0.5) + steps * half_cells).astype(np.float32)
    assert_exact_to_rounding(op, inputs, cases.expected(op, inputs))


@each_type
@each_kernel
@pytest.mark.parametrize("levels", [3, 4])
def test_huge_masked_and_nan_logits(levels, queries, dtype):
    op, (values, locations, logits) = plain_case(PYRAMID[:levels], queries, np.float32)
    logits = (6e4 * logits).astype(dtype)
    logits[:, ::2, :, -4:] = logits[:, ::3, :, 0] = -np.inf
    logits[0, 5, 1, 2] = np.nan
    (output,) = assert_agrees(replace(op, softmax=True), [values, locations, logits], atol=1e-4)
    assert np.isnan(output).sum() == np.isnan(output[0, 5, 1]).sum() == 32


@each_type
@each_kernel
@pytest.mark.parametrize("shape", [(2, 8, 32), (2, 3, 64), (3, 2, 5)])
@pytest.mark.parametrize(("before", "after"), [(0, 8), (1, 2), (16, 0)])
def test_it_reads_only_its_own_heads(before, after, shape, queries, dtype):
    op, inputs = plain_case(PYRAMID, queries, dtype, shape)
    shared = cases.among_other_heads(op, inputs, before, after)
    assert_exact_to_rounding(*shared, cases.expected(op, inputs))


@pytest.mark.parametrize("queries", [1, 511, 512, 513, 1023, 1024, 1025])
@each_type
def test_query_counts_where_the_kernel_changes(dtype, queries):
    op, inputs = plain_case(PYRAMID, queries, dtype)
    assert_exact_to_rounding(op, inputs, cases.expected(op, inputs))


@pytest.mark.unsanitized
@pytest.mark.parametrize(("sizes", "queries"), [([(2, 2)], None), ([(2, 2)], 1), ([(3, 2)], 5)])
def test_many_images_of_few_queries(sizes, queries):
    op, inputs = plain_case(sizes, queries, np.float32, shape=(2100, 2, 32))
    assert_exact_to_rounding(op, inputs, cases.expected(op, inputs))


@pytest.mark.unsanitized
def test_an_encoder_with_more_queries_than_one_wave_of_blocks_holds():
    op, inputs = plain_case([(256, 512), (128, 64)], None, np.float16, shape=(1, 1, 64))
    assert_exact_to_rounding(op, inputs, cases.expected(op, inputs))
