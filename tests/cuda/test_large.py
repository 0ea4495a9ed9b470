"""Every float32, and arrays past 2^32 elements."""

import numpy as np
import pytest

from sonnx_q import pack
from tests.cuda.support import to_gpu, torch
from tests.cuda.test_bits import ENCODERS, any_bits
from tests.ops.cases import codes, normal

PERIOD, REPEATS = 1021, 4096 + 20  # a prime number of rows, so that an index that wraps lands on other values


def octets(result):
    return torch.from_dlpack(result.view(np.uint8))


def test_every_float32():
    step = 1 << 26
    for first in range(0, 1 << 32, step):
        x = (np.arange(step, dtype=np.uint32) + np.uint32(first)).view(np.float32)
        there = torch.from_numpy(x).cuda()
        for function in (pack.tensor_to_packed_uint8, *ENCODERS):
            expected = torch.from_numpy(function(x).view(np.uint8)).cuda()
            assert torch.equal(octets(function(there)), expected), (function, hex(first))


@pytest.fixture
def room():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 60 << 30:
        pytest.skip("needs 60 GiB of free device memory")
    yield
    torch.cuda.empty_cache()


def assert_repeats(result, expected, axis=0):
    """`result` is `expected`, REPEATS times along the axis."""
    expected = to_gpu(expected.view(np.uint8))
    rows = expected.shape[0] if axis else 1
    for part in octets(result).reshape(rows, REPEATS, -1).split(256, 1):
        assert bool((part == expected.reshape(rows, 1, -1)).all())


@pytest.mark.usefixtures("room")
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (pack.fp32toint4, lambda: [normal(PERIOD, 1024)]),
        (pack.tensor_to_packed_uint8, lambda: [normal(PERIOD, 1024)]),
        (pack.tensor_to_packed_uint8, lambda: [codes(np.int8, PERIOD, 1024)]),
        (pack.unpack_uint8_tensor, lambda: [codes(np.uint8, PERIOD, 128), normal(PERIOD, 1)]),
        (pack.q4_pack_tensor, lambda: [codes(np.int32, PERIOD, 1024)]),
        (pack.q4_unpack_tensor, lambda: [codes(np.int8, PERIOD, 512)]),
        (lambda x: pack.q4_unpack_and_scaling_tensor(x, 0.3), lambda: [codes(np.int8, PERIOD, 512)]),
        (lambda x: pack.pack_onnx(x, dtype="int4"), lambda: [codes(np.uint8, PERIOD, 1024)]),
        (lambda x: pack.unpack_onnx(x, "int2", (len(x), 4096)), lambda: [codes(np.uint8, PERIOD, 1024)]),
        (pack.encode_fp4, lambda: [normal(PERIOD, 1024)]),
        (pack.encode_fp8, lambda: [any_bits(np.float16, PERIOD, 1024)]),
    ],
)
def test_past_32_bits(function, arguments):
    small = arguments()
    assert_repeats(function(*(to_gpu(x).repeat(REPEATS, 1) for x in small)), function(*small))


@pytest.mark.usefixtures("room")
def test_transposing_past_32_bits():
    x = codes(np.int32, 1024, PERIOD)
    packed = pack.q4_pack_tensor(to_gpu(x).repeat(1, REPEATS), True)
    assert_repeats(packed, pack.q4_pack_tensor(x, True))
    assert_repeats(pack.q4_unpack_tensor(packed, True), x & 15, axis=1)


@pytest.mark.usefixtures("room")
def test_strides_past_32_bits():
    x = codes(np.int8, 1024, PERIOD)
    expected = pack.tensor_to_packed_uint8(x.T)
    assert_repeats(pack.tensor_to_packed_uint8(to_gpu(x).repeat(1, REPEATS).T), expected)
    spaced = to_gpu(x.T.repeat(2, 1)).repeat(REPEATS, 1)[:, ::2]
    assert_repeats(pack.tensor_to_packed_uint8(spaced), expected)
