"""ONNX Runtime's products and lookups on integer weights."""

import math

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError, UnsupportedError
from sonnx_q.formats.dtypes import Array, DType, is_float
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.graph.weights import VIEW_OF
from sonnx_q.ops.arguments import axis_of, choice
from sonnx_q.ops.composing import cast_like, ints, number_like, plus, size_of
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.registry import INTERNAL, attributes, expansion

_CODE_TYPES = {2: ir.DataType.UINT2, 4: ir.DataType.UINT4, 8: ir.DataType.UINT8}


@expansion("MatMulIntegerToFloat", domain=DOMAIN)
def matmul_integer_to_float(
    g: Builder,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = g("Cast", g("MatMulInteger", a, b, a_zero, b_zero), to=1)
    scale = g("Mul", cast_like(g, a_scale, sums), cast_like(g, b_scale, sums))
    y = cast_like(g, plus(g, g("Mul", sums, scale), bias), a_scale)
    return g("Reshape", y, ints()) if sizes_of(sums) == () else y  # a scale may be a list of one


@expansion("DynamicQuantizeMatMul", domain=DOMAIN)
def dynamic_quantize_matmul(
    g: Builder, a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = g.many(3, "DynamicQuantizeLinear", a)
    return matmul_integer_to_float(g, codes, b, scale, b_scale, zero, b_zero, bias)


def _static_shape(x: Value, what: str) -> tuple[int, ...]:
    sizes = sizes_of(x)
    if sizes is None or not all(isinstance(size, int) for size in sizes):
        raise UnsupportedError(f"the shape of {what} must be known before the run")
    return tuple(map(int, sizes))


def _before_reshapes(x: Value) -> Value:
    """A table that is tied to the output layer is that layer's bytes in another shape."""
    while (node := x.producer()) is not None and (node.domain, node.op_type) == ("", "Reshape"):
        [x] = operands(node, 1)
    return x


def unpacked(g: Builder, octets: Value, bits: int, shape: tuple[int, ...], e2m1: bool = False) -> Value:
    """Rows of bytes as codes of `shape`, less any padding at their ends. A constant stays in its file."""
    dtype, rows = choice("bits", bits, _CODE_TYPES), math.prod(shape[:-1])
    dtype = ir.DataType.FLOAT4E2M1 if e2m1 else dtype
    held = math.prod(_static_shape(octets, "packed data"))
    padded = (*shape[:-1], held // max(rows, 1) * 8 // bits)
    if math.prod(padded) * bits != held * 8 or padded[-1] < shape[-1]:
        raise InvalidModelError(
            f"{octets.name!r} has {held} bytes, which are not {bits}-bit codes of shape {shape}"
        )
    stored = _before_reshapes(octets)
    if (tensor := stored.const_value) is None:
        codes = g("Unpack", g("Reshape", octets, ints(*shape[:-1], -1)), np.int64(padded[-1]), bits=bits)
        codes = g("Cast", g("Slice", codes, ints(0), ints(shape[-1]), ints(-1)), to=int(_CODE_TYPES[bits]))
        return g("BitCast", codes, to=int(dtype)) if e2m1 else codes

    def read() -> ir.TensorProtocol:
        flat = tensor.numpy().reshape(-1)
        whole = ir.Tensor(flat.reshape(padded)) if bits == 8 else ir.PackedTensor(flat, dtype, shape=padded)
        return whole if padded == shape else ir.Tensor(whole.numpy()[..., : shape[-1]].copy(), dtype)

    codes = g.constant(ir.LazyTensor(read, dtype, ir.Shape(shape)))
    codes.meta[VIEW_OF] = stored
    return codes


def _zero_points(g: Builder, given: Value | None, bits: int, shape: tuple[int, ...]) -> Value:
    if given is None:
        return g.constant(np.broadcast_to(np.array(2 ** (bits - 1), _CODE_TYPES[bits].numpy()), shape))
    return unpacked(g, given, bits, shape)


def _shaped(g: Builder, x: Value, shape: tuple[int, ...]) -> Value:
    return x if sizes_of(x) == shape else g("Reshape", x, ints(*shape))


@expansion("MatMulNBits", domain=DOMAIN)
def matmul_n_bits(
    g: Builder,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    block_of: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` permits rounding `a`, and does not ask for it: here `precision` decides."""
    if weight_prepacked:
        raise UnsupportedError("the weight is prepacked for a GPU")
    if block_size < 1:
        raise InvalidModelError(f"block_size is {block_size}; expected a size above 0")
    if 0 in (sizes_of(b) or ()):  # a projection that is left out
        shape = g("Concat", g("Shape", a, end=-1), ints(N), axis=0)
        return plus(g, g("Expand", number_like(g, 0, a), shape), bias)
    blocks = (N, -(-K // block_size))
    codes, scales = unpacked(g, b, bits, (N, K)), _shaped(g, scales, blocks)
    has_float_zeros = zero_points is not None and is_float(dtype_of(zero_points))
    if zero_points is not None and has_float_zeros:
        zeros = _shaped(g, zero_points, blocks)
    else:
        zeros = _zero_points(g, zero_points, bits, blocks)
    if block_of is None and not has_float_zeros:
        weight = g("DequantizeLinear", codes, scales, zeros, axis=1, block_size=block_size)
    else:
        which: Value | Array = np.arange(K) // block_size
        if block_of is not None:  # which may go on to the end of the last block
            which = g("Slice", block_of, ints(0), ints(K))
        zeros, steps = (g("Gather", cast_like(g, x, a), which, axis=1) for x in (zeros, scales))
        weight = g("Mul", g("Sub", cast_like(g, codes, a), zeros), steps)
    return plus(g, g("MatMul", a, g("Transpose", weight, perm=(1, 0))), bias)


@expansion("Gather", domain=INTERNAL)
def gather_or_zeros(g: Builder, table: Value, indices: Value, *, axis: int = 0) -> Value:
    """ONNX's Gather, but an index out of range gives zeros."""
    rank = len(_static_shape(table, "the table"))
    axis, indices = axis_of(axis, rank), g("Cast", indices, to=7)
    size = g("Reshape", size_of(g, table, axis), ints())
    is_inside = g("And", g("Less", indices, size), g("GreaterOrEqual", indices, g("Neg", size)))
    rows = g("Gather", table, g("Where", is_inside, indices, np.int64(0)), axis=axis)
    if axis < rank - 1:
        is_inside = g("Unsqueeze", is_inside, ints(*range(axis + 1 - rank, 0)))
    return g("Where", is_inside, rows, number_like(g, 0, rows))


@gather_or_zeros.types
def _(table: DType | None, indices: DType | None, *, axis: int) -> list[DType | None]:
    return [table]


@gather_or_zeros.shapes
def _(node: ir.Node) -> None:
    table, indices = map(sizes_of, operands(node, 2))
    if table and indices is not None:
        axis = axis_of(attributes(node)["axis"], len(table))
        node.outputs[0].shape = ir.Shape([*table[:axis], *indices, *table[axis + 1 :]])


@expansion("GatherBlockQuantized", domain=DOMAIN)
def gather_block_quantized(
    g: Builder,
    table: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    shape = _static_shape(table, "the table")
    if dtype_of(table) == np.uint8:
        shape = (*shape[:-1], shape[-1] * 8 // bits)
        table = unpacked(g, table, bits, shape)
        zero_points = _zero_points(g, zero_points, bits, _static_shape(scales, "the scales"))
    block_size, blocks = block_size or shape[quantize_axis], list(shape)
    blocks[quantize_axis] = -(-shape[quantize_axis] // block_size)
    if sizes_of(scales) != tuple(blocks):
        scales = g("Expand", scales, ints(*blocks))
    values = g("DequantizeLinear", table, scales, zero_points, axis=quantize_axis, block_size=block_size)
    return g("Gather", values, indices, domain=INTERNAL, axis=gather_axis)
