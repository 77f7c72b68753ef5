"""DeformableAttention beside the grid_sample form that detectors export, eager and compiled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.case import Case, Peer, Trial, compiled, log_uniform, misaligned, pick
from benchmarks.scenes import DEVICE
from benchmarks.targets import faster, on_hopper
from onnx2trt_plugins.ops import DeformableAttention

Sizes = Sequence[tuple[int, int]]
ENCODER = ((100, 167), (50, 84), (25, 42), (13, 21))
DECODER = ((80, 80), (40, 40), (20, 20))
SPREAD = 2.0
"""The standard deviation of an encoder's offsets, in cells of the level that it samples."""
TOLERANCE = 0.002
TYPES = {"f32": torch.float32, "f16": torch.float16}


def torch_attention(op: DeformableAttention, sizes: Sizes, *inputs: torch.Tensor) -> torch.Tensor:
    values, locations, weights = inputs[:3]
    images, _, heads, width = values.shape
    maps = values.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in sizes], 2)
    samples = []
    for cells, at, (h, w) in zip(maps, locations.split(op.points, 3), sizes, strict=True):
        if op.reference == "point":
            at = inputs[3][:, :, None] + torch.stack([at[..., 0] / w, at[..., 1] / h], -1)
        grid = (2 * at - 1).transpose(1, 2).flatten(0, 1).to(values.dtype)
        sample = torch.nn.functional.grid_sample(
            cells.unflatten(2, (h, w)), grid, align_corners=False
        )
        samples.append(sample)
    shares = (weights.softmax(3) if op.softmax else weights).transpose(1, 2).flatten(0, 1)
    total = (torch.cat(samples, 3) * shares[:, None]).sum(3)
    return total.view(images, heads, width, -1).permute(0, 3, 1, 2).contiguous()


def centres(sizes: Sizes) -> torch.Tensor:
    """The x and y of every cell."""
    axes = [[(torch.arange(side, device=DEVICE) + 0.5) / side for side in size] for size in sizes]
    return torch.cat([torch.cartesian_prod(y, x).flip(1) for y, x in axes])


def trial(
    sizes: Sizes,
    dtype: torch.dtype,
    queries: int | None,
    *,
    batch: int = 1,
    heads: int = 8,
    width: int = 32,
    points: tuple[int, ...] = (),
    fused: bool = False,
    odd: bool = False,
    layers: int = 1,
    compile_too: bool = True,
) -> Trial:
    """With no number of queries, each cell has one that samples near it; others sample anywhere.

    `fused` takes in the softmax and the references, and has the levels' sizes as an input.
    With several `layers`, ours reads its heads among those of all; the peers get them alone.
    """
    points, cells = points or (4,) * len(sizes), centres(sizes)
    shape = batch, queries or len(cells), heads, sum(points)
    values = torch.randn(batch, len(cells), heads, width, device=DEVICE, dtype=dtype)
    values = misaligned(values) if odd else values
    logits = torch.randn(shape, device=DEVICE)
    sides = cells.new_tensor(np.repeat(np.fliplr(sizes), points, 0))
    if queries:
        references = torch.rand(1, queries, 1, 2, device=DEVICE)
        offsets = (torch.rand(*shape, 2, device=DEVICE) - references[:, :, None]) * sides
    else:
        references, offsets = cells[None, :, None], SPREAD * torch.randn(*shape, 2, device=DEVICE)
    if fused:
        op = DeformableAttention(points, softmax=True, reference="point")
        inputs = [values, offsets.to(dtype), logits.to(dtype), references.contiguous()]
    else:
        op = DeformableAttention(points, tuple(side for size in sizes for side in size))
        locations = references[:, :, None] + offsets / sides
        inputs = [values, locations.to(dtype), logits.softmax(3).to(dtype)]
    run = partial(torch_attention, op, sizes)

    def check(ours: list[torch.Tensor], _: Any) -> None:
        # In fp16 torch rounds the coordinates too, so its fp32 result is the judge.
        expected = run(*(x.float() for x in inputs))
        torch.testing.assert_close(ours[0].float(), expected, rtol=0, atol=TOLERANCE)

    peers = [Peer("torch", partial(run, *inputs), check)]
    if compile_too:
        peers.append(compiled(torch_attention, op, sizes, *inputs, check=check))
    ours = [*inputs, np.array(sizes)] if fused else inputs
    if layers == 1:
        return Trial(op, ours, peers)
    shared = torch.cat([torch.randn_like(values) for _ in range(layers - 1)] + [values], 2)
    own = replace(op, heads=((layers - 1) * heads, layers * heads))
    floor = sum(x.nbytes for x in inputs) + values[:, :1].nbytes * shape[1]
    return Trial(own, [shared, *ours[1:]], peers, floor_bytes=floor)


CASES = [
    Case(f"attention-{name}", partial(build, batch=batch), on_hopper(us), batch, compiles=True)
    for name, build, batch, us in [
        ("encoder-f16", partial(trial, ENCODER, torch.float16, None), 1, 57),
        ("encoder-f32", partial(trial, ENCODER, torch.float32, None), 1, 110),
        ("decoder-f16", partial(trial, DECODER, torch.float16, 300), 1, 7.5),
        ("decoder-f16", partial(trial, DECODER, torch.float16, 300), 8, 15.5),
    ]
] + [
    Case(
        "attention-decoder-shared-f16",
        partial(trial, DECODER, torch.float16, 300, batch=batch, layers=6),
        faster(2),
        batch,
        compiles=True,
    )
    for batch in (1, 8)
]


def sweep(rng: np.random.Generator) -> Iterator[Case]:
    for _ in range(16):
        height, width, levels = (
            log_uniform(rng, 8, 128),
            log_uniform(rng, 8, 168),
            pick(rng, (1, 3, 4)),
        )
        sizes = [(-(-height >> level), -(-width >> level)) for level in range(levels)]
        name, queries = pick(rng, list(TYPES)), pick(rng, (None, log_uniform(rng, 10, 2000)))
        batch = pick(rng, (1, 1, 2, 8))
        options: dict[str, Any] = {
            "heads": pick(rng, (1, 6, 8, 8, 16)),
            "width": pick(rng, (12, 16, 32, 32, 64)),
            "points": tuple(pick(rng, (2, 3, 4, 6)) for _ in sizes),
            "layers": pick(rng, (1, 1, 3, 6)),
        }
        fused, odd = (bool(flag) for flag in rng.random(2) < [0.5, 0.15])
        words = ", ".join(f"{key} {value}" for key, value in options.items())
        build = partial(trial, sizes, TYPES[name], queries, batch=batch, compile_too=False)
        yield Case(
            f"attention {name}, {height}x{width}, queries {queries or 'all'}, {words}"
            + " fused" * fused
            + " unaligned" * odd,
            partial(build, fused=fused, odd=odd, **options),
            batch=batch,
        )
