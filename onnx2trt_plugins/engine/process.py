"""Runs a function in a child process, so that a crash in TensorRT becomes a message."""

import importlib.util
import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, TypeVar

from onnx2trt_plugins.backends import Backend
from onnx2trt_plugins.errors import ConversionError

Result = TypeVar("Result")
#: Takes the name of the current step and the share of the work that is done.
Progress = Callable[[str, float], None]

_log = logging.getLogger(__name__)
_PLUGIN_ERROR = re.compile(r"\[onnx2trt-plugins\] (.*)")
_CHILD = "from onnx2trt_plugins.engine.child import main; main()"


def call(
    backend: Backend,
    function: Callable[..., Result],
    *args: Any,
    progress: Progress | None = None,
) -> Result:
    """Calls a module-level function in a process that is set up for the back end."""
    with tempfile.TemporaryDirectory(prefix="onnx2trt-") as folder, tempfile.TemporaryFile() as log:
        ours, theirs = Pipe()
        child = subprocess.Popen(
            [sys.executable, "-c", _CHILD, str(theirs.fileno()), backend.name],
            env=_environment(backend, Path(folder)),
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C is ours to handle
        )
        theirs.close()
        try:
            kind, value = _converse(ours, pickle.dumps((function, args)), progress)
            if kind == "died":
                child.wait()
        finally:
            child.kill()
            child.wait()
            ours.close()
            log.seek(0)
            output = log.read().decode(errors="replace").strip()
            _log.debug("%s", output)
    if kind == "died":
        raise ConversionError(_crash_message(backend, child.returncode, output))
    if kind == "error":
        # Plugins write to stderr: TensorRT learns only that they failed.
        if isinstance(value, ConversionError) and (said := _PLUGIN_ERROR.search(output)):
            raise ConversionError(f"{said[1]} ({value})") from value
        raise value
    return value


def _converse(connection: Connection, job: bytes, progress: Progress | None) -> tuple[str, Any]:
    try:
        connection.send_bytes(job)
        while (message := connection.recv())[0] == "progress":
            if progress:
                progress(*message[1])
    except (EOFError, ConnectionError):
        return "died", None
    return message


def _environment(backend: Backend, folder: Path) -> dict[str, str]:
    environment = {**os.environ, **backend.environment}
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    environment["PYTHONSAFEPATH"] = "1"  # a user's onnx.py in the current folder is not onnx
    if backend.missing_link:
        package, name = backend.missing_link
        spec = importlib.util.find_spec(package)
        if spec and spec.origin and (found := sorted(Path(spec.origin).parent.glob(f"{name}.*"))):
            (folder / name).symlink_to(found[0])
            searched = [str(folder), environment.get("LD_LIBRARY_PATH")]
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, searched))
    return environment


def _crash_message(backend: Backend, code: int, output: str) -> str:
    if code == -signal.SIGKILL:
        return f"{backend.title} was killed, most likely for lack of memory"
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    said = [line for line in output.splitlines() if line.strip() and not line.startswith("[INFO]")]
    last = f" after: {said[-1].strip()}" if said else ""
    return f"{backend.title} crashed ({how}){last}; --debug shows its log"
