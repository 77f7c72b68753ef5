import json

import onnx
import pytest
from click.testing import CliRunner

import onnx2trt_plugins
from benchmarks import layers as benchmark
from benchmarks import padded_networks
from onnx2trt_plugins.engine import layers
from tests.cli import models
from tests.cli.run import run


def operands(*tensors):
    entries = (
        f"{{ Name: {n}, Dimensions: {d}, Strides: [1], Datatype: {t} }}" for n, d, t in tensors
    )
    return f"[ {', '.join(entries)}]"


def line(name, kind, inputs=(), outputs=(), node=""):
    source = f"[ONNX Layer: {node}]" if node else ""
    return (
        f"Name: {name}, LayerType: {kind}, Inputs: {operands(*inputs)}, Constants: [], "
        f"Outputs: {operands(*outputs)}, StreamId: 0, Metadata: {source}"
    )


def test_sizes_come_from_inputs_earlier_layers_and_nodes():
    x, moved = ("x", "[-1,3,-1]", "Float"), ("t1", "[-1,-1,3]", "Half")
    listing = [
        line("__myl_MoveTran_myl0_0", "kgen", [x, x], [moved]),
        line("__mye1", "wait"),
        line("c, [0]_myl0_1", "correlation", [moved], [("t2", "[-1,8,-1]", "Int8")], "c, [0]"),
        line("__myl_TranAdd_myl0_2", "kgen", [("lost", "[-1]", "Float")]),
        line("n[DevicetoShapeHostCopy]", "DeviceToShapeHost", [("n", "[]", "Int32")]),
        line("[trainStation1] [profile 1]", "TrainStation"),
        line("__myl_Move_myl1_0", "kgen", [x], [moved]),
    ]
    shapes = {"x": [(2, 3, 10)], "c, [0]": [(2, 8, 5), (2, 3, 10)]}
    totals = layers.totals(layers.read_layers("\n".join(listing)), lambda n: shapes.get(n, []))
    assert totals == layers.LayerTotals(4, 1, (240 + 120) + (120 + 80) + 4, 240 + 120, 1, 1)


def test_a_range_of_shapes_counts_as_its_opt_shape_does():
    onnx.save(padded_networks.network("reflection"), "model.onnx")
    ranged = {f"{bound}_shapes": text for bound, text in padded_networks.SHAPES.items()}
    fixed = dict.fromkeys(ranged, padded_networks.SHAPES["opt"])
    one, other = (
        onnx2trt_plugins.convert("model.onnx", "m.engine", **k).engine.layers
        for k in (ranged, fixed)
    )
    assert one.unsized == 0
    assert one.bytes_moved == pytest.approx(other.bytes_moved, rel=0.01)


def test_convert_prints_and_reports_them():
    models.nonzero()
    result = run(
        "convert", "model.onnx", "-o", "m.engine", "--report", "report.json", *models.SHAPES
    )
    result.succeeds("only copy", "at the opt shapes", "host round trips")
    with open("report.json") as file:
        totals = json.load(file)["engine"]["layers"]
    assert (totals["host_round_trips"], totals["unsized"]) == (1, 0)


def test_the_benchmark_fails_on_a_regression(tmp_path, monkeypatch):
    record = json.loads(benchmark.RECORD.read_text())
    record["same_padding"]["ours"]["count"] -= 1
    monkeypatch.setattr(benchmark, "RECORD", tmp_path / "layers.json")
    benchmark.RECORD.write_text(json.dumps(record))
    result = CliRunner().invoke(benchmark.main, ["-k", "same_padding"])
    assert result.exit_code == 1
    assert result.output.count(" rose from ") == result.output.count("count rose from") == 1


@pytest.mark.parametrize(("ours", "met"), [(105, True), (106, False)])
def test_a_target_is_a_multiple_of_the_unchanged_model_or_a_size(ours, met):
    case = {"alone": {"bytes_moved": 100}, "ours": {"bytes_moved": ours}}
    assert benchmark.Target("bytes_moved", 1.05, relative=True).judge(case)["met"] == met
    assert benchmark.Target("bytes_moved", 105).judge(case)["met"] == met


def test_every_target_has_a_recorded_verdict():
    record = json.loads(benchmark.RECORD.read_text())
    for name, target in benchmark.TARGETS.items():
        assert record[name].items() >= target.judge(record[name]).items()


def test_it_says_when_the_library_is_not_needed():
    onnx.save(padded_networks.network("reflection"), "model.onnx")
    shapes = {f"{bound}_shapes": text for bound, text in padded_networks.SHAPES.items()}
    assert "--only-needed" in " ".join(onnx2trt_plugins.rewrite("model.onnx", "new.onnx").notes)
    spared = onnx2trt_plugins.convert("model.onnx", "m.engine", only_needed=True, **shapes)
    assert (spared.engine.libraries, spared.notes) == ([], [])
    models.nonzero()
    assert not onnx2trt_plugins.rewrite("model.onnx", "new.onnx").notes


def test_require_keeps_a_pad_that_would_fold():
    onnx.save(padded_networks.network("same_padding"), "model.onnx")
    shapes = {f"{bound}_shapes": text for bound, text in padded_networks.SHAPES.items()}
    assert onnx2trt_plugins.rewrite("model.onnx", "new.onnx", **shapes).plugins == {}
    required = onnx2trt_plugins.rewrite("model.onnx", "new.onnx", require=["DynamicPad"], **shapes)
    assert required.plugins == {"DynamicPad": 3}
