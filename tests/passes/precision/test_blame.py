"""The search for the nodes that --fp16 must leave in fp32, on made-up errors."""

import numpy as np

from onnx2trt_plugins.passes.precision import blame


def test_the_search_keeps_the_cheaper_of_two_that_fail_together():
    errors = dict.fromkeys(range(64), 0.01) | {5: 30.0, 20: 0.75, 50: 0.75}

    def with_only(items):
        return float(np.linalg.norm([errors[item] for item in items]))

    def without(items):
        return with_only(errors.keys() - set(items))

    costs = [1000 if item == 20 else 1 for item in errors]
    found = blame.culprits(list(errors), costs, without(()), with_only, without, 96)
    assert sorted(found) == [5, 50]


def test_dear_layers_are_tried_again_one_by_one():
    def without(names):
        return 0.5 if "guilty" in names else 2

    found, shares = ["cheap", "dear", "guilty"], [0.001, 0.1, 0.2]
    assert blame.acquit(found, shares, without, 9) == ["cheap", "guilty"]
    assert blame.acquit(found, shares, without, 1) == found
