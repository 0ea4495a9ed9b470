"""Relatives of convolution that move its patches about: Col2Im and DeformConv."""

import math

import numpy as np

from sonnx_q.core.registry import operator
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import check_shape, sizes_in
from sonnx_q.ops.sampling import sample
from sonnx_q.ops.windows import Region, Sizes, windows_over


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
    # Each offset group is sampled as an image of its own.
    images = x.reshape(batch * offset_group, channels // offset_group, *x.shape[2:])
    shifts = offset.reshape(len(images), taps, rank, places)
    tap, place = np.indices(kernel).reshape(rank, -1, 1), np.indices(windows.counts).reshape(rank, 1, -1)
    positions = [slide.positions()[place[i], tap[i]] + shifts[:, :, i] for i, slide in enumerate(windows)]
    patches = sample(images, positions).astype(x.dtype)
    if mask is not None:
        patches = patches * mask.reshape(len(images), 1, taps, places)
    depth = channels // group * taps
    y = weight.reshape(group, -1, depth) @ patches.reshape(batch, group, depth, places)
    y = y.reshape(batch, len(weight), *windows.counts)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)
