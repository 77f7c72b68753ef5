"""Programs for `--fp16`: layers, with other fragments and with fp16's traps between them."""

from dataclasses import replace

import numpy as np

from tests.fuzz.feeds import draw_ranges
from tests.fuzz.generate import finish, scenario
from tests.fuzz.writer import FLOAT

WIDTH = 6


def layer(w, x):
    """It keeps the length of a row, so that errors do not grow."""
    rng = np.random.default_rng(w.rng.getrandbits(32))
    rotation = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]
    return w.choice(w.MatMul, w.Gemm)(x, rotation).typed(FLOAT, "n", WIDTH)


def activation(w, x):
    return w.choice(w.Relu, w.Tanh, w.Softmax, lambda x: w.Mul(x, w.Sigmoid(x)))(x)


def residual(w, x):
    return w.Add(x, layer(w, w.Relu(x)))


def guarded_division(w, x):
    """Of values whose squares vanish in fp16."""
    x = w.Mul(x, 1e-3)
    squares = w.ReduceSum(w.Mul(x, x), [-1])
    guarded = w.choice(w.Add, w.Max, w.Clip)(squares, w.choice(1e-7, 1e-8))
    if w.chance(0.5):
        return w.Div(w.Mul(x, x), guarded)
    return w.Mul(x, w.Reciprocal(w.Sqrt(guarded)))


def huge_fill(w, x):
    masked = w.Greater(w.input(FLOAT, "n", WIDTH), 0.5)
    fill = w.choice(-6e4, -1e5, -1e9)
    filled = (
        w.Where(masked, fill, x) if w.chance(0.5) else w.Add(x, w.Mul(w.cast(masked, FLOAT), fill))
    )
    return w.Tanh(w.Div(w.Add(filled, filled), 3.0))


def rotary(w, x):
    positions = w.Mul(w.input(FLOAT, "n", WIDTH), 4001.0)
    return w.Mul(x, w.choice(w.Sin, w.Cos)(layer(w, positions)))


def branch(w, x):
    few = w.Less(w.size(x), w.choice(2, 5))
    return w.branch(few, lambda: layer(w, x), lambda: w.Neg(x).like(x))


@scenario(0.03)
def half_precision(w):
    x = layer(w, w.input(FLOAT, "n", WIDTH))
    for _ in range(w.choice(1, 2, 3)):
        step = w.choice(activation, residual, guarded_division, huge_fill, rotary, branch)
        x = layer(w, step(w, x))
    w.pool.append(x)
    outputs = [x]
    if w.chance(0.5):
        # Other passes work around the fp16 nodes. Their results may magnify an error at will.
        others = w.grow(w.choice(1, 2))
        outputs += [w.Shape(v).typed(np.int64, v.rank) if v.rounded else v for v in others]
    program = finish(w, outputs, draw_ranges(w.rng, static=w.chance(0.25)))
    return replace(program, options=program.options | {"fp16": True})
