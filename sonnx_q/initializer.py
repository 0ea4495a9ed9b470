"""SINGA's `initializer` module. Each function fills a Tensor in place, from the device's random numbers.

The fans are the sizes of an (in, out) matrix. Those of (out, in, *kernel) filters count each tap, and for any
other shape both are the square root of the size.
"""

import math

import numpy as np

from sonnx_q.eager.device import CPU
from sonnx_q.eager.tensor import Tensor
from sonnx_q.errors import InputError

__all__ = [
    "eye",
    "gaussian",
    "glorot",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "lecun_normal",
    "lecun_uniform",
    "msra",
    "orthogonal",
    "xavier",
]


def _fans(t: Tensor) -> tuple[float, float]:
    """In and out, of an (in, out) matrix or (out, in, *kernel) filters. Otherwise the root of the size."""
    if t.ndim() == 2:
        return max(t.shape[0], 1), max(t.shape[1], 1)
    if 3 <= t.ndim() <= 5:
        taps = math.prod(t.shape[2:])
        return max(t.shape[1] * taps, 1), max(t.shape[0] * taps, 1)
    root = max(math.sqrt(t.size()), 1)
    return root, root


def _normal(t: Tensor, variance: float) -> None:
    t.gaussian(0, math.sqrt(variance))


def _uniform(t: Tensor, variance: float) -> None:
    limit = math.sqrt(3 * variance)
    t.uniform(-limit, limit)


def _sides(t: Tensor) -> tuple[int, int]:
    if t.ndim() != 2:
        raise InputError(f"expected a matrix, not shape {t.shape}")
    return t.shape[0], t.shape[1]


def lecun_normal(t: Tensor) -> None:
    """Fill `t` from a normal distribution of variance 1 / fan in.

    Example:
        >>> initializer.lecun_normal(m)
    """
    _normal(t, 1 / _fans(t)[0])


def lecun_uniform(t: Tensor) -> None:
    """Fill `t` uniformly within ±sqrt(3 / fan in).

    Example:
        >>> initializer.lecun_uniform(m)
    """
    _uniform(t, 1 / _fans(t)[0])


def he_normal(t: Tensor) -> None:
    """Fill `t` from a normal distribution of variance 2 / fan in, which suits a ReLU.

    Example:
        >>> initializer.he_normal(m)
    """
    _normal(t, 2 / _fans(t)[0])


def he_uniform(t: Tensor) -> None:
    """Fill `t` uniformly within ±sqrt(6 / fan in), which suits a ReLU.

    Example:
        >>> initializer.he_uniform(m)
    """
    _uniform(t, 2 / _fans(t)[0])


def glorot_normal(t: Tensor) -> None:
    """Fill `t` from a normal distribution of variance 2 / (fan in + fan out).

    Example:
        >>> initializer.glorot_normal(m)
    """
    _normal(t, 2 / sum(_fans(t)))


def glorot_uniform(t: Tensor) -> None:
    """Fill `t` uniformly within ±sqrt(6 / (fan in + fan out)).

    Example:
        >>> initializer.glorot_uniform(m)
    """
    _uniform(t, 2 / sum(_fans(t)))


glorot, xavier, msra = glorot_normal, glorot_uniform, he_normal


def gaussian(t: Tensor, fan_in: int = 0, fan_out: int = 0) -> None:
    """Fill `t` from a normal distribution of variance 2 over `fan_in`, `fan_out`, or the mean of both.

    Raises:
        InputError: If neither is positive.

    Example:
        >>> initializer.gaussian(m, fan_in=2)
    """
    if not (fans := [fan for fan in (fan_in, fan_out) if fan > 0]):
        raise InputError("fan_in or fan_out must be positive")
    _normal(t, 2 * len(fans) / sum(fans))


def eye(t: Tensor) -> None:
    """Fill the matrix `t` with ones on its diagonal, and zeros elsewhere.

    Example:
        >>> initializer.eye(m)
        >>> m
        [[1. 0. 0.]
         [0. 1. 0.]]
    """
    t.copy_from(np.eye(*_sides(t)))


def orthogonal(t: Tensor, gain: float = 1.0) -> None:
    """Fill the matrix `t` with rows or columns, whichever are fewer, at right angles and of length `gain`.

    Example:
        >>> initializer.orthogonal(m, gain=2)
        >>> abs(m @ m.T())
        [[4. 0.]
         [0. 4.]]
    """
    left, _, right = np.linalg.svd(CPU.random.standard_normal(_sides(t)), full_matrices=False)
    t.copy_from(gain * left @ right)
