"""Time and memory of the command line and the Python functions, on two CPU cores.

MODEL is listed in the shapes.json beside it, as models/export_detectors.py leaves it.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import onnx
from onnx import compose, helper

from onnx2trt_plugins.model.files import atomic

TOOL = (sys.executable, "-m", "onnx2trt_plugins")
POLYGRAPHY = (
    *(sys.executable, Path(sys.executable).with_name("polygraphy"), "surgeon", "sanitize"),
    *("--fold-constants", "--no-onnxruntime-shape-inference"),
)
CALL = (
    "import json, sys, onnx2trt_plugins as p; p.rewrite(*sys.argv[1:3], **json.loads(sys.argv[3]))"
)
COPIES = 10


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    """The peak resident memory of the largest process."""


def usage(*command: Any, runs: int = 3) -> Usage:
    """The fastest of several runs. GNU time measures, as our own child inherits our peak."""
    measured = []
    with tempfile.NamedTemporaryFile() as log:
        for _ in range(runs):
            timed = ["time", "-f", "%e %U %S %M", "-o", log.name, *map(str, command)]
            done = subprocess.run(timed, capture_output=True, text=True)
            if done.returncode:
                raise click.ClickException(f"{shlex.join(timed)} failed:\n{done.stderr}")
            wall, user, system, kilobytes = map(float, Path(log.name).read_text().split())
            measured.append(Usage(wall, round(user + system, 2), round(kilobytes * 1024 / 1e6)))
    return min(measured)


def write_copies(model: Path, output: Path) -> None:
    """The graph several times over. Each copy has its own inputs, and all share the weights."""
    proto = onnx.load(model)
    graph = onnx.GraphProto(name=proto.graph.name, initializer=proto.graph.initializer)
    del proto.graph.initializer[:]
    for index in range(COPIES):
        one = onnx.GraphProto()
        one.CopyFrom(proto.graph)
        # Under the weights' names, so that the prefix reaches every use of them.
        read = [helper.make_node("Identity", [""], [weight.name]) for weight in graph.initializer]
        one.node.extend(read)
        copy = compose.add_prefix_graph(one, f"{index}_")
        aliases, nodes = copy.node[-len(read) :], copy.node[: -len(read)]
        for alias, weight in zip(aliases, graph.initializer, strict=True):
            alias.input[0] = weight.name
        graph.node.extend([*aliases, *nodes])
        graph.input.extend(copy.input)
        graph.output.extend(copy.output)
    proto.graph.CopyFrom(graph)
    onnx.save(proto, output)


def flags(shapes: dict[str, str]) -> list[str]:
    return [f"--{end}-shapes={text}" for end, text in shapes.items()]


def row(
    case: str, used: Usage, seconds: float | None = None, megabytes: float | None = None
) -> dict[str, Any]:
    limits = [(used.seconds, seconds), (used.megabytes, megabytes)]
    verdicts = [value <= limit for value, limit in limits if limit]
    targets = {"target_seconds": seconds, "target_megabytes": megabytes}
    rounded = {key: limit and round(limit, 2) for key, limit in targets.items()}
    return {"case": case, **used._asdict(), **rounded, "met": all(verdicts) if verdicts else None}


def measure(model: Path, folder: Path) -> Iterator[dict[str, Any]]:
    shapes = json.loads(model.with_name("shapes.json").read_text())[model.name]
    out, copies, external = (folder / f"{name}.onnx" for name in ("out", "copies", "external"))
    memory = 2 * model.stat().st_size / 1e6 + 400

    yield row("`--help`", usage(*TOOL, "--help", runs=10), 0.2)
    peer = usage(*POLYGRAPHY, model, "-o", out)
    yield row("`polygraphy surgeon sanitize`", peer)
    once = usage(*TOOL, "rewrite", model, "-o", out, *flags(shapes))
    yield row("`rewrite`", once, peer.seconds / 2, memory)
    keywords = json.dumps({f"{end}_shapes": text for end, text in shapes.items()})
    called = usage(sys.executable, "-c", CALL, model, out, keywords)
    yield row("`rewrite()` in Python", called, peer.seconds / 2, memory)

    onnx.save(onnx.load(model), external, save_as_external_data=True, location="external.data")
    used = usage(*TOOL, "rewrite", external, "-o", out, *flags(shapes))
    yield row("`rewrite`, weights in external data", used, megabytes=400)

    write_copies(model, copies)
    each = {end: ",".join(f"{i}_{text}" for i in range(COPIES)) for end, text in shapes.items()}
    used = usage(*TOOL, "rewrite", copies, "-o", out, *flags(each), runs=1)
    yield row("`rewrite`, ten times the nodes", used, 12 * once.seconds, memory)

    used = usage(*TOOL, "inspect", model, *flags(shapes))
    yield row("`inspect`, TensorRT's parser included", used, peer.seconds / 2, memory)
    report = folder / "report.json"
    outputs = "-o", folder / "out.engine", "--report", report
    used = usage(*TOOL, "convert", model, *outputs, *flags(shapes), runs=1)
    yield row("`convert`, TensorRT's build included", used)
    rest = round(used.seconds - json.loads(report.read_text())["engine"]["build_seconds"], 2)
    yield row("`convert`, less the build", Usage(rest, 0, 0), peer.seconds / 2)


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.option("-o", "output", type=click.Path(path_type=Path), help="The JSON file to write.")
def main(model: Path, output: Path | None) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for result in measure(model, Path(folder)):
            click.echo(result)
            rows.append(result)
    if output:
        contents = {"model": model.name, "model_bytes": model.stat().st_size, "cases": rows}
        with atomic(output) as temporary:
            temporary.write_text(json.dumps(contents, indent=1) + "\n")


if __name__ == "__main__":
    main()
