"""The weights of MatMulBnb4, which stay in 4 bits."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, lowering
from sonnx_q.compiler.step import Step
from sonnx_q.formats.dtypes import UINT4
from sonnx_q.graph.nodes import operands
from sonnx_q.kernels import gemm
from sonnx_q.kernels.kernel import Weights
from sonnx_q.ops.contrib.bnb4 import CODEBOOKS, dequantize_bnb4
from sonnx_q.ops.registry import INTERNAL, attributes
from sonnx_q.passes.analysis import Analysis


def bnb4_source(analysis: Analysis, w: ir.Value) -> ir.Node | None:
    """The DequantizeBnb4 that gives a MatMul's weights, transposed or not."""
    transpose = analysis.producer(w, "Transpose")
    node = (operands(transpose, 1)[0] if transpose else w).producer()
    return node if node and (node.domain, node.op_type) == (INTERNAL, dequantize_bnb4.name) else None


def bnb4_weights(analysis: Analysis, w: ir.Value, transposed: bool) -> Callable[[], Weights] | None:
    """If every eight rows share their scales. A block that runs on into the next column becomes two."""
    if (node := bnb4_source(analysis, w)) is None or (node.outputs[0] is w) != transposed:
        return None
    attrs = attributes(node)
    k_size, width, span = attrs["K"], attrs["N"], attrs["block_size"]
    if (block := math.gcd(k_size, span, 128)) < 8:
        return None

    def weights() -> Weights:
        pairs, absmax = (analysis.array(x) for x in operands(node, 2))
        low_first = (pairs >> 4 | pairs << 4).reshape(width, -1)
        scales = absmax[np.arange(0, width * k_size, block) // span].reshape(width, -1)
        codes = gemm.NibblePairs(low_first.T, UINT4, 0)
        return gemm.blocked_weights(codes, block, scales.T, codebook=CODEBOOKS[attrs["quant_type"]])

    return weights


@lowering(dequantize_bnb4.name, domain=INTERNAL)
def _dequantize(analysis: Lowering, node: ir.Node) -> Step:
    attrs = attributes(node)
    kernel = gemm.dequantize_codebook(
        CODEBOOKS[attrs["quant_type"]], (attrs["N"], attrs["K"]), attrs["block_size"]
    )
    return Step(kernel, node.inputs, node.outputs)
