"""LargeTopK beside torch."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.case import Case, Peer, Trial, equal, log_uniform, misaligned, pick
from benchmarks.scenes import DEVICE
from benchmarks.targets import faster
from benchmarks.tensors import describe
from onnx2trt_plugins.ops import LargeTopK


def trial(
    shape: tuple[int, int],
    dtype: torch.dtype,
    op: LargeTopK,
    *,
    tied: bool = False,
    odd: bool = False,
) -> Trial:
    x = torch.randn(shape, device=DEVICE).mul_(0 if tied else 1000).to(dtype)
    x = misaligned(x) if odd else x

    def check(ours: list[torch.Tensor], theirs: tuple[torch.Tensor, torch.Tensor]) -> None:
        # Among equal values, torch gives other indices.
        equal([ours[0], x.gather(1, ours[1])], [theirs[0]] * 2)

    return Trial(op, [x], [Peer("torch", partial(torch.topk, x, op.k, largest=op.largest), check)])


CASES = [
    Case("topk", partial(trial, (batch, 201600), torch.float32, LargeTopK(6000)), faster(2), batch)
    for batch in (1, 8)
]


def sweep(rng: np.random.Generator) -> Iterator[Case]:
    for _ in range(24):
        dtype = pick(rng, [torch.float32, torch.float32, torch.float16, torch.int32, torch.int64])
        k, batch = log_uniform(rng, 10, 12000), log_uniform(rng, 1, 32)
        shape = batch, log_uniform(rng, k, (1 << 30) / dtype.itemsize / batch)
        smallest, tied, odd = (bool(flag) for flag in rng.random(3) < 0.25)
        name = f"topk {k} of {describe(shape, dtype)}" + " smallest" * smallest
        build = partial(trial, shape, dtype, LargeTopK(k, not smallest), tied=tied, odd=odd)
        yield Case(name + " tied" * tied + " unaligned" * odd, build, batch=batch)
