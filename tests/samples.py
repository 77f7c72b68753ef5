"""The committed sample models, their shapes and seeded inputs for them."""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "models"
_SHAPES = json.loads((FOLDER / "shapes.json").read_text())
SAMPLES = [Path(file).stem for file in _SHAPES]


def path(name):
    return FOLDER / f"{name}.onnx"


def shapes(name):
    """The keyword arguments that give a sample's profile to the API."""
    return {f"{bound}_shapes": [text] for bound, text in _SHAPES[f"{name}.onnx"].items()}


def shape_flags(name):
    return [f"--{bound}-shapes={text}" for bound, text in _SHAPES[f"{name}.onnx"].items()]


def feeds(name, bound="opt", seed=0):
    input_name, shape = _SHAPES[f"{name}.onnx"][bound].split(":")
    size = [int(dim) for dim in shape.split("x")]
    return {input_name: np.random.default_rng(seed).random(size, dtype=np.float32)}
