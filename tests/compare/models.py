"""Small models, and changed copies of the samples."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests import samples


def write(path, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}'), path)
    return path


def with_weight_changed(name, path):
    model = onnx.load(samples.path(name))
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    weight = next(t for t in model.graph.initializer if t.name == first.input[1])
    values = numpy_helper.to_array(weight).copy()
    values.flat[0] += 0.05
    weight.CopyFrom(numpy_helper.from_array(values, weight.name))
    onnx.save(model, path)
    return path


def with_added(name, path, output, amounts):
    model = onnx.load(samples.path(name))
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["before" if item == output else item for item in names]
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(amounts), "amounts"))
    model.graph.node.append(helper.make_node("Add", ["before", "amounts"], [output]))
    onnx.save(model, path)
    return path
