"""If nodes: folded, inlined or emptied of size tensors, which TensorRT refuses inside them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx2trt_plugins.errors import Declined
from onnx2trt_plugins.model import graph as g
from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.fact import Dim, Source
from onnx2trt_plugins.model.facts import Facts
from onnx2trt_plugins.model.graph import Node, Tensor
from onnx2trt_plugins.model.profiles import fixed_dims
from onnx2trt_plugins.model.shapes import COUNTING, SHAPE_INPUTS
from onnx2trt_plugins.rewrite.context import Context
from onnx2trt_plugins.rewrite.normalize import inline_branch, normalize
from onnx2trt_plugins.rewrite.proof import Case, exact, prove, random_values
from onnx2trt_plugins.rewrite.rows.plugins import has_size_tensor

_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def fold(ctx: Context) -> None:
    """Take the branch that every shape within the profiles takes."""
    profiles = ctx.options.profiles
    for node in ctx.nodes("If") if profiles else ():
        if ctx.facts[node.inputs[0]].source != Source.SHAPE:
            continue
        value = Facts(ctx.model, fixed_dims(profiles))[node.inputs[0]].value
        taken = _same_throughout(ctx, node.inputs[0]) if value is None else bool(value.item())
        if taken is not None:
            ctx.note("restated", "If", node, "every shape within the profile takes one branch")
            inline_branch(ctx, node, taken)
            ctx.forget()
            normalize(ctx)
            return fold(ctx)


def _comparison(ctx: Context, condition: Tensor) -> tuple[Tensor, np.ndarray] | None:
    """The size and the constant that a condition compares."""
    node = g.producer(condition)
    while g.is_standard(node, "Cast", "Not", "Squeeze", "Reshape"):
        node = g.producer(node.inputs[0])
    if not g.is_standard(node, *_COMPARISONS):
        return None
    for size, other in (node.inputs, node.inputs[::-1]):
        constant = ctx.facts[other].value
        if constant is not None and constant.size == 1 and ctx.facts[size].size == 1:
            return size, constant
    return None


def _is_size(ctx: Context, tensor: Tensor) -> bool:
    """Whether the elements are constants, or sums of products of dimensions."""
    fact = ctx.facts[tensor]
    terms = fact.elements() or [""]
    return fact.source == Source.CONSTANT or all(
        isinstance(term, int) or term in ctx.facts.symbols.sizes for term in terms
    )


def _same_throughout(ctx: Context, condition: Tensor) -> bool | None:
    """A size that only grows with the inputs' lies between its values at min and max."""
    compared = _comparison(ctx, condition)
    if compared is None or not _is_size(ctx, compared[0]):
        return None
    size, constant = compared
    for node in g.upstream([size])[0]:
        shaping = (g.optional_input(node, i) for i in SHAPE_INPUTS.get(node.op, ()))
        if (
            node.domain
            or g.subgraphs(node)
            or not all(t is None or _is_size(ctx, t) for t in shaping)
        ):
            return None
    sizes = [facts[size].value for facts in ctx.samples]
    results = [facts[condition].value for facts in ctx.samples]
    if any(value is None for value in sizes + results):
        return None
    taken = {bool(np.all(result)) for result in results}  # type: ignore[arg-type]
    crosses = np.min(sizes) < constant.item() < np.max(sizes)  # type: ignore[arg-type]
    return taken.pop() if len(taken) == 1 and not crosses else None


def apply(ctx: Context) -> None:
    changed = ctx.edits
    for node in reversed(list(ctx.nodes("If"))):  # inner ones first
        if not _inline_guard(ctx, node):
            _lift(ctx, node)
    if ctx.edits != changed:
        ctx.forget()
        normalize(ctx)
    for node in ctx.nodes("If"):
        _check_ranks(ctx, node)


def _inline_guard(ctx: Context, node: Node) -> bool:
    """Drop an If that only guards against a count of 0, if its general branch needs no guard."""
    compared = _comparison(ctx, node.inputs[0])
    if compared is None or ctx.facts[compared[0]].source != Source.COUNT or compared[1].item():
        return False
    general = max(("then_branch", "else_branch"), key=lambda name: len(node.attrs[name].nodes))
    with ctx.attempt("If", node) as edit:
        _, inputs = g.upstream(g.reads(node), lambda t: ctx.facts[t].source == Source.DATA)
        whole = edit.cut(inputs, node.outputs[:])
        branch = edit.cut(inputs, node.attrs[general].outputs)
        cases = prove(whole, branch, _with_counts(ctx, inputs, (1, 0, 5)), exact)
        if cases < 3:
            raise Declined("the If does not run on a count of 0")
        ctx.note("restated", "If", node, "its general branch gives the same for a count of 0")
        inline_branch(ctx, node, general == "then_branch")
    return not g.is_live(node)


def _with_counts(ctx: Context, tensors: list[Tensor], counts: tuple[int, ...]) -> Iterator[Case]:
    """Random inputs at the smallest sample, with every data-dependent size set to each count."""
    facts, rng = ctx.samples[0], np.random.default_rng(0)

    def size(dim: Dim, count: int) -> int:
        return sum(c * count ** len(atoms) for atoms, c in facts.symbols.expand(dim).items())

    for count in counts:
        case = {}
        for tensor in tensors:
            fact = facts[tensor]
            if fact.dtype is None or fact.shape is None:
                raise Declined(f"the shape of {tensor.name!r} is not known")
            values = random_values(fact.dtype, [size(dim, count) for dim in fact.shape], rng)
            case[tensor.name] = values * (fact.dtype.kind != "i")  # 0 is always a valid index
        yield case


def _lift(ctx: Context, node: Node) -> None:
    """Compute each data-dependent size before the If; the branches only read the results."""
    for branch in g.subgraphs(node):
        sized = [n for n in branch.nodes if has_size_tensor(n) or g.is_standard(n, *COUNTING)]
        if not sized:
            continue
        outputs = [tensor for inner in sized for tensor in inner.outputs]
        lifted = g.upstream_within(branch, outputs)
        moved, b = {id(inner) for inner in lifted}, Builder(ctx.model, ctx.facts)
        branch.outputs = [
            b.Identity(t) if id(g.producer(t)) in moved else t for t in branch.outputs
        ]
        branch.nodes = [inner for inner in branch.nodes if id(inner) not in moved] + b.nodes
        ctx.adopt(lifted, ctx.scope(node))
        ctx.note("restated", "If", node, f"its {sized[0].op} now runs before it")
    ctx.tidy()


def _check_ranks(ctx: Context, node: Node) -> None:
    pairs = zip(node.attrs["then_branch"].outputs, node.attrs["else_branch"].outputs, strict=True)
    for pair in pairs:
        first, second = (ctx.facts[tensor].rank for tensor in pair)
        if None not in (first, second) and first != second:
            ctx.refuse(
                "If",
                node,
                f"its branches give tensors of rank {first} and {second}, and an engine needs one "
                "rank: fix the dimension that its condition tests, by shape options or at export",
            )
