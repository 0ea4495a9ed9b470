"""What the default build says of CUDA arrays, and of a wish for the CUDA build."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sonnx_q import InputError, UnsupportedError, pack, tensor
from sonnx_q.kernels import cuda

CPU, CUDA, ROCM = 1, 2, 10


class Elsewhere:
    def __init__(self, kind, device=0):
        self.place = kind, device

    def __dlpack_device__(self):
        return self.place


@pytest.mark.parametrize("name", sorted(set(pack.__all__) - {"CudaArray"}))
def test_a_build_without_cuda_says_how_to_get_it(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "sonnx_q._cuda", None)
    cuda._extension.cache_clear()
    others = {
        "unpack_uint8_tensor": [Elsewhere(CUDA)],
        "q4_unpack_and_scaling_tensor": [2.0],
        "unpack_onnx": ["int4", (2,)],
    }
    with pytest.raises(UnsupportedError, match="SONNX_Q_CUDA=1 pip install"):
        getattr(pack, name)(Elsewhere(CUDA), *others.get(name, []))


@pytest.mark.parametrize(
    ("bits", "scale", "message"),
    [
        (Elsewhere(CUDA), np.ones(1, np.float32), "input is on cuda:0 and scale on the CPU"),
        (tensor.from_numpy(np.ones(1, np.uint8)), Elsewhere(CUDA, 1), "on the CPU and scale on cuda:1"),
        (Elsewhere(CUDA, 2), Elsewhere(CUDA, 1), "on cuda:2 and scale on cuda:1"),
    ],
)
def test_mixed_devices(bits, scale, message):
    with pytest.raises(InputError, match=message):
        pack.unpack_uint8_tensor(bits, scale)


@pytest.mark.parametrize("kind", [CPU, ROCM])
def test_other_devices_are_refused(kind):
    with pytest.raises(InputError, match=r"is a Elsewhere; expected a NumPy array .* on a CUDA device"):
        pack.encode_fp4(Elsewhere(kind))


def test_an_array_on_several_devices_is_refused():
    class Sharded:
        def __dlpack_device__(self):
            raise BufferError("it is sharded")

    with pytest.raises(InputError, match="values has no DLPack device: it is sharded"):
        pack.encode_fp4(Sharded())


@pytest.mark.parametrize(("wish", "message"), [("1", "needs nvcc on the PATH"), ("yes", "expected 0 or 1")])
def test_a_build_that_cannot_be_made(wish, message, tmp_path):
    done = subprocess.run(
        [sys.executable, "setup.py", "--version"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"SONNX_Q_CUDA": wish, "PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert message in done.stderr
