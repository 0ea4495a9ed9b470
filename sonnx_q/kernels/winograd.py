"""Winograd's method: which convolutions it speeds up, with which tile, and their step."""

import math
from typing import NamedTuple

from sonnx_q.kernels.gemm import AnyWeights, Epilogue, with_weights
from sonnx_q.kernels.kernel import Kernel, Weights
from sonnx_q.kernels.machine import Array
from sonnx_q.kernels.windows import Window


class Tile(NamedTuple):
    """So many outputs along an axis come from so many products."""

    points: int
    outputs: int
    is_square: bool = False


# With fewer channels the transforms cost what the products save, and with fewer pixels tiles are half empty.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 16, 36
# Transformed filters are up to four times as large, and each block of tiles reads them all. So the tile, if
# any, depends on the number of filters times channels.
_SQUARES = ((2**16, Tile(6, 4, True)), (2**18, Tile(4, 2, True)))
_MOST_FOR_LINES, _LINES = 2**17, [Tile(8, outputs) for outputs in (6, 5, 4)]


def _products_for_an_output(tile: Tile, taps: int) -> float:
    pieces = math.ceil(taps / (tile.points - tile.outputs + 1))
    return pieces * tile.points / tile.outputs


def tile_for(filters: tuple[int, ...], window: Window, pixels: float) -> Tile | None:
    """For float filters of one group, and so many pixels in an image of the output."""
    count, channels, *kernel = filters
    if len(kernel) > 2 or max(window.strides or (1,)) > 1 or pixels < _FEWEST_PIXELS:
        return None
    if kernel == [3, 3] and min(count, channels) >= _FEWEST_CHANNELS:
        return next((tile for most, tile in _SQUARES if count * channels <= most), None)
    taps = math.prod(kernel)
    if taps < 3 or taps != max(kernel) or min(count, channels) < 2 * _FEWEST_CHANNELS:
        return None
    best = min(_LINES, key=lambda tile: _products_for_an_output(tile, taps))
    return best if count * channels <= _MOST_FOR_LINES else None


def weights(w: Array, tile: Tile) -> Weights:
    """Of filters [filter, channel, *kernel]."""
    by_tap = w.reshape(*w.shape[:2], -1).transpose(2, 1, 0)[None]
    return Weights({"kind": "winograd", "weights": by_tap, "tile": tuple(map(int, tile))})


def convolution(transformed: AnyWeights, window: Window, epilogue: Epilogue | None = None) -> Kernel:
    """It takes only finite values."""
    return Kernel("winograd", with_weights(transformed, epilogue) | window._asdict())
