"""Small models written in ONNX's text form, rewritten and run beside their originals."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser

from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.cpu_session import Session
from onnx2trt_plugins.model.io.importer import from_proto
from onnx2trt_plugins.model.profiles import ShapeRange
from onnx2trt_plugins.ops import has_size_tensor
from onnx2trt_plugins.passes.options import RewriteOptions
from onnx2trt_plugins.passes.pipeline import rewrite_model


def parse(text, opset=18, **constants):
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(header + text)
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def load(proto):
    return from_proto(onnx.ModelProto.FromString(proto.SerializeToString()))


def profile(**ranges):
    """`x=(min, max)` as the option that holds profiles."""
    return [{name: ShapeRange(low, high, high) for name, (low, high) in ranges.items()}]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@dataclass
class Rewritten:
    original: onnx.ModelProto
    proto: onnx.ModelProto
    nodes: list
    findings: list

    @property
    def ops(self):
        return Counter(node.op for node in self.nodes)

    @property
    def size_tensors(self):
        return sum(map(has_size_tensor, self.nodes))

    def only(self, op):
        (node,) = [node for node in self.nodes if node.op == op]
        return node

    def reasons(self, action):
        return " | ".join(f.reason for f in self.findings if f.action == action)

    def run(self, **feeds):
        return Session(self.proto).run(feeds)

    def agrees(self, tolerance=0.0, **feeds):
        expected = Session(self.original).run(feeds)
        for want, got in zip(expected, self.run(**feeds), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            np.testing.assert_allclose(got.astype(float), want.astype(float), tolerance, tolerance)
        return expected


def rewrite(original, **options):
    """Also checks the result, and that rewriting it again changes nothing."""
    model = load(original)
    findings = rewrite_model(model, RewriteOptions(**options))
    proto = model.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    again = load(proto)
    rewrite_model(again, RewriteOptions(**options))
    assert again.to_proto() == proto
    return Rewritten(original, proto, g.all_nodes(model.graph), findings)
