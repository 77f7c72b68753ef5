"""Random tensors for the ops that take any shape and type."""

import math

import ml_dtypes
import numpy as np

from onnx2trt_plugins.compare import host

DTYPES = [
    *(np.bool_, np.uint8, np.int8, np.int32, np.int64, np.float16, np.float32),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn),
]


def random_shape(rng, most):
    """Of rank 1 to 8, with between a tenth of `most` elements and `most`."""
    elements = most * rng.uniform(0.1, 1)
    leading = [int(elements**share) for share in rng.dirichlet(np.ones(rng.integers(1, 9)))[1:]]
    return (*leading, int(elements // math.prod(leading)))


def noise(rng, shape, dtype):
    """Random bits, so NaNs of every kind too."""
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(rng.bytes(size), dtype).reshape(shape)


def node_of(op, inputs):
    """Only the attributes are wanted, and ONNX has float8 from opset 19."""
    return host.DefinedNode.of_op(op, inputs, opset=21).node


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    kind = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(kind), expected.view(kind))
