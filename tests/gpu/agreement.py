"""Checks that a plugin on the GPU agrees with its function body on the CPU."""

import numpy as np

from onnx2trt_plugins.compare import host


def run_both(op, inputs, **options):
    """The outputs of the plugin and of the body. `op` is an Op or a host.DefinedNode."""
    inputs = [np.asarray(x) for x in inputs]
    defined = op if isinstance(op, host.DefinedNode) else host.DefinedNode.of_op(op, inputs)
    return host.run_node(defined.node, inputs, **options), defined.run_body(inputs)


def assert_same(actual, expected, *, atol=0.0, rtol=0.0):
    """Types, shapes and integers must be equal; floats close, with NaN equal to NaN."""
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if ours.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, f"output {index}")
        else:
            wide = ours.astype(np.float32), theirs.astype(np.float32)
            np.testing.assert_allclose(*wide, rtol, atol, err_msg=f"output {index}")


def assert_agrees(op, inputs, *, atol=0.0, rtol=0.0, **options):
    """Returns the plugin's outputs. `options` go to host.run_node."""
    actual, expected = run_both(op, inputs, **options)
    assert_same(actual, expected, atol=atol, rtol=rtol)
    return actual
