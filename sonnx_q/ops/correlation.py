"""Convolution and its two transposes as matrix products.

Shapes are ONNX's, but results lie in memory with their channels last. Patches are then copied in long runs,
and NumPy's elementwise functions keep that order, so a network changes its layout only once.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import as_strided

from sonnx_q.formats.dtypes import Array
from sonnx_q.kernels.dispatch import dispatches_to
from sonnx_q.kernels.gemm import is_depthwise
from sonnx_q.ops import dispatch
from sonnx_q.ops.windows import Windows

_PATCH_ELEMENTS = 1 << 19  # at a time: enough for an efficient product, and few enough to stay in the cache


def _last(x: Array) -> Array:
    return x.transpose(0, *range(2, x.ndim), 1)


def _first(x: Array) -> Array:
    return x.transpose(0, -1, *range(1, x.ndim - 1))


def _by_group(x: Array, group: int) -> Array:
    """[..., channel] as [group, pixel, channel]."""
    return x.reshape(-1, group, x.shape[-1] // group).swapaxes(0, 1)


def _steps(total: int, most: int) -> Iterator[slice]:
    step = -(-total // -(-total // max(most, 1)))
    return (slice(start, start + step) for start in range(0, total, step))


def _patch_views(x: Array, windows: Windows, budget: int) -> Iterator[tuple[tuple[slice, slice], Array]]:
    """Pieces of [image, *window, *tap, channel], each with its images and its rows of windows."""
    x = _last(x)
    extents = [(s.count - 1) * s.stride + s.span for s in windows]
    per_row = math.prod(windows.counts[1:]) * math.prod(s.kernel for s in windows) * x.shape[-1]
    inside = [slice(s.before, s.before + s.size) for s in windows]
    padded = None
    for images in _steps(len(x), budget // (per_row * windows[0].count)):
        source = x[images]
        if not source.flags.c_contiguous or any(
            s.before or n > s.size for s, n in zip(windows, extents, strict=True)
        ):
            if padded is None:
                sizes = [max(n, s.before + s.size) for s, n in zip(windows, extents, strict=True)]
                padded = np.zeros((len(source), *sizes, x.shape[-1]), x.dtype)
            padded[: len(source), *inside] = source
            source = padded[: len(source)]
        pitches = list(zip(windows, source.strides[1:], strict=False))
        view = as_strided(
            source,
            (len(source), *windows.counts, *(s.kernel for s in windows), x.shape[-1]),
            (
                source.strides[0],
                *(s.stride * n for s, n in pitches),
                *(s.dilation * n for s, n in pitches),
                x.itemsize,
            ),
        )
        for rows in _steps(windows[0].count, budget // per_row):
            yield (images, rows), view[:, rows]


def _im2col(view: Array, group: int) -> Array:
    """[group, pixel, tap and channel]."""
    grouped = np.moveaxis(view.reshape(*view.shape[:-1], group, -1), -2, 0)
    return np.ascontiguousarray(grouped).reshape(group, math.prod(view.shape[: view.ndim // 2]), -1)


def _budget(filter_elements: int) -> int:
    """BLAS repacks the filters for each piece, so large filters call for large pieces."""
    return max(_PATCH_ELEMENTS, 4 * filter_elements)


def _subscripts(rank: int) -> tuple[list[int], list[int], list[int]]:
    """Of patches, a depthwise filter and the output, for `einsum`."""
    axes = list(range(2 * rank + 2))
    return axes, axes[rank + 1 :], [*axes[: rank + 1], axes[-1]]


def _filtered(x: Array, filters: Array, windows: Windows, bias: Array | None = None) -> Array:
    """`filters` is [group, tap and channel, filter]."""
    group, _, width = filters.shape
    y = np.empty((len(x), *windows.counts, group * width), x.dtype)
    if not (x.size and y.size):
        y[...] = 0 if bias is None else bias
        return _first(y)
    if depthwise := is_depthwise((group * width, x.shape[1] // group), group):
        filters = np.ascontiguousarray(filters.T).reshape(*(s.kernel for s in windows), group)
    of_patches, of_filters, of_output = _subscripts(len(windows))
    for piece, view in _patch_views(x, windows, _budget(filters.size)):
        if depthwise:
            np.einsum(view, of_patches, filters, of_filters, of_output, out=y[piece])
        else:
            np.matmul(_im2col(view, group), filters, out=_by_group(y[piece], group))
        if bias is not None:
            y[piece] += bias
    return _first(y)


@dispatches_to(dispatch.correlate)
def correlate(x: Array, w: Array, windows: Windows, group: int, bias: Array | None = None) -> Array:
    """[N, C, *sizes] and [M, C / group, *kernel] give [N, M, *counts]."""
    filters = np.ascontiguousarray(_last(w)).reshape(group, len(w) // group, math.prod(w.shape[1:]))
    return _filtered(x, filters.mT, windows, bias)


@dispatches_to(dispatch.filter_gradient)
def filter_gradient(x: Array, dy: Array, windows: Windows, group: int) -> Array:
    """The transpose of `correlate` in its filters."""
    shape = (dy.shape[1], x.shape[1] // group, *(s.kernel for s in windows))
    if not (x.size and dy.size):
        return np.zeros(shape, dy.dtype)
    of_patches, of_filters, of_output = _subscripts(len(windows))
    total = None
    for piece, view in _patch_views(x, windows, _budget(math.prod(shape))):
        part = np.ascontiguousarray(_last(dy)[piece])
        if is_depthwise(shape, group):
            term = np.moveaxis(np.einsum(view, of_patches, part, of_output, of_filters), -1, 0)
        else:
            term = _by_group(part, group).mT @ _im2col(view, group)
        total = term if total is None else np.add(total, term, out=total)
    assert total is not None
    return np.ascontiguousarray(_first(total.reshape(shape[0], *shape[2:], shape[1])))


@dispatches_to(dispatch.input_gradient)
def input_gradient(dy: Array, w: Array, windows: Windows, group: int) -> Array:
    """The transpose of `correlate` in its input: [N, M, *counts] gives [N, C, *sizes]."""
    channels, taps = group * w.shape[1], tuple(range(1, len(windows) + 1))
    filters = np.moveaxis(w.reshape(group, len(w) // group, *w.shape[1:]), (1, 2), (-2, -1))
    if w.size and all(s.stride == 1 and s.before < s.span for s in windows):
        # A correlation with the mirrored filters copies patches, which is quicker than adding them up.
        mirrored = np.ascontiguousarray(np.flip(filters, taps)).reshape(group, -1, w.shape[1])
        return _filtered(dy, mirrored, Windows(s.mirrored() for s in windows))
    dx = _first(np.zeros((len(dy), *windows.sizes, channels), dy.dtype))
    if not (dx.size and dy.size):
        return dx
    filters = np.ascontiguousarray(np.moveaxis(filters, 0, -3))
    for images in _steps(
        len(dy), _budget(w.size // math.prod(w.shape[2:])) // (math.prod(windows.counts) * channels)
    ):
        part = np.ascontiguousarray(_last(dy)[images])
        term = np.empty((*part.shape[:-1], channels), dy.dtype)
        for tap, sources, targets in windows.taps():
            if is_depthwise(w.shape, group):
                np.multiply(part, filters[tap].reshape(-1), out=term)
            else:
                np.matmul(_by_group(part, group), filters[tap], out=_by_group(term, group))
            dx[images][targets] += _first(term)[sources]
    return dx
