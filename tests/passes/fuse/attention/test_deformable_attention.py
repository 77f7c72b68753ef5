import random
import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from onnx2trt_plugins.model.cpu_session import Session
from onnx2trt_plugins.passes.fuse.attention import check, locations
from tests.fuzz.fragments.attention import FAULTS, QUIRKS, SUMS, Layer
from tests.fuzz.writer import FLOAT, Writer, onnx_type
from tests.passes.graphs import normal, parse, rewrite

SIDES = [(7, 9), (6, 8), (5, 7)]
OP = "DeformableAttention"


def shapes(layer, batch=2, queries=6, sides=SIDES):
    maps = [(batch, layer.heads * layer.width, *side) for side in sides[: len(layer.points)]]
    return {f"x{index}": shape for index, shape in enumerate([*maps, (batch, queries, 4)])}


def feeds(layer, **sizes):
    return {name: normal(*shape, seed=sum(shape)) for name, shape in shapes(layer, **sizes).items()}


def model(layer, dynamic=False, repeats=1, **sizes):
    w = Writer(random.Random(0), 18)
    if dynamic:
        sizes = {"batch": None, "queries": None, "sides": [(None, None)] * 3}
    declared = shapes(layer, **sizes)
    *maps, queries = (w.input(FLOAT, *shape) for shape in declared.values())
    results = [layer.write(w, maps, queries) for _ in range(repeats)]
    inputs = [helper.make_tensor_value_info(n, onnx_type(FLOAT), s) for n, s in declared.items()]
    outputs = [result.typed(FLOAT, None, None, None).info() for result in results]
    graph = helper.make_graph(w.nodes, "attention", inputs, outputs, w.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def fused(layer, dynamic=False, **sizes):
    result = rewrite(model(layer, dynamic, **sizes))
    assert not result.ops["GridSample"], result.reasons("declined")
    result.agrees(1e-4, **feeds(layer, **sizes))
    if dynamic:
        result.agrees(1e-4, **feeds(layer, batch=1, queries=1, sides=[(1, 4), (3, 1), (1, 1)]))
    return result


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("reference", ["box", "repeated", "point", "frozen", "none"])
@pytest.mark.parametrize(
    "layer",
    [
        Layer(),
        Layer((3, 6, 2), stacked=False),
        Layer((2,)),
        Layer((1, 1), heads=1, width=1),
        Layer((2, 2), heads=2, width=2),
    ],
    ids=["stacked", "uneven", "one level", "all 1", "all 2"],
)
def test_a_layer_becomes_one_node(layer, reference, dynamic):
    result = fused(replace(layer, reference=reference), dynamic)
    attributes = result.only(OP).attrs
    assert attributes["points"] == list(layer.points)
    assert attributes["softmax"] and not result.ops["Softmax"]
    assert bool(attributes.get("level_sizes")) != dynamic
    assert (attributes["reference"] == "none") == (reference == "none")
    assert result.ops["Transpose"] == len(layer.points)  # those that flatten the maps


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layer", [Layer((2, 2), heads=2, width=2), Layer((3, 1), stacked=False)])
@pytest.mark.parametrize("summed", SUMS[1:])
def test_each_way_to_write_the_sum(summed, layer, dynamic):
    result = fused(replace(layer, summed=summed), dynamic)
    assert result.only(OP).attrs["softmax"] and result.ops["Transpose"] == len(layer.points)


@pytest.mark.parametrize("equation", ["bdqp,bqp->bqp", "bdqp,bqp->bdp", "bdqp,bqp->bp"])
def test_another_einsum_stays(equation):
    text = f"""g (float[1,3,4,4] x, float[1,3,3,2] at, float[1,3,3] weights) => (float[] y) {{
        samples = GridSample(x, at) y = Einsum<equation="{equation}">(samples, weights) }}"""
    proto = onnx.shape_inference.infer_shapes(parse(text))
    assert "the sum is not over the points" in rewrite(proto).reasons("declined")


def test_a_linear_layer_on_samples_gets_no_finding():
    text = """g (float[1,2,4,4] x, float[1,3,3,2] at) => (float[1,2,3,5] y) {
        samples = GridSample(x, at) y = MatMul(samples, w) }"""
    assert not rewrite(parse(text, w=normal(3, 5))).findings


def test_references_in_float64_as_the_tracing_exporter_leaves_them():
    def double(w, value):
        return w.Cast(value, to=onnx.TensorProto.DOUBLE)

    class Wide(Layer):
        def _locations(self, w, queries, sides):
            offsets = w.Div(self._project(w, queries, self.heads, 3, 4, 2), 8.0)
            centres = np.random.default_rng(0).random((1, 6, 1, 3, 1, 2))
            return w.Add(double(w, centres), double(w, offsets))

        def _grids(self, w, locations, q):
            grid = w.Sub(w.Mul(locations, double(w, 2.0)), double(w, 1.0))
            return Layer(twist="raw_grid")._grids(w, grid, q)

    proto, given = model(Wide()), feeds(Wide())
    result = rewrite(proto)
    assert result.only(OP).attrs["reference"] != "none"
    for node in proto.graph.node:
        if node.op_type == "GridSample":
            node.attribute.append(helper.make_attribute("mode", "linear"))
    proto.opset_import[0].version = 20  # the reference has no older GridSample
    expected = ReferenceEvaluator(proto).run(None, given)
    np.testing.assert_allclose(result.run(**given), expected, atol=1e-4)


def test_the_scales_are_read_from_the_graph():
    node = fused(Layer((2, 4, 1), stacked=False)).only(OP)
    assert node.attrs["offset_scales"] == [0.25, 0.125, 0.5]


@pytest.mark.parametrize("dynamic", [False, True])
def test_offsets_in_cells_need_no_boxes(dynamic):
    assert fused(Layer(reference="point"), dynamic).only(OP).attrs["reference"] == "point"


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("twist", QUIRKS)
def test_another_layout_or_arithmetic_keeps_its_meaning(twist, dynamic):
    """Sizes are equal here, so that shapes alone would not tell the axes apart."""
    reference = "point" if twist == "sides_swapped" else "box"
    layer = Layer((2, 2), heads=2, width=2, reference=reference, twist=twist)
    result = rewrite(model(layer, dynamic, queries=2))
    assert result.ops[OP] or (dynamic and twist == "heads_first"), result.reasons("declined")
    result.agrees(1e-4, **feeds(layer, queries=2))


REASONS = {
    "align_corners": "align_corners",
    "nearest": "mode 'nearest'",
    "border": "mode 'border'",
    "levels_swapped": "consecutive parts of one tensor of values",
    "stack_reversed": "consecutive parts of one tensor of values",
    "grids_swapped": "consecutive parts of one tensor of locations",
    "shared_weights": "one weight for each",
    "sum_of_channels": "the sum is not over the points",
    "scaled_level": "no GridSample's",
    "second_values": "one tensor of values",
}


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("twist", FAULTS)
def test_what_only_looks_like_it_stays(twist, stacked):
    result = rewrite(model(Layer(stacked=stacked, twist=twist), sides=[(4, 4)] * 3))
    assert (result.ops["GridSample"], result.ops[OP]) == (3, 0)
    assert REASONS[twist] in result.reasons("declined")


def test_samples_that_are_an_output_too_are_not_taken_twice():
    proto = model(Layer())
    name = next(node.output[0] for node in proto.graph.node if node.op_type == "GridSample")
    proto.graph.output.append(helper.make_tensor_value_info(name, onnx_type(FLOAT), [None] * 4))
    result = rewrite(proto)
    assert not result.ops[OP] and "also needs its samples" in result.reasons("declined")


def test_a_plain_warp_gets_no_finding():
    text = "g (float[1,2,4,4] x, float[1,3,3,2] at) => (float[1,2,3,3] y) { y = GridSample(x, at) }"
    assert not rewrite(parse(text)).findings


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"keep": ["GridSample"]}, "--keep names it"), ({"only_needed": True}, "back end builds it")],
)
def test_options_keep_it(options, reason):
    result = rewrite(model(Layer()), **options)
    assert result.ops["GridSample"] == 3 and reason in result.reasons("kept")


def test_other_ops_that_are_kept_stay():
    result = rewrite(model(Layer(reference="point")), keep=["Softmax", "Div"])
    assert [result.ops[op] for op in (OP, "Softmax", "Div")] == [1, 1, 1]
    result.agrees(1e-4, **feeds(Layer()))
    assert "--keep names ReduceSum" in rewrite(model(Layer()), keep=["ReduceSum"]).reasons(
        "declined"
    )


def test_the_check_finds_a_misread_scale(monkeypatch):
    monkeypatch.setattr(locations, "_scales", lambda units: tuple(units[:, 0] * 1.01))
    assert fused(Layer()).only(OP).attrs["reference"] == "none"


def test_equal_layers_are_checked_once_and_at_small_sizes(monkeypatch):
    calls, run = [], check.check
    monkeypatch.setattr(check, "check", lambda *given: calls.append(1) or run(*given))
    sides = [(800, 1200), (400, 600), (200, 300)]
    proto = model(Layer(), repeats=3, queries=1_260_000, sides=sides)
    tracemalloc.start()
    try:
        result = rewrite(proto)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.ops[OP], len(calls)) == (3, 1)
    assert peak < 20e6


@pytest.mark.parametrize("fp32_sum", [False, True])
def test_an_fp16_file_gives_fp16_values_to_the_op(fp32_sum):
    layer = Layer()
    full, half = model(layer), model(layer)
    for info in (*half.graph.input, *half.graph.output):
        info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for constant in half.graph.initializer:
        if (array := numpy_helper.to_array(constant)).dtype == FLOAT:
            constant.CopyFrom(numpy_helper.from_array(array.astype(np.float16), constant.name))
    if fp32_sum:  # as dynamo writes it
        nodes = list(half.graph.node)
        at = next(index for index, node in enumerate(nodes) if node.op_type == "ReduceSum")
        nodes[at : at + 1] = [
            helper.make_node("Cast", nodes[at].input[:1], ["wide"], to=onnx_type(FLOAT)),
            helper.make_node("ReduceSum", ["wide", nodes[at].input[1]], ["sum"], keepdims=0),
            helper.make_node("Cast", ["sum"], nodes[at].output, to=onnx_type(np.float16)),
        ]
        half.graph.CopyFrom(
            helper.make_graph(
                nodes, "g", half.graph.input, half.graph.output, half.graph.initializer
            )
        )
    result = rewrite(half)
    assert result.only(OP).attrs["reference"] == "box" and not result.ops["Cast"]
    given = {name: value.astype(np.float16) for name, value in feeds(layer).items()}
    (expected,) = Session(full).run({name: value.astype(FLOAT) for name, value in given.items()})
    np.testing.assert_allclose(result.run(**given)[0], expected, atol=0.02)


def test_nan_locations_sample_what_the_original_samples():
    class SomeNaN(Layer):
        def _locations(self, w, queries, sides):
            return w.Sqrt(w.Sub(super()._locations(w, queries, sides), 0.5))

    layer = SomeNaN()
    result = rewrite(model(layer))
    assert result.ops[OP] == 1
    (output,) = result.agrees(1e-4, **feeds(layer))
    assert np.isfinite(output).all()


@pytest.mark.parametrize(("batch", "queries"), [(2, 5), (0, 5), (2, 0)])
def test_no_images_or_no_queries(batch, queries):
    text = """g (float[n,3,h,w] x, float[n,q,4,2] at) => (float[?,?,?] y) {
        moved = Transpose<perm=[0,3,1,2]>(at) weights = ReduceSum(moved, second)
        samples = GridSample(x, at) product = Mul(samples, weights)
        y = ReduceSum<keepdims=0>(product, last) }"""
    result = rewrite(parse(text, second=[1], last=[-1]))
    assert result.ops[OP] == 1
    result.agrees(1e-4, x=normal(batch, 3, 4, 6), at=normal(batch, queries, 4, 2))


@pytest.mark.parametrize(("read", "is_fused"), [("turned", False), ("projected", True)])
def test_a_layer_whose_own_result_an_if_reads_stays(read, is_fused):
    text = f"""m (float[2,4,3,5] x, float[2,6,3,2] grid, float[2,1,6,3] w, bool c)
        => (float[2,6,4] y) {{
        s = GridSample(x, grid) p = Mul(s, w) t = ReduceSum<keepdims=0>(p, last)
        turned = Transpose<perm=[0,2,1]>(t) projected = MatMul(turned, matrix)
        y = If(c) <then_branch = a () => (float[2,6,4] u) {{ u = Softmax(projected) }},
                   else_branch = b () => (float[2,6,4] v) {{ v = Neg({read}) }}> }}"""
    result = rewrite(parse(text, last=[3], matrix=normal(4, 4)))
    assert result.ops[OP] == is_fused
    assert is_fused or "an If reads its result" in result.reasons("declined")
    given = {"x": normal(2, 4, 3, 5), "grid": normal(2, 6, 3, 2), "w": normal(2, 1, 6, 3)}
    result.agrees(1e-4, **given, c=np.array(False))
