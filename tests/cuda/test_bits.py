"""The GPU gives the CPU's bits, and its refusals."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

from sonnx_q import InputError, pack
from sonnx_q.formats.dtypes import BFLOAT16, E2M1, E4M3, E5M2
from tests.cuda.support import assert_same, check, to_gpu
from tests.ops.cases import codes, floats, normal
from tests.test_pack import REFUSALS

# Around a vector, a warp's vectors and a block's.
COUNTS = [0, 1, 2, 3, 15, 16, 17, 511, 4095, 4096, 4097, 16_384, 32_769, 100_003]
# Thin ones, whole tiles, parts of tiles, and packed rows that do and do not start on a word.
MATRICES = [
    *[(2, 6), (0, 4), (4, 0), (0, 300, 70), (2, 2, 4, 2), (1000, 2, 4), (5000, 1), (2, 5000), (20, 18)],
    *[(256, 64), (512, 256), (3, 34, 70), (2, 264, 65), (300, 514), (2, 3, 1026, 131), (8, 999), (2000, 3)],
]
ENCODERS = [pack.encode_fp4, partial(pack.encode_fp8, dtype=E4M3), partial(pack.encode_fp8, dtype=E5M2)]
NANS = np.uint32([0x7FC00000, 0xFFC00000, 0x7F800001, 0xFFA12345]).view(np.float32)
SPECIAL = np.concatenate([floats(0, -0.0, np.inf, -np.inf, 1e-45, -1e-45, 1e-38, 3e38, -0.3), NANS])


def any_bits(dtype, *shape):
    return codes(f"uint{8 * np.dtype(dtype).itemsize}", *shape).view(dtype)


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float16, BFLOAT16])
def test_signs(dtype):
    for count in COUNTS:
        check(pack.tensor_to_packed_uint8, any_bits(dtype, 8 * count))
    check(pack.tensor_to_packed_uint8, any_bits(dtype, 3, 5, 24))


@pytest.mark.parametrize("function", [pack.tensor_to_packed_uint8, *ENCODERS])
def test_every_half_in_every_place_of_a_vector(function):
    patterns = np.stack([np.roll(np.arange(1 << 16, dtype=np.uint16), place) for place in range(8)])
    check(function, patterns.view(np.float16))
    check(function, patterns.view(BFLOAT16))
    check(function, np.tile(SPECIAL, 8))


@pytest.mark.parametrize(
    "shape", [(1,), (0, 3), (3, 0), (7, 1), (5000, 1), (3, 5, 7), (301, 125), (2, 70_001)]
)
def test_unpacking_signs(shape):
    scales = any_bits(np.float32, *shape[:-1], 1)
    scales.flat[: SPECIAL.size] = SPECIAL
    check(pack.unpack_uint8_tensor, codes(np.uint8, *shape), scales)


@pytest.mark.parametrize("shape", MATRICES)
@pytest.mark.parametrize("transpose", [False, True])
def test_pairs(shape, transpose):
    x = codes(np.int32, *shape)
    x = x if transpose else x.swapaxes(-1, -2)
    check(pack.q4_pack_tensor, x, transpose)
    packed = pack.q4_pack_tensor(x, transpose)
    check(pack.q4_unpack_tensor, packed, transpose)
    check(pack.q4_unpack_tensor, packed, transpose, signed=True)
    check(pack.q4_unpack_and_scaling_tensor, packed, 0.3, transpose)


@pytest.mark.parametrize("transpose", [False, True])
def test_every_byte_times_unusual_scales(transpose):
    packed = np.arange(1024).astype(np.int8).reshape(32, 32)
    for scale in [*SPECIAL, 1e300, -1e-300, 1 / 3, 7, True]:
        check(pack.q4_unpack_and_scaling_tensor, packed, scale, transpose)


def test_sixteen_levels():
    for count in COUNTS:
        check(pack.fp32toint4, normal(count) + np.float32(7))
        check(pack.fp32toint4, normal(count) - np.float32(7))
    for x in (normal(), normal(3, 5, 7), np.ones(17, np.float32), floats(0, -0.0), floats(-1e37, 1e37, 0)):
        check(pack.fp32toint4, x)


@pytest.mark.parametrize("size", [1e-44, 1e-40, 1e-37, 1e-10, 1, 1e10, 1e36])
def test_values_around_each_level(size):
    for low, high in np.sort(normal(20, 2) * np.float32(size)):
        levels = np.linspace(low, high, 16, dtype=np.float32)
        near = levels.view(np.int32)[:, None] + np.arange(-40, 41, dtype=np.int32)
        check(pack.fp32toint4, np.nan_to_num(near.view(np.float32)).clip(low, high))


@pytest.mark.parametrize("place", [0, 5000, 32_767, 32_768, 100_002])
def test_one_value_anywhere_decides_the_range(place):
    x = normal(100_003)
    for x[place] in (99, -99):
        check(pack.fp32toint4, x)
    for x[place] in (*NANS, np.inf, -np.inf):
        with pytest.raises(InputError, match="finite"):
            pack.fp32toint4(to_gpu(x))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, E2M1, ml_dtypes.int2, ml_dtypes.uint2])
def test_onnx_order(dtype):
    for shape in [(), (3, 5), (2, 0, 3), *((count,) for count in COUNTS)]:
        x = codes(np.uint8, *shape)
        check(pack.pack_onnx, x, dtype=dtype)
        check(pack.pack_onnx, x.view(np.int8), dtype=dtype)
        packed = pack.pack_onnx(x, dtype=dtype)
        check(pack.unpack_onnx, packed, dtype, shape)
        assert_same(pack.pack_onnx(pack.unpack_onnx(to_gpu(packed), dtype, shape)), packed)


@pytest.mark.parametrize("encode", ENCODERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_encoding_any_size(encode, dtype):
    for shape in [(), (2, 0, 3), (3, 5), *((count,) for count in COUNTS)]:
        check(encode, normal(*shape, dtype=dtype))


def test_a_result_keeps_its_type_for_the_next_function():
    x = normal(33, 7)
    assert_same(pack.pack_onnx(pack.encode_fp4(to_gpu(x))), pack.pack_onnx(pack.encode_fp4(x)))
    with pytest.raises(InputError, match="packed is float4_e2m1fn; expected uint8"):
        pack.unpack_onnx(pack.encode_fp4(to_gpu(x)), E2M1, (462,))


@pytest.mark.parametrize(("function", "arguments", "message"), REFUSALS)
def test_refusals(function, arguments, message):
    with pytest.raises(InputError, match=message) as on_cpu:
        function(*arguments)
    with pytest.raises(InputError) as on_gpu:
        function(*map(to_gpu, arguments))
    assert str(on_gpu.value) == str(on_cpu.value)
