"""How large an engine's tensors get, and whether it has a batch axis."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnx2trt_plugins.compare import host
from onnx2trt_plugins.engine import layers
from onnx2trt_plugins.engine.network import Binding
from onnx2trt_plugins.model.analysis.inference import Facts
from onnx2trt_plugins.model.analysis.tensor_info import Fact, Source, known
from onnx2trt_plugins.model.graph import Node, all_nodes
from onnx2trt_plugins.model.io.exporter import node_proto, numpy_dtype
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.profiles import Profile, Profiles, Shape, opt_only, sample_shapes
from onnx2trt_plugins.ops.base import SHAPE_INPUTS_ATTRIBUTE


def _at_upper_bound(model: Model, shapes: Mapping[str, Shape], values: Profile) -> Facts:
    """Facts where each size tensor has the bound that its plugin declares to TensorRT."""
    facts = Facts(model, shapes, declare=_as_declared)
    for tensor in model.graph.inputs:
        if tensor.name in values:
            largest = np.array(values[tensor.name].max, numpy_dtype(tensor.dtype))
            largest = largest if tensor.shape else largest.squeeze()
            facts.assume(tensor, known(largest, Source.SHAPE))
    return facts


def _as_declared(node: Node, inputs: list[Fact]) -> list[Fact] | None:
    shaping = node.attrs.get(SHAPE_INPUTS_ATTRIBUTE, ())
    given = [fact.value if index in shaping else _spec(fact) for index, fact in enumerate(inputs)]
    ready = [entry for entry in given if entry is not None]
    if len(ready) < len(given):
        return None
    try:
        call = host.Plugin(node_proto(node)).prepare(ready)
    except host.PluginError:  # the build reports it
        return None
    facts = [Fact(spec.dtype, spec.shape, Source.DATA) for spec in call.outputs]
    for index, bound in call.size_tensors.items():
        facts[index] = known(np.array(bound, np.int32), Source.COUNT)
    return facts


def output_bytes(model: Model, profiles: Profiles) -> dict[str, int | None]:
    """Each output's largest size at the profiles' min, opt and max; None where it is not known."""
    sizes: dict[str, list[int | None]] = {tensor.name: [] for tensor in model.graph.outputs}
    for profile, values in zip(profiles.shapes or [{}], profiles.values or [{}], strict=True):
        for shapes in sample_shapes(model.graph.inputs, [profile]):
            facts = _at_upper_bound(model, shapes, values)
            for tensor in model.graph.outputs:
                spec = _spec(facts[tensor])
                sizes[tensor.name].append(spec.nbytes if spec else None)
    return {
        name: None if None in counts else max(count or 0 for count in counts)
        for name, counts in sizes.items()
    }


def layer_totals(
    model: Model, profiles: Profiles, listed: Sequence[layers.Layer]
) -> layers.LayerTotals | None:
    return layers.totals(listed, _shapes_at_opt(model, profiles)) if listed else None


def _shapes_at_opt(model: Model, profiles: Profiles) -> layers.ShapesOf:
    shapes = sample_shapes(model.graph.inputs, opt_only(profiles.shapes[:1]))[0]
    facts = _at_upper_bound(model, shapes, next(iter(opt_only(profiles.values)), {}))
    tensors = {tensor.name: [tensor] for tensor in model.graph.inputs}
    for node in all_nodes(model.graph):
        tensors.update((tensor.name, [tensor]) for tensor in node.outputs)
    for node in all_nodes(model.graph):
        parser_name = node.name or f"node_of_{node.outputs[0].name}"
        tensors[parser_name] = [t for t in (*node.outputs, *node.inputs) if t.name]

    def shapes_of(name: str) -> list[Shape]:
        found = [facts[tensor] for tensor in tensors.get(name, ())]
        data = (fact.static_shape for fact in found if fact.source != Source.CONSTANT)
        return [shape for shape in data if shape is not None]

    return shapes_of


def max_batch(model: Model, profiles: Profiles, inputs: Sequence[Binding]) -> int:
    """The largest batch that a server may gather, or 0 where it must not gather any.

    A first axis that all inputs and outputs share may still be a sequence or a list of boxes,
    whose rows affect each other. So it counts only where the model itself calls it a batch.
    """
    graph, facts = model.graph, Facts(model)
    names = {tensor.shape[0] if tensor.shape else None for tensor in graph.inputs}
    if len(names) != 1 or "batch" not in str(*names).lower():
        return 0
    if any(binding.is_shape_tensor for binding in inputs):
        return 0
    batch = {(facts[tensor].shape or (None,))[0] for tensor in graph.inputs}
    if any((facts[tensor].shape or (None,))[0] not in batch for tensor in graph.outputs):
        return 0
    largest = 0
    for profile in sorted(profiles.shapes, key=_smallest_batch):
        if _smallest_batch(profile) <= largest + 1:  # every size from 1 up must have a profile
            largest = max(largest, min(ends.max[0] for ends in profile.values()))
    return largest


def _smallest_batch(profile: Profile) -> int:
    return max(ends.min[0] for ends in profile.values())


def _spec(fact: Fact) -> host.Spec | None:
    shape = fact.static_shape
    return None if shape is None or fact.dtype is None else host.Spec(fact.dtype, shape)
