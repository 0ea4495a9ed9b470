"""How much of the accuracy that 4-bit weights and activations cost does training with them win back?

usage: python -m benchmarks.recovery [--seeds N]

The task is scikit-learn's digits, and the network is too thin to have accuracy to spare. Every figure is
that of an exported file on the held-back digits, as a mean over the seeds.
"""

import argparse
import copy

import numpy as np

import sonnx_q
from models import digits
from sonnx_q import autograd, device, layer, model
from sonnx_q.tensor import Tensor

FORMATS = ("int4", "nvfp4")


class Thin(digits.CNN):
    def __init__(self) -> None:
        model.Model.__init__(self)
        self.hidden_layers, self.scores = [layer.Linear(12) for _ in range(3)], layer.Linear(10)

    def forward(self, x: Tensor) -> Tensor:
        x = autograd.flatten(x)
        for dense in self.hidden_layers:
            x = autograd.relu(dense(x))
        return self.scores(x)


def accuracies(seed: int, training: digits.Digits, held_back: digits.Digits) -> list[float]:
    """Of the float model; then, for each format, only calibrated and then trained."""

    def accuracy(net: model.Model) -> float:
        [scores] = sonnx_q.run_model(digits.export(net, training), [held_back.images])
        return float(np.mean(scores.argmax(1) == held_back.labels))

    device.get_default_device().SetRandSeed(seed)
    net = Thin()
    digits.train(net, training, 60, 1e-2)
    found = [accuracy(net)]
    for name in FORMATS:
        narrow = copy.deepcopy(net).fake_quantize(name, name)
        for epochs, rate in (2, 0), (30, 5e-3):  # a rate of 0 moves only the ranges
            digits.train(narrow, training, epochs, rate)
            found.append(accuracy(narrow))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    wide, *narrow = np.mean(
        [accuracies(seed, *digits.load()) for seed in range(parser.parse_args().seeds)], 0
    )
    print(f"{'format':<8}{'float':>8}{'rounded':>10}{'trained':>10}{'won back':>10}")
    for name, rounded, trained in zip(FORMATS, narrow[0::2], narrow[1::2], strict=True):
        share = (trained - rounded) / (wide - rounded)
        print(f"{name:<8}{wide:>8.3f}{rounded:>10.3f}{trained:>10.3f}{share:>10.0%}")


if __name__ == "__main__":
    main()
