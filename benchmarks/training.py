"""Time a training step of ResNet-18 and of a small transformer, beside PyTorch's eager mode.

usage: python -m benchmarks.training [--steps N] [--threads N]      (needs torch and threadpoolctl)

Both frameworks start from the same weights and take turns, so their losses must agree.
"""

import argparse
import os
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.nn import functional

import sonnx_q
from benchmarks.networks import BATCH, DEPTH, HEADS, IMAGES, LENGTH, WIDTH, WORDS, Transformer
from models.resnet import ResNet
from sonnx_q import autograd, device, model, opt
from sonnx_q.tensor import Tensor

Step = Callable[[], float]
Weights = dict[str, torch.Tensor]

CHAIN = 10_000


def torch_transformer(w: Weights, ids: torch.Tensor) -> torch.Tensor:
    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, w[f"{name}.W"].T, w[f"{name}.b"])

    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, (WIDTH,), w[f"{name}.scale"], w[f"{name}.bias"])

    x = functional.embedding(ids, w["words.W"])
    for at in (f"blocks.{i}" for i in range(DEPTH)):
        normal = norm(f"{at}.first", x)
        q, k, v = (
            linear(f"{at}.attention.{part}", normal).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(f"{at}.attention.output", attended.transpose(1, 2).flatten(2))
        x = x + linear(f"{at}.down", functional.gelu(linear(f"{at}.up", norm(f"{at}.second", x))))
    return linear("head", x)


def torch_resnet(w: Weights, x: torch.Tensor) -> torch.Tensor:
    def conv_norm(name: str, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
        filters = w[f"{name}.convolution.W"]
        states = (
            w[f"{name}.normalization.{part}"] for part in ("running_mean", "running_var", "scale", "bias")
        )
        y = functional.conv2d(x, filters, None, stride, filters.shape[-1] // 2)
        return functional.batch_norm(y, *states, training=True)

    x = functional.max_pool2d(conv_norm("stem", x, 2).relu_(), 3, 2, 1)
    for at in (f"blocks.{stage}.{position}" for stage in range(4) for position in range(2)):
        stride = 2 if f"{at}.shortcut.convolution.W" in w else 1
        y = conv_norm(f"{at}.layer.1", conv_norm(f"{at}.layer.0", x, stride).relu_())
        x = (y + (conv_norm(f"{at}.shortcut", x, 2) if stride == 2 else x)).relu_()
    return functional.linear(x.mean((2, 3)), w["classifier.W"], w["classifier.b"])


def steps_of(
    net: model.Model,
    optimizer: opt.Optimizer,
    twin: Callable[[Weights, torch.Tensor], torch.Tensor],
    twin_optimizer: Callable[[list[torch.Tensor]], torch.optim.Optimizer],
    inputs: Any,
    labels: Any,
) -> tuple[Step, Step]:
    x = Tensor(data=inputs)
    net.compile([x])
    weights = {
        name: torch.tensor(w.data, requires_grad=w.stores_grad) for name, w in net.get_states().items()
    }
    theirs = twin_optimizer([w for w in weights.values() if w.requires_grad])

    def our_step() -> float:
        optimizer(loss := autograd.softmax_cross_entropy(net.forward(x), labels))
        return float(loss)

    def their_step() -> float:
        logits = twin(weights, torch.from_numpy(inputs))
        loss = functional.cross_entropy(logits.flatten(0, -2), torch.from_numpy(labels).flatten())
        theirs.zero_grad()
        loss.backward()
        theirs.step()
        return loss.item()

    return our_step, their_step


def resnet_steps(rng: np.random.Generator) -> tuple[Step, Step]:
    data = rng.standard_normal(IMAGES, np.float32), rng.integers(1000, size=IMAGES[0])
    return steps_of(
        ResNet(), opt.SGD(1e-3, 0.9), torch_resnet, lambda w: torch.optim.SGD(w, 1e-3, 0.9), *data
    )


def transformer_steps(rng: np.random.Generator) -> tuple[Step, Step]:
    data = rng.integers(WORDS, size=(2, BATCH, LENGTH))
    return steps_of(
        Transformer(), opt.Adam(1e-4), torch_transformer, lambda w: torch.optim.Adam(w, 1e-4), *data
    )


def race(name: str, steps: tuple[Step, Step], count: int, clock: Callable[[], float]) -> None:
    seconds: tuple[list[float], ...] = [], []
    losses, peaks = [0.0, 0.0], []
    for _ in range(count + 2):
        for side, step in enumerate(steps):
            time.sleep(0.2)  # the other side's idle threads spin for a while
            start = clock()
            losses[side] = step()
            seconds[side].append(clock() - start)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    np.testing.assert_allclose(losses[0], losses[1], 1e-2, err_msg="the two do not train alike")
    ours, theirs = (statistics.median(times[2:]) for times in seconds)
    print(
        f"{name:<12} sonnx_q {ours * 1e3:6.0f} ms   PyTorch {theirs * 1e3:6.0f} ms"
        f"   ratio {ours / theirs:.2f}   "
        f"loss {losses[0]:.4f} and {losses[1]:.4f}"
        f"   peak memory {peaks[len(peaks) // 2]:.0f} MB, then {peaks[-1]:.0f} MB"
    )


def time_export(clock: Callable[[], float]) -> None:
    x = y = Tensor((4, 4))
    for _ in range(CHAIN // 2):
        y = y - autograd.tanh(y)
    start = clock()
    count = len(sonnx_q.to_onnx([x], [y]).graph.node)
    print(f"export of {count:,} nodes: {clock() - start:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--threads", type=int, default=1, help="with one, CPU time is measured; else wall time"
    )
    arguments = parser.parse_args()
    clock = time.process_time if arguments.threads == 1 else time.perf_counter
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    torch.set_num_threads(arguments.threads)
    device.get_default_device().SetRandSeed(0)
    with threadpool_limits(arguments.threads):
        for name, make in ("transformer", transformer_steps), ("ResNet-18", resnet_steps):
            race(name, make(np.random.default_rng(0)), arguments.steps, clock)
    time_export(clock)


if __name__ == "__main__":
    main()
