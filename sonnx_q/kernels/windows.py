"""The sliding window of a convolution or a pool, and the pools."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from sonnx_q.kernels.elementwise import QuantParams
from sonnx_q.kernels.kernel import Kernel


class Window(NamedTuple):
    """An entry for each spatial axis. None is no padding, and a step of 1."""

    kernel: Sequence[int]
    strides: Sequence[int] | None = None
    dilations: Sequence[int] | None = None
    before: Sequence[int] | None = None
    after: Sequence[int] | None = None
    same: Literal["upper", "lower"] | None = None
    ceil: bool = False


POOL_NEIGHBOUR = 1
"""Which operand that is; see `Kernel.placed`."""
JOIN_CHANNELS = Kernel("join_channels")
"""A Concat of channels, which copies only the parts that are not in their place yet."""


def pool(
    window: Window,
    average: bool = False,
    count_padding: bool = False,
    from_bytes: QuantParams | None = None,
    to_bytes: QuantParams | None = None,
) -> Kernel:
    """An average `from_bytes` is float32, unless it is quantized `to_bytes`."""
    settings = window._asdict() | {"average": average, "count_padding": count_padding}
    if from_bytes:
        settings |= from_bytes.settings("input")
    if to_bytes:
        settings |= to_bytes.settings("output") | {"output_type": to_bytes.dtype.name}
    return Kernel("pool", settings)


def max_pool_gradient(window: Window) -> Kernel:
    """Of the pool's input, and the gradient of its output."""
    return Kernel("pool_max_gradient", window._asdict())
