"""Which convolutions Winograd's method speeds up, and with which tile."""

import math

from sonnx_q.graph.shapes import Size
from sonnx_q.kernels.gemm import WinogradTile
from sonnx_q.kernels.windows import Window

# With fewer channels the transforms cost what the products save, and with fewer pixels tiles are half empty.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 16, 36
# Transformed filters are up to four times as large, and each block of tiles reads them all. So the tile, if
# any, depends on the number of filters times channels.
_SQUARES = ((2**16, WinogradTile(6, 4, True)), (2**18, WinogradTile(4, 2, True)))
_MOST_FOR_LINES, _LINES = 2**17, [WinogradTile(8, outputs) for outputs in (6, 5, 4)]


def _products_for_an_output(tile: WinogradTile, taps: int) -> float:
    pieces = math.ceil(taps / (tile.points - tile.outputs + 1))
    return pieces * tile.points / tile.outputs


def tile_for(
    filters: tuple[int, ...], window: Window, output: tuple[Size, ...] | None
) -> WinogradTile | None:
    """For float filters of one group."""
    count, channels, *kernel = filters
    pixels = math.prod(n if isinstance(n, int) else math.inf for n in (output or ("", "", ""))[2:])
    if len(kernel) > 2 or max(window.strides or (1,)) > 1 or pixels < _FEWEST_PIXELS:
        return None
    if kernel == [3, 3] and min(count, channels) >= _FEWEST_CHANNELS:
        return next((tile for most, tile in _SQUARES if count * channels <= most), None)
    taps = math.prod(kernel)
    if taps < 3 or taps != max(kernel) or min(count, channels) < 2 * _FEWEST_CHANNELS:
        return None
    best = min(_LINES, key=lambda tile: _products_for_an_output(tile, taps))
    return best if count * channels <= _MOST_FOR_LINES else None
