"""Each `pack` function on 16M elements, against NumPy's copy of the wide array. Fails if one is slower.

python -m benchmarks.pack
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sonnx_q import pack
from sonnx_q.formats.dtypes import BFLOAT16, INT4, Array, numpy_type

SIDE, REPEATS = 4096, 15
INT2 = numpy_type(26)


def cases() -> Iterator[tuple[str, Callable[[], Any], Array]]:
    """A name, a call, and the array that is wide: its argument or its result."""
    floats = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    whole = (floats * 3).astype(np.int32)
    yield "fp32toint4", partial(pack.fp32toint4, floats), floats
    for x in (floats, floats.astype(np.float16), floats.astype(BFLOAT16), whole.astype(np.int8)):
        yield f"tensor_to_packed_uint8 {x.dtype}", partial(pack.tensor_to_packed_uint8, x), x
    signs, scales = pack.tensor_to_packed_uint8(floats), floats[:, :1].copy()
    yield "unpack_uint8_tensor", partial(pack.unpack_uint8_tensor, signs, scales), floats
    pairs = pack.q4_pack_tensor(whole)
    for turn, suffix in ((False, ""), (True, " transposed")):
        yield f"q4_pack_tensor{suffix}", partial(pack.q4_pack_tensor, whole, turn), whole
        yield f"q4_unpack_tensor{suffix}", partial(pack.q4_unpack_tensor, pairs, turn), whole
        scaled = partial(pack.q4_unpack_and_scaling_tensor, pairs, 0.5, turn)
        yield f"q4_unpack_and_scaling_tensor{suffix}", scaled, floats
    for dtype in (INT4, INT2):
        codes = whole.astype(dtype)
        yield f"pack_onnx {dtype}", partial(pack.pack_onnx, codes), codes
        yield (
            f"unpack_onnx {dtype}",
            partial(pack.unpack_onnx, pack.pack_onnx(codes), dtype, codes.shape),
            codes,
        )
    yield "encode_fp4", partial(pack.encode_fp4, floats), floats
    yield "encode_fp8", partial(pack.encode_fp8, floats), floats


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> int:
    print("| Function | ms | NumPy's copy, ms | Ratio |\n|---|---|---|---|")
    worst = 0.0
    for name, call, wide in cases():
        turns = [(seconds(call), seconds(wide.copy)) for _ in range(REPEATS)]
        ours, copy = map(statistics.median, zip(*turns, strict=True))
        worst = max(worst, ours / copy)
        print(f"| {name} | {ours * 1e3:.2f} | {copy * 1e3:.2f} | {ours / copy:.2f} |")
    return int(worst > 1)


if __name__ == "__main__":
    sys.exit(main())
