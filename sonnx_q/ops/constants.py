"""Operators that make a tensor from a description of it."""

import math
from typing import Any

import numpy as np

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, HALVES, Array, is_integer, numpy_type
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.arguments import axis_of, check_choice, check_one_type, check_shape, single, sizes_in
from sonnx_q.ops.registry import expansion, operator

_CONSTANT_TYPES: dict[str, Any] = {
    "value": None,
    "sparse_value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": object,
    "value_strings": object,
}


@expansion("Constant")
def constant(g: Builder, **attributes: Any) -> Value:
    if len(attributes) != 1:
        raise InvalidModelError(f"expected exactly one value attribute, not {sorted(attributes)}")
    [(name, value)] = attributes.items()
    check_choice("the attribute", name, _CONSTANT_TYPES)
    return g.constant(np.asarray(value, _CONSTANT_TYPES[name]))


@operator("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    fill = np.zeros((), FLOAT32) if value is None else single("value", value)
    return np.full(sizes_in("shape", shape), fill, fill.dtype)


@operator("EyeLike")
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    if x.ndim != 2:
        raise InputError(f"the input has shape {x.shape}; expected a matrix")
    return np.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else numpy_type(dtype))


@operator("Range")
def arange(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    check_one_type(start, limit, delta)
    first, last, step = (
        single("start", start).item(),
        single("limit", limit).item(),
        single("delta", delta).item(),
    )
    if step == 0:
        raise InputError("delta is 0")
    if is_integer(start.dtype):
        return (first + np.arange(len(range(first, last, step))) * step).astype(start.dtype, copy=False)
    working = numpy_type(stash_type) if start.dtype in HALVES else start.dtype
    count = math.ceil((working.type(last) - working.type(first)) / working.type(step))
    return (working.type(first) + np.arange(count).astype(working) * working.type(step)).astype(start.dtype)


@operator("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    check_shape("values", values, (2,))
    axis, classes = axis_of(axis, indices.ndim + 1), int(single("depth", depth))
    if classes < 1:
        raise InputError(f"depth is {classes}; expected a positive number")
    hot = np.expand_dims(indices.astype(np.int64), axis)
    positions = np.arange(classes).reshape(-1, *[1] * (indices.ndim - axis))
    return np.where(np.where(hot < 0, hot + classes, hot) == positions, values[1:], values[:1])


@one_hot.upgrade(before=11)
def _(g: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """A negative index was out of range, and did not count from the back."""
    whole = g("Cast", indices, to=7)
    beyond = np.int64(np.iinfo(np.int64).max)
    return g("OneHot", g("Where", g("Less", whole, np.int64(0)), beyond, whole), depth, values, axis=axis)
