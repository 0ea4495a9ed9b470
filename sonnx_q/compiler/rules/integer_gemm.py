"""GEMMs of bytes: the integer operators, and float ones whose operands are both dequantized."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.rules.gemm_call import MOST_DEPTHWISE_TAPS, Arrange, GemmCall, by_column, geometry_of
from sonnx_q.compiler.rules.pools import window_of
from sonnx_q.compiler.rules.quantized import dequantized, params_of
from sonnx_q.compiler.rules.types import BYTES
from sonnx_q.compiler.rules.weights import (
    as_signed,
    quantized_constant,
)
from sonnx_q.compiler.step import Operand
from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import fixed_shape, rank_of, sizes_of
from sonnx_q.kernels import gemm
from sonnx_q.kernels.kernel import Weights
from sonnx_q.ops.registry import attributes, weight_axes
from sonnx_q.passes.analysis import Analysis

INTEGER_GEMMS = ("MatMulInteger", "ConvInteger")
QLINEAR_GEMMS = ("QLinearMatMul", "QLinearConv")
_LONGEST_K = 32768  # int32 holds any sum of this many products of bytes


def _use_integers(
    call: GemmCall, codes: Callable[[], Array], zeros: Array, offset: Array | None = None
) -> GemmCall:
    def weights(arrange: Arrange) -> Weights:
        signed, zero_points = as_signed(codes(), zeros)
        w = arrange(signed)
        if call.is_depthwise:
            return gemm.depthwise_weights((w - zero_points).astype(np.int16))
        by_phase = np.tile(zero_points, w.shape[0] * w.shape[3] // call.columns)
        return gemm.int8_weights(w, by_phase if by_phase.any() else None)

    call.weights, call.detail = weights, "int8"
    call.offset = np.zeros((), np.int32) if offset is None else offset
    call.layout += (zeros.tobytes(),)
    return call


def _with_run_time_weights(node: ir.Node, x: ir.Value, w: ir.Value, zero_point: Operand) -> GemmCall | None:
    if "Conv" in node.op_type:
        shape = sizes_of(w) or ()
        taps = tuple(n for n in shape[2:] if isinstance(n, int) and n > 0)
        if not taps or taps != shape[2:] or (window := window_of(node, taps)) is None:
            return None
        kernel = partial(gemm.integer_convolution, window, attributes(node)["group"])
        call = GemmCall("integer_convolution", x, 1, len(taps), w, kernel, ())
    elif (rank_of(x) or 0) > 1 and (rank_of(w) or 0) > 1:
        call = GemmCall("integer_matmul", x, 1, 0, w, gemm.integer_matmul, ())
    else:
        return None
    call.run_time_weights, call.detail = (w, zero_point), "int8"
    return call


def _integer_operands(node: ir.Node) -> Sequence[Any]:
    """In the order of a QLinear operator: x, its scale and zero point, the same of w, and the bias."""
    if node.op_type in QLINEAR_GEMMS:
        *factors, _, _, bias = operands(node, 9)
        return [*factors, bias]
    x, w, x_zero, w_zero, bias = operands(node, 5)
    return [x, None, x_zero, w, None, w_zero, bias]


def _run_time_integer_gemm(analysis: Analysis, node: ir.Node) -> GemmCall | None:
    """A QLinear operator whose scales are not single constants has been rewritten."""
    x, x_scale, x_zero, w, w_scale, w_zero, bias = _integer_operands(node)
    if w_zero is not None and rank_of(w_zero) not in (0, 1):
        return None
    if (call := _with_run_time_weights(node, x, w, w_zero)) is None:
        return None
    call.zero_point = x_zero
    if node.op_type in QLINEAR_GEMMS:
        left, right = params_of(analysis, x, x_scale, None), params_of(analysis, w, w_scale, None)
        if left is None or right is None or (bias is not None and sizes_of(bias) != (sizes_of(w) or ())[:1]):
            return None
        call.scale, call.run_time_offset = np.array([left.scale * right.scale]), bias
    return call


def of_two_activations(analysis: Analysis, node: ir.Node) -> GemmCall | None:
    """A MatMul of bytes that are both dequantized."""
    left, right = (dequantized(analysis, x) for x in node.inputs)
    if left is None or right is None:
        return None
    (x, a), (w, b) = left, right
    if call := _with_run_time_weights(node, x, w, np.array(b.zero, b.dtype)):
        call.zero_point, call.scale = np.array(a.zero, a.dtype), np.array([a.scale * b.scale])
    return call


def integer_gemm_of(analysis: Analysis, node: ir.Node) -> GemmCall | None:
    x, x_scale, x_zero, w, w_scale, w_zero, offset = _integer_operands(node)
    if not {dtype_of(x), dtype_of(w)} <= BYTES:
        return None
    if x_zero is not None and fixed_shape(x_zero) not in ((), (1,)):
        return None
    if not analysis.is_constant(w) or ((rank_of(w) or 0) > 2 and "Conv" not in node.op_type):
        return _run_time_integer_gemm(analysis, node)
    if (call := geometry_of(node, x, w)) is None:
        return None
    qlinear = node.op_type in QLINEAR_GEMMS
    by_filter = (w_zero, w_scale) if qlinear else (w_zero,)
    if call.kind == "convolution" and any(len(fixed_shape(p) or ()) > 1 for p in by_filter):
        return None
    zeros = np.zeros(call.columns, np.int8) if w_zero is None else by_column(analysis, w_zero, call.columns)
    if zeros is None:
        return None
    call.zero_point, offsets = x_zero, by_column(analysis, offset, call.columns)
    if qlinear:
        params, scales = params_of(analysis, x, x_scale, x_zero), by_column(analysis, w_scale, call.columns)
        if params is None or scales is None or (offset is not None and offsets is None):
            return None
        if offset is not None and fixed_shape(offset) != (call.columns,):
            return None
        call.scale = params.scale * scales
    return _use_integers(call, lambda: analysis.array(w), zeros, offsets)


def try_integers(analysis: Analysis, node: ir.Node, call: GemmCall, w: ir.Value) -> str:
    """Makes a product of two dequantized operands an integer one, or says why it is not."""
    activations, weights = dequantized(analysis, call.x), quantized_constant(analysis, w)
    if isinstance(weights, str) or weights.dtype not in BYTES or weights.rounded != FLOAT32:
        return "the weights are not 8-bit integers with float32 scales"
    if activations is None:
        return "the input is not 8-bit integers with one constant float32 scale"
    shape, (scale_indices, spans) = fixed_shape(w) or (), weights.scale_indices
    axes = weight_axes(node)
    assert axes is not None
    axis = axes.outputs_in_w
    rows = np.moveaxis(scale_indices, axis, 0).reshape(scale_indices.shape[axis], -1)
    if (rows != rows[:, :1]).any():
        return "the weights' scales vary within an output channel"
    if math.prod(shape) // call.columns > _LONGEST_K:
        return "the sums could overflow int32"
    if call.is_depthwise and math.prod(shape[2:]) > MOST_DEPTHWISE_TAPS:
        return "the filters are too large"
    which = rows[np.arange(call.columns) % shape[axis] // spans[axis], 0]
    scale, zero_point = weights.tensor.scale, weights.tensor.zero_point
    scales = weights.parameter(scale, which).astype(FLOAT32)
    if not np.isfinite(scales).all():
        return "the weights' scales are not finite"
    call.x, params = activations
    call.zero_point = np.array(params.zero, params.dtype)
    call.scale = params.scale * scales
    _use_integers(call, weights.codes, weights.parameter(zero_point, which))
    return ""
