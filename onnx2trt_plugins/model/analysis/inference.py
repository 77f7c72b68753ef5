"""Types, shapes and shape-derived values of a graph's tensors, without running it."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnx2trt_plugins.model.analysis import op_shapes, shape_values
from onnx2trt_plugins.model.analysis.onnx_inference import Dims, Typed
from onnx2trt_plugins.model.analysis.symbols import Dim, Source, Symbols, source_of
from onnx2trt_plugins.model.analysis.tensor_info import MAX_TERMS, Deferred, Fact, known
from onnx2trt_plugins.model.cpu_session import RunError
from onnx2trt_plugins.model.evaluate import evaluate
from onnx2trt_plugins.model.graph import (
    Graph,
    Node,
    Tensor,
    all_nodes,
    is_standard,
    producer,
    reads,
    subgraphs,
)
from onnx2trt_plugins.model.io.exporter import constants, numpy_dtype
from onnx2trt_plugins.model.io.importer import SMALL, import_function
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.op_classes import GROWING, OPAQUE, SHAPE_OPS
from onnx2trt_plugins.model.query import descendants, skip_back

__all__ = ["Fact", "Facts", "Source"]

MAX_VALUE = 2**24
"""The most elements of a tensor that is ever evaluated."""

_IMAGE_RANK = 4
_NEAR = 256
"""An input of that rank or more is an image, which is taken not to be empty, if a Conv gives one of
the first so many tensors that follow from it. A cache of keys and values starts empty."""
_INT64 = np.dtype(np.int64)

Revise = Callable[[Node, Sequence[Fact | None], list[Fact]], list[Fact]]
"""Takes a node, its inputs' facts and its outputs' inferred ones, and gives those to go on with."""
Declare = Callable[[Node, list[Fact]], list[Fact] | None]
"""Takes a node of ours and its inputs' facts. If it gives the outputs', the body is not read."""


class Facts:
    """`facts[tensor]` is worked out on first use and kept, so new nodes may be added freely.

    Without `input_shapes` each fact holds for every input. With them it holds for inputs of those
    shapes (None leaves a dimension open), and values that follow from shapes are known.
    `assume`, `revise` and `declare` answer a "what if": all that follows is inferred from them.
    """

    def __init__(
        self,
        model: Model,
        input_shapes: Mapping[str, Sequence[int | None]] | None = None,
        revise: Revise | None = None,
        declare: Declare = lambda node, inputs: None,
    ) -> None:
        self.model = model
        self.input_shapes = input_shapes or {}
        self.symbols = Symbols()
        self._revise, self._declare = revise, declare
        self._facts: dict[str, Fact] = {}
        self._inputs = {tensor.name for tensor in model.graph.inputs}
        self._floor = Source.SHAPE if input_shapes else Source.CONSTANT
        self._call = ""
        self._loops: dict[str, Node] = {}
        """The Loop or Scan that each input of a body belongs to."""

    def __getitem__(self, tensor: Tensor) -> Fact:
        if (cached := self._facts.get(tensor.name)) is not None:
            return cached
        facts, stack = self._facts, [tensor]
        while stack:
            top = stack[-1]
            if top.name in facts:
                stack.pop()
            elif (node := producer(top)) is None:
                facts[top.name] = self._leaf(top)
                stack.pop()
            elif missing := [t for t in reads(node) if t.name not in facts]:
                stack += missing
            else:
                outputs = self._outputs(node)
                if self._revise:
                    outputs = self._revise(node, self._given(node), outputs)
                for output, fact in zip(node.outputs, outputs, strict=False):
                    facts.setdefault(output.name, fact)
                if top.name not in facts:
                    facts[top.name] = Fact(None, None, Source.DATA)
                stack.pop()
        return facts[tensor.name]

    def assume(self, tensor: Tensor, fact: Fact) -> None:
        """Take this as the tensor's fact, for all that has not been worked out yet."""
        self._facts[tensor.name] = fact

    def _leaf(self, tensor: Tensor) -> Fact:
        if isinstance(tensor, gs.Constant):
            if isinstance(tensor._values, np.ndarray):
                return known(tensor._values, Source.CONSTANT)
            dtype = numpy_dtype(tensor.dtype)
            return Fact(
                dtype, tuple(tensor.shape), Source.CONSTANT, Deferred(lambda: _read(tensor))
            )
        if tensor.name in self._inputs:
            return self._input(tensor)
        if tensor.name not in self._loops:
            self._loops.update(_loops_by_input(self.model.graph))
        if tensor.name in self._loops:
            self._enter_loop(self._loops[tensor.name])
        return self._facts.get(tensor.name) or self._unsized(tensor)

    def _input(self, tensor: Tensor) -> Fact:
        dims = _numbers_only(self.input_shapes.get(tensor.name, tensor.shape))
        fact = self._fact(tensor, (None, dims), Source.DATA, Source.SHAPE)
        if fact.shape is not None and len(fact.shape) >= _IMAGE_RANK and _is_convolved(tensor):
            self.symbols.floors.update((dim, 1) for dim in fact.shape if isinstance(dim, str))
        return fact

    def _enter_loop(self, node: Node) -> None:
        """A loop's inputs keep those sizes that they start with and that each pass gives back."""
        body, skipped = node.attrs["body"], int(node.op == "Loop") * 2
        if all(tensor.name in self._facts for tensor in body.inputs):
            return
        outer = {tensor.name: self[tensor] for tensor in reads(node)}
        starts = [outer[tensor.name] for tensor in node.inputs[skipped:]]
        carried = len(starts) - node.attrs.get("num_scan_inputs", 0)
        shapes: list[Dims | None] = [None if f.shape is None else [*f.shape] for f in starts]
        axes = node.attrs.get("scan_input_axes") or [0] * len(starts)
        for shape, axis in zip(shapes[carried:], axes, strict=False):
            if shape:
                del shape[axis]
        results = body.outputs[skipped // 2 :][:carried]
        while True:
            assumed = {tensor.name: self._unsized(tensor) for tensor in body.inputs[:skipped]}
            for tensor, start, dims in zip(body.inputs[skipped:], starts, shapes, strict=False):
                typed = start.dtype, dims
                assumed[tensor.name] = self._fact(tensor, typed, Source.DATA, Source.COUNT)
            trial = copy.copy(self)
            trial._facts, trial._call = outer | assumed, f"{self._call}/{body.inputs[0].name}"
            kept = [_common(dims, trial[t].shape) for dims, t in zip(shapes, results, strict=False)]
            if kept == shapes[: len(kept)]:
                self._facts.update((n, f) for n, f in assumed.items() if n not in self._facts)
                return
            shapes[: len(kept)] = kept

    def _unsized(self, tensor: Tensor, sized_by: Source = Source.COUNT) -> Fact:
        """A value of which only the declared type and rank are known."""
        return self._fact(tensor, (None, _declared_rank(tensor)), Source.DATA, sized_by)

    def _fact(self, tensor: Tensor, typed: Typed, source: Source, sized_by: Source) -> Fact:
        """Give a symbol to each unknown dimension, and to each element of a small vector."""
        dtype, dims = typed
        key = (self._call, tensor.name)
        fact = Fact(numpy_dtype(tensor.dtype) if dtype is None else dtype, None, source)
        if dims is None:
            fact.sized_by = min(sized_by, Source.COUNT)
            return fact
        if None not in dims:
            fact.shape = tuple(dims)  # type: ignore[arg-type]
        else:
            fact.shape = tuple(
                self.symbols.dim((key, axis), sized_by) if dim is None else dim
                for axis, dim in enumerate(dims)
            )
        if fact.dtype is not None and fact.dtype.kind in "ib" and fact.size <= MAX_TERMS:
            elements = [self.symbols.term((key, i), source) for i in range(int(fact.size))]
            fact.terms = np.array(elements, object).reshape(fact.static_shape or ())
        return fact

    def _given(self, node: Node) -> list[Fact | None]:
        return [self._facts[t.name] if t.name else None for t in node.inputs]

    def _outputs(self, node: Node) -> list[Fact]:
        inputs = self._given(node)
        given = [fact for fact in inputs if fact]
        if (node.domain, node.op) in self.model.functions:
            return self._declare(node, given) or self._through_function(node, given)
        if node.domain:
            return self._foreign(node, given)
        if node.attrs and subgraphs(node):
            return self._through_subgraphs(node, given)
        if node.op in SHAPE_OPS:
            return [self._measure(node, given[0])]
        if node.op in OPAQUE or not given:
            return self._inferred(node, inputs, Source.DATA)
        source = max(fact.source for fact in given)
        if all(fact.known is not None for fact in given):
            return self._computed(node, inputs, source)
        return self._with_terms(node, inputs, self._inferred(node, inputs, source))

    def _foreign(self, node: Node, inputs: list[Fact]) -> list[Fact]:
        """Another library's plugin, whose sizes follow from its inputs' if the file gives any."""
        usual = max([Source.SHAPE, *(fact.shape_source for fact in inputs)])
        return [
            self._unsized(tensor, Source.COUNT if tensor.shape is None else usual)
            for tensor in node.outputs
        ]

    def _computed(self, node: Node, inputs: list[Fact | None], source: Source) -> list[Fact]:
        """All inputs are known. Only small results are computed before someone asks for them."""
        if _stays_small(node, inputs) and (values := self._evaluate(node, inputs)):
            return [known(value, source) for value in values]
        facts = self._inferred(node, inputs, source)
        if all(fact.static_shape is not None for fact in facts):
            self._evaluate_later(node, inputs, facts)
            return facts
        if node.op not in GROWING and (values := self._evaluate(node, inputs)):
            return [known(value, source) for value in values]
        return self._with_terms(node, inputs, facts)

    def _inferred(self, node: Node, inputs: list[Fact | None], source: Source) -> list[Fact]:
        typed: list[Typed]
        if "Sequence" in node.op:
            typed = [(None, None)] * len(node.outputs)
        elif any(fact and fact.dtype is None for fact in inputs):
            typed = [(None, _declared_rank(tensor)) for tensor in node.outputs]
        else:
            typed = op_shapes.infer(node, inputs, self.symbols, self.model.opset)
        sized_by = Source.COUNT  # it only matters for what is not known
        if any(dims is None or None in dims for _, dims in typed):
            sized_by = op_shapes.sized_by(node, inputs)
        pairs = zip(node.outputs, typed, strict=True)
        return [self._fact(tensor, kind, source, sized_by) for tensor, kind in pairs]

    def _evaluate(self, node: Node, inputs: list[Fact | None]) -> list[np.ndarray] | None:
        values = [fact.value if fact else None for fact in inputs]
        if any(fact and value is None for fact, value in zip(inputs, values, strict=True)):
            return None
        try:
            results = evaluate(node, values, self.model.opset)
        except RunError:
            return None
        return results if all(isinstance(result, np.ndarray) for result in results) else None

    def _evaluate_later(self, node: Node, inputs: list[Fact | None], facts: list[Fact]) -> None:
        # A copy, since the node may be gone from the graph by the time a value is asked for.
        clone = gs.Node(node.op, attrs=node.attrs)
        list.extend(clone.inputs, node.inputs)
        list.extend(clone.outputs, node.outputs)
        evaluated: list[list[np.ndarray] | None] = []

        def value(index: int) -> np.ndarray | None:
            if not evaluated:
                evaluated.append(self._evaluate(clone, inputs))
            return evaluated[0][index] if evaluated[0] else None

        needs = [fact for fact in inputs if fact]
        for index, fact in enumerate(facts):
            if fact.size <= MAX_VALUE:
                fact.known, fact.terms = Deferred(functools.partial(value, index), needs), None

    def _with_terms(self, node: Node, inputs: list[Fact | None], facts: list[Fact]) -> list[Fact]:
        for fact in facts:
            if fact.terms is None:
                return facts
        try:
            arrays = shape_values.propagate(node, inputs, self.symbols, self.model.opset)
        except RunError:
            arrays = None
        if arrays is None:
            return facts
        return [self._of_terms(f.dtype, array) for f, array in zip(facts, arrays, strict=True)]

    def _of_terms(self, dtype: np.dtype | None, array: np.ndarray) -> Fact:
        source = source_of(array.ravel())
        if source == Source.CONSTANT:
            return known(array.astype(dtype), self._floor)
        return Fact(dtype, array.shape, source, terms=array)

    def _measure(self, node: Node, data: Fact) -> Fact:
        if data.shape is None:
            dims: Dims = [None] if node.op == "Shape" else []
            return self._fact(node.outputs[0], (_INT64, dims), Source.COUNT, Source.SHAPE)
        sizes: Dim | Sequence[Dim] = data.shape[node.attrs.get("start", 0) : node.attrs.get("end")]
        if node.op == "Size":
            sizes = self.symbols.product(data.shape)
        return self._of_terms(_INT64, np.array(sizes, object))

    def _through_function(self, node: Node, inputs: list[Fact]) -> list[Fact]:
        function = self.model.functions[node.domain or "", node.op]
        body = _body(function.SerializeToString(), self.model.opset)
        inner = Facts(Model(body, self.model.opset, functions=self.model.functions))
        inner.symbols, inner._floor = self.symbols, self._floor
        inner._call = f"{self._call}/{node.outputs[0].name}"
        inner._facts = {t.name: fact for t, fact in zip(body.inputs, inputs, strict=False)}
        return [inner[tensor] for tensor in body.outputs]

    def _through_subgraphs(self, node: Node, inputs: list[Fact]) -> list[Fact]:
        if node.op == "If":
            return self._through_if(node, inputs[0])
        if node.op == "Loop":
            return self._through_loop(node)
        if node.op == "Scan":
            return self._through_scan(node)
        return [self._unsized(tensor) for tensor in node.outputs]

    def _through_if(self, node: Node, condition: Fact) -> list[Fact]:
        then, otherwise = node.attrs["then_branch"].outputs, node.attrs["else_branch"].outputs
        if condition.value is not None:
            return [self[tensor] for tensor in (then if condition.value.item() else otherwise)]
        triples = zip(node.outputs, otherwise, then, strict=True)
        facts = [self._either(t, self[a], self[b], condition.source) for t, a, b in triples]
        # Results that are equally long in each branch, as boxes and scores are, stay so.
        first: dict[tuple[Dim, Dim], Dim] = {}
        for fact, a, b in zip(facts, otherwise, then, strict=True):
            if fact.shape is not None:
                pairs = zip(self[a].shape or (), self[b].shape or (), strict=True)
                fact.shape = tuple(map(first.setdefault, pairs, fact.shape))
        return facts

    def _through_loop(self, node: Node) -> list[Fact]:
        self._enter_loop(node)
        starts, passes = node.inputs[2:], self._passes(node)
        ends = list(zip(node.outputs, node.attrs["body"].outputs[1:], strict=False))
        carried = [
            self._either(tensor, self[start], self[result], Source.DATA)
            for start, (tensor, result) in zip(starts, ends, strict=False)
        ]
        return carried + [self._stacked(t, result, passes) for t, result in ends[len(starts) :]]

    def _through_scan(self, node: Node) -> list[Fact]:
        self._enter_loop(node)
        results = [self[tensor] for tensor in node.attrs["body"].outputs]
        starts = node.inputs[: -node.attrs["num_scan_inputs"]]
        facts = [
            self._either(tensor, self[start], result, Source.DATA)
            for tensor, start, result in zip(node.outputs, starts, results, strict=False)
        ]
        for tensor, result in list(zip(node.outputs, results, strict=False))[len(starts) :]:
            dims: Dims | None = None if result.rank is None else [None] * (result.rank + 1)
            facts.append(self._fact(tensor, (result.dtype, dims), Source.DATA, Source.COUNT))
        return facts

    def _stacked(self, tensor: Tensor, result: Tensor, passes: Dim | None) -> Fact:
        """After no pass at all, ONNX Runtime gives 0 for the sizes that the body leaves open."""
        fact = self[result]
        dims: Dims | None = None
        if fact.shape is not None:
            dims = list(fact.shape)
            if passes is None or not self.symbols.at_least(passes, 1):
                dims = _common(_numbers_only(result.shape), fact.shape) or [None] * len(dims)
            dims = [passes, *dims]
        return self._fact(tensor, (fact.dtype, dims), Source.DATA, Source.COUNT)

    def _passes(self, loop: Node) -> Dim | None:
        """How often a Loop runs, if its trip count alone decides that."""
        body, (trips, start) = loop.attrs["body"], loop.inputs[:2]
        going = skip_back(body.outputs[0], ["Identity"])
        conditions = [t for t in (start, going) if t.name and t is not body.inputs[1]]
        if not trips.name or any(self[t].elements() != [1] for t in conditions):
            return None
        (count,) = self[trips].elements() or [-1]
        return count if self.symbols.is_size(count) else None

    def _either(self, tensor: Tensor, a: Fact, b: Fact, choice: Source) -> Fact:
        dims, sized_by = _common(a.shape, b.shape), max(choice, a.shape_source, b.shape_source)
        dtype = b.dtype if a.dtype is None else a.dtype
        return self._fact(tensor, (dtype, dims), max(choice, a.source, b.source), sized_by)


def _is_convolved(tensor: Tensor) -> bool:
    near = itertools.islice(descendants([tensor]), _NEAR)
    return any(is_standard(producer(later), "Conv") for later in near)


def _common(a: Sequence[Dim | None] | None, b: Sequence[Dim | None] | None) -> Dims | None:
    """What two shapes have in common."""
    if a is None or b is None or len(a) != len(b):
        return None
    return [x if x == y else None for x, y in zip(a, b, strict=True)]


def _declared_rank(tensor: Tensor) -> Dims | None:
    """Declared sizes go stale when a file's inputs are made dynamic, so they are never used."""
    return None if tensor.shape is None else [None] * len(tensor.shape)


def _loops_by_input(graph: Graph) -> dict[str, Node]:
    loops = (node for node in all_nodes(graph) if is_standard(node, "Loop", "Scan"))
    return {tensor.name: node for node in loops for tensor in node.attrs["body"].inputs}


def _stays_small(node: Node, inputs: list[Fact | None]) -> bool:
    """A column and a row, both small, broadcast to a whole image."""
    sizes = [fact.size for fact in inputs if fact]
    if node.op in GROWING or max(sizes) > SMALL:
        return False
    return node.op == "Concat" or math.prod(sizes) <= SMALL * MAX_TERMS


def _read(constant: gs.Constant) -> np.ndarray | None:
    """Reading `values` would keep a weight in memory and drop its stored protobuf."""
    stored = constant._values
    if isinstance(stored, np.ndarray):
        return stored
    return stored.load() if math.prod(stored.shape) <= MAX_VALUE else None


def _numbers_only(dims: Sequence[Dim | None] | None) -> Dims | None:
    return None if dims is None else [d if isinstance(d, int) and d >= 0 else None for d in dims]


@functools.lru_cache(64)
def _body(function: bytes, opset: int) -> Graph:
    body = import_function(onnx.FunctionProto.FromString(function), opset)
    for constant in constants(body.nodes):
        constant.values = constant.values  # read once, and not for each call
    return body
