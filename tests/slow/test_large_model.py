"""A model over protobuf's 2 GB, through the CLI. Needs 10 GB of disk and 12 GB of memory."""

import os
import subprocess

import numpy as np
import onnx
import pytest

from tests.cli import models
from tests.cli.run import COMMAND, environment, run

LAYERS, WIDTH = 9, 8192
WEIGHT_BYTES = 4 * WIDTH * WIDTH


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    layers = " ".join(f"m{i} = MatMul(x{i}, w{i})  x{i + 1} = Relu(m{i})" for i in range(LAYERS))
    model = models.parse(
        f"(float[n, {WIDTH}] x0) => (float[n, {WIDTH}] x{LAYERS}, int64[2, k] y)"
        f"{{ {layers}  y = NonZero(x{LAYERS}) }}"
    )
    rng = np.random.default_rng(0)
    with (folder / "weights.data").open("wb") as data:
        for i in range(LAYERS):
            weight = model.graph.initializer.add(
                name=f"w{i}", dims=[WIDTH, WIDTH], data_location="EXTERNAL"
            )
            weight.data_type = onnx.TensorProto.FLOAT
            place = {"location": "weights.data", "offset": data.tell(), "length": WEIGHT_BYTES}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            data.write((rng.random(WIDTH * WIDTH, np.float32) - 0.5) / 18)
        assert data.tell() > 2**31
    (folder / "large.onnx").write_bytes(model.SerializeToString())
    yield folder / "large.onnx"
    for file in folder.iterdir():
        file.unlink()


def test_rewrite_keeps_the_results_and_never_holds_all_weights(large):
    output = large.with_name("rewritten.onnx")
    process = subprocess.Popen([*COMMAND, "rewrite", large, "-o", output], env=environment())
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert usage.ru_maxrss * 1024 < LAYERS * WEIGHT_BYTES / 2
    onnx.checker.check_model(output)
    run("compare", large, output, f"--shapes=2x{WIDTH}", process=True).succeeds("PASS")


def test_convert_builds_an_engine_that_holds_the_weights(large):
    engine = large.with_name("large.engine")
    shapes = (f"--min-shapes=1x{WIDTH}", f"--max-shapes=8x{WIDTH}")
    run("convert", large, "-o", engine, *shapes, process=True).succeeds("1 OrderedNonZero")
    assert engine.stat().st_size > LAYERS * WEIGHT_BYTES
