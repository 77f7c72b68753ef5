"""Files that each release wrote or read. Never regenerate them: users hold the like.

A model is a rewritten sample, or has an .npz file with inputs and the original's outputs.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx2trt_plugins import compare, convert, rewrite
from onnx2trt_plugins.compare import host
from onnx2trt_plugins.model.cpu_session import Session
from onnx2trt_plugins.ops import OPS
from tests import samples
from tests.cli.run import run

FOLDER = Path(__file__).parent
STORED = sorted(FOLDER.glob("*/*.onnx"))
FIRST_OPS = {
    *("AnchorDecode", "BoxDetections", "BoxNms", "DynamicPad", "HeatmapKeypoints", "LargeTopK"),
    *("OrderedNonZero", "PasteMasks", "PyramidRoiAlign", "RegionProposals", "TopKDecode"),
    "TrimRows",
}
ADDED_OPS = {"0.1.0": FIRST_OPS, "0.2.0": {"DeformableAttention", "ScatterReduce"}}
#: What a run gives as it gave then. Sizes, times, counts of nodes and prose may change.
SAME_VALUES = {
    *("report_version", "command", "model", "status", "backend", "profiles", "precision"),
    *("plugins", "onnx", "path", "inputs", "outputs", "embedded", "action", "op", "passed"),
}


def name_of(path):
    return f"{path.parent.name}-{path.stem}"


def plugin_nodes(path):
    return [node for node in onnx.load(path).graph.node if node.domain]


@pytest.mark.parametrize(("release", "added"), ADDED_OPS.items())
def test_the_files_of_a_release_hold_the_ops_that_it_added(release, added):
    nodes = [node for path in FOLDER.glob(f"{release}/*.onnx") for node in plugin_nodes(path)]
    assert {node.op_type for node in nodes} >= added


def test_every_op_is_stored():
    assert set().union(*ADDED_OPS.values()) == set(OPS)


@pytest.mark.parametrize("stored", STORED, ids=name_of)
def test_the_library_takes_stored_attributes_as_they_are(stored):
    """An engine holds the same fields, and no rewrite adds the newer ones to it."""
    for node in plugin_nodes(stored):
        assert host.Plugin(node).output_count == len(node.output)


@pytest.mark.parametrize("stored", STORED, ids=name_of)
def test_a_stored_file_converts_and_keeps_its_results(stored, tmp_path):
    engine, again = tmp_path / "m.engine", tmp_path / "m.onnx"
    if stored.stem in samples.SAMPLES:
        shapes = samples.shapes(stored.stem)
        report = convert(stored, engine, save_onnx=again, **shapes)
        comparison = compare(samples.path(stored.stem), again, **shapes)
        assert comparison.passed, comparison.summary
    else:
        arrays, graph = np.load(stored.with_suffix(".npz")), onnx.load(stored).graph
        feeds = {info.name: arrays[info.name] for info in graph.input}
        shapes = {name: value.shape for name, value in feeds.items()}
        report = convert(stored, engine, save_onnx=again, opt_shapes=shapes)
        for info, value in zip(graph.output, Session(onnx.load(again)).run(feeds), strict=True):
            assert (value.dtype, value.shape) == (arrays[info.name].dtype, arrays[info.name].shape)
            np.testing.assert_allclose(value, arrays[info.name], rtol=1e-5, atol=1e-4)
    assert report.engine.plugin_layers >= len(report.plugins) > 0
    assert report.plugins.keys() >= {f.name for f in onnx.load(stored).functions} - {"TrimRows"}


def test_a_stored_node_still_takes_a_setting(tmp_path):
    stored, changed = FOLDER / "0.1.0" / "box_nms.onnx", tmp_path / "m.onnx"
    rewrite(stored, changed, settings="BoxNms.max_per_class=3")
    arrays = np.load(stored.with_suffix(".npz"))
    (kept,) = Session(onnx.load(changed)).run(dict(arrays))
    assert np.array_equal(kept, arrays["y"][:3])


def assert_holds(new, old, where):
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where} has lost {key}"
            if key in SAME_VALUES and "verification" not in where:
                assert new[key] == value, f"{where}.{key}"
            assert_holds(new[key], value, f"{where}.{key}")
    elif isinstance(old, list) and old:
        assert_holds(new[0], old[0], where)
    elif old is not None:
        assert isinstance(new, type(old)), where


@pytest.mark.parametrize("config", sorted(FOLDER.glob("*/models.toml")), ids=name_of)
def test_a_stored_config_runs_and_its_report_keeps_every_key(config, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(config.parent, tmp_path / "work"))
    run("convert", "--config", config.name, "--report", "new.json").succeeds()
    new, old = (json.loads(Path(name).read_text()) for name in ("new.json", "report.json"))
    assert_holds(new, old, "report")
