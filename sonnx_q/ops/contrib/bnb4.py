"""The 4-bit weights of bitsandbytes: codes into a table of 16 values, in blocks of the flattened matrix."""

from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, UINT8, Array, DType
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.ops.arguments import check_choice
from sonnx_q.ops.composing import cast_like, ints, known_size, widened
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.registry import INTERNAL, attributes, expansion
from sonnx_q.ops.sizes import check_sizes, sliced

_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4_BELOW = -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036
_NF4_ABOVE = 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1
CODEBOOKS: dict[int, Array] = {
    0: np.array([*_FP4, *-_FP4], FLOAT32),
    1: np.array([*_NF4_BELOW, 0, *_NF4_ABOVE], FLOAT32),
}
"""By `quant_type`."""


@expansion("DequantizeBnb4", domain=INTERNAL)
def dequantize_bnb4(
    g: Builder, pairs: Value, absmax: Value, *, K: int, N: int, block_size: int, quant_type: int
) -> Value:
    """[N, K] of float32. The first code of a byte is in its high half."""
    codebook, octets = CODEBOOKS[quant_type], np.arange(256)
    by_byte = np.stack([codebook[octets >> 4], codebook[octets & 15]], 1)
    flat = g("Reshape", g("Gather", by_byte, g("Cast", pairs, to=int(ir.DataType.INT32))), ints(-1))
    blocks = g("Pad", sliced(g, flat, 0, 0, N * K), ints(0, -N * K % block_size))
    scaled = g("Mul", g("Reshape", blocks, ints(-1, block_size)), g("Unsqueeze", absmax, ints(1)))
    return g("Reshape", sliced(g, g("Reshape", scaled, ints(-1)), 0, 0, N * K), ints(N, K))


@dequantize_bnb4.types
def _(*inputs: DType | None, **options: Any) -> list[DType | None]:
    return [FLOAT32]


@dequantize_bnb4.shapes
def _(node: ir.Node) -> None:
    node.outputs[0].shape = ir.Shape([attributes(node)[name] for name in "NK"])


@expansion("MatMulBnb4", domain=DOMAIN)
def matmul_bnb4(
    g: Builder,
    a: Value,
    pairs: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    check_choice("quant_type", quant_type, CODEBOOKS)
    if min(K, N) < 1 or block_size < 16 or block_size & (block_size - 1):
        raise InvalidModelError(
            "expected a positive K and N, and a block_size that is a power of 2 from 16 on"
        )
    if dtype_of(pairs) != UINT8:
        raise InvalidModelError(f"B is {dtype_of(pairs)}; expected uint8")
    if (width := known_size(a, -1)) not in (None, K if transB else N):
        raise InvalidModelError(f"A has rows of {width}; expected {K if transB else N}")

    def flat(name: str, x: Value, count: int) -> Value:
        check_sizes(name, g("Reshape", x, ints(-1)), (count,))
        return g("Reshape", x, ints(count))

    stored = flat("B", pairs, (N * K + 1) // 2), widened(g, flat("absmax", absmax, -(-N * K // block_size)))
    weight = g(
        "DequantizeBnb4", *stored, domain=INTERNAL, K=K, N=N, block_size=block_size, quant_type=quant_type
    )
    return cast_like(
        g, g("MatMul", widened(g, a), g("Transpose", weight, perm=(1, 0)) if transB else weight), a
    )
