"""Relatives of convolution that move its patches about: Col2Im and DeformConv."""

import math
from typing import Any

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import check_shape, sizes_in
from sonnx_q.ops.channels import channel_sums
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.sampling import sample, sample_gradients
from sonnx_q.ops.windows import Region, Sizes, Windows, windows_over


@operator("Col2Im", widen=True)
def col2im(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    image, block = sizes_in("image_shape", image_shape), sizes_in("block_shape", block_shape)
    windows = windows_over(image, block, dilations=dilations, pads=pads, strides=strides)
    leading = len(x), x.shape[1] // math.prod(block)
    check_shape("the input", x, (len(x), leading[1] * math.prod(block), math.prod(windows.counts)))
    patches, y = x.reshape(*leading, *block, *windows.counts), np.zeros(leading + image, x.dtype)
    for tap, which, where in windows.taps():
        index: Region = slice(None), slice(None), *tap, *which
        y[where] += patches[index]
    return y


@col2im.gradient
def _(dy: Array, y: Array, x: Array, image_shape: Array, block_shape: Array, **placing: Any) -> Gradients:
    block = tuple(block_shape.tolist())
    windows = windows_over(y.shape[2:], block, **placing)
    patches = np.zeros((*y.shape[:2], *block, *windows.counts), dy.dtype)
    for tap, which, where in windows.taps():
        index: Region = slice(None), slice(None), *tap, *which
        patches[index] = dy[where]
    return [patches.reshape(x.shape)]


def _deformed(x: Array, offset: Array, windows: Windows, offset_group: int) -> tuple[Array, list[Array]]:
    """Each offset group as an image of its own, and where it is read: [image, tap, window] by axis."""
    kernel, rank = [slide.kernel for slide in windows], len(windows)
    images = x.reshape(len(x) * offset_group, x.shape[1] // offset_group, *x.shape[2:])
    shifts = offset.reshape(len(images), math.prod(kernel), rank, math.prod(windows.counts))
    tap, place = np.indices(kernel).reshape(rank, -1, 1), np.indices(windows.counts).reshape(rank, 1, -1)
    return images, [slide.positions()[place[i], tap[i]] + shifts[:, :, i] for i, slide in enumerate(windows)]


@operator("DeformConv", widen=True)
def deform_conv(
    x: Array,
    weight: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    offset_group: int = 1,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    kernel, (batch, channels) = kernel_shape or weight.shape[2:], x.shape[:2]
    windows = windows_over(x.shape[2:], kernel, dilations=dilations, pads=pads, strides=strides)
    rank, taps, places = len(kernel), math.prod(kernel), math.prod(windows.counts)
    check_shape("the weight", weight, (len(weight), channels // group, *kernel))
    check_shape("offset", offset, (batch, offset_group * taps * rank, *windows.counts))
    check_shape("mask", mask, (batch, offset_group * taps, *windows.counts))
    check_shape("the bias", bias, (len(weight),))
    images, positions = _deformed(x, offset, windows, offset_group)
    patches = sample(images, positions).astype(x.dtype)
    if mask is not None:
        patches = patches * mask.reshape(len(images), 1, taps, places)
    depth = channels // group * taps
    y = weight.reshape(group, -1, depth) @ patches.reshape(batch, group, depth, places)
    y = y.reshape(batch, len(weight), *windows.counts)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


@deform_conv.gradient
def _(
    dy: Array,
    y: Array,
    x: Array,
    weight: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int,
    kernel_shape: Any,
    offset_group: int,
    **placing: Any,
) -> Gradients:
    windows = windows_over(x.shape[2:], weight.shape[2:], **placing)
    images, positions = _deformed(x, offset, windows, offset_group)
    patches = sample(images, positions).astype(dy.dtype)
    factors = 1 if mask is None else mask.reshape(len(images), 1, *patches.shape[2:])
    filters, places = weight.reshape(group, len(weight) // group, -1), patches.shape[-1]
    by_group = dy.reshape(len(x), *filters.shape[:2], places)
    dweight = by_group @ (patches * factors).reshape(len(x), group, filters.shape[2], places).mT
    dpatches = (filters.mT @ by_group).reshape(patches.shape)
    dx, moves = sample_gradients(dpatches * factors, images, positions)
    return [
        dx.reshape(x.shape),
        dweight.sum(0).reshape(weight.shape),
        np.moveaxis(moves, 0, 2).reshape(offset.shape),
        channel_sums(dy),
        None if mask is None else (dpatches * patches).sum(1).reshape(mask.shape),
    ]
