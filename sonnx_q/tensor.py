"""SINGA's `tensor` module. Unlike SINGA's, these functions are recorded, for gradients and for export."""

import math
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from sonnx_q import autograd
from sonnx_q.autograd import abs, ceil, exp, log, sigmoid, sign, sqrt, tanh
from sonnx_q.eager.device import Device
from sonnx_q.eager.tensor import Tensor, alike, array_from, as_tensor, call, element_type, line_of
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import BFLOAT16, Array

__all__ = [
    "PlaceHolder",
    "Tensor",
    "abs",
    "add",
    "add_column",
    "add_row",
    "average",
    "axpy",
    "bernoulli",
    "bfloat16",
    "ceil",
    "concatenate",
    "contiguous",
    "copy_data_to_from",
    "div",
    "einsum",
    "eltwise_mult",
    "eq",
    "exp",
    "float16",
    "float32",
    "from_numpy",
    "from_raw_tensor",
    "from_raw_tensors",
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
    "repeat",
    "reshape",
    "sigmoid",
    "sign",
    "sizeof",
    "softmax",
    "sqrt",
    "square",
    "sub",
    "sum",
    "sum_columns",
    "sum_rows",
    "tanh",
    "tensordot",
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
contiguous, repeat = Tensor.contiguous, Tensor.repeat
lt, le, gt, ge, eq = Tensor.__lt__, Tensor.__le__, Tensor.__gt__, Tensor.__ge__, Tensor.__eq__


def _stored(y: Tensor, out: Tensor | None) -> Tensor:
    return y if out is None else out.copy_from(y)


def _storing(method: Callable[[Tensor, Any], Tensor]) -> Callable[..., Tensor]:
    def function(self: Tensor, other: Any, ret: Tensor | None = None) -> Tensor:
        """The result is also copied into `ret`, if that is given."""
        return _stored(method(self, other), ret)

    return function


add, sub, eltwise_mult, div = map(
    _storing, (Tensor.__add__, Tensor.__sub__, Tensor.__mul__, Tensor.__truediv__)
)


def pow(a: Any, b: Any, out: Tensor | None = None) -> Tensor:
    return _stored(autograd.pow(a, b), out)


def from_numpy(np_array: Array, dev: Device | None = None) -> Tensor:
    """A copy, with float64 and int64 narrowed to 32 bits. `Tensor(data=...)` keeps any type."""
    array = array_from(np_array)
    return Tensor(array.shape, dev, _NARROWER.get(array.dtype, array.dtype)).copy_from(array)


def from_raw_tensor(t: Array) -> Tensor:
    """A Tensor from another's `data`."""
    return Tensor(data=t)


def from_raw_tensors(tt: Iterable[Array]) -> list[Tensor]:
    return list(map(from_raw_tensor, tt))


def copy_data_to_from(dst: Tensor, src: Tensor, size: int, dst_offset: int = 0, src_offset: int = 0) -> None:
    """Copy a run of elements, counted in row-major order."""
    for name, x, offset in ("dst", dst, dst_offset), ("src", src, src_offset):
        if not 0 <= offset <= offset + size <= x.size():
            raise InputError(f"{name} has {x.size()} elements, so not {size} from offset {offset} on")
    values, run = dst.data.flatten(), src.data.reshape(-1)[src_offset : src_offset + size]
    values[dst_offset : dst_offset + size] = Tensor((size,), dtype=dst.dtype).copy_from(run).data
    dst.copy_from(values)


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


def softmax(t: Tensor, out: Tensor | None = None) -> Tensor:
    """Along the last axis."""
    return _stored(call("Softmax", t), out)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return autograd.cat(tensors, axis)


def sum(t: Tensor, axis: int | Sequence[int] | None = None, out: Tensor | None = None) -> Tensor:
    """Without the summed axes. A total has shape (1,)."""
    y = autograd.reduce_sum(t, axis, keepdims=0)
    return _stored(y if y.shape else y.reshape([1]), out)


def sum_rows(M: Tensor) -> Tensor:
    """The sum of a matrix's rows, as a matrix of one row."""
    return autograd.reduce_sum(M, 0)


def sum_columns(M: Tensor) -> Tensor:
    """The sum of a matrix's columns, as a matrix of one column."""
    return autograd.reduce_sum(M, 1)


def add_row(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """Each row of M becomes alpha * v + beta * row."""
    return _add_line(alpha * line_of(M, v, 1), beta, M)


def add_column(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """Each column of M becomes alpha * v + beta * column."""
    return _add_line(alpha * line_of(M, v, 0), beta, M)


def _add_line(line: Tensor, beta: float, M: Tensor) -> Tensor:
    M *= beta
    M += line
    return M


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


def tensordot(A: Tensor, B: Tensor, axes: int | Sequence[Any] = 2) -> Tensor:
    """As NumPy's. A total has shape (1, 1), as in SINGA."""
    summed = (range(-axes, 0), range(axes)) if isinstance(axes, int) else [np.ravel(x).tolist() for x in axes]
    left, right = list(string.ascii_lowercase[: A.ndim()]), list(string.ascii_uppercase[: B.ndim()])
    try:
        for i, j in zip(*summed, strict=True):
            if A.shape[i] != B.shape[j] or right[j].islower() or left[i] in right:
                raise ValueError
            right[j] = left[i]
    except (ValueError, IndexError):
        raise InputError(f"shapes {A.shape} and {B.shape} cannot be summed over axes {axes}") from None
    kept = [letter for letter in left + right if letter not in left or letter not in right]
    y = einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", A, B)
    return y if kept else y.reshape([1, 1])


def axpy(alpha: float, x: Tensor, y: Tensor) -> Tensor:
    """y += alpha * x."""
    y += alpha * x
    return y
