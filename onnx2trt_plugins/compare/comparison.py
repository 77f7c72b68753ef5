"""Running two files on the same inputs. With an engine, this runs in TensorRT's child process."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from polygraphy.logger import G_LOGGER

from onnx2trt_plugins.compare import images
from onnx2trt_plugins.compare.cause import explain
from onnx2trt_plugins.compare.criteria import HALVES, Criteria, coarsest
from onnx2trt_plugins.compare.feeds import Data, Feeds, cases
from onnx2trt_plugins.compare.host.capture import plugin_nodes
from onnx2trt_plugins.compare.near_ties import TieBreaker
from onnx2trt_plugins.compare.outputs import compare_outputs
from onnx2trt_plugins.compare.replay import replay
from onnx2trt_plugins.compare.results import Case, Check, Comparison
from onnx2trt_plugins.compare.runners import (
    EngineSide,
    OnnxSide,
    iou_thresholds,
    is_engine,
    score_thresholds,
    selects_boxes,
)
from onnx2trt_plugins.compare.trained_size import at_size, trained_size
from onnx2trt_plugins.engine import trt_import
from onnx2trt_plugins.errors import ConversionError, UsageError
from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.graph import label
from onnx2trt_plugins.model.io import onnx_file
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.op_classes import DATA_MOVEMENT, LAYERS
from onnx2trt_plugins.model.profiles import Input, Profiles
from onnx2trt_plugins.model.shape_options import Shapes, read_profiles
from onnx2trt_plugins.passes.precision import heads

Side = OnnxSide | EngineSide


@dataclass(frozen=True)
class CompareJob:
    """Attributes:
    precision: Overrides what the two sides suggest.
    replayed: An ONNX file whose plugin nodes are to run on the GPU.
    """

    a: Path
    b: Path
    shapes: tuple[Shapes, Shapes, Shapes]
    data: Data
    criteria: Criteria
    precision: str | None = None
    libraries: Sequence[Path] = ()
    replayed: Path | None = None
    pictures: bool = False


class _FailedRun(Exception):
    """A side that fails to run is a failed check, so that the reports are still written."""

    def __init__(self, letter: str, error: ConversionError) -> None:
        super().__init__(letter)
        self.check = Check(letter, "run", False, str(error))


@contextmanager
def _running(letter: str) -> Iterator[None]:
    try:
        yield
    except ConversionError as error:
        raise _FailedRun(letter, error) from error


def run(job: CompareJob) -> Comparison:
    has_engine = is_engine(job.a) or is_engine(job.b)
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
        trt = trt_import.start(job.libraries) if has_engine else None
        a, b = (EngineSide(p, trt) if is_engine(p) else OnnxSide(p) for p in (job.a, job.b))
        return compare_sides(a, b, job)


def compare_sides(a: Side, b: Side, job: CompareJob) -> Comparison:
    inputs = _shared_inputs(a, b)
    profiles = _profiles(inputs, a, b, job)
    if isinstance(a, OnnxSide) and not profiles.shapes:
        job = replace(job, data=at_size(job.data, inputs, trained_size(a.model)))
    criteria = _criteria(a, b, job)
    replayed = onnx_file.load(job.replayed) if job.replayed else None
    comparison = Comparison(str(job.a), str(job.b), criteria.precision, [])
    sampled = _sizes_are_sampled(inputs, profiles, job.data)
    run_checks = _checker(a, b, criteria, comparison)
    with a, b:
        for name, feeds in cases(inputs, profiles, job.data):
            try:
                checks = run_checks(feeds)
            except _FailedRun as failure:
                checks = [failure.check]
            case = Case(name, {key: value.shape for key, value in feeds.items()}, checks)
            a_ran = (checks[0].method, checks[0].name) != ("run", "A")
            if sampled and not a_ran:
                comparison.notes.append(f"Left out {case.title}: {checks[0].message}")
                continue
            if job.pictures and any(check.boxes for check in checks):
                case.pictures = images.pictures(feeds, job.data.image_format)
            if replayed and a_ran:
                case.plugins = replay(replayed, feeds)
            if not comparison.differs and (failed := _unexplained(checks, case)):
                comparison.cause = explain(a, b, feeds, failed, criteria.precision)
            comparison.cases.append(case)
    if not comparison.cases:
        raise UsageError(f"no sample size suits A; give --opt-shapes. {comparison.notes[0]}")
    if replayed:
        _note_not_replayed(replayed, comparison)
    return comparison


def _checker(
    a: Side, b: Side, criteria: Criteria, comparison: Comparison
) -> Callable[[Feeds], list[Check]]:
    """Prepares both sides, and gives the function that runs and judges one case."""
    if isinstance(a, OnnxSide) and isinstance(b, OnnxSide):
        b.noise = a.noise
        if criteria.precision in HALVES and (stages := _tap_heads(a, b)):
            return lambda feeds: _run_with_heads(a, b, feeds, criteria, stages, comparison)
    return lambda feeds: _run_both(a, b, feeds, criteria, comparison)


def _sizes_are_sampled(inputs: list[Input], profiles: Profiles, data: Data) -> bool:
    """Such sizes, which nobody asked for, may not suit a model that needs multiples of 32."""
    return not profiles.shapes and not data.given and any(x.is_dynamic for x in inputs)


def _unexplained(checks: list[Check], case: Case) -> list[str]:
    """The outputs that differ, unless a plugin's failed replay already shows why."""
    if not all(case.plugins):
        return []
    return [check.name for check in checks if not check and check.method != "run"]


def _run_both(
    a: Side, b: Side, feeds: Feeds, criteria: Criteria, comparison: Comparison
) -> list[Check]:
    outputs = {}
    for letter, side in (("A", a), ("B", b)):
        with _running(letter):
            outputs[letter] = side.run(feeds)
        comparison.engine_ran |= isinstance(side, EngineSide)
    _note_extra(outputs["A"], outputs["B"], comparison)
    return compare_outputs(outputs["A"], outputs["B"], criteria)


def _note_extra(a: Collection[str], b: Collection[str], comparison: Comparison) -> None:
    if extra := ", ".join(name for name in b if name not in a):
        note = f"Only B has these outputs, so none was checked: {extra}"
        if note not in comparison.notes:
            comparison.notes.append(note)


def _tap_heads(a: OnnxSide, b: OnnxSide) -> list[heads.Stage]:
    """A's stages, as far as B has their heads too. Each side is told to show them."""
    if a.noise or b.noise:
        return []
    shared = []
    for stage in heads.stages(a.model.graph):
        theirs = heads.in_other(stage, b.model.graph)
        if not theirs:
            break
        shared.append(stage)
        a.heads |= stage.places
        b.heads |= theirs
    return shared


def _run_with_heads(
    a: OnnxSide,
    b: OnnxSide,
    feeds: Feeds,
    criteria: Criteria,
    stages: list[heads.Stage],
    comparison: Comparison,
) -> list[Check]:
    with _running("A"):
        expected = a.run_with(feeds, {})
    run_b, rounds_later = partial(b.run_with, feeds), partial(_rounds_later, a, b)
    with _running("B"):
        checks = TieBreaker(stages, criteria, expected, run_b, rounds_later).checks()
    _note_extra(expected[0], [tensor.name for tensor in b.model.graph.outputs], comparison)
    return checks


def _rounds_later(a: OnnxSide, b: OnnxSide) -> bool:
    """Near-ties are left if a stage's heads were not found, or B is 16-bit throughout."""
    if any(stage.heads.keys() - b.heads.keys() for stage in heads.stages(a.model.graph)):
        return True
    facts, exact = Facts(b.model), {*LAYERS, *DATA_MOVEMENT, "Cast"}
    nodes = [node for node in heads.before_selections(b.model.graph) if node.op not in exact]
    return any(str(facts[node.outputs[0]].dtype).endswith("float16") for node in nodes)


def _shared_inputs(a: Side, b: Side) -> list[Input]:
    """A's inputs, with each size that only B fixes."""
    others = {entry.name: entry for entry in b.inputs}
    if {entry.name for entry in a.inputs} != others.keys():
        listed = [", ".join(repr(entry.name) for entry in side.inputs) for side in (a, b)]
        raise UsageError(f"{a.path} takes {listed[0]}, but {b.path} takes {listed[1]}")
    return [_shared_input(entry, others[entry.name], a.path, b.path) for entry in a.inputs]


def _shared_input(entry: Input, other: Input, a: Path, b: Path) -> Input:
    if entry.dtype is None:
        raise UsageError(f"input {entry.name!r} is no tensor, and only tensors can be fed")
    if entry.shape is None or other.shape is None:
        return replace(entry, shape=other.shape if entry.shape is None else entry.shape)
    pairs = list(zip(entry.shape, other.shape, strict=False))
    clash = any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in pairs)
    if clash or len(entry.shape) != len(other.shape):
        raise UsageError(
            f"input {entry.name!r} is {list(entry.shape)} in {a} and {list(other.shape)} in {b}"
        )
    return replace(
        entry, shape=tuple(y if isinstance(y, int) or x is None else x for x, y in pairs)
    )


def _profiles(inputs: list[Input], a: Side, b: Side, job: CompareJob) -> Profiles:
    """The user's, or else an engine's own, or else those that a file was rewritten for."""
    sides = sorted((b, a), key=lambda side: isinstance(side, OnnxSide))
    choices = [read_profiles(inputs, *job.shapes), *(side.profiles for side in sides)]
    return next((profiles for profiles in choices if profiles.shapes), choices[0])


def _criteria(a: Side, b: Side, job: CompareJob) -> Criteria:
    graphs = [side.model.graph for side in (a, b) if isinstance(side, OnnxSide)]
    thresholds = {value for graph in graphs for value in score_thresholds(graph)}
    overlaps = {value for graph in graphs for value in iou_thresholds(graph)}
    proposes = any(stage.proposes for graph in graphs[:1] for stage in heads.stages(graph))
    return replace(
        job.criteria,
        iou_thresholds=tuple(sorted(overlaps)) if graphs else None,
        flips="neighbour" if proposes else "explained",
        precision=job.precision or coarsest(a.precision, b.precision),
        score_thresholds=job.criteria.score_thresholds or tuple(sorted(thresholds)),
        selects_boxes=not graphs or any(map(selects_boxes, graphs)),
    )


def _note_not_replayed(model: Model, comparison: Comparison) -> None:
    reached = {check.node for case in comparison.cases for check in case.plugins}
    if skipped := [name for name in map(label, plugin_nodes(model.graph)) if name not in reached]:
        comparison.notes.append(f"No input reached these plugin nodes: {', '.join(skipped)}")
