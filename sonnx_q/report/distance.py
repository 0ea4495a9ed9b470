"""How far values are from those expected, summed over any number of runs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_SMALLEST_MASK = 1e30


@dataclass(frozen=True)
class Distance:
    """Another shape, or a NaN or infinity that was not expected, is infinitely far."""

    squared_error: float = 0.0
    squared_size: float = 0.0
    largest: float = 0.0

    @classmethod
    def between(cls, expected: Any, found: Any) -> "Distance":
        if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
            return sum(map(cls.between, expected, found), cls())
        if isinstance(expected, dict) and isinstance(found, dict) and expected.keys() == found.keys():
            return cls.between(*(np.array([x[key] for key in expected]) for x in (expected, found)))
        if not (isinstance(expected, np.ndarray) and isinstance(found, np.ndarray)):
            is_same = type(expected) is type(found) and not isinstance(found, list) and expected == found
            return cls() if is_same else _APART
        if expected.shape != found.shape:
            return _APART
        if {"O", "U"} & {expected.dtype.kind, found.dtype.kind}:  # strings are only the same or not
            wrong = float(np.count_nonzero(expected != found))
            return cls(wrong, expected.size, min(wrong, 1))
        wide = complex if "c" in (expected.dtype.kind, found.dtype.kind) else float
        a, b = expected.astype(wide).reshape(-1), found.astype(wide).reshape(-1)
        if not (finite := np.isfinite(a)).all():
            if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
                return _APART
            a, b = a[finite], b[finite]
        if (huge := np.abs(a) >= _SMALLEST_MASK).any():  # an intact mask would dwarf every error beside it
            unmasked = ~huge | (a != b)
            a, b = a[unmasked], b[unmasked]
        errors = np.abs(b - a)
        largest = float(errors.max(initial=0))
        if not math.isfinite(largest):
            return _APART
        return cls(float(errors @ errors), float(np.vdot(a, a).real), largest)

    def __add__(self, other: "Distance") -> "Distance":
        error, size = self.squared_error + other.squared_error, self.squared_size + other.squared_size
        return Distance(error, size, max(self.largest, other.largest))

    @property
    def relative(self) -> float:
        """The L2 norm of the error over that of the expected values; absolute if those are all zero."""
        return math.sqrt(self.squared_error / (self.squared_size or 1))


_APART = Distance(math.inf, 0, math.inf)
