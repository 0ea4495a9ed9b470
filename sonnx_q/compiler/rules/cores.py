"""The matrix product or convolution at the heart of a fused step, and the kernel that its weights get."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.rules.matrices import (
    as_signed,
    block_for,
    narrow_matrix,
    quantized_constant,
)
from sonnx_q.compiler.rules.pools import window_of
from sonnx_q.compiler.rules.quantized import dequantized, params_of
from sonnx_q.compiler.rules.types import BYTES, FLOATS, NIBBLES
from sonnx_q.compiler.step import Operand
from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import fixed_shape
from sonnx_q.kernels import gemm
from sonnx_q.kernels.kernel import Kernel, Weights
from sonnx_q.ops.registry import attributes, weight_axes
from sonnx_q.passes.analysis import Analysis

FLOAT_PRODUCTS = ("MatMul", "Gemm", "Conv")
INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
QLINEAR_PRODUCTS = ("QLinearMatMul", "QLinearConv")
# int32 holds any sum of this many products of bytes, and float32 (for depthwise kernels) of this few.
_DEEPEST_INTEGER_SUM, _MOST_DEPTHWISE_TAPS = 32768, 256


@dataclass
class Core:
    """Gives sums * scale + bias, with an entry of each for every column."""

    kind: str
    x: ir.Value
    columns: int
    trailing_axes: int
    """How many axes of the result follow the one of the columns."""
    w: ir.Value
    kernel: Callable[..., Kernel]
    """Of the packed weights, and `epilogue`."""
    layout: tuple[Hashable, ...]
    """All that the packed weights depend on, besides `w`."""
    weights: Callable[[], Weights] = field(init=False)
    is_depthwise: bool = False
    offset: Array | None = None
    detail: str = "float32"
    note: str = ""
    zero_point: Operand = None
    scale: Array | None = None
    bias: Array | None = None
    arrange: Callable[[Array], Array] = field(default=np.asarray, repr=False)
    """From the node's weights to [groups, segments, length, columns]."""


def _frame(node: ir.Node, x: ir.Value, weights: ir.Value) -> Core | None:
    """The geometry, which the kinds of weights share."""
    shape, attrs = fixed_shape(weights) or (), attributes(node)
    if "Conv" not in node.op_type:
        if len(shape) != 2:
            return None
        turned = bool(attrs.get("transB"))
        linear = partial(gemm.linear, matrix=node.op_type == "Gemm", transposed=bool(attrs.get("transA")))
        core = Core("linear", x, shape[not turned], 0, weights, linear, (turned,))
        core.arrange = lambda w: (w.T if turned else w)[None, None]
        return core
    groups, window = attrs.get("group", 1), window_of(node, shape[2:])
    if len(shape) < 3 or window is None or groups < 1 or shape[0] % groups:
        return None
    convolution = partial(gemm.convolution, window=window)
    core = Core("convolution", x, shape[0], len(shape) - 2, weights, convolution, (groups, window.dilations))
    core.is_depthwise = gemm.is_depthwise(shape, groups) and math.prod(shape[2:]) <= _MOST_DEPTHWISE_TAPS
    if core.is_depthwise:
        core.arrange = lambda w: gemm.depthwise_segments(w).astype(FLOAT32)
    else:
        core.arrange = lambda w: gemm.segments(w, groups, window)
    return core


def by_column(
    analysis: Analysis, value: ir.Value | None, columns: int, trailing_axes: int = 0
) -> Array | None:
    """A constant that, when broadcast, varies only along the axis of the columns."""
    shape = fixed_shape(value)
    if value is None or shape is None or not analysis.is_constant(value):
        return None
    if math.prod(shape) > 1 and (math.prod(shape) != columns or shape[-trailing_axes - 1 :][0] != columns):
        return None
    if math.prod(shape) > 1 and len(shape) <= trailing_axes:
        return None
    return np.broadcast_to(analysis.array(value).reshape(-1), columns)


def _use_integers(core: Core, codes: Callable[[], Array], zeros: Array, offset: Array | None = None) -> Core:
    def weights() -> Weights:
        signed, zero_points = as_signed(codes(), zeros)
        if core.is_depthwise:
            return gemm.depthwise_weights(core.arrange(signed) - zero_points.astype(FLOAT32))
        return gemm.int8_weights(core.arrange(signed), zero_points if zero_points.any() else None)

    core.weights, core.detail = weights, "int8"
    core.offset = np.zeros((), np.int32) if offset is None else offset
    core.layout += (zeros.tobytes(),)
    return core


def _integer_product(analysis: Analysis, node: ir.Node) -> Core | None:
    if qlinear := node.op_type in QLINEAR_PRODUCTS:
        x, x_scale, x_zero, w, w_scale, w_zero, _, _, offset = operands(node, 9)
    else:
        x, w, x_zero, w_zero, offset = operands(node, 5)
    core = _frame(node, x, w)
    if core is None or not analysis.is_constant(w) or not {dtype_of(x), dtype_of(w)} <= BYTES:
        return None
    by_filter = (w_zero, w_scale) if qlinear else (w_zero,)
    if core.kind == "convolution" and any(len(fixed_shape(p) or ()) > 1 for p in by_filter):
        return None
    zeros = np.zeros(core.columns, np.int8) if w_zero is None else by_column(analysis, w_zero, core.columns)
    if zeros is None or (x_zero is not None and fixed_shape(x_zero) not in ((), (1,))):
        return None
    core.zero_point, offsets = x_zero, by_column(analysis, offset, core.columns)
    if qlinear:
        params, scales = params_of(analysis, x, x_scale, x_zero), by_column(analysis, w_scale, core.columns)
        if params is None or scales is None or (offset is not None and offsets is None):
            return None
        if offset is not None and fixed_shape(offset) != (core.columns,):
            return None
        core.scale = params.scale * scales
    return _use_integers(core, lambda: analysis.array(w), zeros, offsets)


def _try_integers(analysis: Analysis, node: ir.Node, core: Core, w: ir.Value) -> str:
    """Makes a product of two dequantized operands an integer one, or says why it is not."""
    activations, weights = dequantized(analysis, core.x), quantized_constant(analysis, w)
    if isinstance(weights, str) or weights.dtype not in BYTES or weights.rounded != FLOAT32:
        return "the weights are not 8-bit integers with float32 scales"
    if activations is None:
        return "the input is not 8-bit integers with one constant float32 scale"
    shape, (numbers, spans) = fixed_shape(w) or (), weights.numbers
    axes = weight_axes(node)
    assert axes is not None
    axis = axes.outputs_in_w
    rows = np.moveaxis(numbers, axis, 0).reshape(numbers.shape[axis], -1)
    if (rows != rows[:, :1]).any():
        return "the weights' scales vary within an output channel"
    if math.prod(shape) // core.columns > _DEEPEST_INTEGER_SUM:
        return "the sums could overflow int32"
    which = rows[np.arange(core.columns) // spans[axis], 0]
    scale, zero_point = weights.tensor.scale, weights.tensor.zero_point
    scales = weights.parameter(scale, which).astype(FLOAT32)
    if not np.isfinite(scales).all():
        return "the weights' scales are not finite"
    core.x, params = activations
    core.zero_point = np.array(params.zero, params.dtype)
    core.scale = params.scale * scales
    _use_integers(core, weights.codes, weights.parameter(zero_point, which))
    return ""


def _try_narrow(analysis: Analysis, node: ir.Node, core: Core, w: ir.Value, fast: bool) -> str:
    """Keeps a matrix in its narrow type, or says why it is widened."""
    matrix = narrow_matrix(analysis, w, bool(attributes(node).get("transB")))
    if not isinstance(matrix, str):
        rounds = fast and matrix.dtype in NIBBLES and matrix.block >= 16
        core.weights = lambda: matrix.weights(rounds)
        core.kernel = partial(core.kernel, quantize_rows=rounds)
        core.detail = f"{matrix.dtype} x int8" if rounds else str(matrix.dtype)
        return ""
    if dtype_of(w) != FLOAT32:
        block = block_for(math.prod(fixed_shape(w) or ()) // core.columns)
        core.weights = lambda: gemm.blocked_weights(core.arrange(analysis.array(w))[0, 0], block)
        core.detail = str(dtype_of(w))
    return matrix


def _float_product(analysis: Analysis, node: ir.Node, fast: bool) -> Core | None:
    x, w, bias = operands(node, 3)
    core, attrs = _frame(node, x, w), attributes(node)
    if core is None or not analysis.is_constant(w) or dtype_of(w) not in FLOATS:
        return None
    if bias is not None and attrs.get("beta", 1) != 0:
        found = by_column(analysis, bias, core.columns)
        if found is None or (node.op_type == "Conv" and fixed_shape(bias) != (core.columns,)):
            return None
        core.bias = found.astype(FLOAT32) * np.float32(attrs.get("beta", 1))
    of_floats = gemm.depthwise_weights if core.is_depthwise else gemm.float_weights
    core.weights = lambda: of_floats(core.arrange(analysis.array(w).astype(FLOAT32, copy=False)))
    quantized_input = analysis.producer(x, "DequantizeLinear") is not None
    if missed := _try_integers(analysis, node, core, w) if quantized_input else "the input is not quantized":
        if core.kind == "linear":
            core.note = _try_narrow(analysis, node, core, w, fast) or (missed if quantized_input else "")
        elif quantized_input or quantized_constant(analysis, w) != "":
            core.note = missed
    if attrs.get("alpha", 1) != 1:
        core.scale = np.float32(attrs["alpha"]) * (
            np.ones(core.columns, FLOAT32) if core.scale is None else core.scale
        )
    return core


def core_of(analysis: Analysis, node: ir.Node, fast: bool) -> Core | None:
    return (
        _float_product(analysis, node, fast)
        if node.op_type in FLOAT_PRODUCTS
        else _integer_product(analysis, node)
    )
