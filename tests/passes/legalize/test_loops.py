"""Conditions and flags of Loops and Ifs, spelled as TensorRT needs them."""

import itertools

import numpy as np
import pytest

from onnx2trt_plugins.errors import ConversionError
from onnx2trt_plugins.passes.legalize.flag_ranks import ONE_ELEMENT
from onnx2trt_plugins.passes.legalize.loop_batches import SOME_BATCH
from onnx2trt_plugins.passes.legalize.loop_state import (
    CARRIED_COUNTER,
    INFERRED_SIZE,
    RUNNING_LOOP,
    UNCHANGED_STATE,
)
from onnx2trt_plugins.passes.legalize.loop_windows import MOVING_WINDOW
from tests.passes.evidence import property_of
from tests.passes.graphs import normal, parse, profile, rewrite

FLAG = """flag = If(large) <then_branch = t () => (bool a) { a = Identity(yes) },
                            else_branch = e () => (bool[1] b) { b = Identity(no) }>"""


def doubling(condition, again, state="Identity(seen)", start=False):
    text = f"""f (float[2] x) => (float[2] y) {{
        y, ever = Loop(trips, {condition}, x, start) <body = b (int64 i, bool go, float[2] v,
                bool{"[1]" * np.ndim(start)} seen) => (bool again, float[2] next, bool[] now) {{
            bonus = Cast <to = 1> (seen)
            twice = Add(v, v)
            next = Add(twice, bonus)
            top = ReduceMax <keepdims = 0> (next)
            large = Greater(top, limit)
            {FLAG}
            again = {again}
            now = {state}
        }}>
    }}"""
    return parse(text, trips=5, limit=8.0, yes=True, no=[False], start=start)


def agrees_for_any_number_of_passes(done):
    for value in (9, 3, 1, 0):
        done.agrees(x=np.float32([value, -1]))


@pytest.mark.parametrize("again", ["Identity(go)", "Not(large)", "Xor(go, large)"])
@property_of(RUNNING_LOOP)
def test_a_loop_with_no_condition_input(again):
    done = rewrite(doubling("", again))
    loop = done.only("Loop")
    assert loop.inputs[1].name or not loop.attrs["body"].inputs[1].outputs
    agrees_for_any_number_of_passes(done)


@pytest.mark.parametrize("start", [False, [False]])
@pytest.mark.parametrize(
    ("again", "state"), [("Not(flag)", "Identity(seen)"), ("Identity(go)", "Or(seen, flag)")]
)
@property_of(ONE_ELEMENT)
def test_a_flag_of_either_rank(again, state, start):
    agrees_for_any_number_of_passes(rewrite(doubling("yes", again, state, start)))


@pytest.mark.parametrize("no", [[False], [[False]]])
@property_of(ONE_ELEMENT)
def test_a_flag_that_picks_the_state_from_which_it_is_computed(no):
    text = """f (float[1, 2] x) => (float[1, 2] y) {
        y = Loop(trips, yes, x) <body = b (int64 i, bool go, float[1, 2] v)
                => (bool[] again, float[1, 2] next) {
            twice = Add(v, v)
            top = ReduceMax <keepdims = 0> (twice)
            small = Less(top, limit)
            again = If(small) <then_branch = t () => (bool a) { a = Greater(top, one) },
                               else_branch = e () => (bool[] b) { b = Identity(no) }>
            next = Where(again, twice, v)
        }>
    }"""
    done = rewrite(parse(text, trips=5, limit=8.0, one=1.0, yes=True, no=no))
    assert "one rank" in done.reasons("restated")
    for value in (9, 3, 1, 0):
        done.agrees(x=np.float32([[value, -1]]))


@pytest.mark.parametrize("use", ["Cast <to = 7> (flag)", "Shape(flag)"])
def test_a_flag_whose_rank_shows_is_refused(use):
    text = f"f (bool large) => (int64[] y) {{ {FLAG} \n y = {use} }}"
    with pytest.raises(ConversionError, match="rank 0 and 1"):
        rewrite(parse(text, yes=True, no=[False]))


@pytest.mark.parametrize("trips", [0, 1, 3])
@property_of(UNCHANGED_STATE)
def test_state_that_no_pass_changes_is_read_from_outside(trips):
    text = """f (float[2] x, float[2] step, int64 trips) => (float[2] y, float[2] z, float[2] w) {
        y, z, w = Loop(trips, yes, x, step, x) <body = b (int64 i, bool go, float[2] v, float[2] s,
                float[2] old) => (bool again, float[2] next, float[2] same, float[2] v) {
            again = Identity(go)
            same = Identity(s)
            moved = Add(v, s)
            next = Mul(moved, old)
        }>
    }"""
    done = rewrite(parse(text, yes=True))
    assert len(done.only("Loop").outputs) == 2
    done.agrees(x=np.float32([1, 2]), step=np.float32([3, 5]), trips=np.array(trips))


@property_of(CARRIED_COUNTER)
def test_a_loop_with_no_trip_count_carries_the_number_of_its_pass():
    text = """f (int64 limit) => (int64 total, int64[K] squares) {
        total, squares = Loop(, yes, limit) <body = b (int64 i, bool go, int64 sum)
                => (bool again, int64 more, int64 square) {
            again = Less(i, limit)
            more = Add(sum, i)
            square = Mul(i, i)
        }>
    }"""
    done = rewrite(parse(text, yes=True))
    assert not done.only("Loop").attrs["body"].inputs[0].outputs
    for limit in (0, 1, 5):
        done.agrees(limit=np.array(limit))


def windows(rows, first, tiles, trips=""):
    text = f"""f (float[N, {rows}] x) => (float[N, 1] y) {{
        start = Slice(x, zero, unit, unit)
        y, last = Loop({trips}, yes, start, first) <body = b (int64 pass, bool go, float[N, 1] sum,
                int32 i) => (bool again, float[N, 1] more, int32 next) {{
            next = Add(i, one)
            wide = Cast <to = 1> (next)
            again = Less(wide, tiles)
            offset = Mul(i, three)
            starts = Mul(offset, column)
            ends = Add(starts, extent)
            tile = Slice(x, starts, ends)
            total = ReduceSum(tile, unit)
            more = Add(sum, total)
        }}>
    }}"""
    numbers = {"one": 1, "three": 3, "first": first, "column": [0, 1], "extent": [2**31 - 1, 3]}
    numbers = {name: np.int32(value) for name, value in numbers.items()}
    done = rewrite(parse(text, yes=True, zero=[0], unit=[1], two=2, tiles=tiles, **numbers))
    done.agrees(1e-6, x=normal(2, rows))
    return [node.op for node in done.only("Loop").attrs["body"].nodes]


@pytest.mark.parametrize(
    "form", [(12, 0, 4.0), (12, 1, 3.5), (12, 3, 1.0), (3, 0, 0.0), (9, 1, 99.0, "two")]
)
@property_of(MOVING_WINDOW)
def test_a_window_that_stays_inside_is_gathered(form):
    assert "Slice" not in windows(*form)


@pytest.mark.parametrize(
    "form", [(11, 0, 4.0), (12, 0, 4.5), (12, 4, 1.0), (12, -1, 2.0), (8, 1, 99.0, "two")]
)
def test_a_window_that_can_leave_its_axis_stays(form):
    assert "Slice" in windows(*form)


def tiles_of_any_number(entry):
    text = f"""f (float[2, T, 3] tiled) => (float[2, 1] y) {{
        x = Flatten(tiled)
        shape = Shape(tiled)
        count = Gather(shape, one)
        tiles = Cast <to = 1> (count)
        any = Less(none, tiles)
        y = Loop(, {entry}, start) <body = b (int64 i, bool go, float[2, 1] sum)
                => (bool again, float[2, 1] more) {{
            next = Add(i, one)
            wide = Cast <to = 1> (next)
            again = Greater(tiles, wide)
            starts = Mul(i, three)
            ends = Add(starts, three)
            tile = Slice(x, starts, ends, unit)
            total = ReduceSum(tile, unit)
            more = Add(sum, total)
        }}>
    }}"""
    done = rewrite(parse(text, yes=True, none=0.0, one=1, unit=[1], three=[3], start=normal(2, 1)))
    for tiles in (0, 1, 5):
        done.agrees(1e-6, tiled=normal(2, tiles, 3))
    return done


@property_of(MOVING_WINDOW)
def test_a_limit_from_shapes_counts_only_if_the_first_pass_is_within_it():
    assert not tiles_of_any_number("any").ops["Slice"]
    assert tiles_of_any_number("yes").ops["Slice"]


def tile_by_tile():
    """As TensorFlow's padded NMS: pads to whole tiles, and writes each back through a mask."""
    text = """f (float[1, N, 2] x) => (float[1, M, 2] y) {
        shape = Shape(x)
        rows = Gather(shape, one)
        real = Cast <to = 1> (rows)
        share = Div(real, width)
        whole = Ceil(share)
        count = Cast <to = 7> (whole)
        length = Mul(count, three)
        missing = Sub(length, rows)
        pads = Mul(missing, behind)
        padded = Pad(x, pads)
        any = Less(zero, count)
        y = Loop(, any, padded) <body = b (int64 i, bool go, float[1, M, 2] state)
                => (bool again, float[1, M, 2] joined) {
            next = Add(i, one)
            again = Less(next, count)
            offset = Mul(i, three)
            starts = Mul(offset, unit)
            ends = Add(starts, three)
            tile = Slice(state, starts, ends, unit)
            sizes = Shape(state)
            size = Gather(sizes, one)
            tiles = Div(size, three)
            listed = Mul(tiles, unit)
            target = Concat <axis = 0> (unit, listed, rest)
            parted = Reshape(state, target)
            numbers = Range(zero, tiles, one)
            here = Equal(numbers, i)
            flags = Cast <to = 1> (here)
            mask = Reshape(flags, column)
            change = Mul(mask, tile)
            mixed = Add(change, parted)
            joined = Reshape(mixed, flat)
        }>
    }"""
    shapes = {"rest": [3, 2], "column": [1, -1, 1, 1], "flat": [1, -1, 2]}
    numbers = {"zero": 0, "one": 1, "three": 3, "width": 3.0, "unit": [1]}
    return parse(text, behind=[0, 0, 0, 0, 1, 0], **shapes, **numbers)


@property_of(INFERRED_SIZE)
def test_state_of_any_length_that_is_worked_on_tile_by_tile():
    done = rewrite(tile_by_tile())
    assert not done.ops["Slice"] and "constant shape" in done.reasons("restated")
    for rows in (1, 3, 4, 11):
        done.agrees(x=normal(1, rows, 2))


def tiles_of_a_list():
    """As for boxes `[None,4]`: the length of one input gives the other its batch."""
    text = """f (float[N, 2] boxes, float[K] scores) => (float[?, ?, 2] y) {
        rows = Shape <end = 1> (boxes)
        flat = Concat <axis = 0> (open, rows, unit)
        column = Reshape(scores, flat)
        wide = Mul(column, boxes)
        state = Tile(wide, thrice)
        count = Squeeze(rows)
        y = Loop(count, yes, state) <body = b (int64 i, bool go, float[B, M, 2] now)
                => (bool again, float[B, M, 2] joined) {
            again = Identity(go)
            offset = Mul(i, three)
            starts = Mul(offset, unit)
            ends = Add(starts, three)
            tile = Slice(now, starts, ends, unit)
            batch = Shape <end = 1> (now)
            target = Concat <axis = 0> (batch, open, rest)
            parted = Reshape(now, target)
            change = Unsqueeze(tile, unit)
            mixed = Add(change, parted)
            whole = Concat <axis = 0> (batch, open, two)
            joined = Reshape(mixed, whole)
        }>
    }"""
    shapes = {"open": [-1], "unit": [1], "two": [2], "rest": [3, 2], "thrice": [1, 3, 1]}
    return parse(text, three=3, yes=True, **shapes)


@property_of(SOME_BATCH)
def test_state_from_inputs_that_the_profile_keeps_from_being_empty():
    done = rewrite(
        tiles_of_a_list(), profiles=profile(boxes=((1, 2), (6, 2)), scores=((1,), (12,)))
    )
    assert "its size is the same in every pass" in done.reasons("restated")
    for rows, batch in itertools.product((1, 2, 6), (1, 2)):
        done.agrees(1e-5, boxes=normal(rows, 2), scores=normal(rows * batch))


def test_an_input_that_may_be_empty_keeps_its_reshape():
    done = rewrite(tiles_of_a_list(), profiles=profile(boxes=((1, 2), (6, 2)), scores=((0,), (6,))))
    assert "its batch is at least 1" not in done.reasons("restated")


@pytest.mark.parametrize(("shape", "stacked"), [("", "[2]"), ("[1]", "[2, 1]")])
def test_an_unrolled_body_gets_its_counter_at_the_rank_that_it_declares(shape, stacked):
    text = f"""f (float[2, 1, 5, 4] boxes, float[1, 1, 5] scores) => (int64{stacked} y) {{
        y = Loop(two, yes) <body = b (int64{shape} i, bool go) => (bool again, int64[] sum) {{
            again = Identity(go)
            own = Gather(boxes, i)
            flat = Reshape(own, layout)
            kept = NonMaxSuppression(flat, scores, two, half)
            total = ReduceSum <keepdims = 0> (kept)
            sum = Add(total, i)
        }}>
    }}"""
    done = rewrite(parse(text, two=2, yes=True, half=0.5, layout=[1, 5, 4]))
    assert not done.ops["Loop"]
    done.agrees(boxes=normal(2, 1, 5, 4), scores=normal(1, 1, 5))
