"""Write peaks.onnx, the README's model: the local maxima of a heat map.

    python models/make_peaks.py models/peaks.onnx

It reflect-pads the image to a multiple of 8, by amounts that follow from its shape, and lists the
peaks with NonZero.
"""

import sys

import numpy as np
import onnx

GRAPH = """
<ir_version: 8, opset_import: ["" : 18]>
peaks (float[batch, 3, height, width] image) => (int64[count, 4] peaks, float[count] scores) {
    eight = Constant <value_ints = [8]> ()
    zeros = Constant <value_ints = [0, 0, 0, 0, 0, 0]> ()
    threshold = Constant <value_float = 0.6> ()

    size = Shape <start = 2> (image)
    excess = Mod (size, eight)
    missing = Sub (eight, excess)
    ends = Mod (missing, eight)
    pads = Concat <axis = 0> (zeros, ends)
    padded = Pad <mode = "reflect"> (image, pads)

    logits = Conv <strides = [2, 2]> (padded, weights)
    heat = Sigmoid (logits)
    highest = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (heat)
    is_highest = Equal (heat, highest)
    is_strong = Greater (heat, threshold)
    is_peak = And (is_highest, is_strong)
    indices = NonZero (is_peak)
    peaks = Transpose <perm = [1, 0]> (indices)
    scores = GatherND (heat, peaks)
}
"""


def make() -> onnx.ModelProto:
    model = onnx.parser.parse_model(GRAPH)
    weights = np.random.default_rng(0).normal(0, 0.4, (2, 3, 4, 4)).astype(np.float32)
    weights -= weights.mean(axis=(1, 2, 3), keepdims=True)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.checker.check_model(model, full_check=True)
    return model


if __name__ == "__main__":
    onnx.save(make(), sys.argv[1])
