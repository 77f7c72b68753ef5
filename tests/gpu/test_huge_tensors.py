"""Tensors around 2^31 elements, which never leave the GPU whole."""

import numpy as np
import pytest

from onnx2trt_plugins.compare import host
from onnx2trt_plugins.compare.host import cuda
from onnx2trt_plugins.ops import DynamicPad, OrderedNonZero
from tests.gpu.tensors import node_of

pytestmark = pytest.mark.unsanitized


@pytest.fixture(autouse=True)
def _needs_memory():
    if cuda.free_memory() < 12 << 30:
        pytest.skip("needs 12 GB of free GPU memory")


def run_on_marks(op, shape, marks):
    """The outputs' memory, for a uint8 input that is 0 but for `marks`, by flat position."""
    spec = host.Spec(np.dtype(np.uint8), shape)
    call = host.Plugin(node_of(op, [np.empty((0,) * len(shape), np.uint8)])).prepare([spec])
    x, workspace = cuda.Buffer(spec.nbytes), cuda.Buffer(call.workspace_bytes)
    outputs = [cuda.Buffer(output.nbytes) for output in call.outputs]
    cuda.fill(x.address, 0, x.size)
    for position, value in marks.items():
        cuda.fill(x.address + position, value, 1)
    call.bind([x.address], [output.address for output in outputs], workspace.address)
    call.enqueue()
    return outputs


def test_nonzero_of_the_most_elements():
    places = [0, 65535, 65536, 200_000, 2**30 + 1, 2**31 - 2]
    op = OrderedNonZero(int32_indices=True)
    indices, count = run_on_marks(op, (2**31 - 1,), dict.fromkeys(places, 1))
    assert cuda.download(count.address, (), np.int32) == len(places)
    assert cuda.download(indices.address, (len(places),), np.int32).tolist() == places


def test_nonzero_of_more_is_refused():
    with pytest.raises(host.PluginError, match=r"the limit is 2\^31 - 1"):
        run_on_marks(OrderedNonZero(), (2, 2**30), {})


def test_pad_past_two_to_the_32():
    rows, columns = 70_001, 65_537
    op = DynamicPad((0, 1), (1, 2), (1, 2), "reflect")
    marks = {(rows - 2) * columns + 1: 5, (rows - 1) * columns - 2: 9}
    (padded,) = run_on_marks(op, (rows, columns), marks)
    expected = np.zeros((3, columns + 4), np.uint8)
    expected[::2, [1, 3]], expected[::2, [-4, -2]] = 5, 9
    last_rows = padded.address + padded.size - expected.size
    np.testing.assert_array_equal(cuda.download(last_rows, expected.shape, np.uint8), expected)
