"""SINGA's `tensor` module. Unlike SINGA's, these functions are recorded, for gradients and for export.

Operands that do not fit each other raise `InputError`.

Attributes:
    float32: SINGA's code for the type, 0. A NumPy dtype serves wherever a code does.
    float16: Its code, 1.
    int32: Its code, 2.
    int64: The NumPy dtype, since SINGA has no code for it.
    bfloat16: That of `ml_dtypes`.
"""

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


def _storing(method: Callable[[Tensor, Any], Tensor], name: str, result: str) -> Callable[..., Tensor]:
    def function(self: Tensor, other: Any, ret: Tensor | None = None) -> Tensor:
        return _stored(method(self, other), ret)

    function.__doc__ = f"""{method.__doc__} The result is also copied into `ret`, if that is given.

    Example:
        >>> tensor.{name}(m[0], 2)
        {result}
    """
    return function


add = _storing(Tensor.__add__, "add", "[3. 4. 5.]")
sub = _storing(Tensor.__sub__, "sub", "[-1.  0.  1.]")
eltwise_mult = _storing(Tensor.__mul__, "eltwise_mult", "[2. 4. 6.]")
div = _storing(Tensor.__truediv__, "div", "[0.5 1.  1.5]")


def pow(a: Any, b: Any, out: Tensor | None = None) -> Tensor:
    """`a ** b`. The result is also copied into `out`, if that is given.

    Example:
        >>> tensor.pow(m[0], 2)
        [1. 4. 9.]
    """
    return _stored(autograd.pow(a, b), out)


def from_numpy(np_array: Array, dev: Device | None = None) -> Tensor:
    """A copy of `np_array` on the device `dev`, with float64 and int64 narrowed to 32 bits.

    `Tensor(data=...)` keeps any type.

    Raises:
        InputError: If an integer does not fit 32 bits.

    Example:
        >>> tensor.from_numpy(np.ones(2)).data
        array([1., 1.], dtype=float32)
    """
    array = array_from(np_array)
    return Tensor(array.shape, dev, _NARROWER.get(array.dtype, array.dtype)).copy_from(array)


def from_raw_tensor(t: Array) -> Tensor:
    """A Tensor with a copy of `t`, which is another's `data`.

    Example:
        >>> tensor.from_raw_tensor(w.data)
        [1. 2.]
    """
    return Tensor(data=t)


def from_raw_tensors(tt: Iterable[Array]) -> list[Tensor]:
    """`from_raw_tensor` of each array in `tt`.

    Example:
        >>> tensor.from_raw_tensors([w.data, w.data])
        [[1. 2.], [1. 2.]]
    """
    return list(map(from_raw_tensor, tt))


def copy_data_to_from(dst: Tensor, src: Tensor, size: int, dst_offset: int = 0, src_offset: int = 0) -> None:
    """Copy `size` elements from `src` at `src_offset` to `dst` at `dst_offset`, counted row by row.

    Example:
        >>> tensor.copy_data_to_from(w, m, 2, src_offset=3)
        >>> w
        [4. 5.]
    """
    for name, x, offset in ("dst", dst, dst_offset), ("src", src, src_offset):
        if not 0 <= offset <= offset + size <= x.size():
            raise InputError(f"{name} has {x.size()} elements, so not {size} from offset {offset} on")
    values, run = dst.data.flatten(), src.data.reshape(-1)[src_offset : src_offset + size]
    values[dst_offset : dst_offset + size] = Tensor((size,), dtype=dst.dtype).copy_from(run).data
    dst.copy_from(values)


def to_numpy(t: Tensor) -> Array:
    """A copy of the values of `t`.

    Example:
        >>> tensor.to_numpy(w)
        array([1., 2.], dtype=float32)
    """
    return array_from(t).copy()


def zeros(shape: Sequence[int], device: Device | None = None) -> Tensor:
    """float32 zeros of `shape`, on `device`.

    Example:
        >>> tensor.zeros((1, 2))
        [[0. 0.]]
    """
    return Tensor(shape, device)


def ones(shape: Sequence[int], device: Device | None = None) -> Tensor:
    """float32 ones of `shape`, on `device`.

    Example:
        >>> tensor.ones((1, 2))
        [[1. 1.]]
    """
    return Tensor(shape, device).set_value(1)


def random(shape: Sequence[int], device: Device | None = None) -> Tensor:
    """Random float32 numbers from 0 to 1, of `shape`, on `device`.

    Example:
        >>> noise = tensor.random((2, 3))
    """
    return Tensor(shape, device).uniform(0, 1)


def zeros_like(t: Tensor) -> Tensor:
    """Zeros of the shape and type of `t`.

    Example:
        >>> tensor.zeros_like(w)
        [0. 0.]
    """
    return Tensor(t.shape, dtype=t.dtype)


def ones_like(t: Tensor) -> Tensor:
    """Ones of the shape and type of `t`.

    Example:
        >>> tensor.ones_like(w)
        [1. 1.]
    """
    return zeros_like(t).set_value(1)


def gaussian(mean: float, std: float, t: Tensor) -> Tensor:
    """`t.gaussian(mean, std)`, which fills `t` and returns it.

    Example:
        >>> noise = tensor.gaussian(0, 0.1, Tensor((2, 3)))
    """
    return t.gaussian(mean, std)


def uniform(low: float, high: float, t: Tensor) -> Tensor:
    """`t.uniform(low, high)`, which fills `t` and returns it.

    Example:
        >>> noise = tensor.uniform(-1, 1, Tensor((2, 3)))
    """
    return t.uniform(low, high)


def bernoulli(p: float, t: Tensor) -> Tensor:
    """`t.bernoulli(p)`, which fills `t` and returns it.

    Example:
        >>> mask = tensor.bernoulli(0.9, Tensor((2, 3)))
    """
    return t.bernoulli(p)


def product(shape: Sequence[int]) -> int:
    """The number of elements in a tensor of `shape`.

    Example:
        >>> tensor.product((2, 3))
        6
    """
    return math.prod(shape)


def sizeof(dtype: Any) -> int:
    """The bytes of one element of `dtype`.

    Example:
        >>> tensor.sizeof(tensor.float16)
        2
    """
    return element_type(dtype).itemsize


def square(t: Tensor) -> Tensor:
    """`t * t`.

    Example:
        >>> tensor.square(w)
        [1. 4.]
    """
    return t * t


def softmax(t: Tensor, out: Tensor | None = None) -> Tensor:
    """`exp(t)` over its sum along the last axis. The result is also copied into `out`, if that is given.

    Example:
        >>> tensor.softmax(w)
        [0.269 0.731]
    """
    return _stored(call("Softmax", t), out)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """The `tensors`, joined along `axis`.

    Example:
        >>> tensor.concatenate([w, w], 0)
        [1. 2. 1. 2.]
    """
    return autograd.cat(tensors, axis)


def sum(t: Tensor, axis: int | Sequence[int] | None = None, out: Tensor | None = None) -> Tensor:
    """The sums of `t` along `axis`, which goes, or its total with shape (1,). `out` gets a copy.

    Example:
        >>> tensor.sum(m, 1), tensor.sum(m)
        ([ 6. 15.], [21.])
    """
    y = autograd.reduce_sum(t, axis, keepdims=0)
    return _stored(y if y.shape else y.reshape([1]), out)


def sum_rows(M: Tensor) -> Tensor:
    """The sum of the rows of `M`, as a matrix of one row.

    Example:
        >>> tensor.sum_rows(m)
        [[5. 7. 9.]]
    """
    return autograd.reduce_sum(M, 0)


def sum_columns(M: Tensor) -> Tensor:
    """The sum of the columns of `M`, as a matrix of one column.

    Example:
        >>> tensor.sum_columns(m)
        [[ 6.]
         [15.]]
    """
    return autograd.reduce_sum(M, 1)


def add_row(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """In place, each row of `M` becomes `alpha * v + beta * row`. Returns `M`.

    Example:
        >>> tensor.add_row(-1, m[0], 1, m)
        [[0. 0. 0.]
         [3. 3. 3.]]
    """
    return _add_line(alpha * line_of(M, v, 1), beta, M)


def add_column(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """In place, each column of `M` becomes `alpha * v + beta * column`. Returns `M`.

    Example:
        >>> tensor.add_column(10, w, 1, m)
        [[11. 12. 13.]
         [24. 25. 26.]]
    """
    return _add_line(alpha * line_of(M, v, 0), beta, M)


def _add_line(line: Tensor, beta: float, M: Tensor) -> Tensor:
    M *= beta
    M += line
    return M


def average(t: Tensor, axis: int | None = None) -> Tensor | float:
    """The means of `t` along `axis` or, as a float, the mean of everything.

    Example:
        >>> tensor.average(m, 1), tensor.average(m)
        ([2. 5.], 3.5)
    """
    y = autograd.reduce_mean(as_tensor(t), axis, keepdims=0)
    return y if y.shape else float(y)


def mult(A: Tensor, B: Tensor, C: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """`alpha * A @ B + beta * C`, which is stored in `C` if that is given.

    Example:
        >>> tensor.mult(w, m)
        [ 9. 12. 15.]
    """
    y = A @ B if alpha == 1 else alpha * (A @ B)
    return y if C is None else C.copy_from(y + beta * C)


def einsum(ops: str, *args: Tensor) -> Tensor:
    """The sum of products of the Tensors `args` that the equation `ops` spells, as in NumPy.

    Example:
        >>> tensor.einsum("ij,ij->i", m, m)
        [14. 77.]
    """
    return call("Einsum", *alike(*args), equation=ops)


def tensordot(A: Tensor, B: Tensor, axes: int | Sequence[Any] = 2) -> Tensor:
    """The products of `A` and `B` summed over `axes`, as in NumPy. A total has shape (1, 1), as in SINGA.

    Example:
        >>> tensor.tensordot(m, m)
        [[91.]]
    """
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
    """`y += alpha * x`. Returns `y`.

    Example:
        >>> tensor.axpy(10, w, tensor.ones((2,)))
        [11. 21.]
    """
    y += alpha * x
    return y
