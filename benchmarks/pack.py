"""Each `pack` function beside a copy of its wide array, on the same device.

python -m benchmarks.pack           16M elements, against NumPy's copy. Fails if a function is slower.
python -m benchmarks.pack --cuda    1G elements, against PyTorch's. Fails below 80% of the copy's bandwidth.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sonnx_q import pack
from sonnx_q.formats.dtypes import BFLOAT16, INT4, Array, numpy_type

SIDE, REPEATS = 4096, 15
INT2 = numpy_type(26)


class Case(NamedTuple):
    name: str
    call: partial[Any]
    wide: Any
    """An array like its argument or its result, whichever is larger."""
    reads: int = 1
    """How often it must read its argument."""


def cases(put: Callable[[Array], Any]) -> Iterator[Case]:
    """`put` makes a matrix into an argument."""
    values = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    floats, whole, octets = put(values), put((values * 3).astype(np.int32)), put((values * 3).astype(np.int8))
    halves = {str(dtype): put(values.astype(dtype)) for dtype in (np.dtype(np.float16), BFLOAT16)}
    yield Case("fp32toint4", partial(pack.fp32toint4, floats), floats, reads=2)
    for name, x in {"float32": floats, **halves, "int8": octets}.items():
        yield Case(f"tensor_to_packed_uint8 {name}", partial(pack.tensor_to_packed_uint8, x), x)
    signs = pack.tensor_to_packed_uint8(floats)
    yield Case("unpack_uint8_tensor", partial(pack.unpack_uint8_tensor, signs, floats[:, :1] * 1), floats)
    pairs = pack.q4_pack_tensor(whole)
    for turn, suffix in ((False, ""), (True, " transposed")):
        yield Case(f"q4_pack_tensor{suffix}", partial(pack.q4_pack_tensor, whole, turn), whole)
        yield Case(f"q4_unpack_tensor{suffix}", partial(pack.q4_unpack_tensor, pairs, turn), whole)
        scaled = partial(pack.q4_unpack_and_scaling_tensor, pairs, 0.5, turn)
        yield Case(f"q4_unpack_and_scaling_tensor{suffix}", scaled, floats)
    for dtype in (INT4, INT2):
        packing = partial(pack.pack_onnx, octets, dtype=dtype)
        yield Case(f"pack_onnx {dtype}", packing, octets)
        yield Case(f"unpack_onnx {dtype}", partial(pack.unpack_onnx, packing(), dtype, octets.shape), octets)
    for name, x in {"float32": floats, **halves}.items():
        yield Case(f"encode_fp4 {name}", partial(pack.encode_fp4, x), x)
        yield Case(f"encode_fp8 {name}", partial(pack.encode_fp8, x), x)


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def medians(*calls: Callable[[], Any]) -> list[float]:
    """The calls take turns."""
    turns = [[seconds(call) for call in calls] for _ in range(REPEATS)]
    return list(map(statistics.median, zip(*turns, strict=True)))


def on_cpu() -> bool:
    print("| Function | ms | NumPy's copy, ms | Ratio |\n|---|---|---|---|")
    worst = 0.0
    for name, call, wide, _ in cases(lambda x: x):
        ours, copy = medians(call, wide.copy)
        worst = max(worst, ours / copy)
        print(f"| {name} | {ours * 1e3:.2f} | {copy * 1e3:.2f} | {ours / copy:.2f} |")
    return worst <= 1


def size_of(x: Any) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def on_cuda() -> bool:
    """Whole calls by the host's clock: DLPack, allocating, the kernels, waiting for them, and freeing."""
    import torch

    def put(x: Array) -> Any:
        return torch.from_numpy(x.view(np.uint8)).cuda().view(getattr(torch, x.dtype.name)).repeat(8, 8)

    def copied(source: Any, target: Any) -> None:
        target.copy_(source)
        torch.cuda.synchronize()

    print(torch.cuda.get_device_name())
    print("| Function | ms | Copy, ms | GB/s | Share of the copy's GB/s |\n|---|---|---|---|---|")
    worst = math.inf
    for name, call, wide, reads in cases(put):
        moved = reads * size_of(call.args[0]) + size_of(call())
        ours, copy = medians(call, partial(copied, wide, torch.empty_like(wide)))
        share = moved / ours / (2 * size_of(wide) / copy)
        worst = min(worst, share)
        print(f"| {name} | {ours * 1e3:.2f} | {copy * 1e3:.2f} | {moved / ours / 1e9:.0f} | {share:.0%} |")
    [fixed] = medians(partial(pack.encode_fp8, torch.ones(16, device="cuda")))
    print(f"A call on 16 elements takes {fixed * 1e6:.0f} microseconds.")
    return worst >= 0.8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cuda", action="store_true")
    return int(not (on_cuda() if parser.parse_args().cuda else on_cpu()))


if __name__ == "__main__":
    sys.exit(main())
