"""Bit packing. Results are flat: the caller gives them their shape."""

from sonnx_q.kernels.kernel import Kernel

PACK_SIGNS, UNPACK_SIGNS, PACK_RANGE = map(Kernel, ("pack_signs", "unpack_signs", "pack_range"))


def pack_codes(bits: int) -> Kernel:
    return Kernel("pack_codes", {"bits": bits})


def unpack_codes(bits: int) -> Kernel:
    return Kernel("unpack_codes", {"bits": bits})


def pack_pairs(transposed: bool) -> Kernel:
    return Kernel("pack_pairs", {"transposed": transposed})


def unpack_pairs(transposed: bool, signed: bool, scale: float | None) -> Kernel:
    """To int32 or, with a `scale`, to float32."""
    return Kernel("unpack_pairs", {"transposed": transposed, "signed": signed, "scale": scale})
