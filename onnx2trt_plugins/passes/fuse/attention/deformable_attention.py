"""GridSample nodes whose samples are weighted and summed become DeformableAttention."""

from __future__ import annotations

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model import query
from onnx2trt_plugins.model.graph import Tensor
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.edit import Edit
from onnx2trt_plugins.passes.fuse.attention import sums
from onnx2trt_plugins.passes.fuse.attention.check import Checker
from onnx2trt_plugins.passes.fuse.attention.emit import Emitter, inputs_of
from onnx2trt_plugins.passes.fuse.attention.locations import Locations, read_locations
from onnx2trt_plugins.passes.fuse.attention.read import Layer, Reader
from onnx2trt_plugins.passes.fuse.attention.sizes import Sizes
from onnx2trt_plugins.passes.fuse.attention.tracer import FLOATS, Tracer


def apply(ctx: Context) -> None:
    layers: dict[int, sums.WeightedSum] = {}
    for node in ctx.nodes("GridSample"):
        if found := sums.find(ctx, node):
            layers.setdefault(id(found.total), found)
    if not layers:
        return
    sizes, checker = Sizes(ctx.model), Checker()
    for found in layers.values():
        if "GridSample" in ctx.options.keep:
            ctx.note("kept", "GridSample", found.sampler, "--keep names it")
        elif not ctx.wants("GridSample"):
            ctx.note("kept", "GridSample", found.sampler, "the back end builds it")
        else:
            with ctx.attempt(
                "DeformableAttention",
                found.sampler,
                ctx.scope(found.total),
                "TensorRT's own layers compute it, more slowly",
            ) as edit:
                _replace(edit, found, sizes, checker)


def _replace(edit: Edit, found: sums.WeightedSum, sizes: Sizes, checker: Checker) -> None:
    dtype = edit.dtype(sums.rounded(edit.ctx, found.total))
    if dtype not in FLOATS:
        raise Declined(f"it sums {dtype} values, and the plugin takes float32 and float16")
    sizes.start_layer()
    tracer = Tracer(sizes, dtype)
    layer = Reader(edit.ctx, tracer).read(found)
    _require_private_samples(edit.ctx, layer)
    *fuller, plain = read_locations(tracer, layer.levels)
    for locations in fuller:
        try:
            return _commit(edit, tracer, layer, locations, checker)
        except Declined:
            edit.discard()
    return _commit(edit, tracer, layer, plain, checker)


def _commit(
    edit: Edit, tracer: Tracer, layer: Layer, locations: Locations, checker: Checker
) -> None:
    views = inputs_of(layer, locations)
    names, facts = {view.tensor.name for view in views}, tracer.facts
    nodes, _ = g.upstream([layer.result], lambda t: t.name in names or facts[t].terms is not None)
    if kept := sorted({node.op for node in nodes}.intersection(edit.ctx.options.keep)):
        raise Declined(f"--keep names {kept[0]}, which is a part of it")
    for view in views:
        if (dtype := edit.dtype(view.tensor)) not in (*FLOATS, np.float64):
            raise Declined(f"{view.tensor.name!r} is {dtype}, not float32 or float16")
    evidence = checker.check(tracer, layer, locations)
    result = Emitter(edit, tracer, layer, locations).emit(tracer.dtype)
    edit.commit([layer.result], [result], evidence)


def _require_private_samples(ctx: Context, layer: Layer) -> None:
    """Samples that something else reads, if only for their shape, would be computed twice."""

    def following(tensor: Tensor) -> list[Tensor]:
        readers = [] if tensor is layer.result else tensor.outputs
        return [output for node in readers for output in node.outputs if output.name]

    for tensor in query.walk((level.node.outputs[0] for level in layer.levels), following):
        if tensor is not layer.result and ctx.is_output(tensor):
            raise Declined(f"the output {tensor.name!r} also needs its samples")
