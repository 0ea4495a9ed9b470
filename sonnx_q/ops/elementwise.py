"""What elementwise operators share: gradients of broadcasting, and a short way to define one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.kernels.dispatch import dispatches_to
from sonnx_q.kernels.formulas import fused
from sonnx_q.kernels.rows import reduce
from sonnx_q.ops.registry import Gradients, Operator, operator


@dispatches_to(lambda x, axes: reduce("sum", axes)(x), 4)
def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    return x.sum(axes)


def unbroadcast(dy: Array, shape: tuple[int, ...]) -> Array:
    """Sum `dy` over the axes along which an operand of `shape` was stretched."""
    if dy.shape == shape:
        return dy
    added = dy.ndim - len(shape)
    axes = (*range(added), *(added + axis for axis, size in enumerate(shape) if size == 1))
    return np.asarray(_sum(dy, axes)).reshape(shape)


def unary(
    name: str, function: Callable[[Array], Any], slope: Callable[[Array, Array], Any] | None
) -> Operator:
    """Define a plain operator from `y = function(x)` and its derivative `slope(x, y)`, if any."""
    forward, backward = fused(function), slope and fused(lambda dy, x, y: dy * slope(x, y))

    @operator(name, widen=True)
    def op(x: Array) -> Array:
        return forward(x).astype(x.dtype, copy=False)

    @op.gradient
    def _(dy: Array, y: Array, x: Array) -> Gradients:
        return [None if backward is None else backward(dy, x, y)]

    return op
