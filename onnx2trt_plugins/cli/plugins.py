"""The `plugins` command."""

import dataclasses
import inspect
import textwrap

import click

from onnx2trt_plugins.cli.printing import say, table


@click.command("plugins")
@click.option("--path", is_flag=True, help="Print the path of the plugin library alone.")
def command(path: bool) -> None:
    """List the plugin ops and their attributes."""
    if path:
        from onnx2trt_plugins.engine.library import library_path

        click.echo(library_path())
        return
    from onnx2trt_plugins.ops import OPS

    for name, op in OPS.items():
        say(f"{name}\n{textwrap.indent(inspect.getdoc(op) or '', '  ')}\n")
        table((), [_row(field) for field in dataclasses.fields(op)], indent="    ")
        say()


def _row(field: dataclasses.Field) -> tuple[str, str, str]:
    required = field.default is dataclasses.MISSING
    return field.name, str(field.type), "required" if required else f"= {field.default!r}"
