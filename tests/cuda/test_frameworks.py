"""PyTorch, CuPy and JAX on both sides: types, streams, lifetimes and memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from sonnx_q import InputError, SonnxError, pack
from sonnx_q.formats.dtypes import BFLOAT16, E5M2
from tests.cuda.support import assert_same, needed, to_gpu, torch
from tests.ops.cases import codes, normal

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
cupy, jax = needed("cupy"), needed("jax")
CYCLES = 200_000_000  # about a tenth of a second
CALLS = [
    (pack.fp32toint4, normal(6, 16)),
    (pack.tensor_to_packed_uint8, normal(6, 16, dtype=BFLOAT16)),
    (pack.q4_pack_tensor, codes(np.int32, 6, 16)),
    (pack.q4_unpack_tensor, codes(np.int8, 6, 16)),
    (lambda x: pack.q4_unpack_and_scaling_tensor(x, 0.3), codes(np.int8, 6, 16)),
    (lambda x: pack.unpack_onnx(x, "int4", (3, 5)), codes(np.uint8, 8)),
    (lambda x: pack.unpack_onnx(x, "uint2", (3, 5)), codes(np.uint8, 4)),
    (pack.encode_fp4, normal(6, 16, dtype=np.float16)),
    (pack.encode_fp4, normal()),
    (pack.encode_fp4, normal(0, 3)),
    (pack.encode_fp8, normal(6, 16)),
    (lambda x: pack.encode_fp8(x, E5M2), normal(6, 16)),
]


@pytest.mark.parametrize("put", [to_gpu, cupy.asarray, jax.numpy.asarray])
@pytest.mark.parametrize(("function", "x"), CALLS)
def test_arrays_go_in(put, function, x):
    assert_same(function(put(x)), function(x))


@pytest.mark.parametrize(("function", "x"), CALLS)
def test_results_come_out_without_a_copy(function, x):
    result, expected = function(to_gpu(x)), function(x)
    is_float8 = expected.dtype.name.startswith("float8")
    if expected.dtype.name in ("int4", "uint2", "float4_e2m1fn"):
        expected = expected.view(np.uint8)
    in_torch = torch.from_dlpack(result)
    in_cupy = cupy.from_dlpack(result.view(np.uint8) if is_float8 else result)
    with jax.enable_x64():
        in_jax = jax.dlpack.from_dlpack(result, copy=False)
    assert in_torch.dtype == getattr(torch, expected.dtype.name)
    assert in_jax.dtype == expected.dtype
    assert in_torch.shape == in_cupy.shape == in_jax.shape == expected.shape
    assert in_cupy.get().tobytes() == np.asarray(in_jax).tobytes() == expected.tobytes()
    if expected.size:
        assert in_torch.data_ptr() == in_cupy.data.ptr == in_jax.unsafe_buffer_pointer()


def test_negative_strides_and_managed_memory_of_cupy():
    x = normal(30, 50)
    assert_same(pack.encode_fp8(cupy.asarray(x)[::-1, ::-3]), pack.encode_fp8(x[::-1, ::-3]))
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        assert_same(pack.encode_fp8(cupy.asarray(x)), pack.encode_fp8(x))


def test_what_a_framework_will_not_export():
    with pytest.raises(InputError, match=r"values cannot be exported.*detach"):
        pack.encode_fp8(torch.ones(3, device="cuda", requires_grad=True))
    for dtype in ("int4", "float4_e2m1fn"):
        with pytest.raises(InputError, match=r"cannot be exported|packed already"):
            pack.pack_onnx(jax.numpy.ones(4, dtype))
    with pytest.raises(InputError, match="packed already"):
        pack.pack_onnx(torch.ones(4, dtype=torch.uint8, device="cuda").view(torch.float4_e2m1fn_x2))


def test_narrow_types_of_jax_go_in_as_bytes():
    x = codes(np.uint8, 5, 7) & 15
    for dtype in ("int4", "float4_e2m1fn"):
        held = jax.lax.bitcast_convert_type(jax.numpy.asarray(x.view(dtype)), "uint4").astype("uint8")
        assert_same(pack.pack_onnx(held, dtype=dtype), pack.pack_onnx(x.view(dtype)))


def test_the_kernel_waits_for_the_producer_which_may_then_overwrite():
    x = normal(1 << 22)
    ready, late = to_gpu(x), torch.zeros(x.size, device="cuda")
    pack.encode_fp8(late)  # loading a kernel would wait for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        late.copy_(ready)
        result = pack.encode_fp8(late)
        late.zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(result, pack.encode_fp8(x))


def test_a_stream_of_cupy_that_is_gone_before_the_result():
    x = normal(1 << 22)
    ready, late = cupy.asarray(x), cupy.zeros(x.size, np.float32)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(CYCLES)
        late[...] = ready
        result = cupy.from_dlpack(pack.encode_fp4(late))
    del stream
    assert result.get().tobytes() == pack.encode_fp4(x).tobytes()


def test_a_dropped_result_is_not_reused_under_its_reader():
    ones, twos = (torch.full((1 << 22,), value, dtype=torch.int8, device="cuda") for value in (0x11, 0x22))
    seen = torch.zeros(1 << 23, dtype=torch.int32, device="cuda")
    result = torch.from_dlpack(pack.q4_unpack_tensor(ones))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        seen.copy_(result)
    del result
    other = pack.q4_unpack_tensor(twos)
    torch.cuda.synchronize()
    assert bool((seen == 1).all())
    assert bool((torch.from_dlpack(other) == 2).all())


def test_an_input_is_given_back_at_once():
    before = torch.cuda.memory_allocated()
    result = pack.encode_fp8(torch.ones(1 << 20, device="cuda"))
    assert torch.cuda.memory_allocated() == before
    assert bool((torch.from_dlpack(result).float() == 1).all())


@pytest.mark.parametrize(
    "take",
    [lambda x: x, lambda x: x.__dlpack__(), torch.from_dlpack, cupy.from_dlpack, jax.dlpack.from_dlpack],
)
def test_memory_is_returned(take):
    total = torch.cuda.mem_get_info()[1]
    x = torch.ones(total // 128, dtype=torch.int8, device="cuda")
    before = torch.cuda.mem_get_info()[0]
    held = [take(pack.q4_unpack_tensor(x)) for _ in range(4)]
    assert before - torch.cuda.mem_get_info()[0] > total / 6
    del held
    assert before - torch.cuda.mem_get_info()[0] < total / 15


def test_running_out_of_memory_does_no_harm():
    one = torch.ones(1, device="cuda")
    for size in (1 << 44, torch.cuda.mem_get_info()[1] // 2):  # the result, and the dense copy of the input
        with pytest.raises(MemoryError, match="too large to allocate: cuda:0") as caught:
            pack.encode_fp8(one.expand(size))
        assert isinstance(caught.value, InputError)
    assert_same(pack.encode_fp8(one), pack.encode_fp8(np.ones(1, np.float32)))


def test_a_cuda_error_is_an_exception():
    class Nowhere:
        def __dlpack_device__(self):
            return 2, torch.cuda.device_count()

    with pytest.raises(RuntimeError, match="cudaErrorInvalidDevice") as caught:
        pack.encode_fp8(Nowhere())
    assert isinstance(caught.value, SonnxError)
    assert_same(pack.encode_fp8(to_gpu(normal(3))), pack.encode_fp8(normal(3)))


def test_an_array_on_another_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    result = pack.encode_fp8(to_gpu(normal(99)).to("cuda:1"))
    assert (result.__dlpack_device__(), torch.cuda.current_device()) == ((2, 1), 0)
    assert_same(result, pack.encode_fp8(normal(99)))


def test_threads():
    def work(seed):
        x = normal(50_000 + seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_same(pack.fp32toint4(to_gpu(x)), pack.fp32toint4(x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(100)))


def test_results_may_outlive_the_interpreter():
    script = (
        "import torch, cupy, jax; from sonnx_q import pack; x = torch.ones(9, device='cuda');"
        "takers = [lambda y: y, torch.from_dlpack, cupy.from_dlpack, jax.dlpack.from_dlpack];"
        "held = [take(pack.encode_fp4(x)) for take in takers]"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
