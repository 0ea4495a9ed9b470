"""Changes of element type."""

from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import (
    E8M0,
    FLOAT32,
    Array,
    DType,
    is_float,
    is_integer,
    limits,
    numpy_type,
    onnx_type,
)
from sonnx_q.ops.arguments import check_choice
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.traits import Moves


@operator("Identity", moves=Moves.REARRANGES)
def identity(x: Any) -> Any:
    return x


@identity.gradient
def _(dy: Array, y: Array, x: Array) -> Gradients:
    return [dy]


def _number(text: str, dtype: DType) -> float:
    try:
        return int(text) if is_integer(dtype) and text.strip().lstrip("+-").isdigit() else float(text)
    except ValueError:
        raise InputError(f"the string {text!r} is not a number") from None


def _parsed(x: Array, dtype: DType) -> Array:
    holder = np.float64 if not is_integer(dtype) else np.uint64 if dtype == np.uint64 else np.int64
    return np.array([_number(text, dtype) for text in x.flat], holder).reshape(x.shape)


def _text(number: np.generic) -> str:
    if not isinstance(number, np.floating):
        return str(int(number.item()))
    if np.isfinite(number):
        return np.format_float_positional(number, trim="-")
    return "NaN" if np.isnan(number) else "INF" if number > 0 else "-INF"


def _power_of_two(x: Array, round_mode: str, saturate: int) -> Array:
    magnitude = np.abs(x.astype(np.float64))
    low, high = limits(E8M0)
    fraction, exponent = np.frexp(np.clip(magnitude, low, high))
    carry = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": 0}[round_mode]
    valid = ~np.isnan(magnitude) if saturate else (magnitude >= low) & (magnitude <= high)
    return np.where(valid, exponent + 126 + carry, 255).astype(np.uint8).view(E8M0)


def _rounded_to_odd(x: Array) -> Array:
    """To float32, marking inexact results in the last bit, so that a second rounding sees no false tie."""
    nearest = x.astype(FLOAT32)
    truncated = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(x))
    return np.asarray(truncated | (nearest != x)).view(FLOAT32)


@operator("Cast")
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    _check_round_mode(round_mode=round_mode)
    dtype = numpy_type(to)
    if x.dtype == dtype:
        return x
    if x.dtype.kind in "OU":
        x = x.astype(object) if dtype.kind == "O" else _parsed(x, dtype)
    elif x.dtype.isbuiltin == 2:  # ml_dtypes converts few of its types to one another
        x = x.astype(FLOAT32 if is_float(x.dtype) else np.int8)
    if dtype.kind == "O":
        return x if x.dtype == dtype else np.array([*map(_text, x.flat)], object).reshape(x.shape)
    if dtype == E8M0:
        return _power_of_two(x, round_mode, saturate)
    if is_float(dtype) and dtype.isbuiltin == 2:
        x = x if x.dtype == FLOAT32 else _rounded_to_odd(x.astype(np.float64))
        if saturate and dtype.itemsize == 1:
            x = np.clip(x, *limits(dtype))
    return x.astype(dtype)


@operator("CastLike")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast(x, to=onnx_type(like.dtype), saturate=saturate, round_mode=round_mode)


@cast.checks
@cast_like.checks
def _check_round_mode(*inputs: Any, round_mode: str, **others: Any) -> None:
    check_choice("round_mode", round_mode, ("up", "down", "nearest"))


@cast.gradient
@cast_like.gradient
def _(dy: Array, y: Array, x: Array, like: Array | None = None, **attributes: Any) -> Gradients:
    """Straight through any rounding between floats."""
    if not is_float(y.dtype):
        return [None, None]
    return [dy.astype(np.float64 if x.dtype == np.float64 else FLOAT32, copy=False), None]


@operator("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    dtype = numpy_type(to)
    if "O" in (x.dtype.kind, dtype.kind) or onnx_type(x.dtype).bitwidth != onnx_type(dtype).bitwidth:
        raise InputError(f"{x.dtype} and {dtype} are not numbers of one width")
    return x.view(dtype)
