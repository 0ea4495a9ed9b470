"""ResNet, with the weights that Hugging Face publishes: classify pictures, and export to ONNX.

usage: python -m models.resnet [PICTURE ...] [--model microsoft/resnet-50] [--export FILE]
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import sonnx_q
from models import published
from sonnx_q import autograd, layer, model
from sonnx_q.tensor import Tensor

SIDE = 224
_RESIZED_SIDE = 256
_MEAN, _SPREAD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class ConvNorm(layer.Layer):
    def __init__(self, channels: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = layer.Conv2d(channels, kernel, stride=stride, padding=kernel // 2, bias=False)
        self.normalization = layer.BatchNorm2d(momentum=0.1)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalization(self.convolution(x))


class Block(layer.Layer):
    def __init__(self, in_channels: int, channels: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        if bottleneck:
            self.layer = [
                ConvNorm(channels // 4, 1),
                ConvNorm(channels // 4, 3, stride),
                ConvNorm(channels, 1),
            ]
        else:
            self.layer = [ConvNorm(channels, 3, stride), ConvNorm(channels, 3)]
        self.shortcut = ConvNorm(channels, 1, stride) if stride > 1 or channels != in_channels else None

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for step in self.layer[:-1]:
            y = autograd.relu(step(y))
        return autograd.relu(self.layer[-1](y) + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(model.Model):
    """The defaults make ResNet-18."""

    def __init__(
        self,
        depths: Sequence[int] = (2, 2, 2, 2),
        widths: Sequence[int] = (64, 128, 256, 512),
        bottleneck: bool = False,
        stem_width: int = 64,
        classes: int = 1000,
    ) -> None:
        super().__init__()
        self.stem, self.pool = ConvNorm(stem_width, 7, 2), layer.MaxPool2d(3, 2, 1)
        self.blocks: dict[str, Block] = {}
        channels = stem_width
        for stage, (depth, width) in enumerate(zip(depths, widths, strict=True)):
            for position in range(depth):
                stride = 2 if stage and not position else 1
                self.blocks[f"{stage}.{position}"], channels = (
                    Block(channels, width, stride, bottleneck),
                    width,
                )
        self.classifier = layer.Gemm(classes, bias_shape=(classes,))

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(autograd.relu(self.stem(x)))
        for block in self.blocks.values():
            x = block(x)
        return self.classifier(autograd.flatten(autograd.globalaveragepool(x)))

    def train_one_batch(self, x: Tensor, labels: Tensor) -> Tensor:
        loss = autograd.softmax_cross_entropy(self.forward(x), labels)
        self.optimizer(loss)
        return loss


_RENAMED = {
    r"resnet\.embedder\.embedder": "stem",
    r"resnet\.encoder\.stages\.(\d+)\.layers": r"blocks.\1",
    r"classifier\.1\.bias": "classifier.b",
    r"classifier\.1\.weight": "classifier.W",
    r"convolution\.weight": "convolution.W",
    r"normalization\.weight": "normalization.scale",
}


def from_published(config: Mapping[str, Any], weights: Mapping[str, NDArray[Any]]) -> ResNet:
    published.require(config, model_type="resnet", hidden_act="relu")
    published.require(config, downsample_in_first_stage=False, downsample_in_bottleneck=False)
    classes, bottleneck = len(weights["classifier.1.bias"]), config["layer_type"] == "bottleneck"
    net = ResNet(config["depths"], config["hidden_sizes"], bottleneck, config["embedding_size"], classes)
    net.compile([Tensor((1, config.get("num_channels", 3), 32, 32))], is_train=False)
    published.assign(net, weights, _RENAMED)
    return net


def prepared(picture: Any) -> NDArray[Any]:
    """The middle of a PIL image, scaled and normalized as in training."""
    from PIL import Image, ImageOps

    square = ImageOps.fit(picture.convert("RGB"), (_RESIZED_SIDE, _RESIZED_SIDE), Image.Resampling.BICUBIC)
    pixels = np.asarray(ImageOps.crop(square, (_RESIZED_SIDE - SIDE) // 2)) / 255
    return ((pixels - _MEAN) / _SPREAD).transpose(2, 0, 1).astype(np.float32)


def _pictures(paths: Sequence[Path]) -> dict[str, Any]:
    from PIL import Image

    if paths:
        return {str(path): Image.open(path) for path in paths}
    from sklearn.datasets import load_sample_image

    return {name: Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pictures", nargs="*", type=Path, help="by default, two that scikit-learn ships")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a Hugging Face name, or a folder")
    parser.add_argument("--export", type=Path, help="write the model to this ONNX file")
    arguments = parser.parse_args()
    pictures, config = _pictures(arguments.pictures), published.config(arguments.model)
    net = from_published(config, published.weights(arguments.model))
    x = Tensor(data=np.stack([prepared(picture) for picture in pictures.values()]), name="image")
    logits = net(x)
    for name, odds in zip(pictures, autograd.softmax(logits).data, strict=True):
        best = (f"{config['id2label'][str(i)].split(',')[0]} {odds[i]:.0%}" for i in np.argsort(-odds)[:3])
        print(f"{name}: {', '.join(best)}")
    if arguments.export:
        logits.name = "logits"
        onnx.save(sonnx_q.to_onnx([x], [logits], "resnet", {"image": {0: "batch"}}), arguments.export)


if __name__ == "__main__":
    main()
