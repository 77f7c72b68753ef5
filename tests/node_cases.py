"""ONNX's own node test cases, with chosen inputs frozen to constants."""

import importlib
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as suite


@dataclass(frozen=True)
class NodeCase:
    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]
    outputs: list[np.ndarray]


def node_cases(op, frozen=(), module=None):
    """The cases of an op by name. `frozen` holds the positions of the inputs to freeze."""
    # Importing an op's module generates its cases; collect_testcases would generate every op's.
    importlib.import_module(f"{suite.__name__}.{module or op.lower()}")
    cases = {}
    for case in suite._NodeTestCases:
        if [node.op_type for node in case.model.graph.node] != [op]:
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        inputs, outputs = case.data_sets[0]
        feeds = {x.name: np.asarray(v) for x, v in zip(model.graph.input, inputs, strict=True)}
        for position, name in enumerate(model.graph.node[0].input):
            if position in frozen and name:
                model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
                model.graph.input.remove(next(x for x in model.graph.input if x.name == name))
        cases[case.name] = NodeCase(model, feeds, list(outputs))
    return cases
