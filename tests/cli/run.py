"""Runs the command line, in this process or in a real one."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from click.testing import CliRunner

import onnx2trt_plugins
from onnx2trt_plugins.cli import main

_SCRIPT = Path(sys.executable).with_name("onnx2trt-plugins")
COMMAND = [str(_SCRIPT)] if _SCRIPT.exists() else [sys.executable, "-m", "onnx2trt_plugins"]


@dataclass
class Result:
    code: int
    out: str
    err: str

    def __post_init__(self):
        """A slow machine adds lines of progress."""
        self.err = re.sub(r"^\[\d+ s\] .*\n", "", self.err, flags=re.MULTILINE)

    def fails(self, code, *fragments):
        """Asserts this exit code and one line on stderr that holds every fragment."""
        assert self.code == code, self
        assert self.err.startswith("error: ") and self.err.count("\n") == 1, self.err
        for fragment in fragments:
            assert str(fragment) in self.err

    def succeeds(self, *fragments):
        """Asserts exit code 0, a silent stderr, and every fragment on stdout."""
        assert (self.code, self.err) == (0, ""), self
        for fragment in fragments:
            assert str(fragment) in self.out
        return self


def environment(**more):
    """For a real process, which must find the same package from any folder."""
    folders = [str(Path(onnx2trt_plugins.__file__).parents[1]), more.pop("PYTHONPATH", None)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders)), **more}


def run(*arguments, process=False, env=None, **popen):
    arguments = [str(argument) for argument in arguments]
    if not process:
        result = CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)
        return Result(result.exit_code, result.stdout, result.stderr)
    done = subprocess.run(
        COMMAND + arguments, capture_output=True, text=True, env=environment(**env or {}), **popen
    )
    return Result(done.returncode, done.stdout, done.stderr)
