"""Each layout of detections is a set: its order is free, and every value in it counts."""

import numpy as np
import pytest

from tests.compare.test_sets import detections, failures

COUNT = 12


def parts(count=COUNT):
    found, rng = detections(count), np.random.default_rng(1)
    low, high = found["boxes"][:, :2], found["boxes"][:, 2:]
    logits = rng.normal(-6, 1, (count, 7))
    logits[np.arange(count), found["labels"]] = np.linspace(3, -2, count)
    floats = {
        "boxes": found["boxes"],
        "scores": found["scores"],
        "classes": found["labels"],
        "centred": np.hstack([(low + high) / 2, high - low]),
        "angles": rng.uniform(-1, 2, count),
        "logits": logits,
        "points": np.sort(rng.uniform(0, 9, (count, 4))),
    }
    return {name: x.astype(np.float32) for name, x in floats.items()} | {"labels": found["labels"]}


def n(p):
    return len(p["scores"])


def columns(p, *names):
    return np.column_stack([p[name] for name in names])


LAYOUTS = {
    "paddle": lambda p: {"out": columns(p, "classes", "scores", "boxes"), "n": np.int32([n(p)])},
    "tensorflow": lambda p: {
        "Identity:0": p["boxes"][None],
        "Identity_1:0": p["classes"][None],
        "Identity_2:0": p["scores"][None],
        "Identity_3:0": np.float32([n(p)]),
    },
    "detr": lambda p: {"2821": p["logits"][None], "2822": p["centred"][None] / 600},
    "detr with a background": lambda p: {
        "logits": np.column_stack([p["logits"], np.full(n(p), 2, np.float32)])[None],
        "pred_boxes": p["centred"][None] / 600,
    },
    "rt-detr": lambda p: {
        "output0": np.hstack([p["centred"] / 600, 1 / (1 + np.exp(-p["logits"]))])[None]
    },
    "obb": lambda p: {"output0": columns(p, "centred", "scores", "classes", "angles")[None]},
    "mmrotate": lambda p: {
        "dets": columns(p, "centred", "angles", "scores")[None],
        "labels": p["labels"][None],
    },
    "added nms": lambda p: {
        "num_dets": np.int32([[n(p)]]),
        "det_boxes": p["boxes"][None],
        "det_scores": p["scores"][None],
        "det_classes": p["labels"][None],
        "det_extras": p["points"][None],
    },
    "rotated": lambda p: {
        "det_boxes": columns(p, "centred", "angles")[None],
        "det_scores": p["scores"][None],
    },
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_order_is_free_and_each_value_counts(layout, precision):
    a = LAYOUTS[layout](parts())
    b = LAYOUTS[layout]({name: x[::-1] for name, x in parts().items()})
    assert not failures(a, b, precision=precision)
    for name, values in b.items():
        width = max(values.size // COUNT, 1)
        for column in range(width):
            changed = values.copy()
            changed.reshape(-1, width)[-1, column] += 40 if abs(values).max() > 5 else 1
            assert failures(a, b | {name: changed}, precision=precision), (name, column)


@pytest.mark.parametrize("fault", ["moved", "nudged", "relabelled", "rescored", "turned"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_wrong_box_in_a_hundred_fails_in_fp16(layout, fault):
    p, row = parts(100), 3
    a = LAYOUTS[layout]({name: x.copy() for name, x in p.items()})
    if fault in ("moved", "nudged"):
        p["boxes"][row] += (shift := 100 if fault == "moved" else 14)
        p["centred"][row, :2] += shift if p["centred"][row, :2].max() < 400 else -shift
    elif fault == "relabelled":
        p["labels"][row] = p["classes"][row] = p["labels"][row] + 1
        p["logits"][row] = np.roll(p["logits"][row], 1)
    elif fault == "rescored":
        p["scores"][row] -= 0.2
        p["logits"][row] -= 2
    else:
        p["angles"][row] += 0.5
    b = LAYOUTS[layout](p)
    unchanged = all(np.array_equal(a[name], b[name]) for name in a)  # it has no such column
    assert bool(failures(a, b, precision="fp16")) != unchanged


@pytest.mark.parametrize(("overlap", "explained"), [(0.49, True), (0.4, False), (0.0, False)])
def test_a_lost_box_needs_a_rival_at_the_threshold(overlap, explained):
    a = detections(100)
    a["labels"][:2] = 9
    a["boxes"][:2] = [600, 0, 700, 100], [600, 0, 700, 100 * overlap + 1e-3]
    b = {name: np.delete(x, 1, axis=0) for name, x in a.items()}
    for sides in ((a, b), (b, a)):
        assert (not failures(*sides, precision="fp16", iou_thresholds=(0.5,))) == explained
        assert failures(*sides, precision="fp16", iou_thresholds=())


def test_extras_follow_their_boxes():
    a = LAYOUTS["added nms"](parts())
    assert list(failures(a, a | {"det_extras": a["det_extras"][:, ::-1]})) == ["det_extras"]


def test_paddle_rows_stay_with_their_images():
    a = LAYOUTS["paddle"](parts()) | {"n": np.int32([5, 7])}
    assert not failures(a, a | {"out": a["out"][np.r_[4:-1:-1, 5:12]]})
    assert failures(a, a | {"out": a["out"][::-1]})


def test_a_float_count_follows_its_boxes():
    a = LAYOUTS["tensorflow"](parts())
    b = {name: x.copy() for name, x in a.items()} | {"Identity_3:0": np.float32([COUNT - 1])}
    for name in list(b)[:3]:
        b[name][0, -1] = 0
    assert not failures(a, b, score_thresholds=(0.3,))


def test_only_idle_queries_may_differ():
    rng = np.random.default_rng(0)
    a = {"logits": rng.normal(-6, 1, (1, 100, 9)), "boxes": rng.uniform(0.1, 0.6, (1, 100, 4))}
    a["logits"][0, 0, 3] = 2
    for row, tolerated in ((0, False), (1, True)):
        moved = a["boxes"].copy()
        moved[0, row] += 0.2
        assert (not failures(a, a | {"boxes": moved}, precision="fp16")) == tolerated


def test_from_fp16_on_logits_count_as_scores():
    rng = np.random.default_rng(0)
    a = {"logits": rng.normal(-8, 1, (1, 100, 9)), "boxes": rng.uniform(0.1, 0.6, (1, 100, 4))}
    a["logits"][0, 0, 3] = 0

    def agrees(place, change, precision="fp16"):
        logits = a["logits"].copy()
        logits[place] += change
        return not failures(a, a | {"logits": logits}, precision=precision)

    assert agrees(np.s_[0, 1:], 0.2) and not agrees(np.s_[0, 1:], 0.002, "fp32")
    assert agrees(np.s_[0, 0, 3], 0.1) and not agrees(np.s_[0, 0, 3], 0.3)
    assert not agrees(np.s_[0, 0, 4], 7) and not agrees(np.s_[0, 1, 4], np.inf)


@pytest.mark.parametrize("name", ["boxes", "masks"])
def test_the_allowance_does_not_cover_overflow(name):
    a, b = detections(100), detections(100)
    a["scores"][50] = b["scores"][50] = 0.1
    b[name][50] += 100
    assert not failures(a, b, precision="fp16")
    b[name][50] = np.inf
    assert name in failures(a, b, precision="fp16")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_idle_rows_do_not_pay_for_a_confident_box(precision):
    found = detections(300)
    found["scores"] = np.float32([0.9, 0.8, 0.7, *np.linspace(0.02, 0.01, 297)])
    found["boxes"][0] = 1000, 1000, 1100, 1100
    a = columns(found, "boxes", "scores", "labels")[None].astype(np.float32)

    def agrees(place, change):
        b = a.copy()
        b[0][place] += change
        return not failures({"dets": a}, {"dets": b}, precision=precision, iou_thresholds=(0.5,))

    assert agrees(np.s_[200, :4], 500)
    assert agrees(np.s_[0, :5], np.float32([15, 15, 15, 15, 0.001]))  # NMS kept its neighbour
    assert not agrees(np.s_[0, :4], 500)
    assert not agrees(np.s_[0, 4], -0.89)
    assert not agrees(np.s_[0, 5], 1)
