"""Matrix products and convolutions, and the microkernel that their weights get. See also `epilogue`."""

import math
from functools import partial

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, NoKernel, lowering
from sonnx_q.compiler.rules.bnb4 import bnb4_weights
from sonnx_q.compiler.rules.gemm_call import Arrange, GemmCall, by_column, geometry_of
from sonnx_q.compiler.rules.integer_gemm import integer_gemm_of, of_two_activations, try_integers
from sonnx_q.compiler.rules.narrow import blocks_along_n
from sonnx_q.compiler.rules.pools import window_of
from sonnx_q.compiler.rules.weights import (
    block_for,
    blocked_matrix,
    quantized_constant,
)
from sonnx_q.compiler.step import Resources, Step
from sonnx_q.formats.dtypes import BFLOAT16, FLOAT32, FLOATS
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import fixed_shape, sizes_of
from sonnx_q.kernels import gemm, winograd
from sonnx_q.kernels.kernel import Kernel, Weights
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.analysis import Analysis

FLOAT_GEMMS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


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
    window, sizes = window_of(node, shape[2:]), sizes_of(node.outputs[0]) or ("", "", "")
    pixels = math.prod(n if isinstance(n, int) else math.inf for n in sizes[2:])
    if window and attributes(node)["group"] == 1 and (tile := winograd.tile_for(shape, window, pixels)):
        call.kernel, call.layout = partial(winograd.convolution, window=window), (tile,)
        call.weights = lambda _: winograd.weights(analysis.array(call.w).astype(FLOAT32, copy=False), tile)


def _float_gemm(analysis: Analysis, node: ir.Node, fast: bool) -> GemmCall | None:
    x, w, bias = operands(node, 3)
    if not analysis.is_constant(w):
        return of_two_activations(analysis, node) if node.op_type == "MatMul" else None
    call, attrs = geometry_of(node, x, w), attributes(node)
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
    if missed := try_integers(analysis, node, call, w) if quantized_input else "the input is not quantized":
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
    return (
        _float_gemm(analysis, node, fast) if node.op_type in FLOAT_GEMMS else integer_gemm_of(analysis, node)
    )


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
