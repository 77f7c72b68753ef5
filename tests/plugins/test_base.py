"""What the plugin base gives every op, through the host and with no GPU."""

import subprocess

import numpy as np
import pytest
from onnx import helper

from onnx2trt_plugins.compare import host
from onnx2trt_plugins.engine.library import OVERRIDE, library_path
from onnx2trt_plugins.errors import UsageError
from onnx2trt_plugins.ops import OPS
from tests.plugins import scenarios

FLOATS = host.Spec(np.float32, (3, 4))
COUNT = host.Spec(np.int32, ())


def plugin(name, outputs, **attributes):
    return host.Plugin(helper.make_node(name, [], ["y"] * outputs, **attributes))


def test_the_library_holds_exactly_our_ops():
    assert sorted(host.creators()) == sorted(OPS)


def test_the_library_is_small_and_keeps_its_symbols_to_itself():
    assert library_path().stat().st_size < 15e6
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library_path()], text=True)
    exported = {line.split()[-1] for line in listing.splitlines()}
    assert {s for s in exported if not s.startswith("onnx2trt")} == {
        "getCreators",
        "setLoggerFinder",
    }


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("size", scenarios.SIZES[:3])
def test_shape_expressions_and_types_agree_with_the_body(name, size):
    defined, inputs = scenarios.defined(name), scenarios.inputs(name, size)
    call, expected = host.Plugin(defined.node).prepare(inputs), defined.run_body(inputs)
    sizes = {index: int(expected[index]) for index in call.size_tensors}
    assert call.actual_outputs(sizes) == [(x.dtype, x.shape) for x in expected]


@pytest.mark.parametrize("name", OPS)
def test_the_workspace_for_large_shapes_holds_smaller_ones(name):
    made = host.Plugin(scenarios.defined(name).node)
    sizes = [made.prepare(scenarios.inputs(name, n)).workspace_bytes for n in range(1, 40)]
    assert sizes == sorted(sizes)


def test_a_size_tensor_has_an_upper_bound():
    call = plugin("OrderedNonZero", 2).prepare([FLOATS])
    assert call.outputs == [(np.int64, (2, 12)), (np.int32, ())]
    assert call.actual_outputs({1: 5})[0].shape == (2, 5)
    with pytest.raises(host.PluginError, match="size tensor 1 is 13, outside"):
        call.actual_outputs({1: 13})


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("TrimRows", {}, "TrimRows: axes is missing"),
        ("TrimRows", {"axes": [0.5]}, "axes must be of an integer type"),
        ("TrimRows", {"axes": [2**31]}, "axes does not fit in 32 bits"),
        ("TrimRows", {"axes": [0], "axis": 0}, "there is no attribute axis"),
        ("TrimRows", {"axes": [0, 0]}, "gives 3 outputs, not 2"),
        ("OrderedNonZero", {"padded": 2}, "padded must be 0 or 1, not 2"),
        ("OrderedNonZero", {"padded": [0, 1]}, "padded must be one value, not 2"),
        ("DynamicPad", {"mode": 1}, "mode must be a string"),
        ("DynamicPad", {"value": 1}, "value must be of a floating-point type"),
        ("Missing", {}, "the plugin library has no Missing"),
    ],
)
def test_wrong_attributes_are_named(name, attributes, message):
    with pytest.raises(host.PluginError, match=message):
        plugin(name, 2, **attributes)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([COUNT], "takes 2 inputs, not 1"),
        ([FLOATS, FLOATS], "count must be int32, not float32"),
        ([COUNT, host.Spec(np.float32, ())], "axis 0 is outside a tensor of rank 0"),
        ([COUNT, host.Spec(np.float64, (2,))], "TensorRT has no type float64"),
        ([COUNT, host.Spec(np.float32, (1,) * 9)], "holds 8 values, not 9"),
    ],
)
def test_wrong_inputs_are_named(inputs, message):
    with pytest.raises(host.PluginError, match=message):
        plugin("TrimRows", 2, axes=[0]).prepare(inputs)


def test_a_shape_that_overflows_is_refused():
    with pytest.raises(host.PluginError, match="too large"):
        plugin("OrderedNonZero", 2).prepare([host.Spec(np.bool_, (2**40, 2**40))])


def test_the_environment_chooses_another_library(monkeypatch, tmp_path):
    own = tmp_path / "own build.so"
    monkeypatch.setenv(OVERRIDE, str(own))
    with pytest.raises(UsageError, match="not a file"):
        library_path()
    own.write_text("not a library")
    assert library_path() == own
    with pytest.raises(UsageError, match="cannot load the plugin library"):
        host.creators()
