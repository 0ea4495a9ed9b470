"""Add the product of two adapters to a quantized weight, without leaving its format."""

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array, DType


def levels_of(dtype: DType) -> Array:
    """The finite values of a type of at most 8 bits, in order."""
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(FLOAT32)
    return np.unique(values[np.isfinite(values)])


def moved_codes(codes: Array, steps: Array) -> Array:
    """`codes + steps`, rounded so that the change keeps its length along `steps`.

    An update is far less than one step, so the nearest code would nearly always be the old one. Each code
    stops short of its aim, and then those that came nearest to the next level take it, until all is made up.
    """
    levels, old = levels_of(codes.dtype), codes.astype(FLOAT32)
    wanted = np.clip(old + steps, levels[0], levels[-1]).ravel()
    steps, above = wanted - old.ravel(), levels.searchsorted(wanted).clip(1, None)
    low, high = levels[above - 1], levels[above]
    short, beyond = np.where(steps > 0, low, high), np.where(steps > 0, high, low)
    order = np.argsort((short - wanted) / (beyond - short))
    made_up = np.cumsum(((beyond - short) * steps)[order], dtype=np.float64)
    missing = np.sum((wanted - short) * steps, dtype=np.float64)
    moved = order[: np.abs(np.append(0, made_up) - missing).argmin()]
    short[moved] = beyond[moved]
    return np.where(steps == 0, codes.ravel(), short.astype(codes.dtype)).reshape(codes.shape)
