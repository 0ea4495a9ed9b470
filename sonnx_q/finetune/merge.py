"""Add the product of two adapters to a quantized weight, without leaving its format."""

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array, DType


def levels_of(dtype: DType) -> Array:
    """The finite values of a type of at most 8 bits, in order."""
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(FLOAT32)
    return np.unique(values[np.isfinite(values)])


def moved_codes(codes: Array, steps: Array, random: np.random.Generator) -> Array:
    """Codes that are `codes + steps` on average.

    An update is far less than one step, so the nearest code would nearly always be the old one.
    """
    levels = levels_of(codes.dtype)
    wanted = np.clip(codes.astype(FLOAT32) + steps, levels[0], levels[-1])
    above = levels.searchsorted(wanted).clip(1, None)
    low, high = levels[above - 1], levels[above]
    return np.where(random.random(codes.shape, FLOAT32) * (high - low) < wanted - low, high, low).astype(
        codes.dtype
    )
