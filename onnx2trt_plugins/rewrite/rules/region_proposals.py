"""A whole proposal stage, from its heads to the boxes that NMS keeps, becomes RegionProposals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.facts import Facts
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.ops.region_proposals import RegionProposals
from onnx2trt_plugins.rewrite.boxes import chain, nms, outputs, results, sampling
from onnx2trt_plugins.rewrite.boxes.algebra import uniform
from onnx2trt_plugins.rewrite.boxes.choices import Array
from onnx2trt_plugins.rewrite.boxes.columns import matrix
from onnx2trt_plugins.rewrite.boxes.landmarks import Sources, sources
from onnx2trt_plugins.rewrite.boxes.probes import Probes
from onnx2trt_plugins.rewrite.boxes.replacing import replace_stage
from onnx2trt_plugins.rewrite.boxes.stage import Level, Stage, agreed, split_levels
from onnx2trt_plugins.rewrite.boxes.trace import Trace
from onnx2trt_plugins.rewrite.context import Context

OP = "RegionProposals"


@dataclass(frozen=True)
class Match:
    """One NMS. Exporters unroll a batch into one for each image, which then share an op."""

    node: Node
    stage: Stage
    settings: dict[str, Any]
    sigmoid: bool
    """The scores go through a sigmoid before the op."""
    ending: outputs.Ending
    image: int


def apply(ctx: Context) -> None:
    if not ctx.wants("NonMaxSuppression"):
        return
    families: dict[frozenset[str], list[Node]] = {}
    for node in ctx.nodes("NonMaxSuppression"):
        found = sources(ctx, node.inputs[1]), sources(ctx, node.inputs[0])
        if not ctx.in_loop(node) and _may_propose(ctx, *found):
            families.setdefault(frozenset(found[0].leaves), []).append(node)
    samples = sampling.samples(ctx) if families else []
    for nodes in families.values():
        for group in _shared_ops(_read_all(ctx, samples, nodes)):
            _replace(ctx, samples, group)


def _may_propose(ctx: Context, scores: Sources, boxes: Sources) -> bool:
    """Last stages, with their many classes or their rows of proposals, are another rule's."""
    if not boxes.exponential or any(ctx.facts[t].data_dependent for t in scores.leaves.values()):
        return False
    others = [t for name, t in boxes.leaves.items() if name not in scores.leaves]
    sample = ctx.samples[0]
    score_size, delta_size = (
        sum(sample[t].size for t in ts) for ts in (scores.leaves.values(), others)
    )
    return delta_size < 64 or score_size <= delta_size / 2


def _read_all(ctx: Context, samples: list[Facts], nodes: Sequence[Node]) -> list[Match]:
    traces = {id(sample): Trace(ctx, sample) for sample in samples}

    def read(node: Node, sample: Facts, strict: bool) -> Match:
        return _read(traces[id(sample)], node, strict)

    matches = []
    for node in nodes:
        with ctx.attempt(OP, node):
            matches.append(sampling.first_readable(samples, partial(read, node)))
    return matches


def _read(trace: Trace, node: Node, strict: bool) -> Match:
    scores = trace.ids(node.inputs[1])
    if scores.shape[1] != 1:
        raise Declined("the boxes have scores for several classes")
    boxes = nms.plain_boxes(trace, node)
    groups = split_levels(trace, scores.ravel())
    try:
        return _read_levels(trace, node, boxes, groups, strict)
    except sampling.TooSmall:
        raise
    except Declined as reason:
        # Maps that are joined before anything is chosen from them may be read as one list.
        try:
            if len(groups) > 1:
                return _read_levels(trace, node, boxes, [np.arange(scores.size)], strict)
        except Declined:
            pass
        raise reason


def _read_levels(
    trace: Trace, node: Node, boxes: Array, groups: list[Array], strict: bool
) -> Match:
    scores, seen = trace.ids(node.inputs[1])[:, 0], trace.ids(node.inputs[0]).reshape(-1, 4)
    levels = [Level(trace, boxes.reshape(-1, 4)[rows], scores.ravel()[rows]) for rows in groups]
    if strict and any(level.anchors.is_too_small for level in levels):
        raise sampling.TooSmall("a feature map has one cell")
    shifts = [nms.read_shift(x, seen[rows], boxes) for x, rows in zip(levels, groups, strict=True)]
    stage = Stage(trace, levels)
    images = []
    for line in scores:
        final = stage.identify(line)
        images.append(chain.image_of(stage, final[0]))
        steps = chain.read_steps(stage, node.inputs[:2], images[-1])
        order = chain.follow(stage, steps, final, images[-1])
    settings = chain.read_selection(stage, steps)
    stage.levels = [levels[index] for index in order]
    settings |= _suppression(stage, node, [shifts[index] for index in order])
    ending = _ending(trace, node, boxes, scores)
    if ending.batched and images != list(range(levels[0].heads.sizes["n"])):
        raise Declined("NMS does not see the images of the batch in their order")
    settings |= stage.attributes() | _slots(stage, settings, ending)
    sigmoid = agreed((level.has_sigmoid for level in levels), "their activation")
    # TensorRT fuses a sigmoid into its layer, and the op then ranks the very same values.
    outside = sigmoid and not settings["rank_logits"]
    settings["activation"] = "sigmoid" if sigmoid and not outside else "none"
    return Match(node, stage, settings, outside, ending, images[0])


def _suppression(stage: Stage, node: Node, shifts: Sequence[nms.Shift]) -> dict[str, Any]:
    given, levels = nms.read_settings(stage.trace, node), stage.levels
    groups, fixed = ([uniform(getattr(s, name)) for s in shifts] for name in ("groups", "fixed"))
    step = (fixed[1] or 0.0) if len(levels) > 1 else 0.0
    numbers = list(range(len(levels)))
    apart = len(levels) > 1 and groups == numbers
    if step < 0 or fixed != [float(np.float32(step) * n) for n in numbers] or any(groups) != apart:
        raise Declined("NMS sees boxes that are moved by something other than their level")
    if None in groups or (
        apart and given.score_threshold is not None and not levels[0].decode.limits
    ):
        raise Declined("the offsets depend on boxes that NMS then drops for their score")
    for level in levels if given.score_threshold is not None else ():
        level.filters.add_threshold(float(given.score_threshold or 0), "gt")
    return agreed((level.filters.score_attributes() for level in levels), "their threshold") | {
        "levels": len(levels),
        "iou_threshold": given.iou_threshold,
        "max_per_group": given.most,
        "nms_groups": "offsets" if apart or step else "none",
        "group_step": step,
        "nms_plus_one": agreed((shift.plus_one for shift in shifts), "the boxes that NMS sees"),
    }


def _ending(trace: Trace, node: Node, boxes: Array, scores: Array) -> outputs.Ending:
    selection, tail = trace.selection(node), outputs.find_tail(trace, node)
    ordered, padded = outputs.final_order(trace, selection, tail)
    kept = []
    for image, rows in enumerate(ordered):
        corners = dict(zip(outputs.CORNERS, boxes[image, rows[:, 2]].T, strict=True))
        kept.append(outputs.Kept(corners | {"scores": scores[image, rows[:, 2]]}, {}))
    return outputs.read_ending(trace, selection, kept, tail, padded)


def _slots(stage: Stage, settings: dict[str, Any], ending: outputs.Ending) -> dict[str, int]:
    most = settings["max_per_group"] or math.inf
    if ending.padded:
        passes_zero = (settings["score_threshold"], settings["score_test"]) < (0, "gt")
        if passes_zero or settings["score_test"] == "none":
            raise Declined("a box with a score of 0 would be sorted among the padding")
        if ending.cap == math.inf:
            raise Declined("nothing limits the number of rows of the batch")
        return {"post_n": int(ending.cap)}
    pre_n = settings["pre_n"] or math.inf
    rows = [pre_n if x.anchors.dynamic else min(pre_n, x.heads.rows) for x in stage.levels]
    slots = min(ending.cap, most)
    slots = slots if slots < math.inf else min(sum(rows), settings["merged_n"] or math.inf)
    if slots >= 2**24:
        raise Declined("nothing limits the number of proposals")
    # The slots are the limit, and stay so when the user sets another number of them.
    return {"post_n": int(slots), "max_per_group": 0}


def _shared_ops(matches: list[Match]) -> list[list[Match]]:
    """Matches that differ at most in their image; in its size too if they make up the batch."""
    groups: list[list[Match]] = []
    for match in matches:
        group = next((group for group in groups if _alike(group[0], match)), None)
        groups.append([match]) if group is None else group.append(match)
    shared = []
    for group in groups:
        same = all(match.stage.image_info == group[0].stage.image_info for match in group)
        shared += [group] if same or _is_whole_batch(group) else [[match] for match in group]
    return shared


def _alike(first: Match, second: Match) -> bool:
    def key(match: Match) -> object:
        stage = match.stage
        heads = [(x.heads.scores, x.heads.deltas) for x in stage.levels]
        names = [(head.view.tensor.name, head.order) for pair in heads for head in pair if head]
        anchors = [np.asarray(x.entries).tolist() for x in stage.listed]
        channels = [x.heads.channels for x in stage.levels]
        settings = match.settings | {"image_size": len(stage.image_info)}
        return id(stage.trace), settings, match.sigmoid, names, channels, anchors, stage.strides

    return key(first) == key(second)


def _is_whole_batch(group: Sequence[Match]) -> bool:
    stage = group[0].stage
    shape = stage.trace.facts[stage.levels[0].heads.deltas.view.tensor].shape or (None,)
    lines = [getattr(entry, "lines", 1) for match in group for entry in match.stage.image_info]
    in_order = [match.image for match in group] == list(range(len(group)))
    return in_order and shape[0] == len(group) and max(lines) == 1


def _replace(ctx: Context, samples: list[Facts], group: Sequence[Match]) -> None:
    first = group[0]
    old = [tensor for match in group for tensor in match.ending.tensors]
    with ctx.attempt(OP, first.node, ctx.scope(g.producer(old[0]))) as edit:
        infos, info, settings = [match.stage.image_info for match in group], None, first.settings
        if any(other != infos[0] for other in infos):
            info = edit.Concat(*(matrix(edit, entries) for entries in infos), axis=0)
            settings = settings | {"image_size": ()}
        op = RegionProposals(**settings)
        boxes, scores, count = op.add(edit, *first.stage.inputs(edit, first.sigmoid, info))
        fields = {"boxes": boxes, "scores": scores}
        new: list[Tensor] = []
        for match in group:
            new += results.trimmed(edit, match.ending, fields, count, match.image, op.post_n)
        probes = Probes(first.stage, settings, [op.pre_n, op.merged_n // op.levels])
        probes.infos = infos
        replace_stage(edit, old, new, probes, samples)
