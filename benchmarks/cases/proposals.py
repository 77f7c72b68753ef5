"""AnchorDecode, TopKDecode and RegionProposals beside torch and torchvision."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers

from benchmarks.case import Case, Peer, Trial, compiled, log_uniform, pick
from benchmarks.scenes import (
    ARRANGEMENTS,
    C4,
    CLAMP,
    FPN,
    IMAGE,
    Pyramid,
    close,
    named,
    padded_lists,
)
from benchmarks.targets import faster, near_floor, on_h200, recorded
from onnx2trt_plugins.ops import AnchorDecode, RegionProposals, TopKDecode


def _rows(head: torch.Tensor, width: int) -> torch.Tensor:
    return head.permute(0, 2, 3, 1).reshape(len(head), -1, width)


def _decode(deltas: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
    sizes = anchors[..., 2:] - anchors[..., :2]
    centers = deltas[..., :2].float() * sizes + (anchors[..., :2] + 0.5 * sizes)
    halves = 0.5 * deltas[..., 2:].float().clamp(max=CLAMP).exp() * sizes
    sides = [(centers + sign * halves)[..., axis] for sign in (-1, 1) for axis in (0, 1)]
    return torch.stack([x.clamp(0, IMAGE[1 - i % 2]) for i, x in enumerate(sides)], -1)


def decode_all(deltas: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
    return _decode(_rows(deltas, 4), anchors)


def decode_best(
    scores: torch.Tensor, deltas: torch.Tensor, anchors: torch.Tensor, k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    best, index = _rows(scores, 1).topk(k, 1)
    return best, _decode(_rows(deltas, 4).take_along_dim(index, 1), anchors[index[..., 0]])


def dense(pyramid: Pyramid, batch: int, dtype: torch.dtype, compile_too: bool = False) -> Trial:
    deltas, anchors = pyramid.head(batch, "clustered")[1][0].to(dtype), pyramid.anchors()
    peers = [Peer("torch", partial(decode_all, deltas, anchors), close)]
    if compile_too:
        peers.append(compiled(decode_all, deltas, anchors, check=close))
    return Trial(AnchorDecode(**pyramid.fields()), [deltas], peers)


def top_k(pyramid: Pyramid, batch: int, k: int, tied: bool = False) -> Trial:
    (scores,), (deltas,) = pyramid.head(batch, "clustered")
    scores = torch.ones_like(scores) if tied else scores
    run = partial(decode_best, scores, deltas, pyramid.anchors(), k)
    # Among equal scores, torch selects other boxes.
    peer = Peer("torch", run, (lambda ours, theirs: close(ours, theirs[0])) if tied else close)
    op = TopKDecode(**pyramid.fields(), top_n=k, size_test="none")
    return Trial(op, [scores, deltas], [peer], 4 * (scores.numel() + 9 * batch * k))


def stage(pyramid: Pyramid, batch: int, pre_n: int, post_n: int, arrangement: str) -> Trial:
    scores, deltas = pyramid.head(batch, arrangement)
    anchors = [pyramid.anchors()] * batch
    limits = {"testing": pre_n}, {"testing": post_n}
    rpn = RegionProposalNetwork(None, None, 0.7, 0.3, 1, 0.5, *limits, 0.7).eval()

    def torchvision_stage() -> Sequence[list[torch.Tensor]]:
        logits, rows = concat_box_prediction_layers(scores, deltas)
        boxes = rpn.box_coder.decode(rows, anchors).view(batch, -1, 4)
        sizes = [level[0].numel() for level in scores]
        return tuple(rpn.filter_proposals(boxes, logits, [IMAGE] * batch, sizes))

    op = RegionProposals(
        **pyramid.fields(),
        levels=len(scores),
        activation="sigmoid",
        rank_logits=True,
        size_test="ge",
        min_size=1e-3,
        score_test="ge",
        pre_n=pre_n,
        iou_threshold=0.7,
        post_n=post_n,
    )
    read = sum(x.numel() + 4 * batch * min(pre_n, x[0].numel()) for x in scores)
    peer = Peer("torchvision", torchvision_stage, padded_lists, graph=False)
    return Trial(op, [*scores, *deltas], [peer], 4 * (read + 5 * batch * post_n))


def _cases(batch: int, decode_us: float, stage_us: float) -> Iterator[Case]:
    build = partial(dense, C4, batch, torch.float32, compile_too=True)
    yield Case("decode-dense", build, near_floor(1.3), batch, compiles=True)
    target = recorded(4, "tensorrtx RpnDecode", decode_us)
    yield Case("decode-topk", partial(top_k, C4, batch, 6000), target, batch)
    c4 = recorded(15, "tensorrtx RpnDecode + RpnNms", stage_us)
    fpn = faster(50, "torchvision") & on_h200(100) if batch == 1 else faster(50, "torchvision")
    for name, pyramid, pre_n, target in (("c4", C4, 6000, c4), ("fpn", FPN, 1000, fpn)):
        for arrangement in ARRANGEMENTS:
            build = partial(stage, pyramid, batch, pre_n, 1000, arrangement)
            yield Case(named(f"proposals-{name}", arrangement), build, target, batch)


CASES = [*_cases(1, 160.8, 3033), *_cases(8, 822.1, 24402)]


def _draw_map(rng: np.random.Generator) -> tuple[str, Pyramid, int]:
    height, width, sizes = (
        log_uniform(rng, 7, 200),
        log_uniform(rng, 7, 336),
        int(rng.integers(1, 6)),
    )
    pyramid = Pyramid([(height, width)], [C4.sizes[0][:sizes]])
    return f"{3 * sizes} anchors on {height}x{width}", pyramid, 3 * sizes * height * width


def sweep(rng: np.random.Generator) -> Iterator[Case]:
    for _ in range(8):
        (name, pyramid, _), batch = _draw_map(rng), log_uniform(rng, 1, 32)
        dtype = pick(rng, [torch.float32, torch.float16])
        yield Case(f"decode {name} {dtype}", partial(dense, pyramid, batch, dtype), batch=batch)
    for tied in [False] * 7 + [True] * 3:
        (name, pyramid, rows), batch = _draw_map(rng), log_uniform(rng, 1, 32)
        k = min(log_uniform(rng, 10, 12000), rows)
        build = partial(top_k, pyramid, batch, k, tied)
        yield Case(f"decode best {k} of {name}" + " tied" * tied, build, batch=batch)
    for arrangement in ARRANGEMENTS * 3:
        (name, pyramid), batch = pick(rng, [("c4", C4), ("fpn", FPN)]), log_uniform(rng, 1, 32)
        pre_n = log_uniform(rng, 10, 12000 if pyramid is C4 else 4000)
        post_n = log_uniform(rng, 10, min(pre_n, 2000))
        build = partial(stage, pyramid, batch, pre_n, post_n, arrangement)
        yield Case(f"proposals {name} {pre_n} to {post_n} {arrangement}", build, batch=batch)
