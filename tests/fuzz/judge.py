"""Runs a program and its rewrite, and gives a verdict."""

import re
import traceback
from dataclasses import dataclass, field

import numpy as np

from onnx2trt_plugins.errors import ConversionError, UsageError
from tests.fuzz import rewriting
from tests.fuzz.facts import Contradiction, check_facts
from tests.fuzz.program import walk
from tests.fuzz.runtime import Failed, RoundingRunner, Runner, exposed

TOLERANCE, FP16_TOLERANCE = 1e-4, 1e-2
MOST_GROWTH = 8
STAGES = ORIGINAL, REWRITING, REWRITTEN = range(3)


@dataclass
class Verdict:
    outcome: str
    """`agreed`, `refused`, `failed`, or `invalid` if the original runs on no feed."""
    kind: str = ""
    """Failures of one kind probably have one cause."""
    detail: str = ""
    passes: set = field(default_factory=set)
    equivalences: set = field(default_factory=set)
    feeds: int = 0


def judge(program, facts=True, enter=lambda stage: None):
    """`enter` is told each stage, so that a crash can be laid at the right door."""
    enter(ORIGINAL)
    try:
        runs = Runner(program.reference()).results(program.feeds)
    except Failed as error:
        return Verdict("invalid", detail=str(error))
    if not runs:
        return Verdict("invalid", detail="no feed runs")
    enter(REWRITING)
    try:
        verdict = _rewrite_and_compare(program, runs, enter)
        if facts and verdict.outcome != "failed":
            enter(ORIGINAL)
            tensors = Runner(exposed(program.model)).results([feed for feed, _ in runs])
            enter(REWRITING)
            check_facts(program.model, tensors)
    except Contradiction as error:
        return Verdict("failed", f"wrong fact of {error.args[0]}", error.args[1])
    except Exception as error:
        if _is_refusal(error, program):
            return Verdict("refused", _gist(error), str(error))
        place = traceback.extract_tb(error.__traceback__)[-1].name
        return Verdict("failed", f"{type(error).__name__} in {place}", traceback.format_exc(-4))
    return verdict


def _is_refusal(error, program):
    """It must name a node of the original, or the setting that cannot take effect."""
    if type(error) in (ConversionError, UsageError) and program.intended and "--set" in str(error):
        return True
    names = {name for node in walk(program.model.graph.node) for name in (node.name, *node.output)}
    quoted = re.findall(r"'([^']+)'", str(error))
    named = any(text in names or text.partition("/")[0] in names - {""} for text in quoted)
    kind = UsageError if program.bypassed else ConversionError
    return type(error) is kind and named


def _gist(error):
    """A message without its names and numbers."""
    message = str(error).rpartition("Status Message:")[2]
    return " ".join(re.sub(r"'[^']*'|\S*[\d/]\S*", "", message).split())[:70]


def _rewrite_and_compare(program, runs, enter):
    proto, passes, equivalences = rewriting.rewrite(program)
    enter(REWRITTEN)
    kind, detail = _first_fault(program, proto, runs) or ("", "")
    return Verdict("failed" if kind else "agreed", kind, detail, passes, equivalences, len(runs))


def _first_fault(program, proto, runs):
    half = program.options.get("fp16")
    try:
        runner = RoundingRunner(proto) if half else Runner(proto)
    except Failed as error:
        return f"does not load: {_gist(error)}", str(error)
    for feed, expected in runs:
        inside = program.covers(feed)
        try:
            actual = runner.run(feed)
        except Failed as error:
            if inside:
                return f"does not run: {_gist(error)}", str(error)
            continue
        if program.options.get("static_outputs"):
            actual = _unpadded(actual, expected)
        for name, want in expected.items():
            if found := difference(want, actual[name], FP16_TOLERANCE if half else TOLERANCE):
                where = "" if inside else " outside the profile"
                return (
                    f"wrong {found}{where}",
                    f"{name}: {_brief(want)} became {_brief(actual[name])}",
                )
    return _waste(program.model, proto, runs[0][0]) if program.lean else None


def _brief(array):
    return f"{array.dtype}{list(array.shape)} {array.ravel()[:12]}"


def _waste(original, rewritten, feed):
    def largest(model):
        return max(x.size for x in (feed | Runner(exposed(model)).run(feed)).values())

    before, after = largest(original), largest(rewritten)
    if after > MOST_GROWTH * before:
        return "needs far more memory", f"its largest tensor has {after} elements, not {before}"
    return None


def difference(want, got, tolerance=TOLERANCE):
    """`type`, `shape`, `values` or None."""
    if want.dtype != got.dtype:
        return "type"
    if want.shape != got.shape:
        return "shape"
    if want.dtype.kind != "f":
        return None if np.array_equal(want, got) else "values"
    if np.array_equal(want, got):
        return None
    # A sum's error follows its largest terms, also where they cancel.
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    close = np.allclose(got, want, tolerance, tolerance * scale, equal_nan=True)
    return None if close else "values"


def _unpadded(actual, expected):
    """Cuts each output where an added count says so and only zeros are lost."""
    counts = {int(actual[name].item()) for name in actual.keys() - expected.keys()}
    result = dict(actual)
    for name, want in expected.items():
        got = actual[name]
        sizes = zip(want.shape, got.shape, strict=False)
        if got.ndim == want.ndim and all(a == b or a in counts for a, b in sizes):
            used = got[(*map(slice, want.shape), ...)]
            if np.count_nonzero(used) == np.count_nonzero(got):
                result[name] = used
    return result
