"""Proposal stages in the conventions of five frameworks, with one thing changed on request.

The heads are the graph's inputs, so that a test decides every score and delta.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Names
from onnx2trt_plugins.model.model import Model
from onnx2trt_plugins.model.profiles import ShapeRange

SIZES = ((48, 64), (64, 96), (96, 80))
ODD_SIZE = (80, 64)
BASE = np.array([[-8, -16, 8, 16], [-12, -12, 12, 12], [-16, -8, 16, 8]], np.float32)
A = len(BASE)
END = 2**63 - 1


@dataclass(frozen=True)
class Style:
    levels: int = 1
    images: int = 1
    dynamic: bool = True
    sigmoid: str = ""
    """`before` or `after` the top-k."""
    weights: tuple = (1.0, 1.0, 1.0, 1.0)
    plus_one: float = 0.0
    far_shift: float = 0.0
    clamp: tuple = (None, 1.5)
    clip: str = "image"
    info: bool = False
    size_test: str = "GreaterOrEqual"
    min_size: float = 16.0
    center_inside: bool = False
    score_test: str = ""
    threshold: float = 0.375
    filter_first: bool = False
    decode_first: bool = True
    pre_n: int = 60
    post_n: int = 50
    iou: float = 0.625
    guard: bool = False
    padded: bool = False
    last: str = "nms"
    """The last step: `decode`, `top` or `nms`."""
    chain: int = 0
    """The number of pairs of moves that the heads go through."""
    layers: bool = False
    """The heads go through Convs or Gemms that keep their values."""
    change: str = ""
    amount: float = 0.5
    pick: int = 0
    """Which coordinate, axis or level the change acts on."""


_CAFFE = Style(plus_one=1.0, info=True, min_size=13.0)
STYLES = {
    "torchvision": Style(2, sigmoid="after", score_test="GreaterOrEqual", guard=True),
    "detectron2": Style(2, weights=(2.0, 2.0, 4.0, 4.0), size_test="Greater", guard=True),
    "mmdeploy": Style(
        2, 2, sigmoid="before", clamp=(-1.5, 1.5), clip="unit", size_test="", decode_first=False,
        score_test="Greater", padded=True,
    ),
    "py-faster-rcnn": replace(_CAFFE, clamp=(None, None), filter_first=True),
    "caffe2": replace(_CAFFE, far_shift=1.0, center_inside=True, decode_first=False),
}  # fmt: skip


def stride(level):
    return 8 << level


def shapes(style, size):
    height, width = size if style.dynamic else SIZES[1]
    found = {"image": (style.images, 3, height, width)}
    for level in range(style.levels):
        cells = (height // stride(level), width // stride(level))
        found[f"scores{level}"] = (style.images, A, *cells)
        found[f"deltas{level}"] = (style.images, 4 * A, *cells)
    return found | ({"info": (1, 3)} if style.info else {})


def profiles(style):
    low, middle, high = (shapes(style, size) for size in ((48, 64), (64, 80), (96, 96)))
    return [{name: ShapeRange(low[name], middle[name], high[name]) for name in low}]


def feeds(style, seed, size=None):
    """Few distinct values, so that scores tie and scores and sizes sit right at their limits."""
    rng, found = np.random.default_rng(seed), {}
    threshold = np.float32(style.threshold)
    if style.sigmoid:
        threshold = np.log(threshold / (1 - threshold))
    for name, shape in shapes(style, size or SIZES[seed % len(SIZES)]).items():
        if name.startswith("scores"):
            gaps = [0, 1e-7, -1e-7, 5e-5, -5e-5, 0.1, 0.25, 0.3, -0.1, -0.2]
            noise = rng.normal(0, 0.2, shape) * (rng.random(shape) < 0.3)
            found[name] = threshold + rng.choice(gaps, shape) + noise - seed % 2 * 0.25
        else:
            values = [0, 0, 0, 0, 0.25, -0.5, 1, -2, 2, 1.5, 7]
            found[name] = rng.choice(values, shape) * (rng.random(shape) < 0.6)
    if style.info:
        found["info"] = np.array([[found["image"].shape[2] - 3, found["image"].shape[3] - 5, 1]])
    return {name: value.astype(np.float32) for name, value in found.items()}


def build(style):
    return Writer(style).model()


class Writer:
    def __init__(self, style):
        self.s = style
        self.inputs = {}
        for name, shape in shapes(style, SIZES[1]).items():
            level = name[-1] if name[-1].isdigit() else ""
            free = style.dynamic and len(shape) == 4
            dims = [*shape[:2], f"h{level}", f"w{level}"] if free else list(shape)
            self.inputs[name] = gs.Variable(name, np.float32, dims)
        self.graph = gs.Graph(inputs=list(self.inputs.values()), opset=18)
        self.b = Builder(Model(self.graph, 18, Names(self.inputs)))
        self.extra = []

    def model(self):
        b = self.b
        if self.s.layers:
            self.add_layers()
        for tensor in self.stage() + self.extra:
            output, fact = b.Identity(tensor), b.facts[tensor]
            output.dtype, output.shape = fact.dtype, [None] * fact.rank
            self.graph.outputs.append(output)
        self.graph.nodes = b.nodes
        return b.model.to_proto()

    def add_layers(self):
        b = self.b
        heads = {name: x for name, x in self.inputs.items() if name[-1].isdigit()}
        for name, x in heads.items():
            if len(x.shape) == 4:
                self.inputs[name] = b.Conv(x, np.eye(x.shape[1], dtype=np.float32)[..., None, None])
        if all(len(x.shape) == 2 for x in heads.values()):
            features, columns = b.Concat(*heads.values(), axis=1), heads["scores0"].shape[1]
            eye = np.eye(columns + heads["deltas0"].shape[1], dtype=np.float32)
            for name, weights in zip(heads, np.split(eye, [columns]), strict=True):
                self.inputs[name] = b.Gemm(features, weights, transB=1)

    def changed(self, name, index=None, of=4):
        return self.s.change == name and index in (None, self.s.pick % of)

    def leak(self, name, tensor):
        if self.changed(f"{name} used elsewhere"):
            self.extra.append(self.b.Abs(self.b.Cast(tensor, to=np.float32)))

    def at_odd_size(self, name, usual, odd):
        """`odd` only for images of height ODD_SIZE[0], at which nothing is traced or checked."""
        b = self.b
        if not self.changed(f"{name} at one size"):
            return usual
        height = b.Shape(self.inputs["image"], start=2, end=3)
        return b.Where(b.Equal(height, ODD_SIZE[0]), odd, usual)

    def column(self, tensor, index):
        return self.b.Gather(tensor, index, axis=-1)

    def take(self, tensor, index):
        """Rows of `[N, R, ...]` by `[N, K]` indices."""
        return self.b.GatherND(tensor, self.b.Unsqueeze(index, [2]), batch_dims=1)

    def anchors(self, level, deltas):
        b, step = self.b, float(stride(level))
        cells = [b.Gather(b.Shape(deltas), axis) for axis in (2, 3)]
        y, x = (b.Mul(b.Cast(b.Range(0, n, 1), to=np.float32), step) for n in cells)
        if self.changed("swapped sides"):
            x, y = y, x
        if self.changed("uneven grid"):
            x = b.Min(x, step * 4)
        x = b.Mul(b.Reshape(x, [1, -1, 1, 1]), [1.0, 0.0, 1.0, 0.0])
        y = b.Mul(b.Reshape(y, [-1, 1, 1, 1]), [0.0, 1.0, 0.0, 1.0])
        base = BASE * (level + 1) - np.float32([0, 0, 1, 1]) * np.float32(self.s.plus_one)
        anchors = b.Reshape(b.Add(b.Add(x, y), base), [-1, 4])
        if self.changed("one anchor moved"):
            anchors = b.ScatterND(anchors, [[7 + self.s.pick, 2]], [70.0])
        return b.Expand(anchors, [self.s.images, 1, 1])

    def limits(self):
        b = self.b
        if self.s.info:
            return [b.Gather(b.Gather(self.inputs["info"], 0), i) for i in (1, 0, 2)]
        size = b.Cast(b.Shape(self.inputs["image"]), to=np.float32)
        return [b.Gather(size, 3), b.Gather(size, 2), None]

    def decode(self, anchors, deltas):
        b, s, corners = self.b, self.s, [None] * 4
        order = [0, 1, 2, 3]
        if self.changed("swapped channels"):
            first, second = s.pick % 4, (s.pick + 1 + s.pick // 4 % 3) % 4
            order[first], order[second] = order[second], order[first]
        if self.changed("repeated channel"):
            order[s.pick % 4] = (s.pick + 1) % 4
        for axis in (0, 1):
            near, far = (self.column(anchors, axis + i) for i in (0, 2))
            size = b.Add(b.Sub(far, near), s.plus_one)
            shift, scale = (
                b.Div(self.column(deltas, order[i]), s.weights[i]) for i in (axis, axis + 2)
            )
            low, high = s.clamp
            if self.changed("one clamp", axis, 2):
                high = s.amount
            if self.changed("one lower clamp", axis, 2):
                low = -s.amount
            if self.changed("clamped shift", axis, 2):
                shift = b.Min(shift, s.amount / 4)
            center = b.Add(b.Mul(shift, size), b.Add(near, b.Mul(size, 0.5)))
            half = b.Mul(b.Mul(b.Exp(b.Clip(scale, low, high)), size), 0.5)
            self.leak("size", half)
            corners[axis] = b.Sub(center, half)
            corners[axis + 2] = b.Sub(b.Add(center, half), s.far_shift)
        boxes = b.Concat(
            *(b.Unsqueeze(self.clip(x, i), [2]) for i, x in enumerate(corners)), axis=2
        )
        self.leak("boxes", boxes)
        return boxes

    def clip(self, x, index):
        b, s = self.b, self.s
        limit = b.Sub(self.limits()[index % 2], s.plus_one)
        if self.changed("offset", index):
            x = b.Add(x, s.amount)
        if self.changed("one limit", index):
            limit = b.Sub(limit, s.amount)
        if s.clip == "unit":
            x = b.Mul(b.Clip(b.Div(x, limit), 0.0, 1.0), limit)
        elif s.clip == "limit first":
            x = b.Max(b.Min(x, limit), 0.0)
        elif s.clip:
            x = b.Min(x if self.changed("one side open", index) else b.Max(x, 0.0), limit)
        if self.changed("second clamp", index):
            x = b.Min(x, 30 + s.amount)
        return b.Add(x, s.amount) if self.changed("offset after clip", index) else x

    def compare(self, test, value, threshold):
        result = self.b.one(test.removeprefix("Not "), value, threshold)
        return self.b.Not(result) if test.startswith("Not ") else result

    def passes(self, boxes, scores):
        b, s, tests = self.b, self.s, []
        for axis in (0, 1) if s.size_test else ():
            near, limits = self.column(boxes, axis), self.limits()
            size = b.Add(b.Sub(self.column(boxes, axis + 2), near), s.plus_one)
            least = s.min_size + 1e-4 * self.changed("one size limit", axis, 2) * toward_change(s)
            test = flipped(s.size_test) if self.changed("one size test", axis, 2) else s.size_test
            tests.append(self.compare(test, size, b.Mul(limits[2], least) if s.info else least))
            if s.center_inside:
                tests.append(b.Less(b.Add(near, b.Div(size, 2.0)), limits[axis]))
        if s.score_test and not s.padded:
            tests.append(self.compare(s.score_test, scores, s.threshold))
        if self.changed("upper score limit"):
            tests.append(b.Less(scores, s.threshold + 0.02))
        mask = tests[0]
        for test in tests[1:]:
            mask = b.Or(mask, test) if self.changed("or") else b.And(mask, test)
        return mask

    def filtered(self, boxes, scores, *others):
        b = self.b
        mask = self.passes(boxes, scores)
        self.leak("mask", mask)
        index = b.Squeeze(b.NonZero(b.Gather(mask, 0)), [0])
        if self.changed("first that pass"):
            index = b.Slice(index, [0], [20])
        return [b.Gather(x, index, axis=1) for x in (boxes, scores, *others)]

    def best(self, level, scores, count=0):
        b, s = self.b, self.s
        count = count or (s.pre_n // 4 if self.changed("one count", level, s.levels) else s.pre_n)
        k = b.Min(self.at_odd_size("count", b.Shape(scores, start=1), [3]), [count])
        index = b.many("TopK", 2, scores, k, largest=int(not self.changed("worst first")))[1]
        if self.changed("index at one size"):
            index = b.Sub(index, self.at_odd_size("index", [0], [1]))
        return b.Min(index, 150) if self.changed("clamped index") else index

    def level(self, level):
        b, s = self.b, self.s
        scores, deltas = (self.inputs[f"{name}{level}"] for name in ("scores", "deltas"))
        anchors = self.anchors(level, deltas)
        order = [0, 3, 2, 1] if self.changed("transposed scores") else [0, 2, 3, 1]
        scores = b.Reshape(b.Transpose(scores, perm=order), [s.images, -1])
        deltas = b.Reshape(b.Transpose(deltas, perm=[0, 2, 3, 1]), [s.images, -1, 4])
        if self.changed("one row of deltas"):
            deltas = b.ScatterND(deltas, [[0, 20 + s.pick]], [[0.5, 0.5, 0.5, 0.5]])
        if self.changed("one row's weight"):
            rows = np.arange(b.facts[deltas].shape[1])[:, None]
            deltas = b.Mul(deltas, np.where(rows == 20 + s.pick, 0.5, 1).astype(np.float32))
        scores = b.Sigmoid(scores) if s.sigmoid == "before" else scores
        for _ in range(s.chain):
            scores, deltas = (b.Transpose(b.Transpose(x)) for x in (scores, deltas))
        if s.last == "decode":
            return self.decode(anchors, deltas), scores
        if not s.decode_first:
            index = self.best(level, scores)
            boxes = self.decode(self.take(anchors, index), self.take(deltas, index))
            return boxes, self.take(scores, index)
        boxes = self.decode(anchors, deltas)
        if s.filter_first:
            boxes, scores = self.filtered(boxes, scores)
        index = self.best(level, scores)
        return self.take(boxes, index), self.take(scores, index)

    def stage(self):
        b, s = self.b, self.s
        levels = [self.level(level) for level in range(s.levels)]
        boxes, scores = (b.Concat(*parts, axis=1) for parts in zip(*levels, strict=True))
        scores = b.Sigmoid(scores) if s.sigmoid == "after" else scores
        if s.last == "decode" and s.size_test:
            return [boxes, b.Where(self.passes(boxes, scores), scores, -np.inf)]
        if s.last != "nms":
            return [boxes, scores]
        if s.padded:
            return [self.padded(boxes, scores)]
        numbers = [b.Expand(float(i), b.Shape(x)) for i, (_, x) in enumerate(levels)]
        groups = b.Concat(*numbers, axis=1)
        if not s.filter_first:
            boxes, scores, groups = self.filtered(boxes, scores, groups)
        kept = self.guarded(boxes, scores, groups)
        self.leak("indices", kept)
        self.leak("count", b.Shape(kept))
        start = self.at_odd_size("start", [int(self.changed("best dropped"))], [1])
        end = [s.post_n]
        if self.changed("end at one size"):
            end = b.Min(self.at_odd_size("end", b.Shape(kept), [2]), end)
        kept = b.Slice(kept, start, end)
        return [b.Gather(b.Gather(x, 0), kept) for x in (boxes, scores)]

    def guarded(self, boxes, scores, groups):
        b, s = self.b, self.s

        def suppress(b):
            seen = boxes
            if s.levels > 1:
                step = b.Add(b.ReduceMax(boxes, keepdims=0), -60.0 if s.change == "step" else 1.0)
                seen = b.Add(boxes, b.Unsqueeze(b.Mul(groups, step), [2]))
            grown = 4.0 if self.changed("grown for NMS") else s.plus_one
            seen = b.Add(seen, [0.0, 0.0, grown, grown])
            found = b.NonMaxSuppression(seen, b.Unsqueeze(scores, [1]), [END], [s.iou])
            return [b.Gather(found, 2, axis=1)]

        if not s.guard:
            return suppress(b)[0]
        size = self.at_odd_size("guard", b.Size(boxes), 0)
        size = b.Reshape(size, np.zeros(0, np.int64)) if b.rank(size) else size
        empty = b.Less(size, 300) if self.changed("guard") else b.Equal(size, 0)
        nothing = b.subgraph(lambda _: [np.zeros(0, np.int64)])
        return b.If(empty, then_branch=nothing, else_branch=b.subgraph(suppress))

    def padded(self, boxes, scores):
        """One NMS for the batch; each image's boxes are then sorted ahead of rows of zeros."""
        b, s = self.b, self.s
        found = b.NonMaxSuppression(
            boxes, b.Unsqueeze(scores, [1]), [s.post_n], [s.iou], [s.threshold]
        )
        self.leak("indices", found)
        table = b.Concat(boxes, b.Unsqueeze(scores, [2]), axis=2)
        rows = b.GatherND(table, b.Gather(found, [0, 2], axis=1))
        own = b.Equal(b.Gather(found, [0], axis=1), np.arange(s.images).reshape(-1, 1, 1))
        rows = b.Concat(b.Where(own, rows, 0.0), np.zeros((s.images, 1, 5), np.float32), axis=1)
        k = b.Min(b.Shape(rows, start=1, end=2), [s.post_n])
        return self.take(rows, b.many("TopK", 2, self.column(rows, 4), k)[1])


def toward_change(style):
    """The way to move the size limit so that a size right at it gets the other answer."""
    return -1 if style.size_test == "Greater" else 1


def flipped(test):
    return {"Greater": "GreaterOrEqual", "GreaterOrEqual": "Greater"}[test]
