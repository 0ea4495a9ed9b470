"""The sliding window of a convolution or a pool, and the pools."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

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


def pool(window: Window, average: bool = False, count_padding: bool = False) -> Kernel:
    return Kernel("pool", window._asdict() | {"average": average, "count_padding": count_padding})


def max_pool_gradient(window: Window) -> Kernel:
    """Of the pool's input, and the gradient of its output."""
    return Kernel("pool_max_gradient", window._asdict())
