"""The local GPU, as the CUDA driver reports it."""

import ctypes
import functools
from dataclasses import dataclass

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    #: The newest CUDA that the driver runs.
    cuda_version: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} (compute capability {dotted(self.capability)})"


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(str(part) for part in version)


@functools.cache
def local_gpu() -> Gpu | None:
    """The first visible GPU, which is the one TensorRT uses; None without a driver or device."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    name = ctypes.create_string_buffer(256)
    if (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDeviceGetName(name, len(name), device)
        or cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        or cuda.cuDriverGetVersion(ctypes.byref(version))
    ):
        return None
    cuda_version = (version.value // 1000, version.value % 1000 // 10)
    return Gpu(name.value.decode(), (major.value, minor.value), cuda_version)
