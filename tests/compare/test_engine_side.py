"""All that surrounds Polygraphy's TrtRunner, with a stand-in for it: no engine runs in CI."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from onnx2trt_plugins.compare import comparison as comparing
from onnx2trt_plugins.compare.criteria import Criteria
from onnx2trt_plugins.compare.feeds import Data
from onnx2trt_plugins.errors import UsageError
from onnx2trt_plugins.model.cpu_session import Session
from tests.compare.engine_stand_in import install_engine
from tests.compare.models import write

PROFILES = [[(1, 2), (2, 2), (3, 2)], [(4, 2), (5, 2), (9, 2)]]


@pytest.fixture
def run(tmp_path, monkeypatch):
    model = write(tmp_path / "m.onnx", "g (float[n, 2] x) => (float[n, 2] y) { y = Exp(x) }")
    (tmp_path / "m.engine").touch()
    engine = SimpleNamespace(
        num_io_tensors=2,
        num_optimization_profiles=2,
        get_tensor_name="xy".__getitem__,
        get_tensor_mode={"x": "in", "y": "out"}.get,
        get_tensor_dtype=lambda name: np.float32,
        get_tensor_shape=lambda name: (-1, 2),
        is_shape_inference_io=lambda name: False,
        get_tensor_profile_shape=lambda name, index: PROFILES[index],
    )

    class Runner:
        activate = deactivate = lambda self: None

        def __init__(self, engine, name):
            self.session = Session(onnx.load(model))

        def set_profile(self, index):
            self.low, _, self.high = PROFILES[index]

        def infer(self, feeds):
            assert self.low <= feeds["x"].shape <= self.high
            return {"y": self.session.run(feeds)[0] * np.float32(engine.factor)}

    install_engine(monkeypatch, engine, Runner)

    def compare(name="m [fp32]", factor=1, opt=None):
        engine.name, engine.factor = name, factor
        shapes = (None, opt, None)
        return comparing.run(
            comparing.CompareJob(model, tmp_path / "m.engine", shapes, Data(), Criteria())
        )

    return compare


def test_every_end_of_the_engines_own_profiles(run):
    comparison = run()
    assert comparison.passed and comparison.engine_ran
    assert [case.shapes["x"] for case in comparison.cases] == PROFILES[0] + PROFILES[1]


def test_the_engines_name_gives_its_precision(run):
    assert run("Unnamed Network 0").precision == run().precision == "tf32"
    assert not run(factor=1.009).passed
    assert run("m [fp16]", factor=1.009).passed


def test_shapes_outside_every_profile(run):
    with pytest.raises(UsageError, match="outside the profiles"):
        run(opt="x:10x2")
