"""Arithmetic with broadcasting."""

from functools import partial, reduce

import numpy as np

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.formats.dtypes import Array, is_integer, limits
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.kernels.formulas import fused, minus, plus, times
from sonnx_q.ops.arguments import check_choice, check_one_type, single
from sonnx_q.ops.elementwise import unbroadcast
from sonnx_q.ops.registry import Gradients, operator


@operator("Add", widen=True)
def add(a: Array, b: Array) -> Array:
    check_one_type(a, b)
    return plus(a, b)


@add.gradient
def _(dy: Array, y: Array, *terms: Array) -> Gradients:
    return [partial(unbroadcast, dy, x.shape) for x in terms]


@operator("Sub", widen=True)
def sub(a: Array, b: Array) -> Array:
    check_one_type(a, b)
    return minus(a, b)


@sub.gradient
def _(dy: Array, y: Array, a: Array, b: Array) -> Gradients:
    return [lambda: unbroadcast(dy, a.shape), lambda: -unbroadcast(dy, b.shape)]


@operator("Mul", widen=True)
def mul(a: Array, b: Array) -> Array:
    check_one_type(a, b)
    return times(a, b)


@mul.gradient
def _(dy: Array, y: Array, a: Array, b: Array) -> Gradients:
    return [lambda: unbroadcast(times(dy, b), a.shape), lambda: unbroadcast(times(dy, a), b.shape)]


def _check_divisor(a: Array, b: Array) -> None:
    check_one_type(a, b)
    if is_integer(b.dtype) and a.size and not b.all():
        raise InputError("an integer is divided by zero")


@operator("Div", widen=True)
def div(a: Array, b: Array) -> Array:
    _check_divisor(a, b)
    return (a - np.fmod(a, b)) // b if is_integer(a.dtype) else a / b


@div.gradient
def _(dy: Array, y: Array, a: Array, b: Array) -> Gradients:
    return [lambda: unbroadcast(dy / b, a.shape), lambda: -unbroadcast(dy * y, b.shape) / b]


@operator("Mod", widen=True)
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    check_choice("fmod", fmod, (0, 1))
    _check_divisor(a, b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


@mod.gradient
def _(dy: Array, y: Array, a: Array, b: Array, *, fmod: int) -> Gradients:
    return [lambda: unbroadcast(dy, a.shape), lambda: unbroadcast(dy * np.rint((y - a) / b), b.shape)]


def _float_power(x: Array, exponent: Array) -> Array:
    if exponent.size == 1 and exponent.ndim <= x.ndim and (count := exponent.item()) in (1, 2, 3):
        return reduce(np.multiply, [x] * int(count))  # far quicker than `power` of a negative base
    return np.power(x, exponent).astype(x.dtype, copy=False)


@operator("Pow", widen=True)
def power(x: Array, exponent: Array) -> Array:
    if not (is_integer(x.dtype) and is_integer(exponent.dtype)):
        return _float_power(x, exponent).astype(x.dtype, copy=False)
    # Only a base of 1 or -1 survives the truncation of a negative power.
    y = np.power(x, np.abs(exponent.astype(np.int64)))
    return np.where((exponent < 0) & (np.abs(x) != 1), 0, y).astype(x.dtype)


@power.gradient
def _(dy: Array, y: Array, x: Array, exponent: Array) -> Gradients:
    p = exponent.astype(dy.dtype)
    return [
        lambda: unbroadcast(dy * p * _float_power(x, np.where(p == 0, 1, p - 1)), x.shape),
        lambda: unbroadcast(dy * np.where(x == 0, 0, y * np.log(x)), exponent.shape),
    ]


@operator("Sum", widen=True)
def total(*terms: Array) -> Array:
    check_one_type(*terms)
    return reduce(np.add, terms)


total.gradient_rule = add.gradient_rule


@operator("Mean", widen=True)
def mean(*terms: Array) -> Array:
    return total(*terms) / len(terms)


@mean.gradient
def _(dy: Array, y: Array, *terms: Array) -> Gradients:
    return [unbroadcast(dy, x.shape) / len(terms) for x in terms]


@operator("Max", widen=True)
def maximum(*operands: Array) -> Array:
    check_one_type(*operands)
    return reduce(np.maximum, operands)


@operator("Min", widen=True)
def minimum(*operands: Array) -> Array:
    check_one_type(*operands)
    return reduce(np.minimum, operands)


@total.checks
@mean.checks
@maximum.checks
@minimum.checks
def _(*operands: Value | None) -> None:
    if any(x is None for x in operands):
        raise InvalidModelError("none of its inputs may be left out")


@maximum.gradient
@minimum.gradient
def _(dy: Array, y: Array, *operands: Array) -> Gradients:
    """Operands that tie share the gradient."""
    chosen = [(x == y).astype(dy.dtype) for x in operands]
    share = dy / sum(chosen)
    return [unbroadcast(share * mask, x.shape) for x, mask in zip(operands, chosen, strict=True)]


@operator("Clip", widen=True)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    check_one_type(x, low, high)
    lowest, highest = limits(x.dtype) if is_integer(x.dtype) else (-np.inf, np.inf)
    return np.clip(
        x, lowest if low is None else single("min", low), highest if high is None else single("max", high)
    )


@fused
def _where_unchanged(dy: Array, x: Array, y: Array) -> Array:
    return dy * (x == y)


@clip.gradient
def _(dy: Array, y: Array, x: Array, low: Array | None = None, high: Array | None = None) -> Gradients:
    def of_bound(bound: Array) -> Array:
        return np.reshape(dy.sum(where=(y != x) & (y == bound.item())), bound.shape)

    return [
        _where_unchanged(dy, x, y),
        *(None if bound is None else partial(of_bound, bound) for bound in (low, high)),
    ]


@clip.upgrade(before=11)
def _(g: Builder, x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    return g("Clip", x, *(None if bound is None else clamped_like(g, bound, x) for bound in (min, max)))


def clamped_like(g: Builder, number: float, x: Value) -> Value:
    """An old float attribute as a scalar of the type of `x`."""
    if (dtype := dtype_of(x)) is None:
        return g("CastLike", np.float32(number), x)
    return g.constant(
        np.array(np.clip(number, *limits(dtype)) if np.isfinite(number) else number).astype(dtype)
    )
