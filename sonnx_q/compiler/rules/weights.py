"""Constant weights behind DequantizeLinear, in the form that the kernels pack without widening them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.rules.types import BYTES, NIBBLES
from sonnx_q.formats.dtypes import (
    E4M3,
    FLOAT32,
    FLOATS,
    HALVES,
    INT4,
    INT8,
    UINT4,
    UINT8,
    Array,
    DType,
    is_integer,
)
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.quantized import QuantizedTensor, Spread
from sonnx_q.graph.shapes import fixed_shape
from sonnx_q.kernels import gemm
from sonnx_q.kernels.kernel import Weights
from sonnx_q.ops.registry import rearranges_or_casts
from sonnx_q.passes.analysis import Analysis

_BLOCKS = (128, 64, 32, 16, 8)
_TWO_BITS = {ir.DataType.INT2.numpy(): INT4, ir.DataType.UINT2.numpy(): UINT4}


def block_for(k_size: int) -> int:
    """The longest block that needs no padding."""
    return next((block for block in _BLOCKS if k_size % block == 0), 32)


def dequantization_of(value: ir.Value | None) -> QuantizedTensor | None:
    return QuantizedTensor.from_graph(value, through=rearranges_or_casts)


@dataclass
class QuantizedConstant:
    """A constant that is codes, scales and zero points, in the shape in which a node reads it."""

    analysis: Analysis
    tensor: QuantizedTensor
    scale_indices: Spread
    dtype: DType
    rounded: DType

    def codes(self) -> Array:
        return self.tensor.read_codes(self.analysis)

    def parameter(self, value: ir.Value | None, scale_indices: Array) -> Array:
        """A scale or zero point, at each of some row-major positions."""
        if value is None:
            return np.zeros(scale_indices.shape, INT8)
        array = self.analysis.array(value)
        if not any(array.strides):  # one number, broadcast
            return np.broadcast_to(array.flat[0], scale_indices.shape)
        if scale_indices.flags.f_contiguous:  # read in the order in which they lie
            return array.take(scale_indices.T).T
        return array.take(scale_indices)


def quantized_constant(analysis: Analysis, value: ir.Value) -> QuantizedConstant | str:
    """Or the reason why it must be folded, which is empty for a constant that is not quantized at all."""
    if (tensor := dequantization_of(value)) is None:
        return ""
    dtype, types = dtype_of(tensor.codes), {dtype_of(x.outputs[0]) for x in (tensor.node, *tensor.moves)}
    if dtype is None or dtype not in {*NIBBLES, *BYTES, E4M3, *_TWO_BITS}:
        return f"there is no kernel for weights of {dtype}"
    if not types <= FLOATS or len(types - {FLOAT32}) > 1:
        return "the weights are rounded more than once"
    if (scale_indices := tensor.scale_indices()) is None:
        return "the shapes of the weights and scales are not plain"
    rounded = next((half for half in HALVES if half in types), FLOAT32)
    return QuantizedConstant(analysis, tensor, scale_indices, dtype, rounded)


def as_signed(codes: Array, zero_points: Array) -> tuple[Array, Array]:
    """uint8 codes and their zero points, both lowered by 128; other types as they are."""
    if codes.dtype != UINT8:
        return codes, zero_points.astype(np.int32)
    return (codes ^ np.uint8(0x80)).view(INT8), zero_points.astype(np.int32) - 128


class BlockedMatrix(NamedTuple):
    dtype: DType
    block: int
    weights: Callable[[], Weights]

    @property
    def takes_int8(self) -> bool:
        """Whether a kernel multiplies it by activations that are quantized to int8."""
        return self.dtype in NIBBLES | BYTES and self.block >= 16


def blocked_matrix(analysis: Analysis, value: ir.Value, transposed: bool) -> BlockedMatrix | str:
    """[K, N] weights whose scales change only every eight or more rows, or why these are not."""
    weights, shape = quantized_constant(analysis, value), fixed_shape(value)
    if isinstance(weights, str):
        return weights
    if shape is None or len(shape) != 2:
        return "the weights are not one matrix"
    turn = -1 if transposed else 1
    (k_size, width), (down, across) = shape[::turn], weights.scale_indices.spans[::turn]
    scale_indices = weights.scale_indices.entries.T if transposed else weights.scale_indices.entries
    if down == 1:  # a Reshape may have hidden the blocks
        changes = np.flatnonzero((scale_indices[1:] != scale_indices[:-1]).any(1)) + 1
        down = int(np.gcd.reduce(changes)) or k_size
        scale_indices = scale_indices[::down].copy()
    block = next((b for b in _BLOCKS if down % b == 0), 0)
    if down >= k_size and block < 16:  # one scale for each column, and a last block that is padded
        block = 32
    if not block:
        return "the scales are not shared by blocks of eight or more along the reduced axis"
    scale, zero_point = weights.tensor.scale, weights.tensor.zero_point
    if (
        not is_integer(weights.dtype)
        and zero_point is not None
        and analysis.array(zero_point).astype(FLOAT32).any()
    ):
        return "float weights have a zero point"
    if weights.dtype == E4M3 and has_nan(weights.codes()):
        return "the weights hold NaN"

    def laid_out() -> Weights:
        which = scale_indices if block == down else scale_indices[np.arange(0, k_size, block) // down]
        which = which if across == 1 else which[:, np.arange(width) // across]
        is_one_zero = zero_point is None or not any(analysis.array(zero_point).strides)
        zeros = weights.parameter(zero_point, which[:1, :1] if is_one_zero else which)
        codes: Array | gemm.NibblePairs
        if weights.dtype in NIBBLES and (found := weights.tensor.read_nibble_pairs()):
            pairs, axis = (found[0].T, 1 - found[1]) if transposed else found
            codes = gemm.NibblePairs(pairs, weights.dtype, axis)
        else:
            codes, zeros = as_signed(weights.codes().T if transposed else weights.codes(), zeros)
            if codes.dtype in _TWO_BITS:
                codes = codes.astype(INT8).astype(_TWO_BITS[codes.dtype])
        zeros = zeros.astype(INT8)
        scales, global_scale = _scales(weights, scale, which)
        return gemm.blocked_weights(
            codes, block, scales, global_scale, zeros if zeros.any() else None, weights.rounded
        )

    return BlockedMatrix(_TWO_BITS.get(weights.dtype, weights.dtype), block, laid_out)


def has_nan(e4m3: Array) -> bool:
    return bool(((e4m3.view(np.uint8) & 0x7F) == 0x7F).any())


def _scales(
    weights: QuantizedConstant, scale: ir.Value, scale_indices: Array
) -> tuple[Array, np.float32 | None]:
    """The block scales of NVFP4 stay in one byte each, under their float32 global scale."""
    analysis = weights.analysis
    if (outer := QuantizedTensor.from_graph(scale)) and dtype_of(scale) == FLOAT32:
        factor = analysis.scalar(outer.scale)
        if (
            dtype_of(outer.codes) == E4M3
            and outer.zero_point is None
            and factor is not None
            and abs(factor) < 1e30
        ):
            scales = weights.parameter(outer.codes, scale_indices)
            if not has_nan(scales):
                return scales, np.float32(factor)
    return weights.parameter(scale, scale_indices).astype(FLOAT32, copy=False), None
