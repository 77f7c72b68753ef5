"""The verdicts on detections and other outputs, without running a model."""

import json

import numpy as np
import pytest
from polygraphy.comparator import Comparator, IterationResult, RunResults

from onnx2trt_plugins import CompareFunc
from onnx2trt_plugins.compare.criteria import Criteria
from onnx2trt_plugins.compare.outputs import compare_outputs
from onnx2trt_plugins.errors import UsageError


def detections(count=8, seed=0):
    rng = np.random.default_rng(seed)
    corner = rng.uniform(0, 500, (count, 2))
    return {
        "boxes": np.hstack([corner, corner + rng.uniform(20, 90, (count, 2))]).astype(np.float32),
        "labels": rng.integers(1, 5, count),
        "scores": np.linspace(0.9, 0.3, count, dtype=np.float32),
        "masks": rng.random((count, 1, 6, 6), np.float32),
    }


def rows(outputs, index):
    return {name: value[index].copy() for name, value in outputs.items()}


def failures(a, b, **criteria):
    return {c.name: c.message for c in compare_outputs(a, b, Criteria(**criteria)) if not c}


def packed(outputs, *columns):
    parts = outputs | {"image": np.zeros(len(outputs["boxes"]))}
    return np.column_stack([parts[name] for name in columns]).astype(np.float32)


def test_order_does_not_matter_unless_asked():
    a = detections()
    b = rows(a, np.arange(8)[::-1])
    assert not failures(a, b)
    assert set(failures(a, b, elementwise=True)) == set(a)


@pytest.mark.parametrize("row", [0, 3, 7])
@pytest.mark.parametrize("shift", [0.5, 10, 900])
def test_one_box_moved(row, shift):
    a, b = detections(), detections()
    b["boxes"][row] += shift
    assert "elsewhere" in failures(a, b)["boxes"]


@pytest.mark.parametrize("row", [0, 7])
def test_one_label_or_score_changed(row):
    a, b, c = detections(), detections(), detections()
    b["labels"][row] = 9
    c["scores"][row] -= 0.01
    assert "labels it 9" in failures(a, b)["boxes"]
    assert "scores it" in failures(a, c)["boxes"]


def test_a_box_that_is_not_a_number():
    a, b = detections(), detections()
    b["boxes"][7], b["scores"][7] = np.nan, np.nan
    (check, *_) = compare_outputs(a, b, Criteria())
    assert not check and "null" in json.dumps(check.to_json(), allow_nan=False)


def test_masks_follow_their_boxes():
    a = detections()
    b = rows(a, np.roll(np.arange(8), 1))
    b["masks"] = a["masks"]
    assert list(failures(a, b)) == ["masks"]


def test_a_missing_box_is_excused_only_at_a_threshold():
    a = detections()
    b = rows(a, slice(7))
    assert not failures(a, b, score_thresholds=(0.29995,))
    assert not failures(b, a, score_thresholds=(0.29995,))
    assert failures(a, b, score_thresholds=(0.25,))
    assert failures(a, b)
    assert failures(a, rows(a, slice(1, 8)), score_thresholds=(0.9,))


def test_a_swap_at_the_count_cut_off_is_excused():
    a, b = detections(), detections()
    b["boxes"][7] = 600, 600, 610, 640
    b["scores"][7] += 1e-5
    (check, *_) = compare_outputs(a, b, Criteria())
    assert check and "2 excused" in check.message
    b["scores"][7] += 0.02
    assert failures(a, b)


def test_a_duplicate_does_not_stand_in_for_a_missing_box():
    a = detections()
    assert failures(a, rows(a, [0, 0, 2, 3, 4, 5, 6, 7]))


def test_pairs_are_exchanged_until_all_fit():
    a = {"boxes": np.float32([[1, 0, 101, 100], [0, 0, 100, 100]])}
    b = {"boxes": np.float32([[0.5, 0, 100.5, 100], [2, 0, 102, 100]])}
    assert not failures(a, b, iou=0.975)
    assert failures(a, b, iou=0.985)


def test_an_allowance_counts_detections():
    a, b = detections(), detections()
    b["boxes"][:2] += 30
    assert not failures(a, b, max_unmatched=0.25)
    assert failures(a, b, max_unmatched=0.2)


@pytest.mark.parametrize(
    "columns",
    [
        ("boxes", "scores"),
        ("image", "boxes"),
        ("boxes", "scores", "labels"),
        ("image", "boxes", "labels", "scores"),
    ],
)
def test_packed_rows(columns):
    a = packed(detections(), *columns)
    assert not failures({"output0": a}, {"output0": a[::-1]})
    for column in range(a.shape[1]):
        b = a[::-1].copy()
        b[2, column] += 1
        assert failures({"output0": a}, {"output0": b}), column


def test_columns_beside_the_box_are_compared():
    a = packed(detections(), "boxes", "scores", "labels", "scores", "scores")
    b = a[::-1].copy()
    assert not failures({"y": a}, {"y": b})
    b[1, 7] += 0.1
    assert failures({"y": a}, {"y": b})


def test_named_columns():
    a = packed(detections(), "scores", "labels", "boxes")
    assert failures({"y": a}, {"y": a[::-1]})
    assert not failures({"y": a}, {"y": a[::-1]}, boxes="y[2]", scores="y[0]", labels="y[1]")
    with pytest.raises(UsageError, match="no four such columns"):
        failures({"y": a}, {"y": a}, boxes="y[3]")


def test_images_of_a_batch_are_kept_apart():
    batch = np.stack([packed(detections(seed=seed), "boxes", "scores") for seed in (0, 1)])
    assert not failures({"dets": batch}, {"dets": batch[:, ::-1]})
    assert failures({"dets": batch}, {"dets": batch[::-1]})


def test_padding_is_no_evidence_and_counts_follow_the_boxes():
    def padded(count):
        dets = np.zeros((1, 10, 5), np.float32)
        dets[0, :count] = packed(detections(), "boxes", "scores")[:count]
        return {"count": np.int32([count]), "dets": dets}

    assert not failures(padded(8), padded(7), score_thresholds=(0.3,))
    assert list(failures(padded(8), padded(8) | {"count": np.int32([7])})) == ["count"]
    assert not any(check.compared for check in compare_outputs(padded(0), padded(0), Criteria()))


def test_four_columns_of_a_plain_model_keep_their_order():
    a = {"y": detections()["boxes"]}
    assert failures(a, {"y": a["y"][::-1]}, selects_boxes=False)


def test_values_and_indices():
    a = {"x": np.float32([1, np.nan, np.inf, 100]), "i": np.int64([2**60, 5])}
    assert not failures(a, {"x": a["x"] * np.float32(1.00005), "i": a["i"]})
    assert list(failures(a, {"x": a["x"], "i": a["i"] + np.int64([1, 0])}, rtol={"": 1})) == ["i"]
    for wrong in ([1, 0, np.inf, 100], [1, np.nan, -np.inf, 100], [np.nan, np.nan, np.inf, 100]):
        assert list(failures(a, a | {"x": np.float32(wrong)})) == ["x"]
    assert "shape" in failures(a, a | {"x": a["x"][None]})["x"]
    assert list(failures(a, {"x": a["x"]})) == ["i"]


def test_tolerances_by_precision_and_output():
    a = {"x": np.float32([1]), "y": np.float32([1])}
    b = {"x": np.float32([1.003]), "y": np.float32([1.003])}
    assert len(failures(a, b)) == 2
    assert not failures(a, b, precision="fp16")
    assert list(failures(a, b, atol={"x": 0.01})) == ["y"]
    with pytest.raises(UsageError, match="no output 'z'"):
        failures(a, b, atol={"z": 1})


def test_as_a_polygraphy_compare_function():
    def agree(a, b):
        results = RunResults()
        results.append(("a", [IterationResult(a)]))
        results.append(("b", [IterationResult(b)]))
        return bool(Comparator.compare_accuracy(results, compare_func=CompareFunc()))

    a = detections()
    assert agree(a, rows(a, np.arange(8)[::-1]))
    assert not agree(a, a | {"labels": a["labels"] + 1})


def test_a_thousand_boxes():
    a = {"boxes": detections(1000)["boxes"]}
    assert not failures(a, rows(a, np.arange(1000)[::-1]))
    assert "2000 unmatched" in failures(a, {"boxes": a["boxes"] + 1})["boxes"]


def test_a_thin_box_matches_by_its_corners():
    a = {"boxes": np.float32([[0, 10, 0.2, 60]])}
    b = {"boxes": np.float32([[0, 10, 0.26, 60]])}
    assert not failures(a, b, precision="fp16")
    assert failures(a, b)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "int8"])
def test_unrelated_small_values_differ_at_every_precision(precision):
    a, b = np.random.default_rng(0).dirichlet(np.full(1000, 4), 2).astype(np.float32)
    criteria = Criteria(precision)
    assert not all(compare_outputs({"p": a}, {"p": b}, criteria))
    assert all(compare_outputs({"p": a}, {"p": a.astype(np.float16)}, criteria))
    assert all(compare_outputs({"p": a}, {"p": b}, Criteria(precision, atol={"p": 0.01})))
