"""Options that several commands share. Their Python names are the keywords of `api`."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from onnx2trt_plugins.backends import BACKENDS

Decorator = Callable[[Any], Any]

_SHAPES_FLAG = re.compile(r"--((min|opt|max)[-_]?)?[sS]hapes(=|$)")
_SHAPES_REST = re.compile(r"([^-].*:)?[\[(]?[0-9][0-9x,]*[\])]?(,.*)?")


class _Path(click.Path):
    """`api` checks the paths, so that Python callers get the same messages."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if str(value).endswith("/") and not self.dir_okay:
            self.fail(f"{value} is a folder; name a file", param, ctx)
        return Path(os.path.expanduser(value))  # the shell leaves the ~ of --output=~/x


PATH = _Path(dir_okay=False)
FOLDER = _Path()


def join_shapes(words: list[str]) -> list[str]:
    """Polygraphy's `--max-shapes a:[1,3] b:[4]` reaches us as two words; this makes them one."""
    joined: list[str] = []
    in_shapes = False
    for word in words:
        if in_shapes and _SHAPES_REST.fullmatch(word):
            joined[-1] += f" {word}"
            continue
        after_flag = bool(joined and _SHAPES_FLAG.fullmatch(joined[-1]))
        in_shapes = after_flag or bool("=" in word and _SHAPES_FLAG.match(word))
        joined.append(word)
    return joined


def combine(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _shapes(end: str, text: str, *aliases: str) -> Decorator:
    names = (f"--{end}-shapes", f"--{end}Shapes", *aliases, f"{end}_shapes")
    return click.option(*names, multiple=True, metavar="SHAPES", help=text)


def _repeatable(flag: str, name: str, metavar: str, text: str) -> Decorator:
    return click.option(flag, name, multiple=True, metavar=metavar, help=text)


shape_options = combine(
    _shapes("min", "Smallest input shapes, as a:1x3x8x8,b:4. Repeat for more profiles."),
    _shapes("opt", "Shapes to tune for; alone, the only shapes.", "--shapes"),
    _shapes("max", "Largest input shapes."),
)
backend_option = click.option(
    "--backend",
    type=click.Choice(list(BACKENDS), case_sensitive=False),
    help="Default: full TensorRT if it is installed, else TensorRT-RTX.",
)
report_option = click.option(
    "--report", type=PATH, metavar="FILE.json", help="Write a report for programs to read."
)
plugin_lib_option = click.option(
    "--plugin-lib",
    "plugin_libs",
    type=PATH,
    multiple=True,
    metavar="LIB.so",
    help="Load another TensorRT plugin library.",
)
own_plugin_options = combine(
    plugin_lib_option,
    _repeatable("--map", "mappings", "ONNX_OP=PLUGIN[:VERSION]", "Send an op to such a plugin."),
)
rewrite_options = combine(
    _repeatable("--require", "require", "OP", "Fail unless a node of this plugin op comes out."),
    _repeatable("--keep", "keep", "OP", "Leave this ONNX op as it is."),
    click.option("--only-needed", is_flag=True, help="Replace only what the back end lacks."),
    click.option("--static-outputs", is_flag=True, help="Pad outputs and add a count output."),
    click.option("--raw-masks", is_flag=True, help="Give small masks, not image-sized ones."),
    _repeatable("--set", "settings", "OP.attribute=value", "Change a plugin's attribute."),
    _repeatable("--max-length", "max_lengths", "[NAME=]N", "Bound a length that data decides."),
    click.option("--fp16", is_flag=True, help="Half precision; box maths and I/O stay fp32."),
)
