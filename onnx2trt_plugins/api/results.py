"""What `convert`, `rewrite` and `inspect` return, which is also what `--report` writes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from onnx2trt_plugins.api.paths import PathLike
from onnx2trt_plugins.errors import describe, is_usage
from onnx2trt_plugins.model.io import onnx_file
from onnx2trt_plugins.model.profiles import Profile
from onnx2trt_plugins.passes.options import Finding
from onnx2trt_plugins.report import write_report

if TYPE_CHECKING:
    from onnx2trt_plugins.engine.layers import LayerTotals
    from onnx2trt_plugins.engine.network import Binding, Refusal


@dataclass
class Engine:
    path: str
    bytes: int
    runtime: str
    runtime_version: str
    build_seconds: float
    plugin_layers: int
    activation_bytes: int | None
    #: The most that each output can take within the profiles; None where no bound is known.
    output_bytes: dict[str, int | None]
    inputs: list[Binding]
    outputs: list[Binding]
    libraries: list[str]
    embedded: bool
    #: Code or a command line that loads it, by the program's name.
    load_with: dict[str, str]
    #: Whether it has been run on a GPU, which only `--verify` does.
    ran: bool = False
    #: None if the builder did not list them.
    layers: LayerTotals | None = None


@dataclass
class Report:
    command: str
    model: str
    status: Literal["ok", "failed"] = "ok"
    error: str | None = None
    backend: str | None = None
    profiles: list[Profile] = field(default_factory=list)
    precision: str | None = None
    #: Of `--fp16` and `--int8`: the share of the layers' multiply-adds in each precision.
    multiply_adds: dict[str, float] = field(default_factory=dict)
    nodes_before: int | None = None
    nodes_after: int | None = None
    #: How many nodes of each plugin op the rewritten model holds.
    plugins: dict[str, int] = field(default_factory=dict)
    #: How many of its nodes give a size that the data decides; each costs a trip to the host.
    size_tensors: int | None = None
    findings: list[Finding] = field(default_factory=list)
    #: The rewritten file, if one was kept.
    onnx: str | None = None
    engine: Engine | None = None
    #: Of `--verify`: one `compare` report for each comparison.
    verification: list[dict[str, Any]] = field(default_factory=list)
    #: Of `inspect`: what the parser still refuses; None if it was not asked.
    refusals: list[Refusal] | None = None
    #: Of `inspect`: the command line that converts the model.
    convert_command: str | None = None
    notes: list[str] = field(default_factory=list)


@contextlib.contextmanager
def reporting(report: Report, path: PathLike | None) -> Iterator[Report]:
    """Writes the report also when the model fails, so that a CI job never reads a stale one."""
    try:
        with onnx_file.blaming_damage(report.model):
            yield report
    except Exception as error:
        report.status, report.error = "failed", describe(error)
        if path is not None and not is_usage(error):
            write_report(path, report.command, asdict(report))
        raise
    if path is not None:
        write_report(path, report.command, asdict(report))
