"""Importing this skips a module where there is no GPU to test, or with SONNX_Q_CUDA=1 fails it."""

import importlib
import os

import numpy as np
import pytest

from sonnx_q import pack


def lacking(reason):
    if os.environ.get("SONNX_Q_CUDA") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def needed(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return lacking(f"{name} is not installed; see `make test-cuda`")


needed("sonnx_q._cuda")
torch = needed("torch")
if not torch.cuda.is_available():
    lacking("there is no CUDA device")


def to_gpu(x):
    if not isinstance(x, np.ndarray):
        return x
    octets = torch.empty(x.nbytes, dtype=torch.uint8, device="cuda")
    octets.copy_(torch.from_numpy(x.flatten().view(np.uint8)))
    return octets.view(getattr(torch, x.dtype.name)).reshape(x.shape)


def to_cpu(result):
    """With every bit kept."""
    held = torch.from_dlpack(result.view(f"int{8 * result.dtype.itemsize}"))
    return held.cpu().numpy().view(result.dtype)


def assert_same(result, expected):
    assert isinstance(result, pack.CudaArray)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    bits = f"uint{8 * expected.itemsize}"
    np.testing.assert_array_equal(to_cpu(result).view(bits), expected.view(bits), strict=True)
    # The next result reuses this memory, and must not pass by what is left in it.
    torch.from_dlpack(result.view(f"int{8 * result.dtype.itemsize}")).fill_(0x5B)


def check(function, *arguments, **options):
    assert_same(function(*map(to_gpu, arguments), **options), function(*arguments, **options))
