"""Dropout."""

from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.arguments import single
from sonnx_q.ops.random import unseeded_generator
from sonnx_q.ops.registry import Gradients, operator


def _rate(ratio: Array | None, training_mode: Array | None) -> float:
    if training_mode is None or not single("training_mode", training_mode):
        return 0
    rate = 0.5 if ratio is None else float(single("ratio", ratio))
    if not 0 <= rate < 1:
        raise InputError(f"ratio is {rate}; expected at least 0 and less than 1")
    return rate


def _masked(x: Array, mask: Array, rate: float) -> Array:
    y = x.astype(np.result_type(FLOAT32, x.dtype) if x.itemsize > 2 else FLOAT32, copy=False) * mask
    y *= 1 / (1 - rate)
    return y.astype(x.dtype, copy=False)


@operator("Dropout", random=True)
def dropout(
    x: Array, ratio: Array | None = None, training_mode: Array | None = None, *, seed: int | None = None
) -> tuple[Array, Array]:
    if not (rate := _rate(ratio, training_mode)):
        return x, np.ones(x.shape, bool)
    # NumPy keeps the stream of RandomState frozen, so a seed gives one mask for good.
    source = unseeded_generator() if seed is None else np.random.RandomState(seed % 2**32)
    mask = np.asarray(source.random(x.shape) >= rate)
    return _masked(x, mask, rate), mask


@dropout.gradient
def _(
    dy: tuple[Array, ...],
    y: tuple[Array, Array],
    x: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None,
) -> Gradients:
    rate = _rate(ratio, training_mode)
    return [_masked(dy[0], y[1], rate) if rate else dy[0], None, None]


@dropout.upgrade(before=10)
def _(g: Builder, x: Value, *, ratio: float = 0.5, output_count: int) -> tuple[Any, ...]:
    """The mask had the type of the data."""
    y, *mask = g.many(output_count, "Dropout", x, np.float32(ratio))
    return y, *(g("CastLike", kept, x) for kept in mask)


@dropout.upgrade(before=12)
def _(g: Builder, x: Value, *, ratio: float = 0.5, output_count: int) -> tuple[Any, ...]:
    return g.many(output_count, "Dropout", x, np.float32(ratio))
