"""Softmax and its relatives."""

import numpy as np

from sonnx_q.core.builder import Builder, Value
from sonnx_q.core.infer import sizes_of
from sonnx_q.core.registry import Gradients, Operator, operator
from sonnx_q.formats.dtypes import Array


def _shifted(x: Array, axis: int) -> Array:
    return x - x.max(axis, keepdims=True, initial=-np.inf)


@operator("Softmax", widen=True)
def softmax(x: Array, *, axis: int = -1) -> Array:
    weights = np.exp(_shifted(x, axis))
    return weights / weights.sum(axis, keepdims=True)


@softmax.gradient
def _(dy: Array, y: Array, x: Array, *, axis: int) -> Gradients:
    return [y * (dy - (dy * y).sum(axis, keepdims=True))]


@operator("LogSoftmax", widen=True)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    shifted = _shifted(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@log_softmax.gradient
def _(dy: Array, y: Array, x: Array, *, axis: int) -> Gradients:
    return [dy - np.exp(y) * dy.sum(axis, keepdims=True)]


@operator("Hardmax", widen=True)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    y = np.zeros_like(x)
    if x.size:
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


@hardmax.gradient
def _(dy: Array, y: Array, x: Array, *, axis: int) -> Gradients:
    return [np.zeros_like(dy)]


def over_trailing_axes(g: Builder, op_type: str, x: Value, axis: int) -> Value:
    """The meaning before opset 13: `axis` and all that follow it count as one."""
    sizes = sizes_of(x)
    if axis == -1 or (sizes is not None and axis == len(sizes) - 1):
        return g(op_type, x)
    return g("Reshape", g(op_type, g("Flatten", x, axis=axis)), g("Shape", x), allowzero=1)


def _flattened_before_13(op: Operator) -> None:
    @op.upgrade(before=13)
    def _(g: Builder, x: Value, *, axis: int = 1) -> Value:
        return over_trailing_axes(g, op.name, x, axis)


for _op in (softmax, log_softmax, hardmax):
    _flattened_before_13(_op)
