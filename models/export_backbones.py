"""Export two thin backbones that compute their padding from a dynamic image size.

    python models/export_backbones.py models/backbones

Needs torch, torchvision, timm, transformers and onnxscript. The weights are seeded and random;
nothing is downloaded. The shapes are in shapes.json, which is written beside the files.
"""

import argparse
import io
import json
from pathlib import Path

import onnx
import timm
import torch
import transformers
from export_detectors import shorten_names
from torch import Tensor, nn

SHAPES = {"min": "image:1x3x70x75", "opt": "image:2x3x99x138", "max": "image:2x3x224x256"}
NAMES = {"input_names": ["image"], "output_names": ["features"]}


class Swin(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.SwinConfig(
            embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4
        )
        self.model = transformers.SwinModel(config, add_pooling_layer=False)

    def forward(self, image: Tensor) -> Tensor:
        return self.model(image).last_hidden_state


def swin(image: Tensor) -> onnx.ModelProto:
    file, axes = io.BytesIO(), {"image": {0: "batch", 2: "height", 3: "width"}}
    torch.onnx.export(
        Swin().eval(), (image,), file, dynamo=False, opset_version=17, dynamic_axes=axes, **NAMES
    )
    return onnx.load_from_string(file.getvalue())


def efficientnet(image: Tensor) -> onnx.ModelProto:
    model = timm.models.efficientnet._gen_efficientnet(
        "tf_efficientnet_b0",
        channel_multiplier=0.125,
        depth_multiplier=0.25,
        pad_type="same",
        num_classes=0,
    )
    axes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    program = torch.onnx.export(
        model.eval(), (image,), dynamo=True, opset_version=18, dynamic_shapes=(axes,), **NAMES
    )
    return program.model_proto


EXPORTS = {"timm_tf_efficientnet_same.onnx": efficientnet, "transformers_swin.onnx": swin}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, export in EXPORTS.items():
        torch.manual_seed(0)
        proto = export(torch.rand(2, 3, 99, 138))  # no stride divides it, so every Pad is traced
        shorten_names(proto.graph, {kept: kept for kept in ("", "image", "features")})
        for part in (proto.graph, *proto.graph.node, *proto.graph.initializer):
            del part.metadata_props[:]  # stack traces
        onnx.save(proto, folder / name)
        print(f"{folder / name}: {(folder / name).stat().st_size:,} bytes")
    (folder / "shapes.json").write_text(json.dumps(dict.fromkeys(EXPORTS, SHAPES), indent=2) + "\n")


if __name__ == "__main__":
    main()
