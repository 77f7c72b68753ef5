"""The child's side of `process.Child`."""

import contextlib
import importlib
import os
import pickle
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from onnx2trt_plugins.backends import BACKENDS, Backend
from onnx2trt_plugins.errors import ConversionError, Error

_parent: Connection
_sending = threading.Lock()


def backend() -> Backend:
    """The back end that this process was started for."""
    return BACKENDS[sys.argv[2]]


def send(kind: str, value: object) -> None:
    with _sending:
        _parent.send((kind, value))


def main() -> None:
    global _parent
    _parent = Connection(int(sys.argv[1]))
    _load_ahead()
    job = _parent.recv_bytes()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    outcome = _run(job)
    sys.stdout.flush()
    send(*outcome)


def _load_ahead() -> None:
    with contextlib.suppress(Exception):  # the job meets it again, and reports it
        for module in (backend().module, "polygraphy.backend.trt", f"{__package__}.builder"):
            importlib.import_module(module)


def _run(job: bytes) -> tuple[str, object]:
    try:
        function, args = pickle.loads(job)
        return "result", function(*args)
    except (Error, OSError) as error:
        return "error", error
    except Exception as error:
        traceback.print_exc()
        return "error", ConversionError(f"{backend().title} failed: {error}; --debug shows its log")


def _end_with_parent() -> None:
    """A parent that was killed cannot stop us, but its end of the pipe closes."""
    with contextlib.suppress(EOFError, OSError):
        _parent.recv_bytes()
    os._exit(1)
