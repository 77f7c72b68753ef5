"""What `bench` says before it reaches a GPU."""

from tests import samples
from tests.cli.run import run


def test_without_a_gpu():
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    run("bench", samples.path("peaks"), process=True, env=hidden).fails(1, "none was found")


def test_missing_model(tmp_path):
    run("bench", tmp_path / "absent.onnx").fails(2, "absent.onnx")


def test_report_may_not_overwrite_input_data(tmp_path):
    data = tmp_path / "inputs.json"
    data.write_text("[]")
    run("bench", samples.path("peaks"), "--input", data, "--report", data).fails(2, data)
    assert data.read_text() == "[]"
