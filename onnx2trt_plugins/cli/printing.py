"""Plain text output, and progress: a bar on a terminal, and a few lines elsewhere."""

import contextlib
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import click

Progress = Callable[[str, float], None]

QUIET_CALIBRATION, QUIET_BUILD = 5.0, 30.0
"""Seconds of work before the first line of progress."""
_LONGEST_PAUSE = 60.0
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str) -> str:
    """Names come from models, so their control characters are shown and not obeyed."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "") -> None:
    click.echo(plain(text))


def complain(text: str) -> None:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {plain(text)}", err=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "  ") -> None:
    """Prints aligned columns; with no headers, the rows alone."""
    lines = [
        [plain(str(cell)).replace("\n", " ") for cell in row] for row in [headers, *rows] if row
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        say(indent + "  ".join(cells).rstrip())


def size(count: float) -> str:
    """A number of bytes in decimal units."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


@contextlib.contextmanager
def _progress_lines(quiet_seconds: float) -> Iterator[Progress]:
    """Names the current step ever less often, so that a log stays short."""
    current, done, start = "Loading", threading.Event(), time.monotonic()

    def note(step: str, _: float) -> None:
        nonlocal current
        current = step

    def report() -> None:
        pause = quiet_seconds
        while not done.wait(pause):
            click.echo(f"[{time.monotonic() - start:.0f} s] {plain(current)}", err=True)
            pause = min(2 * pause, _LONGEST_PAUSE)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield note
    finally:
        done.set()
        reporter.join()


@contextlib.contextmanager
def progress_bar(keywords: Mapping[str, Any], builds: bool = False) -> Iterator[Progress | None]:
    """Gives a function that takes a step's name and the share done; None for quick commands."""
    calibrates = keywords.get("fp16") or keywords.get("int8")
    if not calibrates and not builds:
        yield None
        return
    if not sys.stderr.isatty():
        with _progress_lines(QUIET_CALIBRATION if calibrates else QUIET_BUILD) as note:
            yield note
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Loading", total=1.0)
        yield lambda step, share: bar.update(task, description=plain(step), completed=share)
