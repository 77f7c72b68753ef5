"""Random DeformableAttention nodes with inputs, and what they should give."""

from dataclasses import replace

import numpy as np

from onnx2trt_plugins.ops import DeformableAttention


def draw(seed, queries=None, *, sizes=None, points=(1, 3, 4, 4, 6, 19), shape=None):
    """Every attribute, size and type drawn at random. A third have a query for each cell.

    `shape` fixes the images, the heads and their width.
    """
    rng = np.random.default_rng(seed)
    if sizes is None:
        levels = int(rng.choice([1, 3, 4, 8]))
        sizes = rng.integers(1, rng.choice([4, 24]), (levels, 2))
    sizes, levels = np.array(sizes), len(sizes)
    reference = str(rng.choice(["none", "point", "box"]))
    scaled = reference != "none" and rng.integers(2)
    op = DeformableAttention(
        points=tuple(rng.choice(points, levels).tolist()),
        level_sizes=tuple(sizes.ravel().tolist()) if rng.integers(2) else (),
        softmax=bool(rng.integers(2)),
        reference=reference,
        offset_scales=tuple(rng.uniform(0.1, 1, levels).tolist()) if scaled else (),
    )
    images, heads, cells = rng.integers(1, 4), rng.choice([1, 3, 8]), sizes.prod(1).sum()
    width = rng.choice([1, 5, 8, 16, 24, 32, 32, 72])
    images, heads, width = shape or (images, heads, width)
    queries = queries or (cells if seed % 3 == 0 else rng.integers(1, 90))
    by_point = images, queries, heads, sum(op.points)
    floats = [
        rng.standard_normal((images, cells, heads, width)),
        rng.uniform(-0.2 if reference == "none" else -1.2, 1.2, (*by_point, 2)),
        rng.standard_normal(by_point) * (3 if op.softmax else 1 / by_point[-1]),
    ]
    if reference != "none":
        by_level = rng.choice([1, images]), queries, rng.choice([1, levels])
        floats.append(rng.random((*by_level, 4 if reference == "box" else 2)))
    inputs = [x.astype(rng.choice([np.float32, np.float16])) for x in floats]
    if not op.level_sizes:
        inputs.append(sizes.astype(rng.choice([np.int32, np.int64])))
    return op, inputs


def among_other_heads(op, inputs, before, after):
    """The same work, on values that also hold other layers' heads. Those are NaN."""
    values = np.pad(inputs[0], [(0, 0), (0, 0), (before, after), (0, 0)], constant_values=np.nan)
    return replace(op, heads=(before, before + inputs[0].shape[2])), [values, *inputs[1:]]


def tolerance(values):
    return 2e-3 if values.dtype == np.float16 else 5e-5


def expected(op, inputs):
    """Point by point and corner by corner, in float64."""
    values, locations, weights = (x.astype(np.float64) for x in inputs[:3])
    sizes = np.reshape(op.level_sizes or inputs[-1], (-1, 2))
    if op.softmax:
        weights = np.exp(weights) / np.exp(weights).sum(3, keepdims=True)
    image, _, head = np.indices(weights.shape[:3])
    total = np.zeros((*weights.shape[:3], values.shape[3]))
    for point, level in enumerate(np.repeat(range(len(sizes)), op.points)):
        (height, width), at = sizes[level], locations[:, :, :, point]
        if op.reference != "none":
            reference = inputs[3][:, :, level % inputs[3].shape[2], None].astype(np.float64)
            unit = reference[..., 2:] if op.reference == "box" else [1 / width, 1 / height]
            at = reference[..., :2] + at * unit * (op.offset_scales or [1] * len(sizes))[level]
        cells = at * [width, height]
        x, y = np.moveaxis(np.where(abs(cells) < 2.0**62, cells, 0) - 0.5, -1, 0)
        for down, across in np.ndindex(2, 2):
            row, column = np.floor(y) + down, np.floor(x) + across
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            cell = np.where(inside, sizes[:level].prod(1).sum() + row * width + column, 0)
            share = inside * (1 - abs(y - row)) * (1 - abs(x - column)) * weights[..., point]
            total += share[..., None] * values[image, cell.astype(int), head]
    return total


def with_wild_locations(seed, **fixed):
    """The op, and inputs with locations that are huge or not finite."""
    op, (values, locations, *rest) = draw(seed, **fixed)
    rng = np.random.default_rng(seed)
    locations = locations.astype(np.float32)
    chosen = rng.random(locations.shape) < 0.2
    wild = rng.choice(np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31]), chosen.shape)
    return op, [values, np.where(chosen, wild, locations), *rest]
