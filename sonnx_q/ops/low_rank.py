"""An adapter's update as one node of the tape."""

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array, DType
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.kernels import low_rank as kernels
from sonnx_q.kernels.dispatch import dispatches_to
from sonnx_q.ops.composing import plus, times
from sonnx_q.ops.matmul import as_rows
from sonnx_q.ops.registry import INTERNAL, Gradients, expansion


@expansion("LowRank", domain=INTERNAL)
def low_rank(
    g: Builder, x: Value, down: Value, up: Value, base: Value | None = None, *, scale: float
) -> Value:
    """(x down * scale) up + base, where `base` has the shape of the result."""
    return plus(g, g("MatMul", times(g, g("MatMul", x, down), scale), up), base)


@low_rank.types
def _(x: DType | None, *others: DType | None, scale: float) -> list[DType | None]:
    return [x]


@low_rank.shapes
def _(node: ir.Node) -> None:
    if (x := sizes_of(node.inputs[0])) and (up := sizes_of(node.inputs[2])):
        node.outputs[0].shape = ir.Shape([*x[:-1], up[-1]])


@dispatches_to(kernels.update)
def _update(x: Array, down: Array, up: Array, scale: Array, base: Array | float = 0) -> Array:
    return (x @ down * scale) @ up + base


@dispatches_to(kernels.gradients)
def _gradients(dy: Array, x: Array, down: Array, up: Array, scale: Array) -> list[Array]:
    of_narrow = dy @ up.T * scale
    return [of_narrow @ down.T, x.T @ of_narrow, (x @ down * scale).T @ dy]


@low_rank.on_arrays
def _(x: Array, down: Array, up: Array, *base: Array, scale: float) -> Array:
    if x.shape[-1:] != down.shape[:1]:
        raise InputError(f"shapes {x.shape} and {down.shape} cannot be multiplied")
    y = _update(as_rows(x), down, up, np.array(scale, x.dtype), *map(as_rows, base))
    return y.reshape(*x.shape[:-1], up.shape[1])


@low_rank.gradient
def _(dy: Array, y: Array, x: Array, down: Array, up: Array, *base: Array, scale: float) -> Gradients:
    dx, *of_factors = _gradients(as_rows(dy), as_rows(x), down, up, np.array(scale, x.dtype))
    return [dx.reshape(x.shape), *of_factors, dy]
