"""Arithmetic by channel on [N, C, ...] tensors, quick whether the channels lie first or last in memory."""

import math

import numpy as np

from sonnx_q.formats.dtypes import Array


def per_channel(values: Array, x: Array) -> Array:
    """A vector, shaped to broadcast along the channels of `x`."""
    return values.reshape(len(values), *[1] * (x.ndim - 2))


def laid_out(values: Array, x: Array) -> Array:
    """As `per_channel`, but written out along the last axis if NumPy would otherwise loop over short runs."""
    if x.ndim < 3 or x.flags.c_contiguous:
        return per_channel(values, x)
    row = np.empty_like(x, shape=(1, x.shape[1], *[1] * (x.ndim - 3), x.shape[-1]))
    row[...] = per_channel(values, x)
    return row


def channel_sums(x: Array, factor: Array | None = None) -> Array:
    """Of `x`, or of `x * factor`. Each image is summed by itself, so that long sums do not drift."""
    shape = (len(x), x.shape[1], math.prod(x.shape[2:]))
    if factor is None:
        partial = x.reshape(shape) @ np.ones(shape[2], x.dtype)
    else:
        partial = np.einsum("ncp,ncp->nc", x.reshape(shape), factor.reshape(shape))
    return partial.sum(0, np.float64).astype(x.dtype)
