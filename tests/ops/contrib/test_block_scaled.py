"""Products with NVFP4 and FP8 weights. ONNX Runtime has no CPU kernel, so the schema's formulas judge."""

import ml_dtypes
import numpy as np
import pytest

from tests.ops.cases import codes, floats, normal, positive
from tests.ops.contrib.layers import check_layer
from tests.ops.contrib.oracle import ms

E4M3 = ml_dtypes.float8_e4m3fn
HALVES = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


@HALVES
@pytest.mark.parametrize("k", [64, 40])
def test_fp4(k, dtype):
    a, bias, pairs = normal(2, 3, k, dtype=dtype), normal(7, dtype=dtype), codes(np.uint8, 7, k // 2)
    scales, numbers = (
        positive(7, -(-k // 16)).astype(E4M3),
        np.stack([pairs & 15, pairs >> 4], 2).reshape(7, k),
    )
    values = floats(0, 0.5, 1, 1.5, 2, 3, 4, 6)[numbers & 7] * np.where(numbers & 8, -1, 1)
    weight = (values * 0.3 * scales.astype(float).repeat(16, 1)[:, :k]).astype(dtype)
    expected = [(a.astype(float) @ weight.astype(float).T + bias.astype(float)).astype(dtype)]
    case = ms(
        "MatMulBlockQuantizedFp4Weight", a, pairs, scales.view(np.uint8), floats(0.3), np.float32(9), bias
    )
    assert check_layer(case, [0], expected) == ["linear float4_e2m1fn"]
    check_layer(case, None, expected, native=False)


@HALVES
@pytest.mark.parametrize("a_scale", [None, np.float32(0.004)])
def test_fp8(a_scale, dtype):
    a, bias = normal(3, 80, dtype=dtype), normal(7, dtype=dtype)
    b, scales, x = normal(7, 80).astype(E4M3), positive(7, 3), a.astype(np.float32)
    if a_scale is not None:
        x = np.clip(x / a_scale, -448, 448).astype(E4M3).astype(float) * a_scale
    expected = x @ (b.astype(float) * scales.repeat(32, 1)[:, :80]).T + bias.astype(float)
    case = ms("MatMulBlockQuantizedFp8Weight", a, b, scales, a_scale, bias, block_size=32)
    assert "linear float8_e4m3fn" in check_layer(case, [0], [expected.astype(dtype)])
