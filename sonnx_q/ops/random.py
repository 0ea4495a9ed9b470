"""Random tensors. A node with a seed gives the same numbers in every run."""

from collections.abc import Sequence

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array, DType, numpy_type
from sonnx_q.ops.registry import operator

_process_seeds: list[np.random.SeedSequence] = []


def seed_process(seed: int) -> None:
    """From now on, nodes without a seed draw new numbers in each run, but the same in each process."""
    _process_seeds[:] = [np.random.SeedSequence(seed % 2**64)]


def is_process_seeded() -> bool:
    return bool(_process_seeds)


def unseeded_generator() -> np.random.Generator:
    return np.random.default_rng(_process_seeds[0].spawn(1)[0] if _process_seeds else None)


def _generator(seed: float | None) -> np.random.Generator:
    if seed is None:
        return unseeded_generator()
    return np.random.default_rng(int(np.float32(seed).view(np.uint32)))


def _type_like(x: Array, dtype: int | None) -> DType:
    return numpy_type(dtype) if dtype else x.dtype


def _uniform(shape: Sequence[int], dtype: DType, low: float, high: float, seed: float | None) -> Array:
    y, top = np.asarray(_generator(seed).uniform(low, high, shape)).astype(dtype), np.array(high, dtype)
    return np.minimum(y, np.nextafter(top, np.array(low, dtype)))  # rounding must not reach `high`


@operator("RandomUniform", random=True)
def random_uniform(
    *, shape: Sequence[int], dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Array:
    return _uniform(shape, numpy_type(dtype), low, high, seed)


@operator("RandomUniformLike", random=True)
def random_uniform_like(
    x: Array, *, dtype: int | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Array:
    return _uniform(x.shape, _type_like(x, dtype), low, high, seed)


@operator("RandomNormal", random=True)
def random_normal(
    *, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Array:
    return _generator(seed).normal(mean, scale, shape).astype(numpy_type(dtype))


@operator("RandomNormalLike", random=True)
def random_normal_like(
    x: Array, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Array:
    return _generator(seed).normal(mean, scale, x.shape).astype(_type_like(x, dtype))


@operator("Bernoulli", random=True)
def bernoulli(p: Array, *, dtype: int | None = None, seed: float | None = None) -> Array:
    return np.asarray(_generator(seed).random(p.shape) < p.astype(np.float64)).astype(_type_like(p, dtype))


@operator("Multinomial", random=True)
def multinomial(logits: Array, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Array:
    if logits.ndim != 2:
        raise InputError(f"expected logits of shape [batch, classes], not {list(logits.shape)}")
    wide = logits.astype(np.float64)
    totals = np.exp(wide - wide.max(1, keepdims=True)).cumsum(1)
    draws = _generator(seed).random((len(logits), sample_size)) * totals[:, -1:]
    picks = [np.searchsorted(total, draw, "right") for total, draw in zip(totals, draws, strict=True)]
    return np.array(picks, numpy_type(dtype)).reshape(draws.shape)
