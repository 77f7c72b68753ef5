"""Options that several commands share. Their Python names are the keywords of `api`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from onnx2trt_plugins.backends import BACKENDS

Decorator = Callable[[Any], Any]

#: `api` checks the paths, so that Python callers get the same messages.
PATH = click.Path(path_type=Path, readable=False)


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
