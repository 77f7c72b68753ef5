"""ONNX's own evaluator takes a file with plugin nodes as it is."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from onnx2trt_plugins.compare.host.body import DefinedNode
from onnx2trt_plugins.ops import OPS


@pytest.mark.parametrize("name", OPS)
def test_it_gives_the_results_of_onnx_runtime(name):
    example = OPS[name].example(np.random.default_rng(0))
    inputs = [np.asarray(value) for value in example.inputs]
    defined = DefinedNode.of_op(example.op, inputs)
    node, function = defined.node, defined.function
    ends = (map(helper.make_empty_tensor_value_info, names) for names in (node.input, node.output))
    model = helper.make_model(
        helper.make_graph([node], name, *map(list, ends)),
        opset_imports=[*function.opset_import, helper.make_opsetid(node.domain, 1)],
        functions=[function],
    )
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(model).run(None, dict(zip(node.input, inputs, strict=True)))
    for got, want in zip(results, defined.run_body(inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
