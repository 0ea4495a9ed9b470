"""A transposed convolution as ordinary ones.

Its outputs that lie a stride apart, a phase, get some of the taps each: output q stride + r takes tap t from
input q + (r + before - t dilation) / stride, wherever that is a whole number.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sonnx_q.kernels import gemm
from sonnx_q.kernels.kernel import Kernel
from sonnx_q.kernels.machine import Array, Unsupported
from sonnx_q.kernels.windows import Window

_NOWHERE = 2**40  # a phase without taps reads padding only
_MOST_PHASES = 4096


class _Along(NamedTuple):
    """Neighbouring phases of one axis that read the same inputs."""

    first: int
    start: int
    taps: list[list[int]]


def _as_slice(taps: list[int]) -> slice:
    """They descend evenly."""
    return slice(taps[0], taps[-1] - 1 if taps[-1] else None, taps[1] - taps[0] if taps[1:] else -1)


class Phase(NamedTuple):
    """One ordinary convolution. Where it makes several phases of the last axis, each has its own columns."""

    axes: tuple[_Along, ...]
    groups: int
    window: Window

    def filters(self, w: Array) -> Array:
        """From ConvTranspose's [channel, filter, *kernel] to Conv's."""
        if w.dtype.kind != "i" and not np.isfinite(w).all():
            raise Unsupported("expected finite weights, since they meet padding")
        by_group = w.reshape(self.groups, -1, *w.shape[1:]).swapaxes(1, 2)
        outer = [_as_slice(axis.taps[0]) for axis in self.axes[:-1]]
        places: list[Any] = [(..., *outer, _as_slice(taps)) for taps in self.axes[-1].taps]
        views = [by_group[place] for place in places]
        parts = np.stack(views) if len(views) > 1 else views[0][None]
        return parts.reshape(-1, *parts.shape[3:])

    def segments(self, w: Array) -> Array:
        filters = self.filters(w)
        if gemm.is_depthwise(filters.shape, self.groups):
            return gemm.depthwise_segments(filters)
        return gemm.segments(filters, self.groups, self.window)


def _along(kernel: int, stride: int, dilation: int, before: int, cut: int, joins: bool) -> list[_Along]:
    """The phases from `cut` on are one output shorter than the others."""
    found: list[_Along] = []
    for r in range(stride):
        taps = [t for t in reversed(range(kernel)) if (r + before - t * dilation) % stride == 0]
        start = (r + before - taps[0] * dilation) // stride if taps else _NOWHERE
        taps = taps or [0]
        if joins and found and r != cut and (found[-1].start, len(found[-1].taps[0])) == (start, len(taps)):
            found[-1].taps.append(taps)
        else:
            found.append(_Along(r, start, [taps]))
    return found


def phases_of(window: Window, output_padding: Sequence[int], groups: int) -> list[Phase]:
    rank = len(window.kernel)
    strides, dilations = window.strides or (1,) * rank, window.dilations or (1,) * rank
    befores, afters = window.before or (0,) * rank, window.after or (0,) * rank
    if math.prod(strides) > _MOST_PHASES:
        raise Unsupported("expected smaller strides")
    each_axis = []
    for i, (kernel, stride, dilation) in enumerate(zip(window.kernel, strides, dilations, strict=True)):
        cut = ((kernel - 1) * dilation + 1 + output_padding[i] - befores[i] - afters[i]) % stride
        each_axis.append(_along(kernel, stride, dilation, befores[i], cut, groups == 1 and i == rank - 1))
    spacings = [d // math.gcd(d, s) for d, s in zip(dilations, strides, strict=True)]
    return [
        Phase(axes, groups, Window([len(a.taps[0]) for a in axes], None, spacings, [-a.start for a in axes]))
        for axes in itertools.product(*each_axis)
    ]


def transposed_convolution(
    *weights: gemm.AnyWeights,
    phases: Sequence[Phase],
    window: Window,
    output_padding: Sequence[int],
    filters: int,
    epilogue: gemm.Epilogue | None = None,
) -> Kernel:
    """With the weights of each phase."""
    settings: dict[str, Any] = {"phases": len(phases), "filters": filters, "output_padding": output_padding}
    for i, (phase, own) in enumerate(zip(phases, weights, strict=True)):
        settings |= {f"weights_{i}": own, f"first_{i}": [axis.first for axis in phase.axes]}
        settings |= {f"kernel_{i}": phase.window.kernel, f"before_{i}": phase.window.before}
    settings |= window._asdict() | ({} if epilogue is None else epilogue.settings())
    return Kernel("transposed_convolution", settings)
