"""The options of a build."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from onnx2trt_plugins.backends import Backend, Capability
from onnx2trt_plugins.errors import UsageError

_UNITS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}


@dataclass(frozen=True)
class BuildOptions:
    """Settings that go to TensorRT's builder; the defaults are TensorRT's own."""

    embed: bool = False
    tf32: bool = True
    workspace: int | None = None
    optimization_level: int | None = None
    timing_cache: Path | None = None
    version_compatible: bool = False
    hardware_compatibility: str | None = None
    compute_capabilities: tuple[Capability, ...] = ()


def parse_workspace(size: int | str) -> int:
    """Bytes. Text needs a unit: trtexec reads a bare number as MiB and Polygraphy as bytes."""
    if isinstance(size, int) and size >= 0:
        return size
    match = re.fullmatch(
        r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(?:i?b)?|b)", str(size).strip().lower()
    )
    if match is None:
        raise UsageError(f"--workspace {size}: write a number and its unit, such as 512M or 2G")
    return min(int(float(match[1]) * 2 ** _UNITS[match[2] or ""]), 2**63)


def parse_capabilities(texts: Iterable[str], backend: Backend) -> tuple[Capability, ...]:
    """Compute capabilities from `8.6`, `86` or `sm_86`; one text may list several."""
    capabilities = []
    for word in re.findall(r"[^\s,;]+", ",".join(texts)):
        match = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])", word.lower())
        if match is None:
            raise UsageError(f"--compute-capability {word}: write it as in 8.6")
        capability = (int(match[1]), int(match[2]))
        if not backend.runs_on(capability):
            raise UsageError(f"--compute-capability {word}: {backend.title} does not run on it")
        capabilities.append(capability)
    return tuple(dict.fromkeys(capabilities))
