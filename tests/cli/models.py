"""Small models in ONNX's text form, saved into the current folder."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper, parser

SHAPES = ("--min-shapes=x:1x4", "--opt-shapes=x:2x4", "--max-shapes=x:8x4")


def parse(graph, opset=18, ir_version=8):
    imports = f'["" : {opset}, "custom" : 1]' if "custom." in graph else f'["" : {opset}]'
    return parser.parse_model(f"<ir_version: {ir_version}, opset_import: {imports}> g {graph}")


def save(model, path="model.onnx", **options):
    onnx.save(parse(model) if isinstance(model, str) else model, path, **options)
    return Path(path)


def nonzero(path="model.onnx", rows="n"):
    """One plugin node; dynamic unless `rows` is a number."""
    return save(f"(float[{rows}, 4] x) => (int64[2, k] y) {{ y = NonZero(x) }}", path)


def static(path="model.onnx"):
    return nonzero(path, rows=2)


def weighted(seed=0, width=64):
    """A learned layer, large enough to count as weights, and then NonZero."""
    model = parse(
        f"(float[2, {width}] x) => (int64[2, k] y, float[2, {width}] z)"
        "{ z = MatMul(x, w)  r = Relu(z)  y = NonZero(r) }"
    )
    weight = np.random.default_rng(seed).standard_normal((width, width), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model


def renamed(model, **names):
    graph = model.graph
    for info in (*graph.input, *graph.output):
        info.name = names.get(info.name, info.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return model


def outputs(path, **feeds):
    return ort.InferenceSession(str(path), providers=["CPUExecutionProvider"]).run(None, feeds)


def listing(folder="."):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))
