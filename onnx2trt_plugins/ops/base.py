"""What every op shares: attributes from dataclass fields, and a function from `body`."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import PLUGIN_DOMAIN, Names, Tensor, upstream
from onnx2trt_plugins.model.io import exporter
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.ops.attributes import declared

SHAPE_INPUTS_ATTRIBUTE = "tensorrt_plugin_shape_input_indices"
OWN_WORKSPACE_ATTRIBUTE = "own_workspace"
"""Taken by every plugin: allocate scratch memory instead of asking TensorRT for it."""
MAX_RANK = 8
PLUGIN_TYPES = tuple(
    np.dtype(kind)
    for kind in (
        "float32",
        "float16",
        ml_dtypes.bfloat16,
        "int64",
        "int32",
        "int8",
        "uint8",
        "bool",
    )
)
"""The element types that TensorRT passes to plugins."""

Signature = tuple[tuple[np.dtype, int | None], ...]
"""The type and rank of each input."""
Self = TypeVar("Self", bound="Op")


Shapes = Sequence[Sequence[int] | None]
"""The shape of each input, where it is known."""


class OwnLimit(NamedTuple):
    attribute: str
    rows: int


class Example(NamedTuple):
    op: Op
    inputs: Sequence[Any]
    """Arrays are fed to the engine, lists are constants."""


@dataclasses.dataclass(frozen=True)
class Op:
    """A plugin, named like its class, whose fields are the node's attributes.

    Fields are `int`, `bool`, `float`, `str`, `tuple[int, ...]` or `tuple[float, ...]`, and may be
    `Annotated` with the marks in `attributes.py`. Generic code learns all it knows of an op here.
    """

    large_output: ClassVar[bool] = False
    """The output is too large to copy: the op follows TrimRows, or zeroes unused rows itself."""
    exact: ClassVar[bool] = False
    """It only moves values, so the plugin must give the very bits of the body."""
    optional: ClassVar[bool] = False
    """Every back end builds what it replaces, so a model of only such ops needs no plugin."""
    has_slots: ClassVar[bool] = False
    """An attribute sets the number of output rows, so later sizes must not be folded."""
    reorders_rows: ClassVar[bool] = False
    """It sorts or selects by value, so a rounding error before it can reorder its outputs."""
    finds_peaks: ClassVar[bool] = False
    """It gives the place of a maximum, which a rounding error before it can move."""
    ranked_outputs: ClassVar[tuple[str, ...]] = ()
    """Which of its first outputs are "boxes" and "scores", where it computes what it sorts by."""
    count_output: ClassVar[int | None] = None
    """The position of the output that says how many of each image's slots are in use."""
    fp16_outputs: ClassVar[bool] = False
    """Its outputs take the type of `fp16_inputs`. Otherwise it widens those as it loads them."""

    def __post_init__(self) -> None:
        for name, attribute in declared(type(self)).items():
            attribute.check(getattr(self, name))
        self.validate()

    def validate(self) -> None:
        """Raises `Declined` where attributes do not go together, as the plugin's `check` does."""

    @classmethod
    def example(cls, rng: np.random.Generator) -> Example:
        """A small node with inputs, for `doctor --self-test` and the tests of every op."""
        raise NotImplementedError

    def body(self, b: Builder, *inputs: Tensor) -> Sequence[Tensor]:
        """The op's meaning in standard ops. It may depend on `b.dtype` and `b.rank` of inputs."""
        raise NotImplementedError

    def shape_inputs(self) -> tuple[int, ...]:
        """The positions of the inputs that TensorRT gives to the shape expressions alone."""
        return ()

    def fp16_inputs(self) -> Sequence[int]:
        """The positions of the activations, which `--fp16` may leave in half precision."""
        return ()

    def equal_axes(self) -> Mapping[int, int]:
        """By the position of an input, its axis that must be as long as the others listed."""
        return {}

    def score_inputs(self) -> Sequence[int]:
        """The positions of the values that it ranks by."""
        return ()

    @property
    def takes_logits(self) -> bool:
        """Whether it applies an activation to `score_inputs` before any threshold."""
        return False

    @property
    def takes_stage_count(self) -> bool:
        """Whether its last input is a count that may be a box stage's `[1]` as well as a scalar."""
        return False

    def row_limit(self) -> OwnLimit | None:
        """The attribute that leaves the fewest rows for its slots, if any limits them."""
        return None

    @property
    def score_cutoff(self) -> float | None:
        """The threshold that scores must pass, if there is one."""
        return None

    @property
    def iou_cutoff(self) -> float | None:
        """The overlap above which it drops a box, if it drops any."""
        return None

    @property
    def has_size_tensor(self) -> bool:
        """Whether the last output is a size tensor. Such an op has the field `typical_size`."""
        return False

    def size_bound(self, shapes: Shapes) -> int | None:
        """The most that the size tensor can be; None if a shape that it needs is not known."""
        raise NotImplementedError

    def padded_form(self) -> Op:
        """This op with rows up to `size_bound` and a plain count; itself if it has no other."""
        return self

    def on_padded_rows(
        self, b: Builder, inputs: Sequence[Tensor], axes: Mapping[int, int], count: Tensor
    ) -> Sequence[tuple[Tensor, int | None]] | None:
        """This op on inputs that carry unused rows, or None if it has no such form.

        Of input `i` in `axes`, only the first `count` slices along `axes[i]` are valid; `count`
        is a 0-D int32. Gives each output with the axis along which its first `count` slices are
        valid, or None where it equals the op's output on the valid rows.
        """
        return None

    def attributes(self) -> dict[str, Any]:
        """As written on a node: empty lists are left off."""
        written: dict[str, Any] = {}
        for name, attribute in declared(type(self)).items():
            value = attribute.stored(getattr(self, name))
            if not attribute.is_list:
                written[name] = int(value) if attribute.item_type is bool else value
            elif value:
                written[name] = list(value)
        return written

    @classmethod
    def from_attributes(cls: type[Self], attributes: Mapping[str, Any]) -> Self:
        values = {
            name: attribute.stored(attributes.get(name, ()))
            for name, attribute in declared(cls).items()
            if name in attributes or attribute.is_list
        }
        return cls(**values)

    def function(self, b: Builder, inputs: Sequence[Tensor]) -> onnx.FunctionProto:
        """The op's meaning for inputs of these types and ranks."""
        signature = tuple((b.dtype(t), b.facts[t].rank) for t in inputs)
        stored = self.from_attributes(self.attributes())  # with floats rounded as a node holds them
        return _function(stored, repr(stored), signature, b.opset)

    def add(self, b: Builder, *inputs: Any) -> list[Tensor]:
        """Make this op's node, give the model its function, and return the outputs."""
        tensors = [b.tensor(value) for value in inputs]
        attributes, function = self.attributes(), self.function(b, tensors)
        b.model.functions[function.domain, function.name] = function
        if self.shape_inputs():
            attributes[SHAPE_INPUTS_ATTRIBUTE] = list(self.shape_inputs())
        attributes["plugin_namespace"] = ""  # without it, newer parsers prefer the function
        attributes[OWN_WORKSPACE_ATTRIBUTE] = 0  # onnx.reference wants all that a function declares
        node = b.node(function.name, len(function.output), tensors, attributes, function.domain)
        return list(node.outputs)


class Paddable(Op):
    """An op that gives a size tensor, unless its field `padded` is set."""

    padded: bool

    @property
    def has_size_tensor(self) -> bool:
        return not self.padded

    def padded_form(self) -> Op:
        return dataclasses.replace(self, padded=True)  # type: ignore[call-arg]


@functools.lru_cache(256)
def _function(op: Op, _text: str, signature: Signature, opset: int) -> onnx.FunctionProto:
    """`_text` keeps apart ops that compare equal, as those with 0.0 and -0.0 do."""
    names = Names()
    inputs = [
        gs.Variable(names.fresh(f"input{i}"), dtype, None if rank is None else [None] * rank)
        for i, (dtype, rank) in enumerate(signature)
    ]
    b = Builder(Model(gs.Graph(inputs=inputs), opset, names))
    outputs = [b.Identity(tensor) for tensor in op.body(b, *inputs)]
    nodes, _ = upstream(outputs)
    literals = [
        helper.make_node("Constant", [], [c.name], value=exporter.tensor_proto(c))
        for c in exporter.constants(nodes)
    ]
    names_of_attributes = [*op.attributes(), "plugin_namespace", OWN_WORKSPACE_ATTRIBUTE]
    if op.shape_inputs():
        names_of_attributes.append(SHAPE_INPUTS_ATTRIBUTE)
    function = helper.make_function(
        PLUGIN_DOMAIN,
        type(op).__name__,
        [t.name for t in inputs],
        [t.name for t in outputs],
        literals + [exporter.node_proto(node) for node in nodes],
        [helper.make_opsetid("", opset)],
        names_of_attributes,
    )
    for proto in function.node:
        proto.ClearField("name")
    function.domain += "." + hashlib.sha256(function.SerializeToString()).hexdigest()[:12]
    return function
