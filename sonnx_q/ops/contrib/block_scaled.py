"""ONNX Runtime's products with NVFP4 and FP8 weights, as genai writes them for quantized checkpoints."""

import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.composing import cast_like, ints, plus, widened
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.contrib.narrow_weights import unpacked
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.sizes import check_sizes, static_shape

_E4M3 = int(ir.DataType.FLOAT8E4M3FN)


def _dequantized(g: Builder, codes: Value, scales: Value, block_size: int) -> Value:
    """[K, N] of float32, from [N, K]."""
    n, k = static_shape("B", codes)
    if block_size < 1:
        raise InvalidModelError(f"block_size is {block_size}; expected a size above 0")
    check_sizes("the weight's scale", scales, (n, -(-k // block_size)))
    return g("Transpose", g("DequantizeLinear", codes, scales, axis=1, block_size=block_size), perm=(1, 0))


@expansion("MatMulBlockQuantizedFp4Weight", domain=DOMAIN)
def matmul_fp4(
    g: Builder,
    a: Value,
    b: Value,
    block_scales: Value,
    global_scale: Value,
    input_scale: Value | None = None,
    bias: Value | None = None,
    *,
    block_size: int = 16,
) -> Value:
    """By the schema, `input_scale` does nothing, and the weight is rounded to the type of `a`."""
    check_sizes("B", b, (None, None))
    n, pairs = static_shape("B", b)
    scales = g("DequantizeLinear", g("BitCast", block_scales, to=_E4M3), g("Reshape", global_scale, ints()))
    weight = _dequantized(g, unpacked(g, b, 4, (n, 2 * pairs), e2m1=True), scales, block_size)
    return plus(g, g("MatMul", a, cast_like(g, weight, a)), bias)


@expansion("MatMulBlockQuantizedFp8Weight", domain=DOMAIN)
def matmul_fp8(
    g: Builder,
    a: Value,
    b: Value,
    b_scale: Value,
    a_scale: Value | None = None,
    bias: Value | None = None,
    *,
    block_size: int = 128,
) -> Value:
    check_sizes("B", b, (None, None))
    x = widened(g, a)
    if a_scale is not None:
        a_scale = g("Reshape", a_scale, ints())
        x = g("DequantizeLinear", g("QuantizeLinear", x, a_scale, output_dtype=_E4M3), a_scale)
    return cast_like(g, plus(g, g("MatMul", x, _dequantized(g, b, b_scale, block_size)), bias), a)
