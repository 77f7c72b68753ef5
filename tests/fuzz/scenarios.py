"""Whole programs: detector stages, options that change results, and work that must stay small."""

from dataclasses import replace

import numpy as np

from tests.fuzz.feeds import corners, draw_ranges
from tests.fuzz.fragments.boxes import kept_rows, suppress
from tests.fuzz.fragments.images import resize_to_a_computed_size
from tests.fuzz.fragments.masks import hits, select
from tests.fuzz.generate import finish, scenario
from tests.fuzz.program import Program, copied
from tests.fuzz.writer import BOOL, END, FLOAT, INT, Value
from tests.passes.add_nms import heads
from tests.passes.fuse.detection import detection_graphs, proposal_graphs
from tests.passes.fuse.roi import cases, test_loops, test_poolers
from tests.passes.layout import test_counts, test_row_heads
from tests.passes.layout.graphs import model_of

_LARGE = {"n": (100, 150, 200)}
_SETTINGS = {
    "threshold": (0.25, 0.375, 0.5),
    "iou": (0.3, 0.625),
    "post_n": (7, 30),
    "dynamic": (False, True),
    "guard": (False, True),
    "layers": (False, True),
}


def _stage(w, graphs, style):
    style = replace(style, **{name: w.choice(*values) for name, values in _SETTINGS.items()})
    (profile,) = graphs.profiles(style)
    feeds = [graphs.feeds(style, w.rng.randrange(10**6)) for _ in range(5)]
    corners = {name: [r.min, r.opt, r.max] for name, r in profile.items()}
    options = {"static_outputs": w.chance(0.3)}
    return Program(graphs.build(style), feeds, options, corners if w.chance(0.7) else {})


@scenario(0.002)
def proposals(w):
    style = w.choice(*proposal_graphs.STYLES.values())
    return _stage(w, proposal_graphs, replace(style, last=w.choice("nms", "nms", "top", "decode")))


@scenario(0.002)
def detections(w):
    return _stage(w, detection_graphs, w.choice(*detection_graphs.HEADS.values()))


@scenario(0.001)
def clamped_count(w):
    change = {"least": w.choice(0, 0, 1), "rows": w.choice(None, None, 5)}
    stage = w.choice(*test_counts.STAGES)
    return Program(*test_counts.model_and_feeds(stage, w.choice(1, 2), **change), {})


@scenario(0.001)
def centres_of_proposals(w):
    order, factor = w.choice((0, 1, 2, 3), (0, 1, 2, 3), (1, 0, 3, 2)), w.choice(0.5, 0.5, 0.25)
    write = test_row_heads.from_centres(order, factor, w.choice(0, 0, 2), w.chance(0.5))
    feeds = [test_row_heads.feeds(w.rng.randrange(10**6)) for _ in range(3)]
    return Program(model_of(write, **feeds[0]), feeds, {})


@scenario(0.002)
def raw_detector(w):
    layout, classes, extras = w.choice("yolov8", "yolov5", "yolox"), w.choice(1, 5), w.choice(0, 3)
    shapes = [(1, 3, 32, 32), (2, 3, 64, 96), (3, 3, 96, 128)]
    rng = np.random.default_rng(w.rng.getrandbits(32))
    feeds = [{"images": rng.standard_normal(shape, FLOAT)} for shape in shapes]
    options = {"add_nms": f"{layout}:{classes}", "static_outputs": w.chance(0.3)}
    model = heads.detector(layout, classes, extras)
    return Program(model, feeds, options, {"images": shapes} if w.chance(0.7) else {})


@scenario(0.001)
def pooler(w):
    changes = w.choice(*test_poolers.SPELLINGS.values(), *test_poolers.CHANGES.values())
    rng, feeds = np.random.default_rng(w.rng.getrandbits(32)), []
    for rows in (0, 1, 40):
        feed = {f"map{n}": rng.random((2, 6, 50 >> n, 65 >> n), FLOAT) for n in range(3)}
        boxes = cases.boxes(rng, 40, 200, 260, margin=0)[:rows]
        feeds.append(feed | {"boxes": boxes, "images": rng.integers(0, 2, rows)})
    return Program(test_poolers.pooler(*changes), feeds)


@scenario(0.0005)
def loop_over_boxes(w):
    model = test_loops.loop_of(w.choice(*test_loops.SAMPLES))
    return Program(model, [test_loops.feeds(model, n) for n in (0, 1, w.rng.randint(2, 12))])


@scenario(0.001)
def raw_masks(w):
    """Pixel-wise nodes must get the small masks. Others may be refused."""
    model = copied(test_loops.loop_of("PasteMasks"))
    output = model.graph.output[0]
    bypassed, x = {output.name: model.graph.input[0].name}, Value(output.name)
    steps = (
        lambda x: w.Mul(x, 255.0),
        lambda x: w.Sub(1.0, x),
        lambda x: w.cast(w.Greater(x, 0.5), FLOAT),
        lambda x: w.Where(w.Less(x, 0.25), 0.0, 1.0),
        lambda x: w.Squeeze(w.Unsqueeze(x, [1]), [1]),
        lambda x: w.Mul(x, x),
        lambda x: w.Transpose(x, perm=[0, 1, 3, 2]),
    )
    for _ in range(w.choice(1, 2, 3)):
        x = w.choice(*steps)(x)
    model.graph.node.extend(w.nodes)
    model.graph.initializer.extend(w.constants)
    output.name = x.name
    feeds = [test_loops.feeds(model, n) for n in (0, 1, w.rng.randint(2, 12))]
    return Program(model, feeds, {"raw_masks": True}, bypassed=bypassed)


@scenario(0.004)
def length_from_data(w):
    length = w.ReduceMax(w.input(INT, 3), keepdims=0)
    steps = w.cast(w.Range(0, length, 1), FLOAT)
    y = w.Conv(w.Unsqueeze(steps, [0, 1]), w.weights(1, 1, 3), pads=[1, 1])
    program = finish(w, [y.typed(FLOAT, 1, 1, w.fresh())], draw_ranges(w.rng, static=True))
    return replace(program, options=program.options | {"max_lengths": {"": w.choice(4, 16)}})


@scenario(0.004)
def new_score_threshold(w):
    """The result must be that of the program with the new threshold in its filter."""
    dtype, new = w.choice(np.float16, np.float32), w.choice(0.2, 0.8)
    scores, boxes = w.cast(w.input(FLOAT, "n"), dtype), w.input(FLOAT, "n", 4, kind="boxes")
    old = w.tensor(dtype(0.625))
    take = select(w, w.Greater(scores, old).typed(BOOL, "n"))
    scores, boxes = take(scores.typed(dtype, "n")), take(boxes)
    seen = w.cast(scores, FLOAT)
    boxes = w.Div(boxes, 640.0).like(boxes) if w.chance(0.5) else boxes
    kept = kept_rows(w, suppress(w, boxes, seen, own_threshold=False), scores.dims[0])
    program = finish(w, [kept(boxes)], draw_ranges(w.rng, static=w.chance(0.5)))
    op = w.choice("BoxNms", "BoxDetections")
    settings = {"settings": {f"{op}.score_threshold": str(new)}}
    return replace(program, options=program.options | settings, intended={old.name: new})


@scenario(0.0003)
def long_list(w):
    """It is longer than Python's stack is deep."""
    x, items = w.input(FLOAT, 2), w.SequenceEmpty()
    for _ in range(1100):
        items = w.SequenceInsert(items, x)
    return finish(w, [w.ConcatFromSequence(items, axis=0).typed(FLOAT, 2200)], {})


@scenario(0.003)
def other_shapes_than_before(w):
    result = resize_to_a_computed_size(w)
    program = finish(w, result if isinstance(result, list) else [result], draw_ranges(w.rng, False))
    ranges = draw_ranges(w.rng, static=False)
    used = {info.name for info in program.model.graph.input}
    earlier = {x.name: corners(x, ranges) for x in w.inputs if x.name in used}
    return replace(program, options={}, earlier=earlier)


def _lean(w, result):
    return replace(finish(w, [result], _LARGE), options={}, lean=True)


@scenario(0.002)
def costly_branch(w):
    x = w.input(FLOAT, "n", 4)

    def attention():
        return w.MatMul(w.Softmax(w.MatMul(x, w.Transpose(x))), x).like(x)

    def every_other():
        return w.Slice(x, [0], [END], [0], [2]).along(x, 0, w.fresh())

    return _lean(w, w.branch(w.Less(w.size(x), w.choice(50, 90)), attention, every_other))


@scenario(0.002)
def messages_along_edges(w):
    x, edges = w.input(FLOAT, "n", 16), hits(w, w.input(BOOL, "n", "n", kind="sparse"))
    messages = w.Gather(x, w.Gather(edges, 1, axis=1))
    return _lean(w, w.ScatterND(x, w.Gather(edges, [0], axis=1), messages, reduction="add").like(x))
