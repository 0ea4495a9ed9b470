"""Matrix products and convolutions, and the microkernel that their weights get. See also `epilogue`."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.fingerprint import fingerprint
from sonnx_q.compiler.registry import Lowering, NoKernel, lowering
from sonnx_q.compiler.rules.bnb4 import bnb4_weights
from sonnx_q.compiler.rules.narrow import blocks_along_n
from sonnx_q.compiler.rules.pools import window_of
from sonnx_q.compiler.rules.quantized import dequantized, params_of
from sonnx_q.compiler.rules.types import BYTES
from sonnx_q.compiler.rules.weights import (
    as_signed,
    block_for,
    blocked_matrix,
    quantized_constant,
)
from sonnx_q.compiler.rules.winograd import tile_for
from sonnx_q.compiler.step import Operand, Resources, Step
from sonnx_q.formats.dtypes import BFLOAT16, FLOAT32, FLOATS, Array
from sonnx_q.graph.nodes import dtype_of, error_context, operands
from sonnx_q.graph.shapes import fixed_shape, rank_of, sizes_of
from sonnx_q.kernels import gemm
from sonnx_q.kernels.kernel import Kernel, Weights
from sonnx_q.kernels.machine import PackedWeights, Unsupported
from sonnx_q.kernels.transposed import phases_of, transposed_convolution
from sonnx_q.ops.registry import attributes, weight_axes
from sonnx_q.ops.windows import windows_behind
from sonnx_q.passes.analysis import Analysis

Arrange: TypeAlias = Callable[[Array], Array]
"""From a node's weights to [groups, segments, length, columns]."""

FLOAT_GEMMS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
INTEGER_GEMMS = ("MatMulInteger", "ConvInteger")
QLINEAR_GEMMS = ("QLinearMatMul", "QLinearConv")
# int32 holds any sum of this many products of bytes, and float32 (for depthwise kernels) of this few.
_LONGEST_INTEGER_K, _MOST_DEPTHWISE_TAPS = 32768, 256


@dataclass
class GemmCall:
    """Gives accumulators * scale + bias, with an entry of each for every column."""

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
    arrangements: Sequence[Arrange] = ()
    """One for each packed matrix: a transposed convolution has several, and weights that vary none."""
    weights: Callable[[Arrange], Weights] = field(init=False)
    is_depthwise: bool = False
    offset: Array | None = None
    detail: str = "float32"
    note: str = ""
    zero_point: Operand = None
    scale: Array | None = None
    bias: Array | None = None
    run_time_offset: ir.Value | None = None
    run_time_weights: tuple[Operand, Operand] = (None, None)
    """With their zero point. Such a call counts one column, so that it takes only single numbers."""

    def packed(self, analysis: Lowering, resources: Resources) -> list[PackedWeights]:
        if not self.arrangements:
            return []
        key = fingerprint(analysis, self.w), self.kind, self.detail, *self.layout
        return [
            resources.packed((*key, i), partial(self.weights, arrange))
            for i, arrange in enumerate(self.arrangements)
        ]


def _transposed_geometry(node: ir.Node, x: ir.Value, weights: ir.Value) -> GemmCall | None:
    shape, attrs = fixed_shape(weights) or (), attributes(node)
    groups, window = attrs["group"], window_of(node, shape[2:])
    if len(shape) < 3 or window is None or groups < 1 or shape[0] % groups:
        return None
    # Only the pads for an `output_shape` depend on the input's size.
    sizes = (sizes_of(x) or ())[2:] if attrs["output_shape"] else (2**20,) * (len(shape) - 2)
    if len(sizes) != len(shape) - 2 or not all(isinstance(n, int) for n in sizes):
        raise NoKernel("it has an output_shape, and the input's size is not fixed")
    names = ("auto_pad", "dilations", "output_padding", "output_shape", "pads", "strides")
    with error_context(node):
        slides = windows_behind(tuple(map(int, sizes)), shape[2:], **{name: attrs[name] for name in names})
    before, after = [s.before for s in slides], [max(s.after, 0) for s in slides]
    window, extra = window._replace(before=before, after=after, same=None), [max(-s.after, 0) for s in slides]
    try:
        phases, filters = phases_of(window, extra, groups), groups * shape[1]
    except Unsupported as reason:
        raise NoKernel(str(reason)) from None
    kernel = partial(
        transposed_convolution, phases=phases, window=window, output_padding=extra, filters=filters
    )
    layout = groups, repr(window), tuple(extra)
    call = GemmCall("transposed", x, filters, len(shape) - 2, weights, kernel, layout)
    call.arrangements, call.is_depthwise = [p.segments for p in phases], gemm.is_depthwise(shape, groups)
    return call


def _geometry(node: ir.Node, x: ir.Value, weights: ir.Value) -> GemmCall | None:
    """The geometry, which the kinds of weights share."""
    if node.op_type == "ConvTranspose":
        return _transposed_geometry(node, x, weights)
    shape, attrs = fixed_shape(weights) or (), attributes(node)
    if "Conv" not in node.op_type:
        if len(shape) != 2:
            return None
        transpose_b = bool(attrs.get("transB"))
        linear = partial(
            gemm.linear, only_matrix=node.op_type == "Gemm", transpose_a=bool(attrs.get("transA"))
        )
        call = GemmCall("linear", x, shape[not transpose_b], 0, weights, linear, (transpose_b,))
        call.arrangements = [lambda w: (w.T if transpose_b else w)[None, None]]
        return call
    groups, window = attrs.get("group", 1), window_of(node, shape[2:])
    if len(shape) < 3 or window is None or groups < 1 or shape[0] % groups:
        return None
    convolution = partial(gemm.convolution, window=window)
    call = GemmCall(
        "convolution", x, shape[0], len(shape) - 2, weights, convolution, (groups, window.dilations)
    )
    call.is_depthwise = gemm.is_depthwise(shape, groups) and math.prod(shape[2:]) <= _MOST_DEPTHWISE_TAPS
    dense = partial(gemm.segments, groups=groups, window=window)
    call.arrangements = [gemm.depthwise_segments if call.is_depthwise else dense]
    return call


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


def _of_two_activations(analysis: Analysis, node: ir.Node) -> GemmCall | None:
    """A MatMul of bytes that are both dequantized."""
    left, right = (dequantized(analysis, x) for x in node.inputs)
    if left is None or right is None:
        return None
    (x, a), (w, b) = left, right
    if call := _with_run_time_weights(node, x, w, np.array(b.zero, b.dtype)):
        call.zero_point, call.scale = np.array(a.zero, a.dtype), np.array([a.scale * b.scale])
    return call


def _integer_gemm(analysis: Analysis, node: ir.Node) -> GemmCall | None:
    x, x_scale, x_zero, w, w_scale, w_zero, offset = _integer_operands(node)
    if not {dtype_of(x), dtype_of(w)} <= BYTES:
        return None
    if x_zero is not None and fixed_shape(x_zero) not in ((), (1,)):
        return None
    if not analysis.is_constant(w) or ((rank_of(w) or 0) > 2 and "Conv" not in node.op_type):
        return _run_time_integer_gemm(analysis, node)
    if (call := _geometry(node, x, w)) is None:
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


def _try_integers(analysis: Analysis, node: ir.Node, call: GemmCall, w: ir.Value) -> str:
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
    if math.prod(shape) // call.columns > _LONGEST_INTEGER_K:
        return "the sums could overflow int32"
    if call.is_depthwise and math.prod(shape[2:]) > _MOST_DEPTHWISE_TAPS:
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


def _try_blocks(analysis: Analysis, call: GemmCall, transposed: bool, fast: bool) -> str:
    """Keeps a matrix in its own type, or says why it is widened."""
    w = call.w
    if weights := bnb4_weights(analysis, w, transposed):
        call.weights, call.detail = lambda _: weights(), "bnb4"
        return ""
    matrix = blocked_matrix(analysis, w, transposed)
    if not isinstance(matrix, str):
        quantize_a = fast and matrix.takes_int8
        call.weights = lambda _: matrix.weights()
        call.kernel = partial(call.kernel, quantize_a=quantize_a)
        call.detail = f"{matrix.dtype} x int8" if quantize_a else str(matrix.dtype)
        return ""
    if dtype_of(w) != FLOAT32:
        block = block_for(math.prod(fixed_shape(w) or ()) // call.columns)
        call.weights = lambda arrange: gemm.blocked_weights(arrange(analysis.array(w))[0, 0], block)
        call.detail = str(dtype_of(w))
    return matrix


def _use_bfloat16(analysis: Analysis, call: GemmCall) -> None:
    as_blocks = call.weights if call.kind == "linear" else None

    def weights(arrange: Arrange) -> Weights:
        plain = as_blocks(arrange) if as_blocks else gemm.float_weights(arrange(analysis.array(call.w)))
        return gemm.native_bfloat16(plain)

    call.weights, call.detail = weights, "bfloat16 x bfloat16"


def _try_winograd(analysis: Analysis, node: ir.Node, call: GemmCall) -> None:
    shape = fixed_shape(call.w) or ()
    window = window_of(node, shape[2:])
    if (
        window
        and attributes(node)["group"] == 1
        and (tile := tile_for(shape, window, sizes_of(node.outputs[0])))
    ):
        call.kernel, call.layout = partial(gemm.winograd, window=window), (tile,)
        call.weights = lambda _: gemm.winograd_weights(
            analysis.array(call.w).astype(FLOAT32, copy=False), tile
        )


def _float_gemm(analysis: Analysis, node: ir.Node, fast: bool) -> GemmCall | None:
    x, w, bias = operands(node, 3)
    if not analysis.is_constant(w):
        return _of_two_activations(analysis, node) if node.op_type == "MatMul" else None
    call, attrs = _geometry(node, x, w), attributes(node)
    if call is None or dtype_of(w) not in FLOATS:
        return None
    if bias is not None and attrs.get("beta", 1) != 0:
        found = by_column(analysis, bias, call.columns)
        if found is None or (node.op_type != "Gemm" and fixed_shape(bias) != (call.columns,)):
            return None
        call.bias = found.astype(FLOAT32) * np.float32(attrs.get("beta", 1))
    of_floats = gemm.depthwise_weights if call.is_depthwise else gemm.float_weights
    call.weights = lambda arrange: of_floats(arrange(analysis.array(w).astype(FLOAT32, copy=False)))
    quantized_input = analysis.producer(x, "DequantizeLinear") is not None
    if missed := _try_integers(analysis, node, call, w) if quantized_input else "the input is not quantized":
        if call.kind == "linear":
            unpacked = _try_blocks(analysis, call, bool(attrs.get("transB")), fast)
            if node.op_type == "MatMul" and call.detail == str(dtype_of(w)) and blocks_along_n(analysis, w):
                return None
            call.note = unpacked or (missed if quantized_input else "")
        elif quantized_input or quantized_constant(analysis, w) != "":
            call.note = missed
        if (
            fast
            and dtype_of(w) == BFLOAT16
            and call.detail in ("float32", "bfloat16")
            and not call.is_depthwise
        ):
            _use_bfloat16(analysis, call)
        elif node.op_type == "Conv":
            _try_winograd(analysis, node, call)
    if attrs.get("alpha", 1) != 1:
        call.scale = np.float32(attrs["alpha"]) * (
            np.ones(call.columns, FLOAT32) if call.scale is None else call.scale
        )
    return call


def gemm_of(analysis: Analysis, node: ir.Node, fast: bool) -> GemmCall | None:
    return _float_gemm(analysis, node, fast) if node.op_type in FLOAT_GEMMS else _integer_gemm(analysis, node)


@lowering("Conv", "ConvTranspose")
def _needs_constant_weights(analysis: Lowering, node: ir.Node) -> None:
    if not analysis.is_constant(operands(node, 2)[1]):
        raise NoKernel("its weights are not constant")


@lowering("MatMul")
def _transposed_linear(analysis: Lowering, node: ir.Node) -> Step | None:
    x, w = operands(node, 2)
    if dtype_of(w) not in FLOATS or (found := blocks_along_n(analysis, w)) is None:
        return None
    source, transposed = found
    forward = GemmCall("linear", x, (fixed_shape(w) or (0,))[0], 0, source, gemm.linear, (transposed,))
    forward.arrangements = [np.asarray]
    _try_blocks(analysis, forward, transposed, analysis.fast)

    def kernel(resources: Resources) -> Kernel:
        return gemm.transposed_linear(*forward.packed(analysis, resources))

    return Step(kernel, [x], node.outputs, detail=forward.detail.removesuffix(" x int8"))


@lowering("MatMul")
def _matmul(analysis: Lowering, node: ir.Node) -> Step | None:
    if dtype_of(node.outputs[0]) not in FLOATS:
        return None
    is_quantized = any(analysis.producer(x, "DequantizeLinear") for x in node.inputs)
    note = "the right operand is not one constant matrix with blocks along an axis" if is_quantized else ""
    return Step(gemm.MATMUL, node.inputs, node.outputs, note=note)
