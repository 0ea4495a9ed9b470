"""Constant weights behind DequantizeLinear, in the form that the kernels pack without widening them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.rules.types import BYTES, FLOATS, NIBBLES
from sonnx_q.compiler.step import Settings
from sonnx_q.compiler.view import View
from sonnx_q.formats.dtypes import E4M3, FLOAT32, HALVES, INT4, INT8, UINT4, UINT8, Array, DType, is_integer
from sonnx_q.formats.packing import is_packed, unpack_codes
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.registry import attributes

_BLOCKS = (128, 64, 32, 16, 8)
_TWO_BITS = {ir.DataType.INT2.numpy(): INT4, ir.DataType.UINT2.numpy(): UINT4}


def fixed_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    sizes = sizes_of(value)
    known = tuple(n for n in sizes or () if isinstance(n, int) and n > 0)
    return known if known == sizes else None


def block_for(depth: int) -> int:
    """The longest block that needs no padding."""
    return next((block for block in _BLOCKS if depth % block == 0), 32)


def dequantization_of(value: ir.Value | None) -> tuple[ir.Node, list[ir.Node]] | None:
    """The DequantizeLinear that a value comes from, and the nodes that then rearrange or cast it."""
    moves: list[ir.Node] = []
    while value is not None and (node := value.producer()) is not None and not node.domain:
        if node.op_type == "DequantizeLinear":
            return node, moves[::-1]
        if node.op_type not in (
            "Cast",
            "Flatten",
            "Identity",
            "Reshape",
            "Squeeze",
            "Transpose",
            "Unsqueeze",
        ):
            break
        moves.append(node)
        value = node.inputs[0]
    return None


class Scaled(NamedTuple):
    """An array as its entries that differ: each stands for `spans` elements along each axis."""

    entries: Array
    spans: tuple[int, ...]

    def moved(self, moves: list[ir.Node]) -> "Scaled":
        entries, spans = self
        for node in moves:
            before, after = fixed_shape(node.inputs[0]) or (), fixed_shape(node.outputs[0]) or ()
            if node.op_type == "Transpose":
                order = attributes(node)["perm"] or range(entries.ndim)[::-1]
                entries, spans = entries.transpose(order), tuple(spans[axis] for axis in order)
            elif before != after:
                for axis, size in enumerate(before):
                    if entries.shape[axis] != size:
                        entries = np.take(entries, np.arange(size) // spans[axis], axis)
                entries, spans = entries.reshape(after), (1,) * len(after)
        return Scaled(entries, spans)


def _alike(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [(), (1,), shape] if math.prod(shape) == 1 else [shape]


def scale_numbers(node: ir.Node) -> Scaled | None:
    """Which scale, counted in row-major order, each code has."""
    codes, scale, zero_point = operands(node, 3)
    shape, own = fixed_shape(codes), fixed_shape(scale)
    axis, block = attributes(node)["axis"], attributes(node)["block_size"]
    if shape is None or own is None or (zero_point and fixed_shape(zero_point) not in _alike(own)):
        return None
    if math.prod(own) == 1 and (len(own) <= 1 or not block):
        spans = list(shape)
    elif -len(shape) <= axis < len(shape) and block >= 0:
        spans = [1] * len(shape) if block else list(shape)
        spans[axis] = block or 1
    else:
        return None
    counts = tuple(-(-size // span) for size, span in zip(shape, spans, strict=True))
    if math.prod(counts) != math.prod(own) or (
        len(own) > 1 and math.prod(own) > 1 and (own != counts or not block)
    ):
        return None
    return Scaled(np.arange(math.prod(own), dtype=np.int32).reshape(counts), tuple(spans))


@dataclass
class Quantized:
    """A constant that is codes, scales and zero points, in the shape in which a node reads it."""

    view: View
    node: ir.Node
    moves: list[ir.Node]
    numbers: Scaled
    dtype: DType
    rounded: DType

    def codes(self) -> Array:
        value = operands(self.node, 1)[0]
        if value.const_value is not None and is_packed(self.dtype):
            packed = np.frombuffer(value.const_value.tobytes(), np.uint8)
            array = unpack_codes(packed, self.dtype, fixed_shape(value) or ())
        else:
            array = self.view.array(value)
        return Scaled(array, (1,) * array.ndim).moved(self.moves).entries

    def parameter(self, value: ir.Value | None, numbers: Array) -> Array:
        return np.zeros(numbers.shape, INT8) if value is None else self.view.array(value).reshape(-1)[numbers]


def quantized_constant(view: View, value: ir.Value) -> Quantized | str:
    """Or the reason why it must be folded, which is empty for a constant that is not quantized at all."""
    if (found := dequantization_of(value)) is None:
        return ""
    node, moves = found
    dtype, types = dtype_of(node.inputs[0]), {dtype_of(step.outputs[0]) for step in (node, *moves)}
    if dtype is None or dtype not in {*NIBBLES, *BYTES, E4M3, *_TWO_BITS}:
        return f"there is no kernel for weights of {dtype}"
    if not types <= FLOATS or len(types - {FLOAT32}) > 1:
        return "the weights are rounded more than once"
    numbers = scale_numbers(node)
    if numbers is None or any(fixed_shape(step.outputs[0]) is None for step in moves):
        return "the shapes of the weights and scales are not plain"
    rounded = next((half for half in HALVES if half in types), FLOAT32)
    return Quantized(view, node, moves, numbers.moved(moves), dtype, rounded)


def as_signed(codes: Array, zero_points: Array) -> tuple[Array, Array]:
    """uint8 codes and their zero points, both lowered by 128; other types as they are."""
    if codes.dtype != UINT8:
        return codes, zero_points.astype(np.int32)
    return (codes ^ np.uint8(0x80)).view(INT8), zero_points.astype(np.int32) - 128


class NarrowMatrix(NamedTuple):
    dtype: DType
    block: int
    settings: Callable[[bool], Settings]
    """Its argument asks for blocks short enough to round activations in."""


def narrow_matrix(view: View, value: ir.Value, transposed: bool) -> NarrowMatrix | str:
    """[K, N] weights whose scales change only every eight or more rows, or why these are not."""
    weights, shape = quantized_constant(view, value), fixed_shape(value)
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
    _, scale, zero_point = operands(weights.node, 3)
    if (
        not is_integer(weights.dtype)
        and zero_point is not None
        and view.array(zero_point).astype(FLOAT32).any()
    ):
        return "float weights have a zero point"
    if weights.dtype == E4M3 and _has_nan(weights.codes()):
        return "the weights hold NaN"

    def settings(short_blocks: bool) -> Settings:
        rows = min(block, 32) if short_blocks else block
        which = numbers if rows == down else numbers[np.arange(0, depth, rows) // down]
        which = which if across == 1 else which[:, np.arange(width) // across]
        codes = weights.codes().T if transposed else weights.codes()
        codes, zeros = as_signed(codes, weights.parameter(zero_point, which))
        if codes.dtype in _TWO_BITS:
            codes = codes.astype(INT8).astype(_TWO_BITS[codes.dtype])
        layout = {
            "kind": "narrow",
            "weights": codes[None, None],
            "block": rows,
            "weight_type": weights.rounded.name,
        }
        return (
            layout
            | {"zero_points": zeros.astype(INT8) if zeros.any() else None}
            | _scales(weights, scale, which)
        )

    return NarrowMatrix(_TWO_BITS.get(weights.dtype, weights.dtype), block, settings)


def _has_nan(e4m3: Array) -> bool:
    return bool(((e4m3.view(np.uint8) & 0x7F) == 0x7F).any())


def _scales(weights: Quantized, scale: ir.Value, numbers: Array) -> Settings:
    """The block scales of NVFP4 stay in one byte each, under their float32 factor."""
    view = weights.view
    if (outer := view.producer(scale, "DequantizeLinear")) and dtype_of(scale) == FLOAT32:
        codes, tensor_scale, zero_point = operands(outer, 3)
        factor = view.scalar(tensor_scale)
        if dtype_of(codes) == E4M3 and zero_point is None and factor is not None and abs(factor) < 1e30:
            scales = weights.parameter(codes, numbers)
            if not _has_nan(scales):
                return {"scales": scales, "factors": np.float32(factor)}
    return {"scales": weights.parameter(scale, numbers).astype(FLOAT32)}
