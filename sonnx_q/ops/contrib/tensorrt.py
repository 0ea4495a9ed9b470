"""TensorRT's quantization operators, as ModelOpt exports them."""

from typing import Any

import numpy as np
from onnx import TensorProto

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, HALVES
from sonnx_q.formats.table import MXFP8, number_format
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.dynamic_blocks import block_absmax, block_codes, block_scales
from sonnx_q.graph.nodes import constant_of, dtype_of
from sonnx_q.graph.quantized import StoredTensor
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.arguments import check_choice
from sonnx_q.ops.composing import cast_like, or_one, widened
from sonnx_q.ops.registry import expansion

DOMAIN = "trt"
_FP8, _E8M0 = TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E8M0
_NVFP4 = number_format("nvfp4")


def _is_wide(x: Value) -> bool:
    return x.type is not None and dtype_of(x) in (FLOAT32, *HALVES)


def _from_bytes(g: Builder, x: Value, meant: int) -> Value:
    """Exporters that lack an 8-bit float type store its bits as UINT8."""
    return g("BitCast", x, to=meant) if dtype_of(x) == np.uint8 else x


@expansion("TRT_FP4QDQ", domain=DOMAIN)
def fp4_weight(g: Builder, weight: Value, *, block_size: int = 16) -> Value:
    """Marks a weight that is still to be compressed, and stands for what compression will make of it."""
    if (values := constant_of(weight)) is None:
        raise InvalidModelError(f"{weight.name!r} is not an initializer")
    stored = StoredTensor(g, _NVFP4.encode(values, -1, block_size), str(weight.name))
    return cast_like(g, stored.to_graph(g), weight)


@expansion("TRT_FP4DynamicQuantize", domain=DOMAIN)
def fp4_dynamic_quantize(
    g: Builder, x: Value, tensor_scale: Value, *, axis: int = 1, block_size: int = 16, scale_type: int = _FP8
) -> tuple[Value, Value]:
    check_choice("scale_type", scale_type, [_FP8])
    x, tensor_scale = widened(g, x), widened(g, tensor_scale)
    stored, scales = block_scales(g, _NVFP4, block_absmax(g, x, axis, block_size), tensor_scale, clamp=False)
    # TensorRT lets a scale underflow, which flushes its block to zero.
    return block_codes(g, _NVFP4, x, or_one(g, scales), axis, block_size), stored


@expansion("TRT_FP8QuantizeLinear", domain=DOMAIN)
def fp8_quantize(g: Builder, x: Value, scale: Value) -> Value:
    return g("QuantizeLinear", x, scale, output_dtype=_FP8)


@expansion("TRT_FP8DequantizeLinear", domain=DOMAIN)
def fp8_dequantize(g: Builder, codes: Value, scale: Value) -> Value:
    return g("DequantizeLinear", _from_bytes(g, codes, _FP8), scale)


@expansion("TRT_MXFP8DynamicQuantize", domain=DOMAIN)
def mxfp8_dynamic_quantize(
    g: Builder, x: Value, *, axis: int = -1, block_size: int = 32, output_dtype: int = _FP8
) -> tuple[Value, Value]:
    check_choice("output_dtype", output_dtype, [_FP8])
    x = widened(g, x)
    stored, scales = block_scales(g, MXFP8, block_absmax(g, x, axis, block_size), clamp=False)
    return block_codes(g, MXFP8, x, scales, axis, block_size), stored


@expansion("TRT_MXFP8DequantizeLinear", domain=DOMAIN)
def mxfp8_dequantize(
    g: Builder, codes: Value, scales: Value, *, axis: int = -1, block_size: int = 32, output_dtype: int = 1
) -> Value:
    if _is_wide(codes):  # a weight that is still to be compressed, with a placeholder for its scales
        codes, scales = mxfp8_dynamic_quantize(g, codes, axis=axis, block_size=block_size)
    codes, scales = _from_bytes(g, codes, _FP8), _from_bytes(g, scales, _E8M0)
    return g("DequantizeLinear", codes, scales, axis=axis, block_size=block_size, output_dtype=output_dtype)


@expansion("QuantizeLinear", domain=DOMAIN)
def quantize(g: Builder, *inputs: Value | None, **attributes: Any) -> Value:
    return g("QuantizeLinear", *inputs, **attributes)


@expansion("DequantizeLinear", domain=DOMAIN)
def dequantize(g: Builder, codes: Value, scale: Value, zero: Value | None = None, **attributes: Any) -> Value:
    if _is_wide(codes):
        # A weight that is still to become INT4, with a block in each row, whatever the attributes say.
        rows, width = sizes_of(codes) or ()
        if sizes_of(scale) == (rows, 1):
            attributes |= {"axis": 1, "block_size": width}
        codes = int4_quantize(g, codes, scale, zero, **attributes)
    return g("DequantizeLinear", codes, scale, zero, **attributes)


@expansion("TRT_INT4QuantizeLinear", domain=DOMAIN)
def int4_quantize(g: Builder, x: Value, scale: Value, zero: Value | None = None, **attributes: Any) -> Value:
    implied: dict[str, Any] = {} if zero else {"output_dtype": TensorProto.INT4}
    return g("QuantizeLinear", x, scale, zero, **(implied | attributes))


expansion("TRT_INT4DequantizeLinear", domain=DOMAIN)(dequantize.form.function)
