"""Drives the IPluginV3 objects that TensorRT would, without TensorRT.

`creators` and `Plugin` need no GPU until a call is enqueued; `DeviceRun` and `run_node` do.
"""

from onnx2trt_plugins.compare.host import cuda
from onnx2trt_plugins.compare.host.binding import PluginError
from onnx2trt_plugins.compare.host.body import DefinedNode
from onnx2trt_plugins.compare.host.creators import Creator, creators
from onnx2trt_plugins.compare.host.device_run import DeviceRun, run_node
from onnx2trt_plugins.compare.host.plugin import Call, Plugin, Spec

__all__ = [
    "Call",
    "Creator",
    "DefinedNode",
    "DeviceRun",
    "Plugin",
    "PluginError",
    "Spec",
    "creators",
    "cuda",
    "run_node",
]
