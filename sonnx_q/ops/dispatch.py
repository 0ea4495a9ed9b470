"""The kernels that definitions dispatch to, each with the signature of its NumPy function."""

import math
from contextlib import suppress

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.kernels import gemm, transposed, winograd
from sonnx_q.kernels.machine import Unsupported
from sonnx_q.kernels.windows import Window, pool
from sonnx_q.kernels.windows import max_pool_gradient as pool_gradient
from sonnx_q.ops.windows import Windows

_MANY_ROWS = 96  # from here on, it pays to pack all of the right operand first
_FEW_CHANNELS = 32  # fewer make too short a segment, and are worth the copy that joins taps
_MANY_PIXELS = 256  # in all images: from here on, it pays to transform the filters for one call


def product(a: Array, b: Array, bias: Array | None = None) -> Array:
    """With products dispatched too, a pass wakes no BLAS threads to compete with the kernels'."""
    if min(a.ndim, b.ndim) < 2 or 1 in (a.shape[-2], b.shape[-1]):
        raise Unsupported("a vector is quicker in BLAS, which packs nothing for it")
    if b.ndim == 2 and len(a) >= _MANY_ROWS:
        return gemm.linear(gemm.float_weights(b[None, None]), _adding(bias))(a)
    y = gemm.MATMUL(a, b)
    return y if bias is None else y + bias


def _adding(bias: Array | None) -> gemm.Epilogue | None:
    return None if bias is None else gemm.Epilogue([gemm.Operation("add", bias)])


def summed_over_rows(a: Array, b: Array) -> Array:
    """As the gradient of a convolution's filters of one tap, with a pixel for each row."""
    return gemm.filter_gradient(Window([1]))(b.T[None], a.T[None])[..., 0]


def _window(windows: Windows) -> Window:
    """The padding at the end is what the last window needs."""
    return Window(
        kernel=[s.kernel for s in windows],
        strides=[s.stride for s in windows],
        dilations=[s.dilation for s in windows],
        before=[s.before for s in windows],
        after=[max(s.overhang, 0) for s in windows],
    )


def _covered(x: Array, windows: Windows) -> Array:
    """Without the ends that lie beyond the last window, where the step would place more of them."""
    return x[..., *(slice(s.size + s.overhang if -s.overhang >= s.stride else None) for s in windows)]


def correlate(x: Array, w: Array, windows: Windows, group: int, bias: Array | None = None) -> Array:
    window, pixels, x = _window(windows), math.prod(windows.counts), _covered(x, windows)
    epilogue = _adding(bias)
    if (
        group == 1
        and len(x) * pixels >= _MANY_PIXELS
        and (tile := winograd.tile_for(w.shape, window, pixels))
    ):
        with suppress(Unsupported):  # a value that is not finite
            return winograd.convolution(winograd.weights(w, tile), window, epilogue)(x)
    if gemm.is_depthwise(w.shape, group):
        weights = gemm.depthwise_weights(gemm.depthwise_segments(w))
    else:
        weights = gemm.float_weights(gemm.segments(w, group, window, join_taps=w.shape[1] < _FEW_CHANNELS))
    return gemm.convolution(weights, window, epilogue)(x)


def filter_gradient(x: Array, dy: Array, windows: Windows, group: int) -> Array:
    return gemm.filter_gradient(_window(windows), group)(_covered(x, windows), dy)


def input_gradient(dy: Array, w: Array, windows: Windows, group: int) -> Array:
    depthwise = gemm.is_depthwise(w.shape, group)
    if any(s.before >= s.span or (s.stride > 1 and not depthwise) for s in windows):
        window, extra = _window(windows), [max(-s.overhang, 0) for s in windows]
        phases = transposed.phases_of(window, extra, group)
        of_floats = gemm.depthwise_weights if depthwise else gemm.float_weights
        weights = [of_floats(phase.segments(w)) for phase in phases]
        return transposed.transposed_convolution(
            *weights, phases=phases, window=window, output_padding=extra, filters=group * w.shape[1]
        )(dy)
    each, channels, taps = len(w) // group, w.shape[1], math.prod(w.shape[2:])
    by_tap = w.reshape(group, each, channels, taps)
    reverse = Windows(s.mirrored() for s in windows)
    if any(s.stride > 1 for s in windows):
        dy, given = np.zeros_like(dy, shape=(*dy.shape[:2], *reverse.sizes)), dy
        dy[:, :, *(slice(None, None, s.stride) for s in windows)] = given
    mirrored = by_tap[..., ::-1].swapaxes(1, 2).reshape(group * channels, each, *w.shape[2:])
    return correlate(dy, mirrored, reverse, group)


def max_pool(x: Array, windows: Windows) -> Array:
    return pool(_window(windows))(_covered(x, windows))


def max_pool_gradient(dy: Array, y: Array, x: Array, windows: Windows) -> Array:
    return pool_gradient(_window(windows))(x, dy)
