"""Every plugin node of the sample models, on the tensors that the model really gives it."""

import pytest

from onnx2trt_plugins import compare, rewrite
from tests import samples

VARIANTS = {"plain": {}, "fp16": {"fp16": True}, "static": {"static_outputs": True}}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", samples.SAMPLES)
def test_each_node_agrees_with_its_body(name, variant, tmp_path):
    path, shapes = tmp_path / "rewritten.onnx", samples.shapes(name)
    report = rewrite(samples.path(name), path, **shapes, **VARIANTS[variant])
    comparison = compare(path, path, plugins=True, **shapes)
    assert comparison.passed, comparison.summary
    assert [len(case.plugins) for case in comparison.cases] == [sum(report.plugins.values())] * 3
