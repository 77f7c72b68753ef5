"""The steps that `convert`, `rewrite` and `inspect` share: load, check the options, rewrite."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from onnx2trt_plugins.api.keywords import Values, filled
from onnx2trt_plugins.api.paths import PathLike, check_outputs
from onnx2trt_plugins.api.results import Report
from onnx2trt_plugins.api.user_plugins import OwnPlugins, find_own_plugins
from onnx2trt_plugins.engine.library import library_path
from onnx2trt_plugins.errors import ConversionError, UsageError, suggestion
from onnx2trt_plugins.model.axis_names import drop_false_names
from onnx2trt_plugins.model.graph import Node, all_nodes, is_plugin, is_standard
from onnx2trt_plugins.model.io import onnx_file, profile_metadata
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.multiply_adds import shares_by_precision
from onnx2trt_plugins.model.op_classes import COUNTING
from onnx2trt_plugins.model.precision import precision_of
from onnx2trt_plugins.model.profiles import Input, Profiles, graph_inputs
from onnx2trt_plugins.model.shape_options import read_profiles
from onnx2trt_plugins.ops import OPS, has_size_tensor
from onnx2trt_plugins.passes.add_nms.suggestion import suggestion_of_nms
from onnx2trt_plugins.passes.options import RewriteOptions
from onnx2trt_plugins.passes.pipeline import rewrite_model

if TYPE_CHECKING:
    from onnx2trt_plugins.api.calibration import InputCalibration


@dataclass
class Job:
    """A loaded model with the checked options for it."""

    path: Path
    model: Model
    inputs: list[Input]
    profiles: Profiles
    options: RewriteOptions
    own: OwnPlugins
    calibration: "InputCalibration | None" = None

    def rewrite(self, report: Report) -> None:
        """Rewrites the model in place. Nodes go to the user's plugins only in `finish`."""
        report.backend, report.profiles = self.options.backend, self.profiles.shapes
        report.nodes_before = len(all_nodes(self.model.graph))
        self.own.check(self.model)
        for name in drop_false_names(self.model.graph, self.profiles.shapes):
            report.notes.append(f"The axes named {name!r} may differ, so they have lost that name.")
        if not self.options.add_nms and (hint := suggestion_of_nms(self.model, report.profiles)):
            report.notes.append(hint)
        was_fp32 = self.options.lowers_precision and precision_of(self.model) == "fp32"
        data = self.calibration and replace(self.calibration, model=self.model, notes=report.notes)
        was_standard = all(map(is_standard, all_nodes(self.model.graph)))
        report.findings = rewrite_model(self.model, replace(self.options, calibration=data))
        if was_standard and not self.options.require and _has_only_optional_plugins(self.model):
            report.notes.append(
                "TensorRT builds this model with no plugin: --only-needed spares you the library."
            )
        if self.options.max_lengths and all(f.option != "--max-length" for f in report.findings):
            report.notes.append("--max-length changed nothing: no Range takes its limit from data.")
        if self.options.lowers_precision:
            self._tell_if_unchanged(report, was_fp32)
            seen = data.shapes if data else {}
            report.multiply_adds = shares_by_precision(self.model, self.profiles.shapes, seen)

    def _tell_if_unchanged(self, report: Report, was_fp32: bool) -> None:
        asked, kept_in = ("int8", "float") if self.options.int8 else ("fp16", "fp32")
        if was_fp32 and precision_of(self.model) == asked:
            return
        why = "the model has chosen its own precision, or has no learned layer to convert"
        if any(finding.option == f"--{asked}" for finding in report.findings):
            why = f"every learned layer must stay {kept_in}"
        report.notes.append(f"--{asked} changed nothing: {why}.")

    def finish(self, report: Report) -> None:
        """Applies `--map`, counts the result and enforces `--require`."""
        self.own.apply(self.model)
        report.precision = precision_of(self.model)
        report.nodes_after = len(all_nodes(self.model.graph))
        report.plugins = dict(Counter(node.op for node in self.plugin_nodes))
        report.size_tensors = sum(map(_gives_size_tensor, all_nodes(self.model.graph)))
        for op in self.options.require:
            if op not in report.plugins:
                raise ConversionError(f"--require {op}: {_why_none(op, report)}")

    def save(self, path: PathLike, report: Report) -> None:
        onnx_file.save(self.model, path)
        report.onnx = str(path)
        if profile_metadata.recorded(self.model):
            report.notes.append(f"{path} may stop with an error outside the given shapes.")

    @property
    def plugin_nodes(self) -> list[Node]:
        return [*filter(is_plugin, all_nodes(self.model.graph)), *self.own.nodes(self.model)]

    @property
    def our_libraries(self) -> list[Path]:
        """The plugin library, if the model needs it."""
        return [library_path()] if any(map(is_plugin, all_nodes(self.model.graph))) else []


def load_job(path: PathLike, values: Values, outputs: Sequence[PathLike | None] = ()) -> Job:
    """Does every quick check, so that a wrong call fails before the slow work."""
    outputs = [*outputs, values["report"]]
    check_outputs(outputs, [path, *values["plugin_libs"]])
    own = find_own_plugins(values["plugin_libs"], values["mappings"], values["backend"])
    model = onnx_file.load(path, leave=own.ops)
    check_outputs(outputs, model.data_files)
    inputs = graph_inputs(model.graph)
    profiles = read_profiles(
        inputs, values["min_shapes"], values["opt_shapes"], values["max_shapes"]
    )
    profile_metadata.check(model, profiles.shapes)
    _check_kept(values["keep"], model)
    _check_required(values["require"], own)
    keep = frozenset(values["keep"]) | own.ops
    options = filled(RewriteOptions, values, profiles=profiles.shapes, keep=keep)
    job = Job(Path(path), model, inputs, profiles, options, own)
    if options.keep_fp32 and not options.lowers_precision:
        raise UsageError("--keep-fp32 only has an effect with --fp16 or --int8; add that")
    if options.lowers_precision:
        from onnx2trt_plugins.api.calibration import calibration
        from onnx2trt_plugins.api.input_data import files_read
        from onnx2trt_plugins.passes.precision.graph_rules import check_patterns

        check_patterns(model.graph, options.keep_fp32, OPS)
        job.calibration = calibration(values, model, inputs, profiles)
        check_outputs(outputs, files_read(job.calibration.data))
    return job


def _has_only_optional_plugins(model: Model) -> bool:
    others = [node for node in all_nodes(model.graph) if not is_standard(node)]
    return bool(others) and all(is_plugin(node) and OPS[node.op].optional for node in others)


def _gives_size_tensor(node: Node) -> bool:
    return has_size_tensor(node) or is_standard(node, *COUNTING)


def _check_kept(ops: Sequence[str], model: Model) -> None:
    present = {node.op for node in all_nodes(model.graph) if not is_plugin(node)}
    for op in ops:
        if op in OPS:
            raise UsageError(f"--keep {op}: name the ONNX op to leave, such as Pad, not a plugin")
        if op not in present and not onnx.defs.has(op):
            known = {schema.name for schema in onnx.defs.get_all_schemas()} | present
            raise UsageError(f"--keep: there is no ONNX op {op!r}{suggestion(op, sorted(known))}")


def _check_required(ops: Sequence[str], own: OwnPlugins) -> None:
    known = [*OPS, *(creator.name for creator in (*own.loaded, *own.mapped.values()))]
    for op in ops:
        if op not in known:
            raise UsageError(f"--require: there is no plugin op {op!r}{suggestion(op, known)}")


def _why_none(op: str, report: Report) -> str:
    for finding in report.findings:
        if finding.op == op and finding.reason:
            return f"no such node came out; {finding.action} at {finding.node!r}: {finding.reason}"
    return "no such node came out; `onnx2trt-plugins inspect` shows what did"
