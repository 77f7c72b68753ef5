"""`cub::DeviceSelect` with an unravel step, as a peer of OrderedNonZero."""

from __future__ import annotations

import ctypes
import fcntl
import functools
import hashlib
import subprocess
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "plugin_src/peers/cub_nonzero.cu"


@functools.cache
def _library() -> ctypes.CDLL:
    """Compiled on first use, by one process at a time."""
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    path = ROOT / f"build/peers/cub_nonzero-{arch}-{digest}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with SOURCE.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            flags = ["-std=c++17", "-O3", f"-arch={arch}", "-shared", "-Xcompiler=-fPIC"]
            command = ["nvcc", *flags, f"-I{ROOT / 'plugin_src'}", str(SOURCE), "-o", str(path)]
            subprocess.run(command, check=True)
    return ctypes.CDLL(str(path))


class CubNonZero:
    """Calling it gives the `[rank, K]` indices of `x`, which has `count` non-zero elements."""

    def __init__(self, x: torch.Tensor, count: int) -> None:
        self.x = x
        self.flat = x.new_empty(count, dtype=torch.int32)
        self.count = x.new_empty((), dtype=torch.int32)
        self.indices = x.new_empty((x.ndim, count), dtype=torch.int64)
        self.scratch: torch.Tensor | None = None
        self.scratch_bytes = ctypes.c_size_t()

    def __call__(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.scratch is None:
            self._launch(0)
            self.scratch = self.x.new_empty(self.scratch_bytes.value + 1, dtype=torch.uint8)
        self._launch(self.scratch.data_ptr())
        return self.indices, self.count

    def _launch(self, scratch: int) -> None:
        x, pointer = self.x, ctypes.c_void_p
        status = _library().cubNonZero(
            pointer(x.data_ptr()),
            x.element_size(),
            x.is_floating_point(),
            x.ndim,
            (ctypes.c_int64 * x.ndim)(*x.shape),
            pointer(scratch),
            ctypes.byref(self.scratch_bytes),
            *(pointer(t.data_ptr()) for t in (self.flat, self.count, self.indices)),
            pointer(torch.cuda.current_stream().cuda_stream),
        )
        torch.cuda.check_error(status)
