"""A trained speech model from Hugging Face, whose output length only the data decides."""

import numpy as np
import onnxruntime as ort
import pytest
from huggingface_hub import hf_hub_download

from onnx2trt_plugins import ConversionError, convert

SHAPES = {
    "min_shapes": ["input:1x1,input_lengths:1"],
    "opt_shapes": ["input:1x60,input_lengths:1"],
    "max_shapes": ["input:1x200,input_lengths:1"],
}


@pytest.fixture(scope="module")
def voice():
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return hf_hub_download("rhasspy/piper-voices", file)


def test_without_a_bound_the_option_is_named(voice, tmp_path):
    with pytest.raises(ConversionError, match="--max-length"):
        convert(voice, tmp_path / "voice.engine", backend="tensorrt-rtx", **SHAPES)


def test_it_builds_and_gives_the_same_audio(voice, tmp_path):
    saved = tmp_path / "voice.onnx"
    report = convert(
        voice, tmp_path / "voice.engine", save_onnx=saved, max_lengths=["2000"], **SHAPES
    )
    assert report.engine.plugin_layers
    original, rewritten = ort.InferenceSession(voice), ort.InferenceSession(saved)
    for phonemes in (1, 60, 200):
        feeds = {
            "input": np.random.default_rng(phonemes).integers(3, 100, (1, phonemes)),
            "input_lengths": np.array([phonemes]),
            "scales": np.float32([0, 1, 0]),  # noise, length, noise of the durations
        }
        (want,), (got,) = original.run(None, feeds), rewritten.run(None, feeds)
        assert got.shape == want.shape and np.ptp(want) > 0
        np.testing.assert_allclose(got, want, atol=1e-4)
