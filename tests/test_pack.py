from functools import partial

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from sonnx_q import InputError, pack, tensor
from tests.ops.cases import codes, floats, normal
from tests.runtime.test_linear import E2M1, E4M3, narrow

pytestmark = pytest.mark.usefixtures("isa")
MATRICES = [(2, 6), (3, 34, 70), (2, 2, 4, 2), (0, 4), (300, 514)]


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(8,), (3, 24), (0, 8), (301, 1000)])
def test_signs(dtype, shape):
    x = (normal(*shape) * 3).astype(dtype)
    packed = pack.tensor_to_packed_uint8(x)
    np.testing.assert_array_equal(packed, np.packbits(x >= 0, -1, "little"), strict=True)
    scale = normal(*shape[:-1], 1)
    np.testing.assert_array_equal(
        pack.unpack_uint8_tensor(packed, scale), np.where(x >= 0, scale, -scale), strict=True
    )


def test_zeros_count_as_positive_and_nan_does_not():
    assert (
        pack.tensor_to_packed_uint8(floats(0, -0.0, np.nan, -1, np.inf, -np.inf, 1e-45, -1e-45)) == 0b01010011
    )


@pytest.mark.parametrize("shape", MATRICES)
@pytest.mark.parametrize("transpose", [False, True])
def test_pairs(shape, transpose):
    x = codes(np.int32, *shape)
    turned = (x.swapaxes(-1, -2) if transpose else x) & 15
    packed = pack.q4_pack_tensor(x, transpose)
    np.testing.assert_array_equal(
        packed, (turned[..., ::2] * 16 + turned[..., 1::2]).astype(np.int8), strict=True
    )
    signed = np.where(x & 8, (x & 15) - 16, x & 15)
    np.testing.assert_array_equal(pack.q4_unpack_tensor(packed, transpose), x & 15, strict=True)
    np.testing.assert_array_equal(pack.q4_unpack_tensor(packed, transpose, signed=True), signed, strict=True)
    scaled = signed.astype(np.float32) * np.float32(0.3)
    np.testing.assert_array_equal(
        pack.q4_unpack_and_scaling_tensor(packed, 0.3, transpose), scaled, strict=True
    )


@pytest.mark.parametrize("count", [2, 16, 33, 100_001])
def test_sixteen_levels(count):
    x = normal(count)
    levels = np.pad(((x - x.min()) * 15 / (x.max() - x.min())).astype(np.uint64), (0, -count % 16))
    words = (levels.reshape(-1, 16) << np.arange(60, -1, -4, dtype=np.uint64)).sum(1).view(np.int64)
    np.testing.assert_array_equal(pack.fp32toint4(x), words, strict=True)


def test_sixteen_levels_by_example():
    assert pack.fp32toint4(np.arange(16, dtype=np.float32)).tolist() == [0x0123456789ABCDEF]
    assert pack.fp32toint4(np.ones(17, np.float32)).tolist() == [0, 0]
    assert pack.fp32toint4(floats()).tolist() == []


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, E2M1, ml_dtypes.int2, ml_dtypes.uint2])
@pytest.mark.parametrize("shape", [(), (0,), (3, 5), (333, 1001)])
def test_onnx_order(dtype, shape):
    x = narrow(dtype, *shape).T
    packed = pack.pack_onnx(x)
    assert packed.tobytes() == numpy_helper.from_array(x).raw_data
    assert pack.unpack_onnx(packed, dtype, x.shape).tobytes() == x.tobytes()
    for holder in (np.uint8, np.int8, dtype):
        assert pack.pack_onnx(x.view(holder), dtype=dtype).tobytes() == packed.tobytes()


def test_int8_values_pack_as_their_low_bits():
    assert pack.pack_onnx(np.int8([-1, 2, -8]), dtype=ml_dtypes.int4).tolist() == [0x2F, 0x08]


@pytest.mark.parametrize("dtype", [E2M1, E4M3, ml_dtypes.float8_e5m2])
def test_encoding_rounds_every_midpoint_and_its_neighbours(dtype):
    values = np.arange(16 if dtype == E2M1 else 256, dtype=np.uint8).view(dtype).astype(np.float32)
    values = np.sort(values[np.isfinite(values)])
    middles = (values[1:] + values[:-1]) / 2
    x = np.concatenate(
        [values, middles, np.nextafter(middles, 1e9), np.nextafter(middles, -1e9), floats(np.inf, -1e30)]
    )
    encoded = pack.encode_fp4(x) if dtype == E2M1 else pack.encode_fp8(x, dtype)
    assert encoded.dtype == dtype
    assert encoded.tobytes() == x.clip(values[0], values[-1]).astype(dtype).tobytes()


def test_nan():
    assert np.isnan(pack.encode_fp8(floats(np.nan)).astype(np.float32)).all()
    assert pack.encode_fp4(floats(np.nan)).astype(np.float32) == 0


def test_tensors_give_tensors():
    x = tensor.from_numpy(np.array([[1, -2]], np.int32))
    np.testing.assert_array_equal(tensor.to_numpy(pack.q4_pack_tensor(x)), [[0x1E]])


REFUSALS = [
    (pack.fp32toint4, [[1.0]], "is a list"),
    (pack.fp32toint4, [floats(1, np.nan)], "finite"),
    (pack.fp32toint4, [np.ones(2)], "float64; expected float32"),
    (pack.tensor_to_packed_uint8, [normal(2, 12)], "multiple of 8"),
    (pack.tensor_to_packed_uint8, [normal()], "rank"),
    (pack.unpack_uint8_tensor, [codes(np.uint8, 2, 3), normal(3, 1)], "scale has shape"),
    (pack.q4_pack_tensor, [codes(np.int32, 2, 3)], "multiple of 2"),
    (pack.q4_pack_tensor, [codes(np.int32, 3, 2), True], "multiple of 2"),
    (pack.q4_unpack_tensor, [codes(np.int8, 4), True], "rank"),
    (pack.q4_unpack_tensor, [codes(np.uint8, 4)], "expected int8"),
    (pack.q4_unpack_and_scaling_tensor, [codes(np.int8, 4), "2"], "a number"),
    (pack.pack_onnx, [codes(np.int8, 4)], "4-bit or 2-bit"),
    (pack.unpack_onnx, [codes(np.uint8, 4), E2M1, (9,)], "do not hold"),
    (pack.unpack_onnx, [codes(np.uint8, 4), E2M1, 8], "a shape"),
    (pack.encode_fp8, [normal(3), np.int8], "float8_e4m3fn"),
    (pack.fp32toint4, [floats(1, -np.inf)], "finite"),
    (pack.fp32toint4, [floats(-3e37, 3e37)], "fits in float32"),
    (pack.unpack_uint8_tensor, [codes(np.uint8, 2, 3), np.ones((2, 1))], "scale is float64"),
    (pack.encode_fp4, [np.ones(2, bool)], "values is bool"),
    (partial(pack.pack_onnx, dtype=E2M1), [codes(np.int32, 4)], "expected uint8 or int8 or float4_e2m1fn"),
    (partial(pack.pack_onnx, dtype=np.int8), [codes(np.int8, 4)], "4-bit or 2-bit"),
    (partial(pack.pack_onnx, dtype="nibble"), [codes(np.int8, 4)], "expected a dtype"),
]


@pytest.mark.parametrize(("function", "arguments", "message"), REFUSALS)
def test_refusals(function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(*arguments)
