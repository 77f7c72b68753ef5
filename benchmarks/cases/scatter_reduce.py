"""ScatterReduce beside torch in its deterministic mode."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.case import Case, Peer, Trial, log_uniform, misaligned, pick
from benchmarks.scenes import DEVICE
from benchmarks.targets import faster
from benchmarks.tensors import describe
from onnx2trt_plugins.ops import ScatterReduce

# torch has no deterministic product.
TORCH_NAMES = {"add": "sum", "min": "amin", "max": "amax"}


def deterministic(function: Callable[[], torch.Tensor]) -> torch.Tensor:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # which is no part of the work
    try:
        return function()
    finally:
        torch.use_deterministic_algorithms(False)


def trial(
    shape: tuple[int, int],
    rows: int,
    dtype: torch.dtype = torch.float32,
    reduction: str = "add",
    *,
    skewed: bool = False,
    odd: bool = False,
) -> Trial:
    """Skewed indices follow a power law, under which the first target gets most of them."""
    targets, width = shape
    uniform = torch.rand(rows, device=DEVICE)
    indices = (uniform ** (30 if skewed else 1) * targets).long().clamp_(max=targets - 1)
    data, updates = (
        torch.randn(n, width, device=DEVICE).mul_(4).to(dtype) for n in (targets, rows)
    )
    updates = misaligned(updates) if odd else updates
    expanded, name = indices[:, None].expand(-1, width), TORCH_NAMES[reduction]

    def check(ours: list[torch.Tensor], _: torch.Tensor) -> None:
        # Against fp64, as torch rounds a half-precision sum after every update.
        exact = data.double().scatter_reduce_(0, expanded, updates.double(), name)
        step = torch.finfo(dtype).eps if dtype.is_floating_point else 0
        terms = int(indices.bincount().max()) + 1
        torch.testing.assert_close(ours[0].double(), exact, rtol=step, atol=1e-4 * terms**0.5)

    ways = {"scatter_reduce": partial(data.scatter_reduce, 0, expanded, updates, name)}
    if reduction == "add":
        ways["index_add"] = partial(data.index_add, 0, indices, updates)
    peers = [Peer(f"torch.{way}", partial(deterministic, run), check) for way, run in ways.items()]
    return Trial(ScatterReduce(reduction), [data, indices, updates], peers)


CASES = [
    Case("scatter-add", partial(trial, (50_000, 64), 1_000_000), faster(2)),
    Case("scatter-add-skewed", partial(trial, (50_000, 64), 1_000_000, skewed=True), faster(2)),
    Case("scatter-add-sparse", partial(trial, (20_000_000, 1), 30_000)),
]


def sweep(rng: np.random.Generator) -> Iterator[Case]:
    for _ in range(16):
        dtype = pick(
            rng, [torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.int64]
        )
        reduction, width = pick(rng, ["add", "add", "min", "max"]), pick(rng, [1, 3, 16, 64, 200])
        rows = log_uniform(rng, 100, min(2e6, 5e7 / width))
        shape = log_uniform(rng, 10, 2 * rows), width
        skewed, odd = (bool(flag) for flag in rng.random(2) < 0.25)
        name = f"scatter {reduction} {rows} rows into {describe(shape, dtype)}"
        build = partial(trial, shape, rows, dtype, reduction, skewed=skewed, odd=odd)
        yield Case(name + " skewed" * skewed + " unaligned" * odd, build)
