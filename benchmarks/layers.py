"""The layers of our engines beside those of TensorRT-RTX alone. Needs no GPU.

It measures the padded networks, and each model in models/ or in FOLDERS that the shapes.json
beside it lists. It says which targets are met, and fails where a figure is worse than the
recorded one.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click
import onnx

import onnx2trt_plugins
from benchmarks import padded_networks
from onnx2trt_plugins.api.job import load_job
from onnx2trt_plugins.api.keywords import read_keywords
from onnx2trt_plugins.api.options import ConvertKeywords
from onnx2trt_plugins.api.output_sizes import layer_totals
from onnx2trt_plugins.backends import TENSORRT_RTX
from onnx2trt_plugins.engine import builder, process
from onnx2trt_plugins.engine.options import BuildOptions
from onnx2trt_plugins.errors import ConversionError
from onnx2trt_plugins.scratch import atomic

RECORD = Path(__file__).with_name("layers.json")
MODELS = Path(__file__).parent.parent / "models"

Totals = dict[str, int]
Case = dict[str, Any]
WHOLE_PROFILE = ", whole profile"


@dataclass(frozen=True)
class Target:
    figure: str
    limit: float
    relative: bool = False
    """The limit is a multiple of the figure of TensorRT-RTX alone."""

    def judge(self, case: Case) -> Case:
        limit = self.limit * case["alone"][self.figure] if self.relative else self.limit
        words = f"{self.limit:g}x the bytes" if self.relative else f"{limit / 1e6:g} MB in copies"
        return {"target": words, "met": case["ours"][self.figure] <= limit}


TARGETS = {
    "timm_tf_efficientnet_same": Target("bytes_moved", 1.05, relative=True),
    f"timm_tf_efficientnet_same{WHOLE_PROFILE}": Target("bytes_moved", 1.05, relative=True),
    "transformers_swin": Target("bytes_moved", 1.1, relative=True),
    "faster_rcnn_r50 --fp16": Target("bytes_copied", 20e6),
}


def models(folders: list[Path], scratch: Path) -> Iterator[tuple[Path, dict[str, str]]]:
    for family in padded_networks.BLOCKS:
        onnx.save(padded_networks.network(family), scratch / f"{family}.onnx")
        yield scratch / f"{family}.onnx", padded_networks.SHAPES
    for folder in folders:
        for name, shapes in json.loads((folder / "shapes.json").read_text()).items():
            yield folder / name, shapes


def alone(model: Path, keywords: Any, engine: Path) -> Totals | None:
    """Of the file as it is; None if TensorRT-RTX cannot build that."""
    job = load_job(model, read_keywords(keywords, ConvertKeywords))
    ranges: list[builder.Ranges] = [
        {name: (ends.min, ends.opt, ends.max) for name, ends in profile.items()}
        for profile in job.profiles.shapes
    ]
    build = builder.BuildJob(model.stem, model, engine, engine, [], [], ranges, BuildOptions())
    try:
        built = process.call(TENSORRT_RTX, builder.build, build)
    except ConversionError:
        return None
    totals = layer_totals(job.model, job.profiles, built.layers)
    return None if totals is None else asdict(totals)


def ours(model: Path, keywords: Any, engine: Path) -> Totals:
    built = onnx2trt_plugins.convert(model, engine, backend=TENSORRT_RTX.name, **keywords).engine
    if built is None or built.layers is None:
        raise click.ClickException(f"the builder listed no layers for {model}")
    return asdict(built.layers)


def measure(model: Path, shapes: dict[str, str], scratch: Path) -> dict[str, Case]:
    """For the opt shapes alone and the whole profile; one that needs plugins, in both types."""
    whole = {f"{bound}_shapes": text for bound, text in shapes.items()}
    engine = scratch / "model.engine"
    if (stock := alone(model, whole, engine)) is None:
        return {
            model.stem + flag: {"alone": None, "ours": ours(model, whole | options, engine)}
            for flag, options in (("", {}), (" --fp16", {"fp16": True}))
        }
    one = dict.fromkeys(whole, shapes["opt"])
    return {
        model.stem: {"alone": alone(model, one, engine), "ours": ours(model, one, engine)},
        model.stem + WHOLE_PROFILE: {"alone": stock, "ours": ours(model, whole, engine)},
    }


def regressions(now: Totals, recorded: Totals) -> list[str]:
    return [
        f"{key} rose from {was} to {now[key]}" for key, was in recorded.items() if now[key] > was
    ]


def describe(totals: Totals | None) -> str:
    if totals is None:
        return "cannot build it"
    return (
        f"{totals['count']} layers, {totals['bytes_moved'] / 1e6:.1f} MB; "
        f"{totals['copies']} copies, {totals['bytes_copied'] / 1e6:.1f} MB; "
        f"{totals['host_round_trips']} round trips"
    )


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-k", "part", default="", help="Only models whose name holds this.")
@click.option("--update", is_flag=True, help="Record the figures, better or worse.")
def main(folders: tuple[Path, ...], part: str, update: bool) -> None:
    recorded, cases = json.loads(RECORD.read_text()), {}
    with tempfile.TemporaryDirectory() as scratch:
        for model, shapes in models([MODELS, MODELS / "backbones", *folders], Path(scratch)):
            if part in model.stem:
                cases.update(measure(model, shapes, Path(scratch)))
    if not cases:
        raise click.UsageError(f"no model's name holds {part!r}")
    worse = []
    for name, case in cases.items():
        click.echo(f"{name}\n  ours:  {describe(case['ours'])}\n  alone: {describe(case['alone'])}")
        if name in TARGETS:
            case.update(TARGETS[name].judge(case))
            click.echo(f"  target: {case['target']}, {'met' if case['met'] else 'MISSED'}")
        if name in recorded:
            worse += [f"{name}: {how}" for how in regressions(case["ours"], recorded[name]["ours"])]
    if update:
        with atomic(RECORD) as path:
            path.write_text(json.dumps(recorded | cases, indent=1) + "\n")
    elif worse:
        raise click.ClickException("\n".join(worse))


if __name__ == "__main__":
    main()
