"""No engine runs in CI, so tests put their own objects where Polygraphy would load and run one."""

from types import SimpleNamespace

import polygraphy.backend.trt
from polygraphy.datatype import DataType

from onnx2trt_plugins.engine import trt_import


def install_engine(monkeypatch, engine, runner):
    """Every engine file loads as `engine`, and the class `runner` stands for TrtRunner."""
    trt = SimpleNamespace(TensorIOMode=SimpleNamespace(INPUT="in"))
    from_dtype = DataType.from_dtype
    monkeypatch.setattr(DataType, "from_dtype", lambda dtype, source=None: from_dtype(dtype))
    monkeypatch.setattr(trt_import, "start", lambda libraries: trt)
    monkeypatch.setattr(polygraphy.backend.trt, "engine_from_bytes", lambda data: engine)
    monkeypatch.setattr(polygraphy.backend.trt, "TrtRunner", runner)
