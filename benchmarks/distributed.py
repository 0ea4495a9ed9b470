"""Samples a second on several ranks beside one, with one thread each, and what a step sends.

usage: mpiexec -n 2 python -m benchmarks.distributed [--steps N]      (needs the `mpi` extra)

Steps of the first rank alone, while the others sleep, take turns with steps of all ranks: each for itself,
which is the most that the machine allows, and together.
"""

import argparse
import copy
import os
import statistics
import time
from typing import Any

import numpy as np

from benchmarks.networks import BATCH, IMAGES, LENGTH, WORDS, Transformer
from models.resnet import ResNet
from sonnx_q import autograd, device, model, opt
from sonnx_q.opt.ranks import Task, world
from sonnx_q.tensor import Tensor

LINKS = {"1 Gbit/s": 1e9 / 8, "10 Gbit/s": 1e10 / 8}
MACHINES = 8, 64
LATENCY = 50e-6
BUCKET_BYTES = 4 * 2**21


def efficiency(seconds: float, size: int, machines: int, bytes_a_second: float) -> float:
    """A ring sends 2 (n - 1) / n of each bucket from each machine, in 2 (n - 1) messages."""
    hops = 2 * (machines - 1)
    return seconds / (
        seconds + hops * (size / machines / bytes_a_second + LATENCY * -(-size // BUCKET_BYTES))
    )


def measure(name: str, net: model.Model, inner: opt.Optimizer, inputs: Any, labels: Any, steps: int) -> None:
    ranks, x, twin = world(), Tensor(data=inputs), type(net)()
    net.set_optimizer(opt.DistOpt(inner))
    twin.set_optimizer(copy.deepcopy(inner))
    net.compile([x])
    twin.compile([x])

    def seconds_of(trained: model.Model, takes_part: bool) -> float:
        ranks.mean(0)
        start = time.perf_counter()
        if takes_part:
            trained.optimizer(autograd.softmax_cross_entropy(trained.forward(x), labels))
        own = time.perf_counter() - start
        with ranks.meeting(Task.AVERAGING_A_NUMBER):
            return max(ranks.gather(own))

    times = []
    for _ in range(steps + 1):
        before = ranks.bytes_given
        times.append((seconds_of(twin, ranks.rank == 0), seconds_of(twin, True), seconds_of(net, True)))
    size = ranks.bytes_given - before
    alone, apart, together = map(statistics.median, zip(*times[1:], strict=True))
    if ranks.rank == 0:
        print(
            f"{name}: {len(inputs) / alone:.2f} samples a second alone ({alone:.2f} s a step), "
            f"{ranks.size * len(inputs) / together:.2f} on {ranks.size} ranks: "
            f"{ranks.size * alone / together:.2f} times "
            f"({ranks.size * alone / apart:.2f} if nothing is shared); "
            f"{size / 1e6:.1f} MB summed in a step"
        )
        for link, speed in LINKS.items():
            shares = (f"{efficiency(alone, size, n, speed):.0%} on {n} machines" for n in MACHINES)
            print(f"  calculated efficiency at {link}: {', '.join(shares)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--model", choices=["resnet", "transformer"], help="default: both")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    device.get_default_device().SetRandSeed(0)
    rng = np.random.default_rng(world().rank)
    if options.model != "transformer":
        images, labels = rng.standard_normal(IMAGES, np.float32), rng.integers(1000, size=IMAGES[0])
        measure("ResNet-18", ResNet(), opt.SGD(1e-3, 0.9), images, labels, options.steps)
    if options.model != "resnet":
        ids, following = rng.integers(WORDS, size=(2, BATCH, LENGTH))
        measure("Transformer", Transformer(), opt.Adam(1e-4), ids, following, options.steps)


if __name__ == "__main__":
    main()
