"""SINGA's `tensor` module. Unlike SINGA's, these functions are recorded, for gradients and for export."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sonnx_q import autograd
from sonnx_q.autograd import abs, ceil, exp, log, pow, sigmoid, sign, sqrt, tanh
from sonnx_q.core.device import Device
from sonnx_q.core.eager import alike, as_tensor, call
from sonnx_q.core.tensor import Tensor, array_from, element_type
from sonnx_q.formats.dtypes import BFLOAT16, Array

__all__ = [
    "PlaceHolder",
    "Tensor",
    "abs",
    "add",
    "average",
    "axpy",
    "bernoulli",
    "bfloat16",
    "ceil",
    "concatenate",
    "div",
    "einsum",
    "eltwise_mult",
    "eq",
    "exp",
    "float16",
    "float32",
    "from_numpy",
    "from_raw_tensor",
    "gaussian",
    "ge",
    "gt",
    "int32",
    "int64",
    "le",
    "log",
    "lt",
    "mult",
    "ones",
    "ones_like",
    "pow",
    "product",
    "random",
    "reshape",
    "sigmoid",
    "sign",
    "sizeof",
    "softmax",
    "sqrt",
    "square",
    "sub",
    "sum",
    "tanh",
    "to_host",
    "to_numpy",
    "transpose",
    "uniform",
    "zeros",
    "zeros_like",
]

float32, float16, int32 = 0, 1, 2
int64, bfloat16 = np.dtype(np.int64), BFLOAT16
PlaceHolder = Tensor

_NARROWER = {np.dtype(np.float64): float32, int64: int32}

reshape, transpose, to_host = Tensor.reshape, Tensor.transpose, Tensor.clone
add, sub, eltwise_mult, div = Tensor.__add__, Tensor.__sub__, Tensor.__mul__, Tensor.__truediv__
lt, le, gt, ge, eq = Tensor.__lt__, Tensor.__le__, Tensor.__gt__, Tensor.__ge__, Tensor.__eq__


def from_numpy(np_array: Array, dev: Device | None = None) -> Tensor:
    """A copy, with float64 and int64 narrowed to 32 bits. `Tensor(data=...)` keeps any type."""
    array = array_from(np_array)
    return Tensor(array.shape, dev, _NARROWER.get(array.dtype, array.dtype)).copy_from(array)


def from_raw_tensor(t: Array) -> Tensor:
    """A Tensor from another's `data`."""
    return Tensor(data=t)


def to_numpy(t: Tensor) -> Array:
    return array_from(t).copy()


def zeros(shape: Sequence[int], device: Device | None = None) -> Tensor:
    return Tensor(shape, device)


def ones(shape: Sequence[int], device: Device | None = None) -> Tensor:
    return Tensor(shape, device).set_value(1)


def random(shape: Sequence[int], device: Device | None = None) -> Tensor:
    """Uniform between 0 and 1."""
    return Tensor(shape, device).uniform(0, 1)


def zeros_like(t: Tensor) -> Tensor:
    return Tensor(t.shape, dtype=t.dtype)


def ones_like(t: Tensor) -> Tensor:
    return zeros_like(t).set_value(1)


def gaussian(mean: float, std: float, t: Tensor) -> Tensor:
    return t.gaussian(mean, std)


def uniform(low: float, high: float, t: Tensor) -> Tensor:
    return t.uniform(low, high)


def bernoulli(p: float, t: Tensor) -> Tensor:
    return t.bernoulli(p)


def product(shape: Sequence[int]) -> int:
    return math.prod(shape)


def sizeof(dtype: Any) -> int:
    return element_type(dtype).itemsize


def square(t: Tensor) -> Tensor:
    return t * t


def softmax(t: Tensor) -> Tensor:
    """Along the last axis."""
    return call("Softmax", t)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return autograd.cat(tensors, axis)


def sum(t: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """Without the summed axes. A total has shape (1,)."""
    y = autograd.reduce_sum(t, axis, keepdims=0)
    return y if y.shape else y.reshape([1])


def average(t: Tensor, axis: int | None = None) -> Tensor | float:
    """The means along an axis or, as a float, the mean of everything."""
    y = autograd.reduce_mean(as_tensor(t), axis, keepdims=0)
    return y if y.shape else float(y)


def mult(A: Tensor, B: Tensor, C: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """alpha * A @ B + beta * C, which is stored in `C` if that is given."""
    y = A @ B if alpha == 1 else alpha * (A @ B)
    return y if C is None else C.copy_from(y + beta * C)


def einsum(ops: str, *args: Tensor) -> Tensor:
    return call("Einsum", *alike(*args), equation=ops)


def axpy(alpha: float, x: Tensor, y: Tensor) -> Tensor:
    """y += alpha * x."""
    y += alpha * x
    return y
