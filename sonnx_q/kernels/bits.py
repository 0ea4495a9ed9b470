"""Bit packing, on the CPU or a CUDA device. Results are flat: the caller gives them their shape."""

from typing import Any

from numpy.typing import DTypeLike

from sonnx_q.kernels import cuda, elementwise
from sonnx_q.kernels.kernel import Kernel


class Packing(Kernel):
    """A step that runs where its operands are."""

    def run(self, *operands: Any) -> Any:
        return cuda.run(self, *operands) if isinstance(operands[0], cuda.Operand) else super().run(*operands)


PACK_SIGNS, UNPACK_SIGNS, PACK_RANGE = map(Packing, ("pack_signs", "unpack_signs", "pack_range"))


def pack_codes(bits: int) -> Packing:
    return Packing("pack_codes", {"bits": bits})


def unpack_codes(bits: int) -> Packing:
    return Packing("unpack_codes", {"bits": bits})


def pack_pairs(transposed: bool) -> Packing:
    return Packing("pack_pairs", {"transposed": transposed})


def unpack_pairs(transposed: bool, signed: bool, scale: float | None) -> Packing:
    """To int32 or, with a `scale`, to float32."""
    return Packing("unpack_pairs", {"transposed": transposed, "signed": signed, "scale": scale})


def encode(dtype: DTypeLike) -> Packing:
    cast = elementwise.chain(1, [], dtype)
    return Packing(cast.kind, cast.settings)
