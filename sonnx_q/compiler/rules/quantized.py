"""8-bit tensors with one constant scale and zero point."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.rules.types import BYTES
from sonnx_q.compiler.view import View
from sonnx_q.formats.dtypes import FLOAT32, DType
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.ops.registry import attributes


class QuantParams(NamedTuple):
    dtype: DType
    scale: np.float32
    zero: int


def params_of(
    view: View, codes: ir.Value, scale: ir.Value, zero_point: ir.Value | None
) -> QuantParams | None:
    dtype = dtype_of(codes)
    if dtype is None or dtype not in BYTES or dtype_of(scale) != FLOAT32:
        return None
    step, zero = view.scalar(scale), 0 if zero_point is None else view.scalar(zero_point)
    if step is None or zero is None or not 1e-15 < step < 1e15:
        return None
    return QuantParams(dtype, np.float32(step), int(zero))


def dequantized(
    view: View, value: ir.Value | None, readers: int | None = None
) -> tuple[ir.Value, QuantParams] | None:
    """The bytes that a float32 value is made from."""
    node = view.producer(value, "DequantizeLinear", readers=readers)
    if node is None or dtype_of(value) != FLOAT32 or attributes(node)["block_size"]:
        return None
    codes, scale, zero_point = operands(node, 3)
    params = params_of(view, codes, scale, zero_point)
    return None if params is None else (codes, params)


def quantized(view: View, codes: ir.Value) -> tuple[ir.Value, QuantParams] | None:
    """The float32 value that bytes are made from."""
    node = view.producer(codes, "QuantizeLinear")
    if (
        node is None
        or attributes(node)["block_size"]
        or attributes(node)["precision"] not in (0, ir.DataType.FLOAT)
    ):
        return None
    x, scale, zero_point = operands(node, 3)
    params = params_of(view, codes, scale, zero_point)
    return None if params is None or dtype_of(x) != FLOAT32 else (x, params)
