"""A comparison as JUnit XML: a suite for each input, a test for each output and plugin node."""

import re
from xml.etree import ElementTree

from onnx2trt_plugins.compare.results import Check, Comparison

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_xml(comparison: Comparison) -> bytes:
    suites = [(case.title, case.checks) for case in comparison.cases]
    if not comparison.has_evidence and not comparison.differs:
        suites.append(("all inputs", [Check("evidence", "values", False, comparison.summary)]))
    every = [check for _, checks in suites for check in checks]
    root = _element(None, "testsuites", name=f"{comparison.a} vs {comparison.b}", **_counts(every))
    for title, checks in suites:
        suite = _element(root, "testsuite", name=title, **_counts(checks))
        for check in checks:
            test = _element(suite, "testcase", name=check.name, classname=title)
            if check:
                _element(test, "system-out", check.message)
            else:
                boxes = [str(box) for box in check.boxes if box.fate == "unmatched"]
                _element(test, "failure", "\n".join([check.message, *boxes]), message=check.message)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)


def _counts(checks: list[Check]) -> dict[str, str]:
    failures = sum(not check for check in checks)
    return {"tests": str(len(checks)), "failures": str(failures), "errors": "0"}


def _element(
    parent: ElementTree.Element | None, tag: str, text: str = "", /, **attributes: str
) -> ElementTree.Element:
    element = ElementTree.Element(tag, {key: _legal(value) for key, value in attributes.items()})
    element.text = _legal(text) or None
    if parent is not None:
        parent.append(element)
    return element


def _legal(text: str) -> str:
    """XML cannot hold control characters, even escaped, and a tensor's name may."""
    return _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
