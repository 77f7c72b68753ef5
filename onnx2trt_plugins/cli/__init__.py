"""The command line: it parses, calls `api` and prints."""

import atexit
import gc
import importlib
import os
import signal
import sys
from typing import Any

import click

from onnx2trt_plugins import __version__
from onnx2trt_plugins.api.collector import YOUNG_OBJECTS
from onnx2trt_plugins.cli.printing import complain
from onnx2trt_plugins.cli.shape_words import join_shapes
from onnx2trt_plugins.errors import Error, describe

#: Each is a module here that defines `command` and imports nothing heavy until it runs.
#: With the first line of its help at hand, `--help` imports none of them.
COMMANDS = {
    "convert": "Rewrite an ONNX model and build its TensorRT engine.",
    "rewrite": "Write an ONNX file with plugin nodes, and build nothing.",
    "inspect": "Show what converting a model would do.",
    "run": "Run an ONNX file or an engine, and show what it finds.",
    "compare": "Run two ONNX files or engines on the same inputs.",
    "bench": "Time each plugin node of a model on the local GPU.",
    "plugins": "List the plugin ops and their attributes.",
    "doctor": "Check the back ends, GPU, driver and library.",
}


def _enable_debug(ctx: click.Context, _: click.Parameter, enabled: bool) -> None:
    if enabled:
        import logging

        ctx.meta["debug"] = True
        logging.basicConfig(format="%(message)s")
        logging.getLogger("onnx2trt_plugins").setLevel(logging.DEBUG)


_debug_option = click.option(
    "--debug",
    is_flag=True,
    expose_value=False,
    callback=_enable_debug,
    help="Show TensorRT's log, and a traceback on failure.",
)


def _leave(code: int) -> None:
    """Taking the interpreter apart, object by object, is a tenth of a small rewrite."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


class _Commands(click.Group):
    def __call__(self, *args: Any, **settings: Any) -> Any:
        """The program's entry."""
        gc.set_threshold(YOUNG_OBJECTS)  # modules and graphs are many long-lived objects
        codes: list[int] = []
        # Handlers run in reverse, so those that the command registers come first.
        atexit.register(lambda: _leave(codes[0]) if codes else None)
        try:
            return super().__call__(*args, **settings)
        except SystemExit as end:
            if not args and isinstance(end.code, int):
                codes.append(end.code)
            raise

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in COMMANDS and name not in self.commands:
            command = importlib.import_module(f"{__name__}.{name}").command
            self.add_command(_debug_option(command), name)
        return self.commands.get(name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, join_shapes(args))

    def invoke(self, ctx: click.Context) -> Any:
        """Turns every failure into one message and an exit code."""
        # A CI runner cancels, or a terminal closes; unwinding removes the temporary files.
        previous = {
            number: signal.signal(number, lambda number, _: sys.exit(128 + number))
            for number in (signal.SIGTERM, signal.SIGHUP)
            if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
        }
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            complain("interrupted")
            sys.exit(128 + signal.SIGINT)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            sys.exit(report_failure(error))
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def report_failure(error: Exception, subject: str = "") -> int:
    """Prints an error as one message and returns its exit code."""
    if click.get_current_context().meta.get("debug"):
        import traceback

        traceback.print_exception(error)
    if isinstance(error, click.ClickException):
        message, code = error.format_message(), error.exit_code
    elif isinstance(error, Error):
        message, code = str(error), error.exit_code
    elif isinstance(error, OSError) and error.errno:
        where = f"{error.filename}: " if error.filename else ""
        message, code = where + os.strerror(error.errno), 2
    else:
        message, code = describe(error), 1
    complain(f"{subject}: {message}" if subject else message)
    return code


@click.group(
    "onnx2trt-plugins",
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda word: word.replace("_", "-"),
    },
)
@click.version_option(__version__)
@_debug_option
def main() -> None:
    """Convert ONNX models to TensorRT engines, with CUDA plugins for what TensorRT lacks."""
