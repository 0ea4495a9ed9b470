"""Matrix products."""

import math

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.kernels.dispatch import dispatches_to
from sonnx_q.ops import dispatch
from sonnx_q.ops.arguments import check_broadcasts, check_one_type, check_rank
from sonnx_q.ops.elementwise import unbroadcast
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.traits import matrix_axes

_product = dispatches_to(dispatch.product)(np.matmul)


@dispatches_to(dispatch.summed_over_rows)
def _summed_over_rows(a: Array, b: Array) -> Array:
    return a.T @ b


@dispatches_to(dispatch.product)
def affine(a: Array, b: Array, bias: Array) -> Array:
    """Of two matrices, and a bias for each column."""
    return a @ b + bias


def as_rows(x: Array) -> Array:
    """A matrix with a row for each vector along the last axis."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@operator("MatMul", widen=True, weight_axes=matrix_axes)
def matmul(a: Array, b: Array) -> Array:
    check_one_type(a, b)
    if not (a.ndim and b.ndim and a.shape[-1] == b.shape[max(b.ndim - 2, 0)]):
        raise InputError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    if b.ndim == 2:  # one large product, where NumPy would make one for each batch
        return _product(as_rows(a), b).reshape(*a.shape[:-1], b.shape[1])
    return _product(a, b)


def _weight_gradient(dy: Array, a: Array, b: Array) -> Array:
    """Of the matrix in `a @ b`, laid out as `b` is: it is often the transposed view of a parameter."""
    rows = as_rows(a), as_rows(dy)
    return _summed_over_rows(*rows) if b.flags.c_contiguous else _summed_over_rows(*rows[::-1]).T


@matmul.gradient
def matmul_gradients(dy: Array, y: Array, a: Array, b: Array) -> Gradients:
    if b.ndim == 2:
        return [lambda: matmul(dy, b.T), lambda: _weight_gradient(dy, a, b)]
    right, dy = (b[:, None], dy[..., None]) if b.ndim == 1 else (b, dy)
    left, dy = (a[None], dy[..., None, :]) if a.ndim == 1 else (a, dy)
    return [
        lambda: unbroadcast(_product(dy, right.mT), left.shape).reshape(a.shape),
        lambda: unbroadcast(_product(left.mT, dy), right.shape).reshape(b.shape),
    ]


def _swapped(x: Array, swap: int) -> Array:
    return x.mT if swap and x.ndim > 1 else x


def _scaled(x: Array, factor: float) -> Array:
    if factor == 1:
        return x
    whole = x.dtype.kind in "iu" and factor == int(factor)  # float64 would round large integers
    return x * (np.array(int(factor)).astype(x.dtype) if whole else factor)


@operator("Gemm", widen=True, weight_axes=matrix_axes)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    check_rank("A", a, 1)
    check_one_type(a, c)
    if b.ndim != 2:
        raise InputError(f"B has shape {b.shape}; expected a matrix")
    y = _scaled(matmul(_swapped(a, transA), _swapped(b, transB)), alpha)
    check_broadcasts("C", c, y.shape)
    if c is not None and beta:
        term = _scaled(c, beta)
        y = np.add(y, term, out=y if y.dtype == term.dtype else None)
    return y.astype(a.dtype, copy=False)


@gemm.gradient
def _(
    dy: Array,
    y: Array,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Gradients:
    left, right, scaled = _swapped(a, transA), _swapped(b, transB), _scaled(dy, alpha)
    return [
        lambda: _swapped(matmul(scaled, right.T), transA),
        lambda: _swapped(_weight_gradient(scaled, left, right), transB),
        None if c is None else lambda: _scaled(unbroadcast(dy, c.shape), beta),
    ]
