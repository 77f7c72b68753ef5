"""TrimRows beside torch, which must first bring the count to the host."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.case import Case, Peer, Trial, misaligned, pick
from benchmarks.tensors import describe, draw_tensor, noise
from onnx2trt_plugins.ops.trim import TrimRows

Tensors = list[tuple[tuple[int, ...], torch.dtype]]


def trial(tensors: Tensors, axis: int, rows: int, odd: bool = False) -> Trial:
    xs = [misaligned(noise(*tensor)) if odd else noise(*tensor) for tensor in tensors]
    count = torch.tensor([rows], dtype=torch.int32, device="cuda")

    def copies() -> list[torch.Tensor]:
        kept = int(count)
        return [x.narrow(axis, 0, kept).clone(memory_format=torch.contiguous_format) for x in xs]

    moved = 2 * sum(x.nbytes for x in copies())
    peers = [Peer("torch", copies, graph=False)]
    return Trial(TrimRows((axis,) * len(xs)), [count, *xs], peers, moved)


DETECTIONS: Tensors = [((100, 4), torch.float32), ((100,), torch.int64), ((100,), torch.float32)]
MASKS: Tensors = [((100, 1, 800, 1333), torch.float32)]
CASES = [
    Case("trim-detections", partial(trial, DETECTIONS, 0, 37)),
    Case("trim-masks", partial(trial, DETECTIONS + MASKS, 0, 37)),
]


def sweep(rng: np.random.Generator) -> Iterator[Case]:
    for _ in range(16):
        shape, dtype = draw_tensor(rng)
        axis = int(pick(rng, [0, rng.integers(len(shape))]))
        rows, odd = int(rng.integers(shape[axis] + 1)), rng.random() < 0.25
        yield Case(
            f"trim {describe(shape, dtype)} axis {axis} to {rows}" + " unaligned" * odd,
            partial(trial, [(shape, dtype)], axis, rows, odd),
        )
