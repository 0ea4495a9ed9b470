"""8-bit tensors with one constant scale and zero point."""

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.rules.types import BYTES
from sonnx_q.formats.dtypes import FLOAT32
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.quantized import QuantizedTensor
from sonnx_q.kernels.elementwise import QuantParams as QuantParams
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.analysis import Analysis


def params_of(
    analysis: Analysis, codes: ir.Value, scale: ir.Value, zero_point: ir.Value | None
) -> QuantParams | None:
    dtype = dtype_of(codes)
    if dtype is None or dtype not in BYTES or dtype_of(scale) != FLOAT32:
        return None
    step, zero = analysis.scalar(scale), 0 if zero_point is None else analysis.scalar(zero_point)
    if step is None or zero is None or not 1e-15 < step < 1e15:
        return None
    return QuantParams(dtype, np.float32(step), int(zero))


def _with_params(
    analysis: Analysis, value: ir.Value, tensor: QuantizedTensor | None
) -> tuple[ir.Value, QuantParams] | None:
    if tensor is None or tensor.block_size:
        return None
    params = params_of(analysis, tensor.codes, tensor.scale, tensor.zero_point)
    return None if params is None else (value, params)


def dequantized(analysis: Analysis, value: ir.Value | None) -> tuple[ir.Value, QuantParams] | None:
    """The bytes that a float32 value is made from."""
    if analysis.producer(value, "DequantizeLinear") is None or dtype_of(value) != FLOAT32:
        return None
    tensor = QuantizedTensor.from_graph(value)
    return None if tensor is None else _with_params(analysis, tensor.codes, tensor)


def quantized(analysis: Analysis, codes: ir.Value) -> tuple[ir.Value, QuantParams] | None:
    """The float32 value that bytes are made from."""
    node = analysis.producer(codes, "QuantizeLinear")
    if node is None or attributes(node)["precision"] not in (0, ir.DataType.FLOAT):
        return None
    [x] = operands(node, 1)
    return _with_params(analysis, x, QuantizedTensor.written_by(node)) if dtype_of(x) == FLOAT32 else None
