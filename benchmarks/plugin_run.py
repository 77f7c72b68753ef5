"""One of our plugins, run through its own `enqueue` on torch's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import torch

from onnx2trt_plugins.compare import host
from onnx2trt_plugins.ops.base import Op


def _spec(x: torch.Tensor) -> host.Spec:
    name = str(x.dtype).removeprefix("torch.")
    return host.Spec(np.dtype(getattr(ml_dtypes, name, name)), tuple(x.shape))


class PluginRun:
    def __init__(self, op: Op, inputs: Sequence[torch.Tensor | np.ndarray]) -> None:
        specs = [_spec(x) if isinstance(x, torch.Tensor) else np.asarray(x) for x in inputs]
        blanks = [np.empty((0,) * len(x.shape), x.dtype) for x in specs]
        plugin = host.Plugin(host.DefinedNode.of_op(op, blanks).node)
        self._call = plugin.prepare(specs)
        self.inputs = [torch.as_tensor(x, device="cuda") for x in plugin.device_inputs(inputs)]
        if not all(x.is_contiguous() for x in self.inputs):
            raise ValueError("a plugin's inputs must be contiguous")
        self._outputs = [
            torch.empty(math.prod(shape), dtype=getattr(torch, np.dtype(dtype).name), device="cuda")
            for dtype, shape in self._call.outputs
        ]
        self._workspace = torch.empty(self._call.workspace_bytes, dtype=torch.uint8, device="cuda")
        for memory in (*self._outputs, self._workspace):
            memory.view(torch.uint8).fill_(0xCD)  # so that no earlier result can pass the check
        inputs_at, outputs_at = ([x.data_ptr() for x in xs] for xs in (self.inputs, self._outputs))
        self._call.bind(inputs_at, outputs_at, self._workspace.data_ptr())
        self.enqueue = self._call.enqueue

    def results(self) -> list[torch.Tensor]:
        """Runs it on torch's current stream, and gives the outputs."""
        self.enqueue(torch.cuda.current_stream().cuda_stream)
        return self.outputs()

    def outputs(self) -> list[torch.Tensor]:
        """Those of the last run, at their real shapes."""
        sizes = {index: int(self._outputs[index]) for index in self._call.size_tensors}
        shapes = [spec.shape for spec in self._call.actual_outputs(sizes)]
        return [
            memory[: math.prod(shape)].view(shape)
            for memory, shape in zip(self._outputs, shapes, strict=True)
        ]
