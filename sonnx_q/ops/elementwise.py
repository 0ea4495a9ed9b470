"""What elementwise operators share: gradients of broadcasting, and evaluation that stays in the cache."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sonnx_q.core.registry import Gradients, Operator, operator
from sonnx_q.formats.dtypes import Array

_BLOCK = 32768  # elements: a handful of float32 temporaries fit a level 2 cache


def unbroadcast(dy: Array, shape: tuple[int, ...]) -> Array:
    """Sum `dy` over the axes along which an operand of `shape` was stretched."""
    if dy.shape == shape:
        return dy
    added = dy.ndim - len(shape)
    axes = (*range(added), *(added + axis for axis, size in enumerate(shape) if size == 1))
    return np.asarray(dy.sum(axes)).reshape(shape)


def in_blocks(formula: Callable[..., Array], *operands: Array) -> Array:
    """An elementwise formula of many steps, a block at a time. It is given 1-D arrays of one length."""
    blocks = np.nditer([*operands, None], ["external_loop", "buffered", "zerosize_ok"], buffersize=_BLOCK)
    with blocks:
        for *inputs, output in blocks:
            output[...] = formula(*inputs)
        return blocks.operands[-1]


def unary(
    name: str, function: Callable[[Array], Any], slope: Callable[[Array, Array], Any] | None
) -> Operator:
    """Define a plain operator from `y = function(x)` and its derivative `slope(x, y)`, if any."""

    @operator(name, widen=True)
    def op(x: Array) -> Array:
        return function(x).astype(x.dtype, copy=False)

    @op.gradient
    def _(dy: Array, y: Array, x: Array) -> Gradients:
        return [None if slope is None else in_blocks(lambda dy, x, y: dy * slope(x, y), dy, x, y)]

    return op
