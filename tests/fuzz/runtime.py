"""ONNX Runtime alone. The product's `Session` would hide a missing kernel behind the reference."""

import onnxruntime as ort
from onnx import helper

from onnx2trt_plugins import scratch
from onnx2trt_plugins.model.cpu_session import RunError
from onnx2trt_plugins.model.emulation import Emulator
from onnx2trt_plugins.model.io.importer import from_proto
from tests.fuzz.program import copied


class Failed(Exception):
    """The model did not load or run."""


class Runner:
    def __init__(self, model):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        # It shares buffers by declared shapes, and fails where ONNX infers one wrongly.
        options.enable_mem_reuse = False
        try:
            self._session = ort.InferenceSession(model.SerializeToString(), options)
        except Exception as error:  # its errors share no base class
            raise Failed(error) from error
        self._inputs = [given.name for given in self._session.get_inputs()]
        self._outputs = [info.name for info in model.graph.output]

    def run(self, feed):
        """The outputs by name."""
        try:
            results = self._session.run(self._outputs, {name: feed[name] for name in self._inputs})
        except Exception as error:
            raise Failed(error) from error
        return dict(zip(self._outputs, results, strict=True))

    def results(self, feeds):
        """Each feed that the model takes, with its outputs."""
        pairs = []
        for feed in feeds:
            try:
                pairs.append((feed, self.run(feed)))
            except Failed:
                continue
        return pairs


class RoundingRunner(Runner):
    """The file must load as it is, but runs with the rounding that ONNX Runtime would skip."""

    def __init__(self, model):
        super().__init__(model)
        with scratch.folder() as folder:
            self._variant = Emulator(from_proto(copied(model)), folder).variant()

    def run(self, feed):
        try:
            return self._variant.run({name: feed[name] for name in self._inputs})[0]
        except RunError as error:
            raise Failed(error) from error


def exposed(model):
    """A copy whose outputs are all tensors of the main graph."""
    copy = copied(model)
    del copy.graph.output[:], copy.graph.value_info[:]
    names = (name for node in copy.graph.node for name in node.output if name)
    copy.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return copy
