import importlib.util
import runpy
import shlex
from pathlib import Path

import pytest
from google.protobuf import text_format

from onnx2trt_plugins.engine.library import library_path
from tests.cli import models
from tests.cli.run import run

pytestmark = pytest.mark.usefixtures("full_tensorrt")


@pytest.fixture(scope="module")
def schema():
    """Triton's own, loaded by path because its package would import gRPC."""
    folder = Path(importlib.util.find_spec("tritonclient").origin).parent
    return runpy.run_path(str(folder / "grpc" / "model_config_pb2.py"))


@pytest.fixture
def convert(schema):
    def convert(*flags):
        result = run("convert", "model.onnx", "--triton-repo=my repo", *flags).succeeds()
        text = Path("my repo/model/config.pbtxt").read_text()
        return text_format.Parse(text, schema["ModelConfig"]()), shlex.split(
            result.out.splitlines()[-1]
        )

    return convert


def test_a_model_with_no_batch_axis_lists_every_axis(convert, schema, folder):
    name = 'in"put\\:0/é'
    graph = "(float[n, 4] x, float t) => (int64[2, k] y) { m = Greater(x, t)  y = NonZero(m) }"
    models.save(models.renamed(models.parse(graph), x=name))
    config, line = convert(f"--min-shapes={name}:1x4", f"--max-shapes={name}:8x4")
    assert (config.name, config.platform, config.max_batch_size) == ("model", "tensorrt_plan", 0)
    assert [(i.name, i.dims) for i in config.input] == [(name, [-1, 4]), ("t", [1])]
    assert [i.HasField("reshape") for i in config.input] == [False, True]
    assert [(o.dims, o.data_type) for o in config.output] == [([2, -1], schema["TYPE_INT64"])]
    library = f"model/1/{library_path().name}"
    files = ["model", "model/1", library, "model/1/model.plan", "model/config.pbtxt"]
    assert models.listing("my repo") == files
    assert line == [
        "tritonserver",
        f"--model-repository={folder}/my repo",
        f"--backend-config=tensorrt,plugins={folder}/my repo/{library}",
    ]


def test_a_batch_axis_is_left_to_triton(convert):
    models.save("(float[batch, 4] x) => (float[batch, 4] y) { y = Relu(x) }")
    config, _ = convert(
        "--min-shapes=1x4", "--max-shapes=4x4", "--minShapes=5x4", "--maxShapes=9x4"
    )
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (9, [4], [4])
    assert config.instance_group[0].profile == ["0", "1"]


@pytest.mark.parametrize(
    ("graph", "smallest"),
    [
        ("(float[boxes, 4] x) => (float[boxes, 4] y) { y = Softmax<axis = 0>(x) }", 1),
        ("(float[batch, 4] x) => (float[batch, 4] y) { y = Relu(x) }", 2),
        ("(float[batch, 4] x) => (float[batch, 4] y) { y = Concat<axis = 0>(x, x) }", 1),
    ],
)
def test_requests_are_not_gathered_where_that_could_be_wrong(convert, graph, smallest):
    models.save(graph)
    config, _ = convert(f"--min-shapes={smallest}x4", "--max-shapes=4x4")
    assert (config.max_batch_size, config.input[0].dims) == (0, [-1, 4])


def test_an_embedded_library_needs_host_code_allowed(convert):
    models.static()
    _, line = convert("--embed", "-o", "also.engine")
    assert line[2:] == ["--backend-config=tensorrt,version-compatible=true"]
    assert Path("also.engine").read_bytes() == Path("my repo/model/1/model.plan").read_bytes()


def test_a_failure_leaves_no_folder_for_triton_to_trip_on():
    models.static()
    run("convert", "model.onnx", "--triton-repo=a/b", "--require=BoxNms").fails(1, "--require")
    run("convert", "model.onnx", "--triton-repo=a", "--name=../x").fails(2, "cannot name")
    assert models.listing() == ["model.onnx"]
