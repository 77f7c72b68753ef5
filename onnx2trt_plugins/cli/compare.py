"""The `compare` command."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnx2trt_plugins.cli import options
from onnx2trt_plugins.cli.options import PATH
from onnx2trt_plugins.cli.printing import say, table
from onnx2trt_plugins.errors import ConversionError

if TYPE_CHECKING:
    from onnx2trt_plugins.compare.results import Comparison

_MAX_CASES_SHOWN = 9


def _number(text: str) -> float:
    """A finite number, or a fraction such as 1/255."""
    top, slash, bottom = text.partition("/")
    if not math.isfinite(value := float(top) / (float(bottom) if slash else 1)):
        raise ValueError(text)
    return value


def _tolerance(text: str) -> float:
    if (value := _number(text)) < 0:
        raise ValueError(text)
    return value


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(_number, re.split(r"\s*[,\s]\s*", text.strip("[]() "))))


def _range(text: str) -> tuple[float, float]:
    low, high = map(_number, re.split("[:,]", text.strip("[] ")))
    if low > high:
        raise ValueError(text)
    return low, high


def _size(text: str) -> tuple[int, int]:
    sides = [int(side) for side in re.split("[xX,]", text)]
    if len(sides) > 2 or not 0 < min(sides) <= max(sides) <= 2**15:
        raise ValueError(text)
    return sides[0], sides[-1]


def _parsed(
    *names: str, parse: Callable[[str], Any], form: str, text: str, by_name: bool = False
) -> options.Decorator:
    """An option whose value `parse` reads; with `by_name`, a dict from repeated NAME=VALUE."""

    def read(value: str) -> Any:
        try:
            return parse(value)
        except (ValueError, ZeroDivisionError):
            raise click.BadParameter(f"{value!r} does not fit {form}") from None

    def callback(_context: click.Context, _option: click.Parameter, given: Any) -> Any:
        if not given:
            return None
        if not by_name:
            return read(given)
        return {name: read(value) for name, _, value in (item.rpartition("=") for item in given)}

    return click.option(*names, multiple=by_name, metavar=form, callback=callback, help=text)


input_options = options.combine(
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="[NAME=]DATA",
        help="A value, a .npy, .npz or Polygraphy .json file, an image or a folder of images.",
    ),
    _parsed(
        "--range", "ranges", parse=_range, form="[NAME=]LOW:HIGH", by_name=True,
        text="The range of seeded values. Default: 0:1.",
    ),
    click.option("--seed", type=click.IntRange(0), default=0, help="Seed for the other inputs."),
    _parsed("--image-size", parse=_size, form="HxW", text="Resize images to this size."),
    _parsed("--mean", parse=_numbers, form="M[,M,M]", text="Subtract from pixels (0 to 255)."),
    _parsed("--scale", parse=_numbers, form="S[,S,S]", text="Then multiply. Default: 1/255."),
    click.option(
        "--channel-order", type=click.Choice(["rgb", "bgr"], case_sensitive=False), default="rgb"
    ),
)  # fmt: skip
tolerance_options = options.combine(
    click.option(
        "--precision",
        type=click.Choice(["fp32", "tf32", "fp16", "bf16", "int8"], case_sensitive=False),
        help="Whose default tolerances to use. Default: the coarser side's.",
    ),
    _parsed(
        "--atol", parse=_tolerance, form="[OUTPUT=]X>=0", by_name=True, text="Absolute tolerance."
    ),
    _parsed(
        "--rtol", parse=_tolerance, form="[OUTPUT=]X>=0", by_name=True, text="Relative tolerance."
    ),
    click.option("--iou", type=float, help="Least IoU of matching boxes."),
    click.option(
        "--max-unmatched",
        type=float,
        help="The share of detections that may differ with no excuse.",
    ),
    click.option(
        "--score-threshold",
        "score_thresholds",
        type=float,
        multiple=True,
        help="Excuse boxes at this score. Default: the thresholds in the ONNX files.",
    ),
    click.option(
        "--boxes", metavar="OUTPUT", help="The output with x1,y1,x2,y2, if it is not found."
    ),
    click.option("--scores", metavar="OUTPUT", help="Their scores; dets[4] names a column."),
    click.option("--labels", metavar="OUTPUT", help="Their labels."),
    click.option("--elementwise", is_flag=True, help="Do not compare detections as sets."),
)


@click.command("compare")
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@options.shape_options
@input_options
@tolerance_options
@click.option("--plugins", is_flag=True, help="Also run each plugin node on the local GPU.")
@options.backend_option
@options.plugin_lib_option
@options.report_option
@click.option("--junit", type=PATH, metavar="FILE.xml", help="Write JUnit XML.")
@click.option("--html", type=PATH, metavar="FILE.html", help="Write a page with errors and boxes.")
def command(a: Path, b: Path, **keywords: Any) -> None:
    """Run two ONNX files or engines on the same inputs.

    A is the reference. Detections are compared as sets, indices exactly, and other values within
    a tolerance. Exits 1 on a difference, and where every result is empty.
    """
    from onnx2trt_plugins.api.compare import compare

    comparison = compare(a, b, **keywords)
    print_comparison(comparison)
    if not comparison.passed:
        raise ConversionError(comparison.summary)
    say(f"PASS: {comparison.summary}")


def print_comparison(comparison: Comparison) -> None:
    """Every output of each case; of many cases, only those that failed."""
    for case in comparison.cases:
        if case.passed and len(comparison.cases) > _MAX_CASES_SHOWN:
            say(f"{case.title}: ok")
            continue
        say(case.title)
        table((), [("ok" if c else "FAIL", c.name, c.message) for c in case.checks])
    for note in comparison.notes:
        say(note)
