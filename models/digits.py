"""Train a small CNN on scikit-learn's digits, export it in three formats, and run each file.

usage: python -m models.digits [--output FOLDER]
"""

import argparse
import copy
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import sonnx_q
from sonnx_q import autograd, device, layer, model, opt, tensor
from sonnx_q.tensor import Tensor

BATCH = 32
FORMATS = {"int8 Q/DQ": ("int8", "int8"), "NVFP4 2-DQ": ("nvfp4", None)}
"""For the weights, and for the activations."""


class Digits(NamedTuple):
    images: NDArray[Any]
    labels: NDArray[Any]


class CNN(model.Model):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = layer.Conv2d(16, 3, padding=1, activation="RELU")
        self.conv2 = layer.Conv2d(32, 3, padding=1, activation="RELU")
        self.pool = layer.MaxPool2d(2)
        self.hidden = layer.Linear(64)
        self.scores = layer.Linear(10)

    def forward(self, x: Tensor) -> Tensor:
        features = autograd.flatten(self.pool(self.conv2(self.conv1(x))))
        return self.scores(autograd.relu(self.hidden(features)))

    def train_one_batch(self, x: Tensor, labels: Tensor) -> Tensor:
        loss = autograd.softmax_cross_entropy(self.forward(x), labels)
        self.optimizer(loss)
        return loss


def load() -> tuple[Digits, Digits]:
    """Three quarters to train on, and one that is held back."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    parts = train_test_split(images, digits.target, test_size=0.25, random_state=0, stratify=digits.target)
    return Digits(*parts[0::2]), Digits(*parts[1::2])


def train(net: model.Model, data: Digits, epochs: int, rate: float) -> None:
    shuffling = np.random.default_rng(0)
    steps = len(data.labels) // BATCH
    net.set_optimizer(opt.Adam(opt.ExponentialDecay(rate, epochs * steps, 0.1)))
    net.train()
    for _ in range(epochs):
        for batch in np.array_split(shuffling.permutation(len(data.labels)), steps):
            net(tensor.from_numpy(data.images[batch]), tensor.from_numpy(data.labels[batch]))
    net.eval()


def export(net: model.Model, data: Digits) -> onnx.ModelProto:
    x = Tensor(data=data.images[:BATCH], name="image")
    y = net(x)
    y.name = "scores"
    return sonnx_q.to_onnx([x], [y], "digits", dynamic_axes={"image": {0: "batch"}})


def trained_models(data: Digits, epochs: int = 12) -> Iterator[tuple[str, onnx.ModelProto]]:
    """The float model, and copies of it that were trained a little more through fake quantization."""
    device.get_default_device().SetRandSeed(0)
    net = CNN()
    train(net, data, epochs, 5e-3)
    yield "fp32", export(net, data)
    for name, (weights, activations) in FORMATS.items():
        narrow = copy.deepcopy(net).fake_quantize(weights, activations)
        train(narrow, data, max(epochs // 6, 1), 5e-4)
        yield name, export(narrow, data)


def measure(path: Path, data: Digits) -> tuple[float, float]:
    """A file's accuracy, and the seconds that it takes for all the images at once."""
    rep = sonnx_q.prepare(path)
    accuracy = np.mean(rep.run([data.images])["scores"].argmax(1) == data.labels)
    return float(accuracy), min(timeit.repeat(lambda: rep.run([data.images]), number=1, repeat=10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="keep the ONNX files in this folder")
    kept = parser.parse_args().output
    training, held_back = load()
    print(f"Training on {len(training.labels)} digits; {len(held_back.labels)} are held back.\n")
    print(f"{'format':<12}{'accuracy':>10}{'size':>12}{'time':>12}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = kept or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name, exported in trained_models(training):
            path = folder / f"digits_{name.split()[0].lower()}.onnx"
            onnx.save(exported, path)
            accuracy, seconds = measure(path, held_back)
            print(f"{name:<12}{accuracy:>10.3f}{path.stat().st_size / 1e3:>9.1f} kB{seconds * 1e3:>9.2f} ms")


if __name__ == "__main__":
    main()
