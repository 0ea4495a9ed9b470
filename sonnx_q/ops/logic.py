"""Comparisons, and logic on booleans and bits."""

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.ops.arguments import check_choice, check_one_type
from sonnx_q.ops.elementwise import unbroadcast
from sonnx_q.ops.registry import Gradients, operator


def _binary(name: str, function: np.ufunc) -> None:
    @operator(name, widen=True)
    def _(a: Array, b: Array) -> Array:
        check_one_type(a, b)
        return np.asarray(function(a, b))


_binary("Equal", np.equal)
_binary("Less", np.less)
_binary("LessOrEqual", np.less_equal)
_binary("Greater", np.greater)
_binary("GreaterOrEqual", np.greater_equal)
_binary("And", np.logical_and)
_binary("Or", np.logical_or)
_binary("Xor", np.logical_xor)
_binary("BitwiseAnd", np.bitwise_and)
_binary("BitwiseOr", np.bitwise_or)
_binary("BitwiseXor", np.bitwise_xor)


@operator("Not")
def logical_not(x: Array) -> Array:
    return np.logical_not(x)


@operator("BitwiseNot")
def bitwise_not(x: Array) -> Array:
    return np.invert(x)


@operator("BitShift")
def bit_shift(x: Array, count: Array, *, direction: str) -> Array:
    """NumPy, like ONNX, shifts everything out if the count is negative or too large."""
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    check_one_type(x, count)
    return x << count if direction == "LEFT" else x >> count


@operator("IsNaN")
def is_nan(x: Array) -> Array:
    return np.isnan(x)


@operator("IsInf")
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = x.astype(FLOAT32) if x.itemsize < 4 else x
    return (np.isposinf(x) & bool(detect_positive)) | (np.isneginf(x) & bool(detect_negative))


@operator("Where")
def where(condition: Array, a: Array, b: Array) -> Array:
    if condition.dtype != bool:
        raise InputError(f"the condition is {condition.dtype}; expected bool")
    check_one_type(a, b)
    return np.where(condition, a, b)


@where.gradient
def _(dy: Array, y: Array, condition: Array, a: Array, b: Array) -> Gradients:
    return [
        None,
        lambda: unbroadcast(np.where(condition, dy, 0), a.shape),
        lambda: unbroadcast(np.where(condition, 0, dy), b.shape),
    ]
