"""Temporary files that go away even if this process is killed, as for lack of memory."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Its input ends when our end of the pipe closes, which no signal can prevent.
_SWEEPER = """
import os, sys
sys.stdin.read()
import shutil
(shutil.rmtree if os.path.isdir(sys.argv[1]) else os.unlink)(sys.argv[1])
"""


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    """A new folder under TMPDIR."""
    temporary = tempfile.TemporaryDirectory(prefix="onnx2trt-")
    with _removed_if_killed(temporary.name), temporary:
        yield Path(temporary.name)


@contextlib.contextmanager
def file(path: Path) -> Iterator[Path]:
    """Removes whatever file has this path in the end."""
    with _removed_if_killed(str(path)):
        try:
            yield path
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


@contextlib.contextmanager
def _removed_if_killed(path: str) -> Iterator[None]:
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _SWEEPER, path],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as sweeper:
        try:
            yield
        finally:
            sweeper.kill()
