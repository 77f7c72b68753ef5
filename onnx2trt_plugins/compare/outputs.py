"""Judging two sides' outputs for one input: detections as sets, the rest element by element."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnx2trt_plugins.compare.criteria import EVERY_OUTPUT, Criteria
from onnx2trt_plugins.compare.dense import compare_dense
from onnx2trt_plugins.compare.detections import SetComparison
from onnx2trt_plugins.compare.find_detections import find_layouts
from onnx2trt_plugins.compare.padding import only_padding, unpadded
from onnx2trt_plugins.compare.results import Check
from onnx2trt_plugins.errors import UsageError


class CompareFunc:
    """A Polygraphy compare function that compares detections as sets.

    Takes the fields of `Criteria` as keywords:

        Comparator.compare_accuracy(results, compare_func=CompareFunc(precision="fp16"))
    """

    def __init__(self, **criteria: Any) -> None:
        self.criteria = Criteria(**criteria)

    def __call__(self, a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, Check]:
        from polygraphy.logger import G_LOGGER

        checks = compare_outputs(a, b, self.criteria)
        for check in checks:
            log = G_LOGGER.finish if check else G_LOGGER.error
            log(f"{'PASSED' if check else 'FAILED'} | Output: {check.name!r} | {check.message}")
        return {check.name: check for check in checks}


def compare_outputs(a: Mapping[str, Any], b: Mapping[str, Any], criteria: Criteria) -> list[Check]:
    """One check for each output of A, in order. Outputs that only B has are not looked at."""
    _check_names(a, criteria)
    a, b = flatten(a), flatten(b)
    b = unpadded(b, a)
    shared = {name: value for name, value in a.items() if name in b}
    checks: dict[str, Check] = {}
    groups = []
    layouts = [] if criteria.elementwise else find_layouts(shared, b, criteria)
    for layout in layouts:
        groups.append(SetComparison(layout, a, b, criteria))
        for check in groups[-1].checks():
            earlier = checks.setdefault(check.name, check)
            if earlier and not check:
                checks[check.name] = replace(earlier, passed=False, message=check.message)
            if not check and not check.only_choices:
                checks[check.name] = replace(checks[check.name], only_choices=False)
    for name in (name for name in a if name not in checks):
        if name not in b:
            checks[name] = Check(name, "values", False, f"B has only {', '.join(b)}")
        elif any(group.is_count(a[name], b[name]) for group in groups):
            checks[name] = Check(name, "set", True, "counts the detections on both sides")
        else:
            checks[name] = compare_dense(name, a[name], b[name], criteria)
    blank = only_padding(a)
    return [replace(checks[name], compared=0) if name in blank else checks[name] for name in a]


def flatten(outputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """An ONNX sequence becomes its length and its items."""
    flat = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            flat[f"len({name})"] = np.asarray(len(value))
            flat |= {f"{name}[{index}]": np.asarray(item) for index, item in enumerate(value)}
        else:
            flat[name] = np.asarray(value)
    return flat


def _check_names(outputs: Mapping[str, Any], criteria: Criteria) -> None:
    for option, names in (("--atol", criteria.atol), ("--rtol", criteria.rtol)):
        if unknown := sorted(names.keys() - {EVERY_OUTPUT, *outputs.keys()}):
            name = unknown[0]
            known = ", ".join(outputs.keys())
            raise UsageError(f"{option}: there is no output {name!r}. The outputs are {known}")
