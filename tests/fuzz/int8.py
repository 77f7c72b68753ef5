"""Quantizes random convolutional nets: `python -m tests.fuzz.int8 --count 500`.

The other programs must keep their results exactly and have hardly any layers, so these are apart.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnx2trt_plugins import compare, rewrite

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SIDE = 8


class Net:
    """Its maps all have one size, so that any two can be joined."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights = [], []
        self.rank = self.pick(1, 2, 2, 2)
        self.shape = (self.pick(1, 2), self.pick(3, 8), *[_SIDE] * self.rank)
        self.maps = {"x": self.shape[1]}

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def op(self, op, *inputs, **attributes):
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def kernel(self, *shape):
        values = self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        values[0] *= self.pick(1, 1, 1, 0, 1e-6, 30)
        return values

    def conv(self, x, channels):
        size, groups = self.pick(1, 1, 3), self.pick(1, 1, 1, channels, 2 - channels % 2)
        width = groups * self.pick(1, 2) if groups > 2 else self.pick(8, 16)
        padding = self.pick({"pads": [size // 2] * 2 * self.rank}, {"auto_pad": "SAME_UPPER"})
        bias = self.pick([], [self.random.normal(size=width)])
        weights = self.kernel(width, channels // groups, *[size] * self.rank)
        return self.op("Conv", x, weights, *bias, group=groups, **padding), width

    def down_and_up(self, x, channels):
        window = {"kernel_shape": [2] * self.rank, "strides": [2] * self.rank}
        small = self.op(self.pick("MaxPool", "AveragePool"), x, **window)
        if self.pick(True, False):
            return self.op("Resize", small, "", [1.0, 1.0] + [2.0] * self.rank), channels
        weights = self.kernel(channels, 8, *[2] * self.rank)
        return self.op("ConvTranspose", small, weights, **window), 8

    def activation(self, x, channels):
        if self.pick(True, False, False):
            return self.op("Mul", x, self.op("Sigmoid", x)), channels
        return self.op(self.pick("Relu", "Relu", "LeakyRelu", "HardSwish", "Tanh"), x), channels

    def gains(self, x, channels):
        gains = np.exp(self.random.normal(size=(channels, *[1] * self.rank)) * self.pick(0.5, 2))
        return self.op(self.pick("Mul", "Mul", "Add"), x, gains), channels

    def join(self, x, channels):
        other = self.pick(*self.maps)
        if self.maps[other] == channels and self.pick(True, True, False):
            return self.op("Add", x, other), channels
        return self.op("Concat", x, other, axis=1), channels + self.maps[other]

    def along_rows(self, x, channels):
        return self.op("MatMul", x, self.kernel(_SIDE, _SIDE)), channels

    def head(self, x, channels):
        rows = self.op("Flatten", self.op("GlobalAveragePool", x))
        if self.pick(True, False):
            return self.op("Gemm", rows, self.kernel(24, channels), self.kernel(24), transB=1)
        return self.op("Gemm", self.op("Transpose", rows), self.kernel(channels, 24), transA=1)

    def model(self):
        steps = (self.conv, self.activation) * 3 + (self.join, self.gains) * 2
        steps += (self.down_and_up, self.along_rows)
        last = self.conv("x", self.shape[1])
        for _ in range(self.random.integers(2, 14)):
            self.maps[last[0]] = last[1]
            last = self.pick(*steps)(*last)
        ranks = {last[0]: len(self.shape)}
        if self.pick(True, False):
            ranks[self.head(*last)] = 2
        info = helper.make_tensor_value_info
        outputs = [info(name, TensorProto.FLOAT, [None] * rank) for name, rank in ranks.items()]
        given = [info("x", TensorProto.FLOAT, self.shape)]
        graph = helper.make_graph(self.nodes, "net", given, outputs, self.weights)
        opsets = [helper.make_opsetid("", self.pick(14, 17, 21))]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def inputs(self):
        low, gain = self.pick(-1, 0), self.pick(1, 1, 255, 1e-3)
        cases = [self.random.uniform(low, 1, self.shape) * gain for _ in range(8)]
        cases[self.random.integers(8)] *= self.pick(1, 1, 1, 0, 3)
        return [{"x": case.astype(np.float32)} for case in cases]


def check_forms(graph):
    """What TensorRT takes: int8 around 0, a scale for a tensor, or for each output channel."""
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}

    def is_dequantized(name):
        return name in makers and makers[name].op_type == "DequantizeLinear"

    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = stored[node.input[1]], stored[node.input[2]]
            assert zero.dtype == np.int8 and not zero.any(), node.name
            assert np.isfinite(scale).all() and (scale > 0).all(), node.name
            assert scale.ndim == (node.input[0] in stored), node.name
        elif node.op_type in _LAYERS:
            data, weights, *bias = map(is_dequantized, node.input)
            assert data == weights and not any(bias), node.name
            if weights:
                by_rows = node.op_type == "Conv" or _attribute(node, "transB", 0)
                assert _attribute(makers[node.input[1]], "axis", 1) == (0 if by_rows else 1)


def _attribute(node, name, default):
    return next((one.i for one in node.attribute if one.name == name), default)


def judge(seed, folder):
    """Raises on a fault, as which a refusal counts too: each of these nets runs."""
    net, source, target = Net(seed), folder / "net.onnx", folder / "int8.onnx"
    onnx.save(net.model(), source)
    inputs = net.inputs()
    report = rewrite(source, target, int8=True, fp16=seed % 2 == 1, inputs=inputs)
    onnx.checker.check_model(target, full_check=True)
    graph = onnx.load(target).graph
    check_forms(graph)
    comparison = compare(source, target, inputs=inputs)
    assert comparison.passed, comparison.summary
    if "int8" not in report.multiply_adds:
        return "float"
    added = [node for node in graph.node if node.name.endswith(("/Mul", "/Sub"))]
    return "smoothed" if added else "plain"


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz.int8", description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="nets to run")
    parser.add_argument("--seed", type=int, default=0, help="the first net's seed")
    arguments, tally = parser.parse_args(), Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                tally[judge(seed, Path(folder))] += 1
            except Exception as error:
                tally["failed"] += 1
                print(f"seed {seed}: {error!r}", flush=True)
    print(dict(tally))
    return bool(tally["failed"])


if __name__ == "__main__":
    sys.exit(main())
