"""Matrix products. With these dispatched too, a pass wakes no BLAS threads to compete with the kernels'."""

from sonnx_q.formats.dtypes import Array
from sonnx_q.kernels.machine import Declined, try_step

_MANY_ROWS = 96  # from here on, it pays to pack all of the right operand first


def product(a: Array, b: Array) -> Array:
    if min(a.ndim, b.ndim) < 2 or 1 in (a.shape[-2], b.shape[-1]):
        raise Declined("a vector is quicker in BLAS, which packs nothing for it")
    if b.ndim == 2 and len(a) >= _MANY_ROWS:
        return try_step("linear", a, kind="floats", weights=b[None, None])
    return try_step("matmul", a, b)


def summed_over_rows(a: Array, b: Array) -> Array:
    """As the gradient of a convolution's filters of one tap, with a pixel for each row."""
    return try_step("filter_gradient", b.T[None], a.T[None], kernel=[1])[..., 0]
