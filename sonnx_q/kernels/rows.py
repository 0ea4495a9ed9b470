"""Steps that work along axes: softmax, norms and reductions."""

from collections.abc import Sequence
from typing import Literal

from sonnx_q.kernels.elementwise import QuantParams
from sonnx_q.kernels.kernel import Kernel

BYTE_RANGE = Kernel("byte_range")
"""The uint8 scale and zero point that cover a tensor and 0."""
MOMENTS = Kernel("moments")
"""For each channel of x and z, channels last: both means, the variance of x, and the covariance."""


def softmax(axis: int) -> Kernel:
    return Kernel("softmax", {"axis": axis})


def log_softmax(axis: int) -> Kernel:
    return Kernel("softmax", {"axis": axis, "log": True})


def normalize(axis: int, center: bool, epsilon: float) -> Kernel:
    """Of x, a gain and a bias: a layer norm, or without `center` an RMS norm."""
    return Kernel("normalize", {"axis": axis, "center": center, "epsilon": epsilon})


def normalize_gradient(center: bool, epsilon: float) -> Kernel:
    """Of the matrices dy and x, and the gain: dx, and the gradients of gain and bias as two rows."""
    return Kernel("normalize_gradient", {"center": center, "epsilon": epsilon})


def reduce(
    kind: Literal["sum", "mean", "max", "min", "absmax"],
    axes: Sequence[int] = (),
    keepdims: bool = True,
    first_axis: int = 0,
    from_bytes: QuantParams | None = None,
) -> Kernel:
    """Over `axes` or, if there are none, over all from `first_axis` on."""
    settings = {"kind": kind, "axes": axes or None, "keepdims": keepdims, "first_axis": first_axis}
    return Kernel("reduce", settings | (from_bytes.settings("input") if from_bytes else {}))


def reduce_integers(op: Literal["add", "mul", "max", "min"], axes: Sequence[int], keepdims: bool) -> Kernel:
    return Kernel("reduce_integers", {"op": op, "axes": axes or None, "keepdims": keepdims})


def cumulative_sum(exclusive: bool, reverse: bool) -> Kernel:
    """Of x and the axis."""
    return Kernel("cumulative_sum", {"exclusive": exclusive, "reverse": reverse})
