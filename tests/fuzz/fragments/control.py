"""If, Loop and Scan, with random bodies and with the guards that people write."""

import numpy as np
from onnx import helper

from tests.fuzz.fragments.masks import above, count_of, counted, hits, row_mask
from tests.fuzz.fragments.sizes import any_size
from tests.fuzz.writer import BOOL, END, FLOAT, INT, Value, fragment, onnx_type


def condition(w):
    kind = w.choice("count", "count", "count", "size", "size", "rest", "data", "flag")
    if kind == "flag":
        return w.input(BOOL)
    if kind == "data":
        return above(w, w.ReduceMax(w.pick(exact=True), keepdims=0).typed(FLOAT))
    if kind == "count":
        count = w.size(counted(w)) if w.chance(0.5) else count_of(w, row_mask(w, w.pick()))
        return w.op(w.choice("Equal", "Greater"), count, w.choice(0, 0, 0, 1))
    if kind == "rest":
        # The part of one input that lies past the length of another.
        start = w.vector(w.size(w.input(FLOAT, "m")))
        size = w.size(w.Slice(w.input(FLOAT, "n"), start, [END], [0]))
    else:
        size = any_size(w)
    return w.op(w.choice("Equal", "Greater", "Greater", "Less"), size, w.choice(0, 1, 2, 4, 6, 12))


def body(w, x, steps):
    """Random fragments that start from `x`; the last result of its type and rank."""
    w.pool.append(x)
    results = [x, *w.grow(steps)]
    return [y for y in results if (y.dtype, y.rank) == (x.dtype, x.rank)][-1]


def total(w, x):
    return w.ReduceSum(w.cast(x, FLOAT), keepdims=0).typed(FLOAT)


@fragment(3)
def if_else(w):
    x = w.pick(ranks=(1, 2, 2, 4))
    return w.branch(
        condition(w), lambda: body(w, x, w.choice(1, 1, 2)), lambda: body(w, x, w.choice(0, 0, 1))
    )


@fragment(0.7)
def if_on_integers(w):
    x = w.pick(INT)
    return w.branch(condition(w), lambda: w.Mul(x, 2).like(x), lambda: x)


@fragment(1.2)
def unless_empty(w):
    """Work that needs a row, skipped where there is none."""
    x, kept = counted(w, ranks=(2,)), counted(w, ranks=(1,))

    def blend():
        op = w.choice("ReduceMean", "ReduceMax", "ReduceSum", "Gather")
        summary = w.Gather(kept, 0) if op == "Gather" else w.op(op, kept, keepdims=0)
        return w.Add(w.Mul(x, w.choice(1.0, 0.5)), summary).like(x)

    return w.branch(w.Equal(w.size(kept), 0), lambda: x, blend)


def mean_of_integers(w, x):
    kept = w.Compress(w.cast(w.Mul(x, 8.0), INT), above(w, x), axis=0)
    count = w.size(kept)
    return w.branch(
        w.Greater(count, 0),
        lambda: w.Div(w.ReduceSum(kept, keepdims=0), count).typed(INT),
        lambda: w.tensor(0),
    )


@fragment(0.5)
def guarded_division(w):
    x = w.pick(ranks=(1,), exact=True)
    return w.Add(x, w.cast(mean_of_integers(w, x), FLOAT)).like(x)


@fragment(0.7)
def guarded_index(w):
    table = w.input(FLOAT, w.choice(3, "m"), 4)
    index = w.input(INT) if w.chance(0.6) else w.size(w.pick())

    def found():
        row = w.Gather(table, index).typed(FLOAT, 4)
        return w.cast(hits(w, above(w, row)), FLOAT).typed(FLOAT, w.fresh(), 1)

    return w.branch(w.Less(index, w.size(table)), found, lambda: w.tensor(w.weights(0, 1)))


@fragment(0.7)
def optional_past(w):
    """The past is a dummy of any shape when it is not used."""
    x, past = w.input(FLOAT, "b", "n", 4), w.input(FLOAT, w.choice("h", "b"), "m", 4)
    return w.branch(
        condition(w), lambda: w.Concat(past, x, axis=1).along(x, 1, w.fresh()), lambda: x
    )


def loop(w, trips, carried, step, scans=0):
    """`step(i, *carried)` gives the next carried values, then the scanned ones."""
    index, going = Value(w.fresh("i"), INT, ()), Value(w.fresh("going"), BOOL, ())
    inner = [Value(w.fresh("carried"), v.dtype, v.dims, rounded=True) for v in carried]
    infos = [
        helper.make_tensor_sequence_value_info(v.name, onnx_type(FLOAT), None)
        if v.dtype is None
        else v.info()
        for v in (index, going, *inner)
    ]
    stop = w.chance(0.15)

    def write():
        return [w.Less(index, 2).typed(BOOL) if stop else going, *step(index, *inner)]

    graph, _ = w.subgraph(write, *infos)
    return w.Loop(trips, np.True_, *carried, body=graph, outputs=len(carried) + scans)


def of_a_row(w, row):
    """A scalar from random work on a vector."""
    if not row.rounded and w.chance(0.25):
        return w.cast(mean_of_integers(w, row), FLOAT).typed(FLOAT)
    return total(w, body(w, row, w.choice(1, 1, 2)))


@fragment(1.5)
def loop_over_rows(w):
    x = w.pick(ranks=(2,))

    def step(i, so_far):
        result = of_a_row(w, w.Gather(x, i).typed(FLOAT, x.dims[1]))
        return [w.Add(so_far, result).typed(FLOAT), w.Neg(result).typed(FLOAT)]

    summed, each = loop(w, w.size(x), [w.tensor(0.0)], step, scans=1)
    return w.Add(each, summed).typed(FLOAT, w.fresh())


@fragment(0.5)
def loop_that_resizes(w):
    x = w.pick(ranks=(1,))

    def step(_, y):
        y = w.Concat(y, x, axis=0) if w.chance(0.5) else w.Slice(y, [1], [END], [0])
        return [y.typed(FLOAT, w.fresh())]

    y = loop(w, w.choice(2, w.input(INT)), [x], step).typed(FLOAT, w.fresh())
    return [w.cast(w.Shape(y), FLOAT).typed(FLOAT, 1), y]


@fragment(0.3)
def loop_over_tiles(w):
    """As TensorFlow's padded NMS: a batch from -1, and a state that is cut and reshaped."""
    x = w.input(FLOAT, w.choice("n", "m"), 2)
    rows = w.size(x)
    start = w.Tile(w.Reshape(x, w.vector(-1, rows, 2)), [1, 3, 1])

    def step(i, state):
        first = w.Mul(i, 3)
        tile = w.Slice(state, w.vector(first), w.vector(w.Add(first, 3)), [1])
        mixed = w.Add(w.Reshape(state, [0, -1, 3, 2]), w.Unsqueeze(tile, [1]))
        return [w.Reshape(mixed, [0, -1, 2]).like(state)]

    start = start.typed(FLOAT, w.fresh(), w.fresh(), 2)
    return w.Reshape(loop(w, rows, [start], step), [-1, 2]).typed(FLOAT, w.fresh(), 2)


@fragment(0.8)
def scan(w):
    """At opset 8, Scan has a batch axis and takes lengths."""
    x = w.pick(ranks=(2,))
    w.need(isinstance(x.dims[1], int))
    state, row = (Value(w.fresh("s"), FLOAT, x.dims[1:], x.rounded) for _ in range(2))

    def write():
        summed = w.Add(state, row).like(row)
        return [summed, w.Add(summed, of_a_row(w, row) if w.chance(0.4) else 1.0).like(row)]

    graph, _ = w.subgraph(write, state.info(), row.info())
    options, start = {"body": graph, "num_scan_inputs": 1, "outputs": 2}, w.weights(x.dims[1])
    if w.opset > 8:
        return w.Scan(start, x, scan_input_directions=[w.choice(0, 1)], **options)[1].like(x)
    # From opset 9 on, ONNX Runtime's Scan fails on an empty sequence, so a raised one does too.
    x = w.Concat(x, w.weights(1, x.dims[1]), axis=0).along(x, 0, w.fresh())
    batch = w.Concat(w.Unsqueeze(x, [0]), w.Unsqueeze(w.Neg(x), [0]), axis=0)
    _, each = w.Scan(None, np.stack([start, start]), batch, **options)
    return each.typed(FLOAT, 2, *x.dims)
