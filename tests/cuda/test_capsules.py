"""Layouts, and capsules that no framework at hand would write."""

import ctypes as c
import gc

import numpy as np
import pytest

from sonnx_q import InputError, pack
from tests.cuda.support import assert_same, to_gpu, torch
from tests.ops.cases import codes, normal

TENSOR = [
    *[("data", c.c_void_p), ("kind", c.c_int32), ("device", c.c_int32), ("rank", c.c_int32)],
    *[("code", c.c_uint8), ("bits", c.c_uint8), ("lanes", c.c_uint16)],
    *[("shape", c.POINTER(c.c_int64)), ("strides", c.POINTER(c.c_int64)), ("offset", c.c_uint64)],
]
DELETER = c.CFUNCTYPE(None, c.c_void_p)
OWNER = [("context", c.c_void_p), ("deleter", DELETER)]
COPIED, PADDED = 2, 4
new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(("PyCapsule_New", c.pythonapi))
pointer_in = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(("PyCapsule_GetPointer", c.pythonapi))


class Legacy(c.Structure):
    NAME = b"dltensor"
    _fields_ = (*TENSOR, *OWNER)


class Versioned(c.Structure):
    NAME = b"dltensor_versioned"
    _fields_ = (("major", c.c_uint32), ("minor", c.c_uint32), *OWNER, ("flags", c.c_uint64), *TENSOR)


class Producer:
    """A view of `base`, laid out on the device as it is on the host, but `shift` bytes further on."""

    def __init__(self, base, view=None, shift=0, layout=Versioned, **fields):
        view = base if view is None else view
        self.memory = to_gpu(np.concatenate([np.zeros(shift, np.uint8), base.reshape(-1).view(np.uint8)]))
        self.returned, sizes = 0, c.c_int64 * view.ndim
        self.managed = layout(
            **{
                "data": self.memory.data_ptr(),
                "offset": shift + view.ctypes.data - base.ctypes.data,
                "kind": 2,
                "rank": view.ndim,
                "code": "iuf".index(view.dtype.kind),
                "bits": 8 * view.itemsize,
                "lanes": 1,
                "shape": sizes(*view.shape),
                "strides": sizes(*(stride // view.itemsize for stride in view.strides)),
                "deleter": DELETER(self.take_back),
                "major": 1,
            }
            | fields
        )

    def take_back(self, _):
        self.returned += 1

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, **options):
        if options and isinstance(self.managed, Legacy):
            raise TypeError("unexpected keyword argument")
        assert stream == 1
        self.capsule = new_capsule(c.addressof(self.managed), self.managed.NAME, None)
        return self.capsule


VIEWS = [
    lambda x: x,
    lambda x: x[1:],
    lambda x: x.reshape(-1)[1:],
    lambda x: x[..., 1:],
    lambda x: x[..., :64],
    lambda x: x[..., 4:12],
    lambda x: x[..., ::2],
    lambda x: x[::-1, :, ::-1],
    lambda x: x[:, 3, 5],
    lambda x: x[2, 3, 5, ...],
    lambda x: x[:, :0],
    lambda x: x.T,
    lambda x: x.transpose(0, 2, 1),
    lambda x: x.transpose(2, 0, 1)[::-1, :, ::3],
    lambda x: x.transpose(1, 0, 2),
    lambda x: np.broadcast_to(x[:, :1], (2, 3, 70, 80)),
    lambda x: np.broadcast_to(x[..., :1], x.shape),
    lambda x: np.broadcast_to(x[0, 0, 0, ...], (50, 50)),
    lambda x: x.reshape(3, 2, 5, 7, 1, 2, 2, 2, 2, 5).T,
]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shift", [0, 1, 2, 8])
def test_any_strides_at_any_address(view, shift):
    for function, x in [
        (pack.encode_fp8, normal(3, 70, 80)),
        (pack.encode_fp8, normal(3, 70, 80, dtype=np.float16)),
        (lambda x: pack.pack_onnx(x, dtype="uint4"), codes(np.uint8, 3, 70, 80)),
    ]:
        assert_same(function(Producer(x, view(x), shift)), function(view(x)))


def test_each_function_takes_strides():
    whole, values = codes(np.int32, 40, 64), normal(40, 64)
    for function, *arrays in [
        (pack.fp32toint4, values),
        (pack.tensor_to_packed_uint8, values),
        (lambda x, scale: pack.unpack_uint8_tensor(x, scale[:, 3:4]), whole.astype(np.uint8), values),
        (pack.q4_pack_tensor, whole),
        (lambda x: pack.q4_pack_tensor(x, True), whole),
        (lambda x: pack.q4_unpack_tensor(x, True), whole.astype(np.int8)),
        (lambda x: pack.q4_unpack_and_scaling_tensor(x, 3), whole.astype(np.int8)),
        (lambda x: pack.unpack_onnx(x, "int4", (5119,)), whole.astype(np.uint8)),
        (pack.encode_fp4, values),
    ]:
        assert_same(function(*(to_gpu(x).T for x in arrays)), function(*(x.T for x in arrays)))


@pytest.mark.parametrize("layout", [Legacy, Versioned])
@pytest.mark.parametrize("fields", [{}, {"strides": None}, {"minor": 9, "flags": 1}, {"kind": 13}])
def test_a_capsule_is_marked_and_given_back_once(layout, fields):
    x = normal(5, 7)
    producer = Producer(x, layout=layout, **fields)
    result = pack.encode_fp8(producer)
    assert producer.returned == 1
    assert pointer_in(producer.capsule, b"used_" + layout.NAME)
    assert_same(result, pack.encode_fp8(x))


def test_a_capsule_without_a_deleter():
    assert_same(pack.encode_fp8(Producer(normal(9), deleter=DELETER())), pack.encode_fp8(normal(9)))


@pytest.mark.parametrize(("code", "dtype"), [(0, "int4"), (1, "uint4"), (17, "float4_e2m1fn")])
def test_narrow_types_that_are_padded(code, dtype):
    x = codes(np.uint8, 5, 7)
    assert_same(pack.pack_onnx(Producer(x, code=code, bits=4, flags=PADDED)), pack.pack_onnx(x.view(dtype)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"major": 2}, "version 1 of DLPack"),
        ({"kind": 1}, "the device that __dlpack_device__ names"),
        ({"device": 1}, "the device that __dlpack_device__ names"),
        ({"rank": -1}, "rank"),
        ({"shape": (c.c_int64 * 2)(-1, 2)}, "not negative"),
        ({"shape": (c.c_int64 * 2)(1 << 40, 1 << 40)}, "fits in memory"),
        ({"lanes": 4}, "4 lanes"),
        ({"code": 99}, "code 99"),
        ({"code": 17, "bits": 4}, "packed already"),
        ({"code": 0}, "values is int32"),
    ],
)
def test_a_refused_capsule_is_given_back(fields, message):
    producer = Producer(normal(5, 7), **fields)
    with pytest.raises(InputError, match=message):
        pack.encode_fp8(producer)
    gc.collect()
    assert producer.returned == 1


def test_the_capsules_of_a_result():
    result = pack.q4_unpack_tensor(to_gpu(codes(np.int8, 3, 4)))
    capsules = [result.__dlpack__(), result.__dlpack__(max_version=(0, 8), stream=-1)]
    capsules += [result.__dlpack__(max_version=(1, 0), copy=copy, dl_device=(2, 0)) for copy in (False, True)]
    layouts = [Legacy, Legacy, Versioned, Versioned]
    read = [kind.from_address(pointer_in(x, kind.NAME)) for kind, x in zip(layouts, capsules, strict=True)]
    for x in read:
        assert (x.kind, x.device, x.code, x.bits, x.lanes, x.offset, x.data % 256) == (2, 0, 0, 32, 1, 0, 0)
        assert (x.shape[: x.rank], x.strides[: x.rank]) == ([3, 8], [8, 1])
    assert [(x.major, x.flags) for x in read[2:]] == [(1, 0), (1, COPIED)]
    assert read[0].data == read[1].data == read[2].data != read[3].data
    assert torch.equal(torch.from_dlpack(capsules[3]), torch.from_dlpack(result))
    with pytest.raises(BufferError, match="on cuda:0"):
        result.__dlpack__(dl_device=(1, 0))


def test_views_of_a_result():
    x = normal(3, 6)
    result = pack.encode_fp8(to_gpu(x))
    assert repr(result) == "CudaArray(shape=(3, 6), dtype=float8_e4m3fn, device=cuda:0)"
    assert_same(result.view(np.uint16), pack.encode_fp8(x).view(np.uint16))
    for dtype, message in [
        (np.int32, "divides into int32"),
        (object, "that DLPack has"),
        ("no", "DLPack has"),
    ]:
        with pytest.raises(InputError, match=message):
            result.view(dtype)
