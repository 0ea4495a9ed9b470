"""Softmax and its relatives."""

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.kernels import rows
from sonnx_q.kernels.dispatch import dispatches_to
from sonnx_q.kernels.formulas import exp, fused, minus
from sonnx_q.ops.arguments import axis_of
from sonnx_q.ops.registry import Gradients, Operator, operator


def _shifted(x: Array, axis: int) -> Array:
    return minus(x, x.max(axis_of(axis, x.ndim), keepdims=True, initial=-np.inf))


@operator("Softmax", widen=True)
@dispatches_to(lambda x, axis=-1: rows.softmax(axis)(x))
def softmax(x: Array, *, axis: int = -1) -> Array:
    weights = _shifted(x, axis)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis, keepdims=True)
    return weights


@fused
def _softmax_gradient(dy: Array, y: Array, mean: Array) -> Array:
    return (dy - mean) * y


@softmax.gradient
def _(dy: Array, y: Array, x: Array, *, axis: int) -> Gradients:
    mean = np.expand_dims(np.vecdot(np.moveaxis(dy, axis, -1), np.moveaxis(y, axis, -1)), axis)
    return [_softmax_gradient(dy, y, mean)]


@operator("LogSoftmax", widen=True)
@dispatches_to(lambda x, axis=-1: rows.log_softmax(axis)(x))
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    shifted = _shifted(x, axis)
    weights = exp(shifted)
    if x.size:  # the largest is 1, and adding it would round a near-certain class's logarithm to 0
        np.put_along_axis(weights, x.argmax(axis, keepdims=True), 0, axis)
    shifted -= np.log1p(weights.sum(axis, keepdims=True))
    return shifted


@fused
def _log_softmax_gradient(dy: Array, y: Array, total: Array) -> Array:
    return dy - np.exp(y) * total


@log_softmax.gradient
def _(dy: Array, y: Array, x: Array, *, axis: int) -> Gradients:
    return [_log_softmax_gradient(dy, y, dy.sum(axis, keepdims=True))]


@operator("Hardmax", widen=True)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    y = np.zeros_like(x)
    if x.size:
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


@hardmax.gradient
def _(dy: Array, y: Array, x: Array, *, axis: int) -> Gradients:
    return [None]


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
