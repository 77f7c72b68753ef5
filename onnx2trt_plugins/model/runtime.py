"""Runs small models on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as status

from onnx2trt_plugins.errors import ConversionError

# Some kernels warn through the global logger, which a session's own level does not reach.
ort.set_default_logger_severity(3)

# Some kernels warn on the global logger, past a session's own level: RoiAlign in max mode does.
ort.set_default_logger_severity(3)


class RunError(ConversionError):
    """A model could not be loaded or run."""


class Session:
    """ONNX Runtime with its optimizer off, or ONNX's reference where it lacks a kernel."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.inputs = [info.name for info in proto.graph.input]
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_mem_pattern = False
        self._session: Any
        try:
            try:
                self._session = ort.InferenceSession(
                    proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
                )
            except status.NotImplemented:
                from onnx.reference import ReferenceEvaluator

                self._session = ReferenceEvaluator(proto)
        except Exception as error:  # the runtimes share no base class
            raise RunError(_brief(error)) from error

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The outputs; `feeds` may hold more than the model's inputs."""
        given = {name: np.asarray(feeds[name]) for name in self.inputs}
        try:
            return list(self._session.run(None, given))
        except Exception as error:
            raise RunError(_brief(error)) from error


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[-400:]
