"""Optimizers as operators. Each takes all the tensors, then all the gradients, then state."""

from collections.abc import Callable, Sequence

import numpy as np

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.registry import operator

DOMAIN = "ai.onnx.preview.training"


def _update_each(
    step: Callable[..., Sequence[Array]], inputs: Sequence[Array], kinds: int
) -> tuple[Array, ...]:
    count, rest = divmod(len(inputs), kinds)
    if rest or not count:
        raise InvalidModelError(
            f"expected {kinds} inputs for each optimized tensor, not {len(inputs)} in all"
        )
    updated = [step(*inputs[i::count]) for i in range(count)]
    return tuple(np.asarray(y) for kind in zip(*updated, strict=True) for y in kind)


@operator("Adagrad", domain=DOMAIN)
def adagrad(
    rate: Array,
    time: Array,
    *inputs: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    def step(x: Array, gradient: Array, squares: Array) -> Sequence[Array]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        return x - rate.item() / (1 + time.item() * decay_factor) * gradient / (
            np.sqrt(squares) + epsilon
        ), squares

    return _update_each(step, inputs, 3)


@operator("Adam", domain=DOMAIN)
def adam(
    rate: Array,
    time: Array,
    *inputs: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    t = time.item()
    unbiased = rate.item() * ((1 - beta**t) ** 0.5 / (1 - alpha**t) if t > 0 else 1)

    def step(x: Array, gradient: Array, mean: Array, squares: Array) -> Sequence[Array]:
        gradient = gradient + norm_coefficient * x
        mean, squares = alpha * mean + (1 - alpha) * gradient, beta * squares + (1 - beta) * gradient**2
        return (
            (1 - norm_coefficient_post) * (x - unbiased * mean / (np.sqrt(squares) + epsilon)),
            mean,
            squares,
        )

    return _update_each(step, inputs, 4)


@operator("Momentum", domain=DOMAIN)
def momentum(
    rate: Array, time: Array, *inputs: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, ...]:
    looks_ahead = choice("mode", mode, {"standard": False, "nesterov": True})

    def step(x: Array, gradient: Array, velocity: Array) -> Sequence[Array]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + (beta if time.item() > 0 else 1) * gradient
        return x - rate.item() * (gradient + alpha * velocity if looks_ahead else velocity), velocity

    return _update_each(step, inputs, 3)
