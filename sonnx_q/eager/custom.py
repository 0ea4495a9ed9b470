"""The tape node that a program's own `autograd.Operator` leaves on the tape. It has no ONNX form."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sonnx_q.eager.tensor import array_from
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.registry import Gradients, operator


@operator("Custom", domain="sonnx_q.custom")
def custom(*inputs: Array, operation: Any, take_results: Callable[[], Sequence[Array]]) -> tuple[Array, ...]:
    """`forward` has run already, since only that tells how many results there are."""
    return tuple(take_results())


@custom.gradient
def _(
    dys: tuple[Array | None, ...], ys: tuple[Array, ...], *inputs: Array, operation: Any, **_: Any
) -> Gradients:
    given = operation.backward(
        *(np.zeros_like(y) if dy is None else dy.copy() for dy, y in zip(dys, ys, strict=True))
    )
    listed = given if isinstance(given, tuple | list) else [given]
    dxs = [None if dx is None else array_from(dx).copy() for dx in listed]
    where = f"{type(operation).__name__}.backward"
    if len(dxs) != len(inputs):
        raise InputError(
            f"{where} gave {len(dxs)} gradients; expected one, or None, for each of {len(inputs)} inputs"
        )
    for dx, x in zip(dxs, inputs, strict=True):
        if dx is not None and dx.shape != x.shape:
            raise InputError(f"{where} gave a gradient of shape {dx.shape} for an input of shape {x.shape}")
    return dxs
