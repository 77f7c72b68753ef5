"""Random tensors for the ops that take any shape and type."""

from __future__ import annotations

import math

import numpy as np
import torch

from benchmarks.case import log_uniform, pick

DTYPES = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.int32,
    torch.int64,
)


def draw_shape(rng: np.random.Generator, elements: int, rank: int) -> tuple[int, ...]:
    """A shape of about that many elements, its later axes tending to be the longer."""
    shares = rng.dirichlet(np.linspace(1, 2, rank))
    leading = [max(int(elements**share), 1) for share in shares[:-1]]
    return (*leading, max(elements // math.prod(leading), 1))


def draw_tensor(
    rng: np.random.Generator, most_bytes: int = 1 << 30
) -> tuple[tuple[int, ...], torch.dtype]:
    """Half are above 1 MB, where more than the launch is measured."""
    dtype = pick(rng, DTYPES)
    size = log_uniform(rng, *pick(rng, [(1, 1 << 20), (1 << 20, most_bytes)]))
    return draw_shape(rng, max(size // dtype.itemsize, 1), int(rng.integers(1, 9))), dtype


def noise(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    high = 2 if dtype == torch.bool else 100
    return torch.randint(high, shape, dtype=torch.uint8, device="cuda").to(dtype)


def describe(shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{','.join(map(str, shape))}]"
