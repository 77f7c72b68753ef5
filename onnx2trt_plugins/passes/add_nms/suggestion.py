"""Tells the user of a raw detector about `--add-nms`."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.profiles import Profile, sample_shapes
from onnx2trt_plugins.passes.add_nms.outputs import Metadata, Tail, last_nms


def suggestion_of_nms(model: Model, profiles: Sequence[Profile]) -> str | None:
    """What to tell of a model that looks like a raw detector."""
    graph = model.graph
    # Most models end here, before any shape is inferred or layout imported.
    described = Metadata.of(model).names_a_detector
    if not described and not _scores_an_image(model):
        return None
    if last_nms(model):
        return None
    from onnx2trt_plugins.passes.add_nms.layouts import BACKGROUND, Reader

    samples = [Facts(model, shapes) for shapes in sample_shapes(graph.inputs, profiles)]
    try:
        heads = Reader(model, samples).choices()
    except Declined:
        return None
    # The option would refuse a model in which several outputs fit.
    if len({head.scores for head in heads}) != 1:
        return None
    if not described and not heads[0].scores.tail.is_squashed:
        return None
    flags = " or ".join(dict.fromkeys(f"`--add-nms {head.choice}`" for head in heads))
    hint = f"{heads[0].scores} looks like a detector's raw head: {flags} adds decoding and NMS."
    if heads[0].may_have_background:
        hint += f" If its first class is the background, add `{BACKGROUND}`."
    return hint


def _scores_an_image(model: Model) -> bool:
    """Whether an image goes in, and a list of probabilities may come out."""
    takes_image = any(len(tensor.shape or ()) == 4 for tensor in model.graph.inputs)
    lists = [tensor for tensor in model.graph.outputs if len(tensor.shape or ()) in (0, 3)]
    return takes_image and any(Tail(tensor).is_squashed for tensor in lists)
