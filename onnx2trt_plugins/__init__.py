"""Converts ONNX models to TensorRT engines, with CUDA plugins for what TensorRT lacks."""

import importlib
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx2trt_plugins.api.bench import bench as bench
    from onnx2trt_plugins.api.compare import compare as compare
    from onnx2trt_plugins.api.convert import convert as convert
    from onnx2trt_plugins.api.graph_edit import add_node as add_node
    from onnx2trt_plugins.api.graph_edit import load_graph as load_graph
    from onnx2trt_plugins.api.graph_edit import replace_subgraph as replace_subgraph
    from onnx2trt_plugins.api.inspect import inspect as inspect
    from onnx2trt_plugins.api.results import Report as Report
    from onnx2trt_plugins.api.rewrite import rewrite as rewrite
    from onnx2trt_plugins.api.run import run as run
    from onnx2trt_plugins.compare.outputs import CompareFunc as CompareFunc
    from onnx2trt_plugins.engine.library import library_path as library_path
    from onnx2trt_plugins.errors import ConversionError as ConversionError
    from onnx2trt_plugins.errors import Error as Error
    from onnx2trt_plugins.errors import UsageError as UsageError

__version__ = "0.2.0"

# Unless told before its import, ONNX Runtime reports on the models it runs to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

#: Each public name and its module, which is imported on first use so that `--help` is instant.
_EXPORTS = {
    "add_node": "api.graph_edit",
    "load_graph": "api.graph_edit",
    "replace_subgraph": "api.graph_edit",
    "bench": "api.bench",
    "compare": "api.compare",
    "convert": "api.convert",
    "inspect": "api.inspect",
    "rewrite": "api.rewrite",
    "run": "api.run",
    "CompareFunc": "compare.outputs",
    "Report": "api.results",
    "library_path": "engine.library",
    "ConversionError": "errors",
    "Error": "errors",
    "UsageError": "errors",
}
__all__ = list(_EXPORTS)


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `compare` must not hide the verb of that name.
        if not (name in _EXPORTS and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_EXPORTS]


sys.modules[__name__].__class__ = _Package
