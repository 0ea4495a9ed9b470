"""Arithmetic by channel on [N, C, ...] tensors."""

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.kernels.dispatch import dispatches_to
from sonnx_q.kernels.rows import MOMENTS


def per_channel(values: Array, x: Array) -> Array:
    """A vector, shaped to broadcast along the channels of `x`."""
    return values.reshape(len(values), *[1] * (x.ndim - 2))


def _native_moments(x: Array, z: Array) -> Array:
    return MOMENTS(np.moveaxis(x, 1, -1), np.moveaxis(z, 1, -1))


@dispatches_to(lambda x: _native_moments(x, x)[0] * np.float32(x[:, 0].size))
def channel_sums(x: Array) -> Array:
    """Summed in float64, so that long sums do not drift."""
    return x.sum((0, *range(2, x.ndim)), np.float64).astype(x.dtype)


@dispatches_to(_native_moments)
def channel_moments(x: Array, z: Array) -> Array:
    """Four rows: the means of `x` and of `z`, the variance of `x`, and the covariance of the two."""
    count = x[:, :1].size
    x_mean, z_mean = channel_sums(x) / count, channel_sums(z) / count
    centred = x - per_channel(x_mean, x)
    others = centred, z - per_channel(z_mean, z)
    return np.stack([x_mean, z_mean, *(channel_sums(centred * other) / count for other in others)])
