"""Follows single elements through a subgraph, along one path of its selections.

Every element that is computed has an id. Nodes that only move data run on arrays of ids, so their
spelling vanishes. TopK, NonZero and NMS get made-up results, so the index arithmetic behind them
simply runs, and no score or box is ever computed.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model import query
from onnx2trt_plugins.model.analysis.inference import Facts, Source
from onnx2trt_plugins.model.cpu_session import RunError
from onnx2trt_plugins.model.evaluate import Array, evaluate
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.op_classes import (
    DATA_MOVEMENT,
    INT32_MAX,
    SCATTERS,
    SELECTIONS,
    SHAPE_OPS,
)
from onnx2trt_plugins.passes.context import Context
from onnx2trt_plugins.passes.fuse.detection.trace import selections
from onnx2trt_plugins.passes.fuse.detection.trace.dependence import Dependence
from onnx2trt_plugins.passes.fuse.detection.trace.leaves import (
    ARITHMETIC,
    REDUCTIONS,
    describe,
    moved_inputs,
)
from onnx2trt_plugins.passes.fuse.detection.trace.selections import Selection

TRACED_ROWS = 13
FEW = 8
"""An axis this short holds columns or images, and all of it is read."""


@dataclass(frozen=True, eq=False)
class Block:
    """The elements of one computed tensor, whose ids run from `start` in row-major order."""

    tensor: Tensor
    shape: tuple[int, ...]
    start: int
    node: Node | None
    """None for constants and for what the trace does not look into."""
    constant: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def op(self) -> str:
        return "" if self.node is None else str(self.node.op)


class Trace(Dependence):
    """Works lazily, from the tensors asked for back to the leaves.

    A leaf's dimension that the data decides is given the size `rows`.
    """

    def __init__(
        self,
        ctx: Context,
        sample: Facts,
        stop: Collection[str] = (),
        rows: int = TRACED_ROWS,
        follow_selections: bool = True,
    ) -> None:
        super().__init__(ctx.facts, stop, follow_selections)
        self.ctx, self.sample, self.rows = ctx, sample, rows
        self.visited: set[Block] = set()
        """The blocks that a reader has looked into."""
        self.numbers_read: dict[Block, list[Array]] = {}
        """The values that were read of each constant."""
        self.read_whole: set[Block] = set()
        """The constants that were read for every row."""
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._ids: dict[str, Array] = {}
        self._values: dict[str, Array] = {}
        self._selections: dict[int, Selection] = {}
        self._named: dict[str, Block] = {}
        self._blocks: list[Block] = []
        self._starts = [0]

    # What kind of node

    def branch(self, node: Node) -> g.Graph:
        return node.attrs["then_branch" if self.value(node.inputs[0]).item() else "else_branch"]

    def moves(self, node: Node) -> bool:
        """Whether each output element is one of the input's, and the trace knows which."""
        if node.op in SCATTERS:
            return bool(node.attrs.get("reduction", "none") == "none")
        if node.op == "Cast":
            return self.only_retypes(node)
        if node.op == "Where":
            mask = self.facts[node.inputs[0]]
            return (mask.source == Source.CONSTANT and mask.size <= FEW) or self.is_index(
                node.inputs[0]
            )
        if node.op in REDUCTIONS:
            shape = self.facts[node.inputs[0]].shape or self.shape(node.inputs[0])
            axes = self.reduced_axes(node)
            return len(axes) < len(shape) and all(
                shape[axis] == 1 or self._is_one_column(node, axis) for axis in axes
            )
        return node.op in DATA_MOVEMENT or (node.op in ("Min", "Max") and len(node.inputs) == 1)

    def _is_one_column(self, node: Node, axis: int) -> bool:
        shape = self.shape(node.inputs[0])
        return axis == len(shape) - 1 and shape[axis] == 1

    def reduced_axes(self, node: Node) -> tuple[int, ...]:
        rank, axes = len(self.shape(node.inputs[0])), g.optional_input(node, 1)
        listed = [] if axes is None else [int(axis) % rank for axis in self.value(axes).ravel()]
        return tuple(listed or (() if node.attrs.get("noop_with_empty_axes") else range(rank)))

    # Shapes, numbers and ids of whole tensors

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return query.bottom_up(tensor, self._shapes, self._shape_needs, self._find_shape)

    def _shape_needs(self, tensor: Tensor) -> list[Tensor]:
        node = self.inner(tensor)
        if node is None or self.is_concrete(tensor):
            return []
        return self.sources(node, tensor)

    def _find_shape(self, tensor: Tensor) -> tuple[int, ...]:
        node = self.inner(tensor)
        if node is None:
            return leaf_shape(self.sample, tensor, self.rows)
        if self.is_concrete(tensor):
            return self.value(tensor).shape
        if node.op in REDUCTIONS:
            axes, keep = self.reduced_axes(node), node.attrs.get("keepdims", 1)
            dims = enumerate(self.shape(node.inputs[0]))
            return tuple(1 if i in axes else size for i, size in dims if keep or i not in axes)
        if node.op in ARITHMETIC:
            try:
                return np.broadcast_shapes(*(self.shape(t) for t in node.inputs if t.name))
            except ValueError as error:
                raise RunError(f"{node.op}: {error}") from error
        if node.op not in ("If", "TopK") and not self.moves(node):
            raise Declined(f"{describe(node)} depends on scores or boxes")
        return self.ids(tensor).shape

    def value(self, tensor: Tensor) -> Array:
        return query.bottom_up(tensor, self._values, self._value_needs, self._compute)

    def _value_needs(self, tensor: Tensor) -> list[Tensor]:
        node = self.inner(tensor)
        if node is None or self.facts[tensor].value is not None or not self.is_concrete(tensor):
            return []
        if node.op in SHAPE_OPS | SELECTIONS:
            return []
        return self.sources(node, tensor)

    def _compute(self, tensor: Tensor) -> Array:
        node, known = self.inner(tensor), self.facts[tensor].value
        if known is not None:
            return known
        if node is None or not self.is_concrete(tensor):
            raise Declined(f"an index or a size depends on the values of {tensor.name!r}")
        if node.op in SHAPE_OPS:
            shape = self.measure(node.inputs[0])
            sizes = shape[node.attrs.get("start", 0) : node.attrs.get("end")]
            return np.array(sizes if node.op == "Shape" else math.prod(shape), np.int64)
        if node.op == "If":
            return self.value(self.sources(node, tensor)[0])
        if node.op in SELECTIONS and self.facts[tensor].source == Source.DATA:
            return self.selection(node).indices
        if g.subgraphs(node):
            raise Declined(f"an index or a size comes from {describe(node)}")
        inputs = [self.value(t) if t.name else None for t in node.inputs]
        results = evaluate(node, inputs, self.ctx.model.opset)
        self._values.update(zip((t.name for t in node.outputs), results, strict=False))
        return self._values[tensor.name]

    def measure(self, tensor: Tensor) -> tuple[int, ...]:
        """Images and feature maps are only measured, and too large to give ids to."""
        if tensor.name in self._shapes or self.facts[tensor].source < Source.DATA:
            return self.shape(tensor)
        if self.facts[tensor].data_dependent or self.selection_ops(tensor):
            return self.shape(tensor)
        return self.sample[tensor].static_shape or self.shape(tensor)

    def selection(self, node: Node) -> Selection:
        if id(node) not in self._selections:
            self._selections[id(node)] = self._choose(node)
        return self._selections[id(node)]

    def _choose(self, node: Node) -> Selection:
        keys = self.ids(selections.keys_of(node))
        if not keys.size:
            raise RunError(f"{describe(node)} has nothing to choose from")
        if node.op == "NonZero":
            return selections.non_zero(node, keys)
        if node.op == "NonMaxSuppression":
            most = g.optional_input(node, 2)
            return selections.suppression(
                node, keys, 0 if most is None else self.value(most).item()
            )
        axis = node.attrs.get("axis", -1 if node.op == "TopK" else 0)
        count = self.value(node.inputs[1]).item() if node.op == "TopK" else 1
        if not 0 <= count <= keys.shape[axis]:
            raise RunError(f"{describe(node)} takes {count} of {keys.shape[axis]}")
        after_nms = any(n.op == "NonMaxSuppression" for n in self.selection_ops(node.inputs[0]))
        found = selections.top_k(node, keys, self.is_constant(keys), count, axis, after_nms)
        if node.op == "ArgMax" and not node.attrs.get("keepdims", 1):
            return Selection(node, found.keys, found.chosen, found.indices.squeeze(axis))
        return found

    def ids(self, tensor: Tensor) -> Array:
        """The id of each element, in the tensor's shape."""
        if tensor.name in self._ids or self._is_forwarded(tensor):
            return query.bottom_up(tensor, self._ids, self._id_needs, self._moved_ids)
        block = self.block(tensor)
        return np.arange(block.start, block.start + block.size, dtype=np.int32).reshape(block.shape)

    def _id_needs(self, tensor: Tensor) -> list[Tensor]:
        node = self.inner(tensor)
        assert node is not None
        if node.op == "If":
            moved = self.sources(node, tensor)
        else:
            moved = [node.inputs[index] for index in moved_inputs(node)]
        return [t for t in moved if t.name and self._is_forwarded(t)]

    def _moved_ids(self, tensor: Tensor) -> Array:
        node = self.inner(tensor)
        assert node is not None
        results = self._move(node, tensor)
        outputs = node.outputs if len(results) > 1 else [tensor]
        self._ids.update(zip((t.name for t in outputs), results, strict=False))
        return self._ids[tensor.name]

    def _is_forwarded(self, tensor: Tensor) -> bool:
        if (node := self.inner(tensor)) is None:
            return False
        sorts = node.op == "TopK" and tensor is node.outputs[0] and not self.is_concrete(tensor)
        return sorts or node.op == "If" or self.moves(node)

    def _move(self, node: Node, tensor: Tensor) -> list[Array]:
        if node.op == "If":
            return [self.ids(self.sources(node, tensor)[0])]
        if node.op == "TopK":
            indices = self.selection(node).indices
            return [
                np.take_along_axis(self.ids(node.inputs[0]), indices, node.attrs.get("axis", -1))
            ]
        if node.op in REDUCTIONS or node.op in ("Min", "Max", "Cast"):
            return [self.ids(node.inputs[0]).reshape(self.shape(tensor))]
        moved = moved_inputs(node)
        inputs = [
            None if not t.name else self.ids(t) if index in moved else self.value(t)
            for index, t in enumerate(node.inputs)
        ]
        return evaluate(node, inputs, self.ctx.model.opset)

    def is_moved(self, tensor: Tensor) -> bool:
        """Whether it was traced, and only holds elements of other tensors."""
        return tensor.name in self._ids

    def was_visited(self, tensor: Tensor) -> bool:
        return self._named.get(tensor.name) in self.visited

    # Single elements

    def block(self, tensor: Tensor) -> Block:
        if tensor.name not in self._named:
            node, shape = self.inner(tensor), self.shape(tensor)
            fact = self.facts[tensor]
            constant = fact.source == Source.CONSTANT or g.is_standard(node, "ConstantOfShape")
            block = Block(tensor, shape, self._starts[-1], None if constant else node, constant)
            if block.start + block.size > INT32_MAX:
                raise Declined("the subgraph's tensors are too large to follow")
            self._starts.append(int(block.start + block.size))
            self._blocks.append(block)
            self._named[tensor.name] = block
        return self._named[tensor.name]

    def blocks(self, ids: Array) -> Iterator[tuple[Block, Array | slice]]:
        """The blocks that a vector of ids falls into, each with the positions of its share."""
        if not ids.size:
            return
        # Most vectors hold a few rows, where calling NumPy costs more than the work.
        few = ids.ravel().tolist() if ids.size <= 4 * TRACED_ROWS else None
        least, most = (min(few), max(few)) if few else (ids.min(), ids.max())
        low, high = self._owner(least), self._owner(most)
        if low == high:
            yield self._blocks[low], slice(None)
            return
        # Few blocks share a vector, so a pass for each costs less than a search for each id.
        while low < high:
            start, end = self._starts[low : low + 2]
            yield self._blocks[low], np.flatnonzero((ids >= start) & (ids < end))
            low = self._owner(ids.min(where=ids >= end, initial=INT32_MAX))
        yield self._blocks[high], np.flatnonzero(ids >= self._starts[high])

    def _owner(self, element: int) -> int:
        return bisect.bisect_right(self._starts, int(element)) - 1

    def only_block(self, ids: Array) -> Block | None:
        block, share = next(self.blocks(ids))
        return block if isinstance(share, slice) else None

    def is_constant(self, ids: Array) -> Array:
        constant = np.zeros(ids.size, bool)
        for block, share in self.blocks(ids.ravel()):
            constant[share] = block.constant
        return constant.reshape(ids.shape)

    def numbers(self, ids: Array) -> Array | None:
        """The values of these elements on this path, if the trace has them."""
        flat, values = ids.ravel(), np.zeros(ids.size)
        for block, share in self.blocks(flat):
            if not self.is_concrete(block.tensor):
                return None
            values[share] = self.value(block.tensor).flat[flat[share] - block.start]
            if block.constant:
                self.numbers_read.setdefault(block, []).append(values[share])
        return values.reshape(ids.shape)

    def op(self, ids: Array) -> str:
        """The op that computes all these elements; empty for leaves and for a mixture."""
        kinds = set()
        for block, _ in self.blocks(ids):
            given = [bool(tensor.name) for tensor in block.node.inputs] if block.node else []
            kinds.add((block.op, *given))
        return str(kinds.pop()[0]) if len(kinds) == 1 else ""

    def operands(self, ids: Array) -> list[Array]:
        """For elements of one arithmetic op, the ids of each operand; none for one left out."""
        found: dict[int, Array] = {}
        for block, share in self.blocks(ids):
            assert block.node is not None
            self.visited.add(block)
            for index, tensor in enumerate(block.node.inputs):
                operand = found.setdefault(index, np.empty(len(ids) * bool(tensor.name), ids.dtype))
                if tensor.name:
                    operand[share] = self._at(tensor, block.shape, ids[share] - block.start)
        return list(found.values())

    def _at(self, tensor: Tensor, shape: tuple[int, ...], offsets: Array) -> Array | int:
        """The elements of `tensor` that broadcasting puts at these offsets of `shape`."""
        own = self.shape(tensor)
        if own != shape:
            tail = shape[len(shape) - len(own) :]
            coordinates = np.unravel_index(offsets % math.prod(tail), tail or (1,))
            offsets = np.asarray(np.ravel_multi_index(coordinates, own or (1,), mode="clip"))
        if not self._is_forwarded(tensor):
            return self.block(tensor).start + offsets
        return np.asarray(self.ids(tensor).flat[offsets])

    def reduced(self, ids: Array) -> Array:
        """For elements of reductions, [elements, n]: the ids that each one reduces."""
        parts = []
        for block, share in self.blocks(ids):
            assert block.node is not None
            self.visited.add(block)
            axes, source = self.reduced_axes(block.node), self.ids(block.node.inputs[0])
            lines = np.moveaxis(source, axes, range(-len(axes), 0)).reshape(block.size, -1)
            parts.append((share, lines[ids[share] - block.start]))
        if len({lines.shape[1] for _, lines in parts}) != 1:
            raise Declined("reductions of different lengths are mixed")
        found = np.empty((len(ids), parts[0][1].shape[1]), ids.dtype)
        for share, lines in parts:
            found[share] = lines
        return found

    def name(self, ids: Array) -> str:
        """What messages call the source of these elements."""
        block, _ = next(self.blocks(ids.ravel()))
        node = g.producer(block.tensor)
        return repr(block.tensor.name) if node is None else describe(node)


def leaf_shape(sample: Facts, tensor: Tensor, rows: int) -> tuple[int, ...]:
    fact = sample[tensor]
    if fact.shape is None or not (fact.data_dependent or fact.static_shape is not None):
        raise RunError(f"the shape of {tensor.name!r} is not known")
    return tuple(
        sum(
            factor * (rows if counts else 1)
            for counts, factor in sample.symbols.expand(dim).items()
        )
        for dim in fact.shape
    )
