"""Elementwise arithmetic: chains in float32, and single operations on integers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from sonnx_q.kernels.kernel import Kernel
from sonnx_q.kernels.machine import Array, DType

MOST_INPUTS, MOST_INSTRUCTIONS = 12, 24


class QuantParams(NamedTuple):
    """Of a whole tensor of bytes."""

    dtype: DType
    scale: np.float32
    zero: int

    def settings(self, name: str) -> dict[str, Any]:
        return {f"{name}_scale": self.scale, f"{name}_zero": self.zero}


class Instruction(NamedTuple):
    """`op` is one of the native `Op`. Inputs are numbered first, then the result of each instruction."""

    op: str
    operands: tuple[int, ...]


def chain(
    input_count: int, program: Sequence[Instruction], dtype: DTypeLike = np.float32, also: Sequence[int] = ()
) -> Kernel:
    """The last result, or with no program the input, rounded to `dtype`. `also` lists further outputs."""
    text = ";".join(" ".join([op, *map(str, operands)]) for op, operands in program)
    return Kernel(
        "map", {"inputs": input_count, "program": text, "type": np.dtype(dtype).name, "also": also or None}
    )


def quantize(dtype: DTypeLike, has_zero_point: bool) -> Kernel:
    """Of x, a scale and perhaps a zero point, which all broadcast."""
    if has_zero_point:
        return chain(3, [Instruction("quantize", (0, 1, 2))], dtype)
    return chain(2, [Instruction("div", (0, 1))], dtype)


def look_up(table: Array) -> Kernel:
    """Replaces each byte by this entry of 256, counted by its bits."""
    return Kernel("look_up", {"table": table})


def spread(axis: int, block_size: int) -> Kernel:
    """A scale or zero point, laid out so that it broadcasts against the second operand."""
    return Kernel("spread", {"axis": axis, "block_size": block_size})


def on_integers(op: str, dtype: DTypeLike) -> Kernel:
    return Kernel("integers", {"op": op, "type": np.dtype(dtype).name})
