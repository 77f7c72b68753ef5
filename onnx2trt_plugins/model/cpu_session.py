"""Runs small models on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from onnx2trt_plugins.errors import ConversionError
from onnx2trt_plugins.model.graph import PLUGIN_DOMAIN

if TYPE_CHECKING:
    import onnxruntime as ort


class RunError(ConversionError):
    """A model could not be loaded or run."""


class Session:
    """ONNX Runtime with its optimizer off, or ONNX's reference where it lacks a kernel."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.inputs = [info.name for info in proto.graph.input]
        try:
            self._session = _in_onnx_runtime(proto) or _in_reference(proto)
        except Exception as error:  # the runtimes share no base class
            raise RunError(one_line(error)) from error

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The outputs; `feeds` may hold more than the model's inputs."""
        given = {name: np.asarray(feeds[name]) for name in self.inputs}
        try:
            return list(self._session.run(None, given))
        except Exception as error:
            raise RunError(one_line(error)) from error


def runtime_session(
    model: bytes | Path, in_file_order: bool = False
) -> ort.InferenceSession | None:
    """ONNX Runtime on the CPU; None where it lacks a kernel. A file is taken for a whole model."""
    import onnxruntime as ort  # slow, and many rewrites run nothing
    from onnxruntime.capi import onnxruntime_pybind11_state as status

    # Some kernels warn through the global logger, which a session's own level does not reach.
    ort.set_default_logger_severity(3)
    options = ort.SessionOptions()
    # Fusions would differ between two models, and add rounding errors that neither has.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    if in_file_order:  # its own order puts off side branches, and holds their inputs until then
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if isinstance(model, Path):
        options.enable_cpu_mem_arena = False  # it would hold the largest case's memory
    else:  # threads and memory plans cost more than a small model's run
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False
    try:
        return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
    except status.NotImplemented:
        return None


def _in_onnx_runtime(proto: onnx.ModelProto) -> Any:
    """None where it lacks a kernel, or cannot take or give the tensors as numpy arrays."""
    ends = (*proto.graph.input, *proto.graph.output)
    if any(info.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16 for info in ends):
        return None
    return runtime_session(proto.SerializeToString())


def _in_reference(proto: onnx.ModelProto) -> Any:
    from onnx.reference import ReferenceEvaluator

    # It wants every declared attribute on the node. Older files lack one; no body reads them.
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for function in copy.functions:
        if function.domain.startswith(PLUGIN_DOMAIN):
            del function.attribute[:]
    return ReferenceEvaluator(copy)


def one_line(error: Exception) -> str:
    """The end of a runtime's message, where the cause stands."""
    return " ".join(str(error).split())[-400:]
