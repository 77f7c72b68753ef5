"""Temporary files that go away even if this process is killed, and atomic writes."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from onnx2trt_plugins.errors import UsageError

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


def temporary_beside(path: Path, suffix: str = "") -> Path:
    """In the same folder, so that renaming it is atomic."""
    return path.with_name(f".{os.urandom(6).hex()}.part{suffix}")


def sync(path: Path) -> None:
    """Waits until the file is on disk. Some file systems admit only now that they are full."""
    with path.open("rb") as written:
        os.fsync(written.fileno())


@contextlib.contextmanager
def atomic(path: Path | str, temporary: Path | None = None) -> Iterator[Path]:
    """A temporary path that takes the place of `path` if the block ends without an error.

    As with a plain write, a link stays a link and an older file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    temporary = temporary or temporary_beside(target)
    try:
        yield temporary
        sync(temporary)
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Keeps other runs out of such a block. Gives False where the file system has no locks."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            exclusive = True
        except OSError:
            exclusive = False
        yield exclusive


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
