"""Deformable attention in its exporters' spellings, and layers that only look like it."""

from dataclasses import dataclass, replace

import numpy as np

from tests.fuzz.writer import FLOAT, fragment

FAULTS = (
    *("align_corners", "nearest", "border", "levels_swapped", "stack_reversed", "grids_swapped"),
    *("shared_weights", "sum_of_channels", "scaled_level", "second_values"),
)
"""No DeformableAttention node computes a layer with one of these."""
QUIRKS = (
    *("points_first", "heads_first", "weights_by_point", "softmax_by_level", "xy_swapped"),
    *("sides_swapped", "raw_grid", "no_transpose", "table_of_sizes", "tiled_boxes", "fixed_grids"),
)
"""With these it can, but their inputs or sizes are not the usual ones."""
SUMS = ("reduce", "twice", "einsum", "ellipsis", "matmul", "matmul_swapped")


@dataclass(frozen=True)
class Layer:
    points: tuple = (4, 4, 4)
    heads: int = 3
    width: int = 5
    stacked: bool = True
    """Levels have an axis of their own, as in transformers and mmcv; else as in D-FINE."""
    reference: str = "box"
    """`box`, `repeated` (a box for each point), `point`, `frozen` (with traced sizes) or `none`."""
    summed: str = "reduce"
    twist: str = ""

    def write(self, w, maps, queries, values=None):
        """Of maps `[N,heads*width,h,w]` and queries `[N,Q,C]`, where C is 4.

        `values` stands in for `memory_of(w, maps)`.
        """
        n, q = w.size(queries, 0), w.size(queries, 1)
        sides = [(w.size(each, 2), w.size(each, 3)) for each in maps]
        if self.twist == "table_of_sizes":
            sides = list(_through_table(w, sides))
        grids = self._grids(w, self._locations(w, queries, sides), q)
        images, rows, _ = queries.dims
        if self.twist == "fixed_grids" and isinstance(images, int) and isinstance(rows, int):
            grids = [w.weights(images * self.heads, rows, count, 2) for count in self.points]
        settings = {
            "align_corners": {"align_corners": 1},
            "nearest": {"mode": "nearest"},
            "border": {"padding_mode": "border"},
        }
        memory = memory_of(w, maps) if values is None else values
        samples = [
            w.GridSample(cells, grid, **settings.get(self.twist, {}))
            for cells, grid in zip(self._cells(w, memory, sides), grids, strict=True)
        ]
        samples, weights = self._join(w, samples), self._weights(w, queries, n, q)
        if self.twist == "sum_of_channels":
            total = w.ReduceSum(w.Mul(samples, weights), [1], keepdims=0)
            return w.Reshape(total, w.vector(n, q, -1))
        total = w.Reshape(self._sum(w, samples, weights), w.vector(n, self.heads * self.width, q))
        return total if self.twist == "no_transpose" else w.Transpose(total, perm=[0, 2, 1])

    def _sum(self, w, samples, weights):
        """From `[B,D,Q,P]` and `[B,1,Q,P]` to `[B,D,Q]`."""
        if self.summed == "reduce" or self.twist == "shared_weights":
            return w.ReduceSum(w.Mul(samples, weights), [-1], keepdims=0)
        if self.summed == "twice":
            levels = len(self.points) if self.stacked else 1
            product = w.Reshape(w.Mul(samples, weights), [0, 0, 0, levels, -1])
            return w.ReduceSum(w.ReduceSum(product, [3], keepdims=0), [-1], keepdims=0)
        if self.summed == "einsum":
            return w.Einsum(w.Squeeze(weights, [1]), samples, equation="bqp,bdqp->bdq")
        if self.summed == "ellipsis":
            return w.Einsum(samples, w.Squeeze(weights, [1]), equation="...dqp, ...qp -> ...dq")
        orders = [0, 2, 1, 3], [0, 2, 3, 1]
        pair = (samples, weights) if self.summed == "matmul" else (weights, samples)
        total = w.MatMul(*(w.Transpose(x, perm=p) for x, p in zip(pair, orders, strict=True)))
        return w.Transpose(w.Reshape(total, [0, 0, self.width]), perm=[0, 2, 1])

    def _project(self, w, queries, *dims):
        count = int(np.prod(dims))
        projected = w.Add(w.MatMul(queries, w.weights(4, count)), w.weights(count))
        return w.Reshape(projected, [0, 0, *dims])

    def _cells(self, w, memory, sides):
        start, spans = w.tensor(0), []
        for height, width in sides[::-1] if self.twist == "levels_swapped" else sides:
            end = w.Add(start, w.Mul(height, width))
            spans.append((w.vector(start), w.vector(end)))
            start = end
        if self.twist == "levels_swapped":
            spans.reverse()
        for level, (span, side) in enumerate(zip(spans, sides, strict=True)):
            values = w.Neg(memory) if level and self.twist == "second_values" else memory
            values = w.Reshape(values, [0, 0, self.heads, self.width])
            if self.stacked:
                part = w.Reshape(w.Slice(values, *span, [1]), [0, 0, -1])
                part = w.Transpose(part, perm=[0, 2, 1])
            else:
                part = w.Slice(w.Transpose(values, perm=[0, 2, 3, 1]), *span, [-1])
            yield w.Reshape(part, w.vector(-1, self.width, *side))

    def _locations(self, w, queries, sides):
        levels = len(self.points)
        dims = (levels, self.points[0]) if self.stacked else (sum(self.points),)
        offsets = self._project(w, queries, self.heads, *dims, 2)
        if self.twist == "points_first" and self.stacked:
            offsets = self._project(w, queries, self.heads, *dims[::-1], 2)
            offsets = w.Transpose(offsets, perm=[0, 1, 2, 4, 3, 5])
        if self.reference == "none":
            return w.Sigmoid(offsets)
        ones = [1] * (len(dims) + 1)
        if self.reference in ("box", "repeated"):
            boxes = w.Sigmoid(self._project(w, queries, *ones, 4))
            if self.reference == "repeated":  # as RF-DETR
                boxes = w.Tile(boxes, [1, 1, 1, *dims, 1])
            if self.twist == "tiled_boxes" and self.stacked:
                boxes = w.Sigmoid(self._project(w, queries, 1, levels, 4))
                boxes = w.Reshape(w.Tile(boxes, [1, 1, 1, dims[1], 1]), [0, 0, 1, *dims, 4])
            xy, wh = (w.Slice(boxes, [at], [at + 2], [-1]) for at in (0, 2))
            if self.twist == "xy_swapped":
                xy, wh = wh, xy
            scale = self._by_point(np.float32([[1 / count] for count in self.points]))
            return w.Add(xy, w.Mul(w.Mul(w.Mul(offsets, scale), wh), 0.5))
        own = [1, levels, 1] if self.stacked else ones
        centres = w.Sigmoid(self._project(w, queries, *own, 2))
        if self.reference == "frozen" or not self.stacked:
            divisor = self._by_point(np.float32([[9 - at, 7 - at] for at in range(levels)]))
        else:
            pairs = sides if self.twist == "sides_swapped" else [side[::-1] for side in sides]
            divisor = w.vector(*(size for pair in pairs for size in pair))
            divisor = w.cast(w.Reshape(divisor, [levels, 1, 2]), FLOAT)
        return w.Add(w.Div(offsets, divisor), centres)

    def _by_point(self, table):
        return table[:, None] if self.stacked else np.repeat(table, self.points, axis=0)

    def _grids(self, w, locations, q):
        grid = locations if self.twist == "raw_grid" else w.Sub(w.Mul(locations, 2.0), 1.0)
        if self.stacked:
            parts = [w.Gather(grid, level, axis=3) for level in range(len(self.points))]
        else:
            parts = w.Split(grid, list(self.points), axis=3, outputs=len(self.points))
            parts = parts if isinstance(parts, list) else [parts]
        if self.twist == "grids_swapped":
            parts.reverse()
        order = [2, 0, 1, 3, 4] if self.twist == "heads_first" else [0, 2, 1, 3, 4]
        for part in parts:
            points = w.size(part, 3)
            yield w.Reshape(w.Transpose(part, perm=order), w.vector(-1, q, points, 2))

    def _join(self, w, samples):
        if self.twist == "stack_reversed":
            samples = samples[::-1]
        if self.twist == "scaled_level":
            samples[-1] = w.Mul(samples[-1], 0.5)
        if not self.stacked:
            return w.Concat(*samples, axis=-1)
        stack = w.Concat(*(w.Unsqueeze(each, [-2]) for each in samples), axis=-2)
        return w.Reshape(stack, [0, 0, 0, -1])

    def _weights(self, w, queries, n, q):
        total = sum(self.points)
        if self.twist == "shared_weights":
            return w.Softmax(w.weights(total))
        if self.twist == "softmax_by_level" and self.stacked:
            weights = self._project(w, queries, self.heads, len(self.points), self.points[0])
            weights = w.Reshape(w.Softmax(weights, axis=-1), [0, 0, 0, -1])
        elif self.twist == "weights_by_point":
            weights = w.Softmax(self._project(w, queries, total, self.heads), axis=2)
            weights = w.Transpose(weights, perm=[0, 1, 3, 2])
        else:
            weights = w.Softmax(self._project(w, queries, self.heads, total), axis=-1)
        weights = w.Transpose(weights, perm=[0, 2, 1, 3])
        return w.Reshape(weights, w.vector(w.Mul(n, self.heads), 1, q, total))


def memory_of(w, maps):
    rows = [w.Transpose(w.Reshape(each, [0, 0, -1]), perm=[0, 2, 1]) for each in maps]
    return w.Tanh(w.Concat(*rows, axis=1))


def _decoder(w, layer, maps, queries):
    """Layers that each project one memory into their values; gives the sum of their results."""
    memory, channels, results = memory_of(w, maps), layer.heads * layer.width, []
    for _ in range(w.choice(2, 3)):
        bias = w.weights(*w.choice((channels,), (channels,), (1,), (1, channels)))
        values = w.Add(w.MatMul(memory, w.weights(channels, channels)), bias)
        results.append(layer.write(w, maps, queries, w.Neg(values) if w.chance(0.1) else values))
    return w.Sum(*results)


def _through_table(w, sides):
    """As RF-DETR: `table[level, 0] = h`."""
    table = np.zeros((len(sides), 2), np.int64)
    for at in np.ndindex(table.shape):
        table = w.ScatterND(table, [at], w.vector(sides[at[0]][at[1]]))
    for level in range(len(sides)):
        yield tuple(w.Gather(w.Gather(table, level), axis) for axis in (0, 1))


@fragment(0.4)
def deformable_attention(w):
    w.need(w.opset >= 16)
    levels, stacked = w.choice(1, 2, 3), w.chance(0.5)
    points = [w.choice(1, 2, 4) for _ in range(levels)]
    layer = Layer(
        tuple(points[:1] * levels if stacked else points),
        w.choice(1, 2, 3),
        w.choice(1, 2, 4),
        stacked,
        w.choice("box", "repeated", "point", "frozen", "none"),
        w.choice(*SUMS),
    )
    if w.chance(0.5):
        layer = replace(layer, twist=w.choice(*FAULTS, *QUIRKS))
    batch, rows = w.choice("b", 1, 2), w.choice(1, 2, 4, 7)
    channels = layer.heads * layer.width
    sides = [w.choice(("h", "w"), (2, 4), (4, 2), (1, 3), (1, 1)) for _ in range(levels)]
    maps = [w.input(FLOAT, batch, channels, *side) for side in sides]
    queries = w.input(FLOAT, batch, rows, 4)
    result = _decoder(w, layer, maps, queries) if w.chance(0.4) else layer.write(w, maps, queries)
    return w.Reshape(result, [0, -1]).typed(FLOAT, batch, w.fresh())
