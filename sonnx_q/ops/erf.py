"""The error function, which NumPy lacks."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import hermite

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.kernels.formulas import Term

# atanh(erf(x)) / x as a polynomial in x * x, highest power first: minimax on [0, 4] in erf's error.
_FIT = np.array(
    [
        1.41852897e-07,
        -5.66848771e-06,
        8.76374036e-05,
        -0.000619784868,
        -0.000191830552,
        0.102769056,
        1.12837927,
    ],
    np.float32,
)
_KNOTS_PER_UNIT = 64
_TAYLOR_TERMS = 9


def erf(x: Array | Term) -> Any:
    """The relative error is below 3e-7 in float32 and 1e-15 in float64."""
    if isinstance(x, Term):
        return Term("erf", x)
    return _single(x) if x.dtype == FLOAT32 else _double(x.astype(np.float64, copy=False))


def _single(x: Array) -> Array:
    x = np.clip(x, -4.5, 4.5)
    square = x * x
    y = square * _FIT[0]
    for coefficient in _FIT[1:-1]:
        y += coefficient
        y *= square
    y += _FIT[-1]
    y *= x
    return np.tanh(y)


@cache
def _taylor_table() -> Array:
    """Row n holds erf's n-th Taylor coefficient at each knot of [0, 6], from Hermite polynomials."""
    knots = np.arange(6 * _KNOTS_PER_UNIT + 1) / _KNOTS_PER_UNIT
    bell = 2 / math.sqrt(math.pi) * np.exp(-knots * knots)
    polynomials = hermite.hermvander(-knots, _TAYLOR_TERMS - 2).T
    higher = [bell * row / math.factorial(n) for n, row in enumerate(polynomials, 1)]
    return np.array([[math.erf(knot) for knot in knots], *higher])


def _double(x: Array) -> Array:
    magnitude = np.minimum(np.abs(x), 6)
    knot = np.rint(np.nan_to_num(magnitude) * _KNOTS_PER_UNIT).astype(np.intp)
    step = magnitude - knot / _KNOTS_PER_UNIT
    y = np.zeros_like(step)
    for row in _taylor_table()[::-1]:
        y = y * step + row[knot]
    return np.copysign(y, x)
