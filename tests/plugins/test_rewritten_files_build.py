"""What the passes write for TensorRT's sake does build, and only for the shapes that it may."""

import onnx
import pytest

from onnx2trt_plugins import convert
from onnx2trt_plugins.backends import BACKENDS
from onnx2trt_plugins.engine import builder, process
from onnx2trt_plugins.engine.options import BuildOptions
from onnx2trt_plugins.errors import ConversionError
from tests.passes.graphs import parse, profile, rewrite
from tests.passes.legalize import test_shape_checks as checks
from tests.passes.size_tensors import test_padded_branches as branches

MODELS = {
    "an If on counted rows in a Loop": (
        branches.in_a_loop(branches.guarded(branches.NEEDS_A_ROW["a share"])),
        {"min_shapes": "x:1x1", "opt_shapes": "x:2x5", "max_shapes": "x:3x9"},
    ),
    "a filter behind an If on counted rows": (branches.filtered_again(), {}),
    "an If whose branch reshapes to rows and back": (
        parse(
            """m (float[n,l,4] x, bool c) => (float[?,?,?] y) {
            lead = Shape<end=2>(x) shape = Concat<axis=0>(lead, four)
            y = If(c) <then_branch = a () => (float[?,?,?] p) {
                           r = Reshape(x, rows) s = Softmax(r) p = Reshape(s, shape) },
                       else_branch = b () => (float[?,?,?] q) { q = Neg(x) }> }""",
            four=[4],
            rows=[-1, 4],
        ),
        {"min_shapes": "x:1x2x4", "opt_shapes": "x:1x2x4", "max_shapes": "x:3x9x4"},
    ),
    "a count that an input must match": (
        parse(
            """m (float[9] x, float[2,5] given) => (float[?,?] y) {
            i = NonZero(x) f = Cast<to=1>(i) y = Concat<axis=0>(f, given) }"""
        ),
        {},
    ),
    "a window that would start in the padding": (
        parse(
            """m (float[1,1,7,7] x, float[1,1,4,4] z) => (float[1,1,4,4] y) {
            p = AveragePool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
            y = Add(p, z) }"""
        ),
        {},
    ),
    "Slices that leave inputs out": (
        parse(
            'm (float[5,4] x) => (float[?,4] y) { t = Slice(x, a, b) y = Slice(t, a, b, a0, "") }',
            a=[1],
            b=[4],
            a0=[0],
        ),
        {},
    ),
    "a scatter of float64": (
        parse(
            """m (float[5] x, int64[5] i) => (float[5] y) { d = Cast<to=11>(x)
            s = ScatterElements<reduction="add">(d, i, d) y = Cast<to=1>(s) }"""
        ),
        {},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_builds(name, tmp_path):
    model, shapes = MODELS[name]
    onnx.save(model, tmp_path / "m.onnx")
    report = convert(tmp_path / "m.onnx", tmp_path / "m.engine", backend="tensorrt-rtx", **shapes)
    assert report.engine.bytes > 0


def build_as_it_is(proto, height, width, folder):
    """As another tool would: with no rewrite, and with shapes of its own."""
    onnx.save(proto, folder / "m.onnx")
    shapes = [{"x": ((1, 1, 1, 1), (1, 1, height, width), (1, 1, 12, 12))}]
    engine = folder / "m.engine"
    job = builder.BuildJob("m", folder / "m.onnx", engine, engine, [], [], shapes, BuildOptions())
    process.call(BACKENDS["tensorrt-rtx"], builder.build, job)


@pytest.mark.parametrize(
    ("model", "outside"),
    [
        (checks.resize(), (11, 1)),
        (parse(checks.BRANCH.format("x"), seven=[7]), (5, 9)),
        (parse(checks.BRANCH.format("x"), seven=[7]), (2, 2)),
    ],
    ids=["a bound", "a folded If, larger", "a folded If, smaller"],
)
def test_another_tools_build_fails_outside_the_shapes(model, outside, tmp_path):
    proto = rewrite(model, profiles=checks.SHAPES).proto
    build_as_it_is(proto, 5, 6, tmp_path)
    with pytest.raises(ConversionError, match="input_shape_is_outside"):
        build_as_it_is(proto, *outside, tmp_path)


def test_a_file_rewritten_again_builds_for_its_new_shapes(tmp_path):
    first = rewrite(checks.resize(), profiles=checks.SHAPES).proto
    for profiles in ([], profile(x=((1, 1, 1, 1), (1, 1, 12, 12)))):
        build_as_it_is(rewrite(first, profiles=profiles).proto, 11, 1, tmp_path)
