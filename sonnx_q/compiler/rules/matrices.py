"""Constant weights behind DequantizeLinear, in the form that the kernels pack without widening them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.rules.types import BYTES, FLOATS, NIBBLES
from sonnx_q.formats.dtypes import E4M3, FLOAT32, HALVES, INT4, INT8, UINT4, UINT8, Array, DType, is_integer
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.quantized import QuantizedTensor, Spread
from sonnx_q.graph.shapes import fixed_shape
from sonnx_q.kernels import gemm
from sonnx_q.kernels.kernel import Weights
from sonnx_q.ops.registry import rearranges_or_casts
from sonnx_q.passes.analysis import Analysis

_BLOCKS = (128, 64, 32, 16, 8)
_TWO_BITS = {ir.DataType.INT2.numpy(): INT4, ir.DataType.UINT2.numpy(): UINT4}


def block_for(depth: int) -> int:
    """The longest block that needs no padding."""
    return next((block for block in _BLOCKS if depth % block == 0), 32)


def dequantization_of(value: ir.Value | None) -> QuantizedTensor | None:
    return QuantizedTensor.from_graph(value, through=rearranges_or_casts)


@dataclass
class Quantized:
    """A constant that is codes, scales and zero points, in the shape in which a node reads it."""

    analysis: Analysis
    tensor: QuantizedTensor
    numbers: Spread
    dtype: DType
    rounded: DType

    def codes(self) -> Array:
        return self.tensor.read_codes(self.analysis)

    def parameter(self, value: ir.Value | None, numbers: Array) -> Array:
        return (
            np.zeros(numbers.shape, INT8)
            if value is None
            else self.analysis.array(value).reshape(-1)[numbers]
        )


def quantized_constant(analysis: Analysis, value: ir.Value) -> Quantized | str:
    """Or the reason why it must be folded, which is empty for a constant that is not quantized at all."""
    if (tensor := dequantization_of(value)) is None:
        return ""
    dtype, types = dtype_of(tensor.codes), {dtype_of(x.outputs[0]) for x in (tensor.node, *tensor.moves)}
    if dtype is None or dtype not in {*NIBBLES, *BYTES, E4M3, *_TWO_BITS}:
        return f"there is no kernel for weights of {dtype}"
    if not types <= FLOATS or len(types - {FLOAT32}) > 1:
        return "the weights are rounded more than once"
    if (numbers := tensor.scale_indices()) is None:
        return "the shapes of the weights and scales are not plain"
    rounded = next((half for half in HALVES if half in types), FLOAT32)
    return Quantized(analysis, tensor, numbers, dtype, rounded)


def as_signed(codes: Array, zero_points: Array) -> tuple[Array, Array]:
    """uint8 codes and their zero points, both lowered by 128; other types as they are."""
    if codes.dtype != UINT8:
        return codes, zero_points.astype(np.int32)
    return (codes ^ np.uint8(0x80)).view(INT8), zero_points.astype(np.int32) - 128


class NarrowMatrix(NamedTuple):
    dtype: DType
    block: int
    weights: Callable[[bool], Weights]
    """Its argument asks for blocks short enough to round activations in."""


def narrow_matrix(analysis: Analysis, value: ir.Value, transposed: bool) -> NarrowMatrix | str:
    """[K, N] weights whose scales change only every eight or more rows, or why these are not."""
    weights, shape = quantized_constant(analysis, value), fixed_shape(value)
    if isinstance(weights, str):
        return weights
    if shape is None or len(shape) != 2:
        return "the weights are not one matrix"
    turn = -1 if transposed else 1
    (depth, width), (down, across) = shape[::turn], weights.numbers.spans[::turn]
    numbers = weights.numbers.entries.T if transposed else weights.numbers.entries
    if down == 1:  # a Reshape may have hidden the blocks
        changes = np.flatnonzero((numbers[1:] != numbers[:-1]).any(1)) + 1
        down = int(np.gcd.reduce(changes)) or depth
        numbers = numbers[::down].copy()
    block = block_for(depth) if down >= depth else next((b for b in _BLOCKS if down % b == 0), 0)
    if not block:
        return "the scales are not shared by blocks of eight or more along the reduced axis"
    scale, zero_point = weights.tensor.scale, weights.tensor.zero_point
    if (
        not is_integer(weights.dtype)
        and zero_point is not None
        and analysis.array(zero_point).astype(FLOAT32).any()
    ):
        return "float weights have a zero point"
    if weights.dtype == E4M3 and _has_nan(weights.codes()):
        return "the weights hold NaN"

    def laid_out(short_blocks: bool) -> Weights:
        rows = min(block, 32) if short_blocks else block
        which = numbers if rows == down else numbers[np.arange(0, depth, rows) // down]
        which = which if across == 1 else which[:, np.arange(width) // across]
        codes = weights.codes().T if transposed else weights.codes()
        codes, zeros = as_signed(codes, weights.parameter(zero_point, which))
        if codes.dtype in _TWO_BITS:
            codes = codes.astype(INT8).astype(_TWO_BITS[codes.dtype])
        zero_points = zeros.astype(INT8) if zeros.any() else None
        return gemm.blocked_weights(
            codes, rows, *_scales(weights, scale, which), zero_points, weights.rounded
        )

    return NarrowMatrix(_TWO_BITS.get(weights.dtype, weights.dtype), block, laid_out)


def _has_nan(e4m3: Array) -> bool:
    return bool(((e4m3.view(np.uint8) & 0x7F) == 0x7F).any())


def _scales(weights: Quantized, scale: ir.Value, numbers: Array) -> tuple[Array, np.float32 | None]:
    """The block scales of NVFP4 stay in one byte each, under their float32 factor."""
    analysis = weights.analysis
    if (outer := QuantizedTensor.from_graph(scale)) and dtype_of(scale) == FLOAT32:
        factor = analysis.scalar(outer.scale)
        if (
            dtype_of(outer.codes) == E4M3
            and outer.zero_point is None
            and factor is not None
            and abs(factor) < 1e30
        ):
            scales = weights.parameter(outer.codes, numbers)
            if not _has_nan(scales):
                return scales, np.float32(factor)
    return weights.parameter(scale, numbers).astype(FLOAT32), None
