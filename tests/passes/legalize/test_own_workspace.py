import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from onnx2trt_plugins.ops.base import OWN_WORKSPACE_ATTRIBUTE
from onnx2trt_plugins.passes.legalize.own_workspace import OWN_WORKSPACE
from tests.passes.evidence import property_of
from tests.passes.graphs import normal, parse, rewrite

TEXT = """m (float[6000] x, bool c) => (float[?] y) {
    all, places = TopK(x, k)
    y = If(c) <then_branch = a () => (p) { n = Neg(x) p, i = TopK(n, k) },
               else_branch = b () => (q) { q = Neg(all) }> }"""


@pytest.mark.parametrize("k", [3841, 6000])
@property_of(OWN_WORKSPACE)
def test_only_a_plugin_in_a_subgraph_brings_its_own_workspace(k):
    result = rewrite(parse(TEXT, k=[k]))
    plugins = [node for node in result.nodes if node.op == "LargeTopK"]
    assert [node.attrs[OWN_WORKSPACE_ATTRIBUTE] for node in plugins] == [0, 1]
    for c in (True, False):
        feeds = {"x": normal(6000, seed=k), "c": np.array(c)}
        expected = result.agrees(**feeds)
        np.testing.assert_array_equal(ReferenceEvaluator(result.proto).run(None, feeds), expected)
