"""Convolution, its two transposes, and the maximum pool."""

import math
from typing import Any

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.kernels.machine import try_step
from sonnx_q.ops.windows import Windows

_FEW_CHANNELS = 32  # fewer make too short a segment, and are worth the copy that joins taps


def is_depthwise(w_shape: tuple[int, ...], group: int) -> bool:
    return group > 1 and w_shape[:2] == (group, 1)


def depthwise_segments(w: Array) -> Array:
    """[channel, 1, *kernel] as the step "convolution" takes depthwise weights."""
    return w.reshape(len(w), math.prod(w.shape[2:])).T[None, :, None]


def segments(w: Array, groups: int, joined: int) -> Array:
    """[filter, channel, *kernel] as [group, segment, length, filter], with `joined` taps to a segment."""
    each, channels, taps = len(w) // groups, w.shape[1], math.prod(w.shape[2:])
    by_tap = w.reshape(groups, each, channels, taps).swapaxes(2, 3)
    return by_tap.reshape(groups, each, taps // joined, joined * channels).transpose(0, 2, 3, 1)


def _settings(windows: Windows) -> dict[str, Any]:
    """The padding at the end is what the last window needs."""
    return {
        "kernel": [s.kernel for s in windows],
        "strides": [s.stride for s in windows],
        "dilations": [s.dilation for s in windows],
        "before": [s.before for s in windows],
        "after": [max(s.overhang, 0) for s in windows],
    }


def _covered(x: Array, windows: Windows) -> Array:
    """Without the ends that lie beyond the last window, where the step would place more of them."""
    return x[..., *(slice(s.size + s.overhang if -s.overhang >= s.stride else None) for s in windows)]


def correlate(x: Array, w: Array, windows: Windows, group: int, bias: Array | None = None) -> Array:
    weights: dict[str, Any]
    if is_depthwise(w.shape, group):
        weights = {"kind": "depthwise", "weights": depthwise_segments(w)}
    else:
        joins = group == windows[-1].dilation == 1 and w.shape[1] < _FEW_CHANNELS
        weights = {"kind": "floats", "weights": segments(w, group, w.shape[-1] if joins else 1)}
    return try_step("convolution", _covered(x, windows), bias=bias, **weights, **_settings(windows))


def filter_gradient(x: Array, dy: Array, windows: Windows, group: int) -> Array:
    return try_step("filter_gradient", _covered(x, windows), dy, groups=group, **_settings(windows))


def spread_back(dy: Array, w: Array, windows: Windows, group: int) -> Array:
    each, channels, taps = len(w) // group, w.shape[1], math.prod(w.shape[2:])
    by_tap = w.reshape(group, each, channels, taps)
    depthwise = is_depthwise(w.shape, group)
    if any(s.before >= s.span or (s.stride > 1 and not depthwise) for s in windows):
        weights = by_tap.swapaxes(2, 3).reshape(group, 1, each, taps * channels)
        extra = [max(-s.overhang, 0) for s in windows]
        return try_step(
            "transposed_convolution", dy, kind="floats", weights=weights, extra=extra, **_settings(windows)
        )
    reverse = Windows(s.mirrored() for s in windows)
    if any(s.stride > 1 for s in windows):
        dy, given = np.zeros_like(dy, shape=(*dy.shape[:2], *reverse.sizes)), dy
        dy[:, :, *(slice(None, None, s.stride) for s in windows)] = given
    mirrored = by_tap[..., ::-1].swapaxes(1, 2).reshape(group * channels, each, *w.shape[2:])
    return correlate(dy, mirrored, reverse, group)


def max_pool(x: Array, windows: Windows) -> Array:
    return try_step("pool", _covered(x, windows), **_settings(windows))


def max_pool_gradient(dy: Array, y: Array, x: Array, windows: Windows) -> Array:
    return try_step("pool_max_gradient", x, dy, **_settings(windows))
