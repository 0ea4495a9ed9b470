"""See a layer as a matrix product: its weight as [groups, K, channels], and its input as rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.ops.windows import windows_behind, windows_over


@dataclass(frozen=True)
class Layout:
    """How a weight tensor maps to [groups, K, channels]. Its other axes, the taps, are part of K."""

    shape: tuple[int, ...]
    k_axis: int
    channel_axis: int
    groups: int = 1

    @property
    def _order(self) -> list[int]:
        last = [self.k_axis, self.channel_axis]
        return [axis for axis in range(len(self.shape)) if axis not in last] + last

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        """K of the matrix."""
        return self.size // self.channels

    def view(self, tensor: Array) -> Array:
        """The matrix in the tensor's type. It is no copy if the tensor has two axes."""
        flat = tensor.transpose(self._order).reshape(-1, self.groups, self.channels // self.groups)
        return flat.swapaxes(0, 1)

    def matrix(self, tensor: Array) -> Array:
        return np.ascontiguousarray(self.view(tensor), FLOAT32)

    def tensor(self, matrix: Array) -> Array:
        """The reverse of `matrix`, also for block scales, whose K is shorter."""
        taps = [self.shape[axis] for axis in self._order[:-2]]
        return matrix.swapaxes(0, 1).reshape(*taps, -1, self.channels).transpose(np.argsort(self._order))

    def blocks(self, size: int) -> list[range]:
        """The rows of the matrix that share a scale."""
        k = self.shape[self.k_axis]
        if not size:
            return [range(self.rows)]
        starts = [(tap, i) for tap in range(0, self.rows, k) for i in range(0, k, size)]
        return [range(tap + i, tap + min(i + size, k)) for tap, i in starts]


def sample_of(view: Array, count: int) -> tuple[slice, Array]:
    """At most `count` evenly spaced channels of a matrix, and their float32 values."""
    channels = slice(None, None, -(-view.shape[-1] // count))
    return channels, np.ascontiguousarray(view[..., channels], FLOAT32)


@dataclass(frozen=True)
class Im2col:
    """How a layer's input and output become float32 rows [groups, count, width].

    Only the rows that are `picked` are made, so a convolution's input is never unfolded whole.
    """

    input_axis: int = -1
    output_axis: int = -1
    op_type: str = ""
    kernel: tuple[int, ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()
    groups: int = 1

    def count(self, x: Array) -> int:
        if not x.size:
            return 0
        if not self.kernel:
            return x.size // x.shape[self.input_axis if x.ndim > 1 else 0]
        return len(x) * math.prod(map(len, self._sources(x)))

    def input_rows(self, x: Array, picked: Array) -> Array:
        if not self.kernel:
            return _picked_rows(x, self.input_axis if x.ndim > 1 else 0, picked)[None]
        sources, rank = self._sources(x), len(self.kernel)
        images, *places = np.unravel_index(picked, (len(x), *map(len, sources)))
        # An index for each axis, which broadcast to [rows, *kernel].
        indices = [
            source[place].reshape(-1, *(taps if i == axis else 1 for i in range(rank)))
            for axis, (source, place, taps) in enumerate(zip(sources, places, self.kernel, strict=True))
        ]
        windows = np.moveaxis(x, 1, -1)[images.reshape(-1, *[1] * rank), *indices].astype(FLOAT32, copy=False)
        for index in indices:
            windows[np.broadcast_to(index < 0, windows.shape[:-1])] = 0
        windows = windows.reshape(len(picked), -1, self.groups, x.shape[1] // self.groups)
        return windows.transpose(2, 0, 1, 3).reshape(self.groups, len(picked), -1)

    def output_rows(self, y: Array, picked: Array) -> Array:
        rows = _picked_rows(y, self.output_axis, picked)
        return rows.reshape(len(rows), self.groups, -1).swapaxes(0, 1)

    def _sources(self, x: Array) -> list[Array]:
        """For each spatial axis, by output position and tap: the input position, or -1 in the padding."""
        placing = dict(self.attributes)
        if self.op_type == "Conv":
            places = [(s.positions(), s.size) for s in windows_over(x.shape[2:], self.kernel, **placing)]
            return [np.where((place >= 0) & (place < size), place, -1) for place, size in places]
        sources = []
        for slide in windows_behind(x.shape[2:], self.kernel, **placing):
            sources.append(source := np.full((slide.size, slide.kernel), -1))
            for tap, inputs, outputs in slide.taps():
                source[outputs, tap] = np.arange(slide.count)[inputs]
        return sources


def _picked_rows(x: Array, axis: int, picked: Array) -> Array:
    x = np.moveaxis(x, axis, -1)[None]
    return x[np.unravel_index(picked, x.shape[:-1])].astype(FLOAT32, copy=False)
