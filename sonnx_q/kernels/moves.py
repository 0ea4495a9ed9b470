"""Steps that move or pick elements. Their operands are those of the ONNX operators of the same names."""

from collections.abc import Sequence

from sonnx_q.kernels.kernel import Kernel
from sonnx_q.kernels.machine import DType

IDENTITY, EXPAND, SLICE, SQUEEZE, UNSQUEEZE, TILE, SIZE, RANGE = map(
    Kernel, ("identity", "expand", "slice", "squeeze", "unsqueeze", "tile", "size", "range")
)


def pad(mode: str) -> Kernel:
    """The constant must be given, whatever the mode."""
    return Kernel("pad", {"mode": mode})


def reshape(allowzero: int = 0) -> Kernel:
    return Kernel("reshape", {"allowzero": allowzero})


def flatten(axis: int) -> Kernel:
    return Kernel("flatten", {"axis": axis})


def transpose(perm: Sequence[int] | None) -> Kernel:
    return Kernel("transpose", {"perm": perm})


def shape(start: int | None, end: int | None) -> Kernel:
    return Kernel("shape", {"start": start, "end": end})


def split(axis: int) -> Kernel:
    return Kernel("split", {"axis": axis})


def concat(axis: int) -> Kernel:
    return Kernel("concat", {"axis": axis})


def gather(axis: int) -> Kernel:
    return Kernel("gather", {"axis": axis})


def gather_nibbles(dtype: DType) -> Kernel:
    """Rows of 4-bit codes, from a table of bytes that holds two each."""
    return Kernel("gather_nibbles", {"type": dtype.name})


def scatter_elements(axis: int, reduction: str) -> Kernel:
    return Kernel("scatter_elements", {"axis": axis, "reduction": reduction})


def scatter_nd(reduction: str) -> Kernel:
    return Kernel("scatter_nd", {"reduction": reduction})


def gather_elements(axis: int) -> Kernel:
    return Kernel("gather_elements", {"axis": axis})


def gather_nd(batch_dims: int) -> Kernel:
    return Kernel("gather_nd", {"batch_dims": batch_dims})


def tensor_scatter(axis: int, circular: bool) -> Kernel:
    return Kernel("tensor_scatter", {"axis": axis, "circular": circular})


def trilu(upper: bool) -> Kernel:
    return Kernel("trilu", {"upper": upper})


def compress(axis: int | None) -> Kernel:
    return Kernel("compress", {"axis": axis})


def one_hot(axis: int) -> Kernel:
    return Kernel("one_hot", {"axis": axis})


def reverse_sequence(time_first: bool) -> Kernel:
    return Kernel("reverse_sequence", {"time_first": time_first})


def shuffle_pixels(block: int, to_depth: bool, depth_first: bool) -> Kernel:
    """DepthToSpace or SpaceToDepth. `depth_first` is their mode DCR."""
    return Kernel("shuffle_pixels", {"block": block, "to_depth": to_depth, "depth_first": depth_first})
