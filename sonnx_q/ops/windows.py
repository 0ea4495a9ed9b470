"""Where the sliding windows of convolution and pooling lie: pads, `auto_pad` and `ceil_mode`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import check_choice

Sizes: TypeAlias = tuple[int, ...]
Region: TypeAlias = tuple[Any, ...]
"""An index that slices the spatial axes, which come last."""

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Slide:
    """Windows along one axis: tap `t` of window `w` reads position `w * stride + t * dilation - before`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the end of the input."""
        return (self.count - 1) * self.stride + self.span - self.before - self.size

    def mirrored(self) -> "Slide":
        """From the windows back to the input, once zeros stand in for those that a stride skips."""
        size = (self.count - 1) * self.stride + 1
        return replace(self, size=size, stride=1, count=self.size, before=self.span - 1 - self.before)

    def positions(self) -> Array:
        """By window and tap."""
        return (
            np.arange(self.count)[:, None] * self.stride
            + np.arange(self.kernel) * self.dilation
            - self.before
        )

    def taps(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap, the windows in which it falls inside the input, and the positions that it reads there."""
        lowest = -(((self.count - 1) * self.stride - self.before) // self.dilation)
        for tap in range(max(lowest, 0), min(self.kernel, -(-(self.size + self.before) // self.dilation))):
            offset = tap * self.dilation - self.before
            first, end = (
                max(0, -(offset // self.stride)),
                min(self.count, -((offset - self.size) // self.stride)),
            )
            if first < end:
                start = first * self.stride + offset
                yield tap, slice(first, end), slice(start, start + (end - first) * self.stride, self.stride)


class Windows(tuple[Slide, ...]):
    """A `Slide` for each spatial axis."""

    @property
    def sizes(self) -> Sizes:
        return tuple(slide.size for slide in self)

    @property
    def counts(self) -> Sizes:
        return tuple(slide.count for slide in self)

    def taps(self) -> Iterator[tuple[Sizes, Region, Region]]:
        """As `Slide.taps`, over all axes and in row-major order."""
        for combination in itertools.product(*(slide.taps() for slide in self)):
            tap, windows, positions = zip(*combination, strict=True)
            yield tap, (..., *windows), (..., *positions)


def _per_axis(name: str, values: Sequence[int] | None, count: int, least: int) -> Sizes:
    """An attribute with an entry for each axis, which defaults to the least that is allowed."""
    if not values:
        return (least,) * count
    if len(values) != count or min(values) < least:
        raise InvalidModelError(f"{name} is {list(values)}; expected {count} entries of at least {least}")
    return tuple(values)


def _axes(
    sizes: Sizes,
    kernel: Sizes,
    auto_pad: str,
    dilations: Sizes | None,
    pads: Sizes | None,
    strides: Sizes | None,
) -> Iterator[tuple[int, ...]]:
    check_choice("auto_pad", auto_pad, _AUTO_PADS)
    rank = len(sizes)
    if not rank or len(kernel) != rank:
        raise InputError(
            f"a kernel of shape {tuple(kernel)} does not fit the spatial axes {sizes} of the input"
        )
    widths = _per_axis("pads", pads, 2 * rank, 0)
    if auto_pad != "NOTSET" and any(widths):
        raise InvalidModelError(f"pads {list(widths)} cannot be given with auto_pad {auto_pad}")
    return zip(
        sizes,
        _per_axis("kernel_shape", kernel, rank, 1),
        _per_axis("strides", strides, rank, 1),
        _per_axis("dilations", dilations, rank, 1),
        widths[:rank],
        widths[rank:],
        strict=True,
    )


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    small, large = total // 2, total - total // 2
    return (small, large) if auto_pad == "SAME_UPPER" else (large, small)


def windows_over(
    sizes: Sizes,
    kernel_shape: Sizes,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Windows:
    """The windows over an input with these spatial sizes."""
    slides = []
    for size, kernel, stride, dilation, before, after in _axes(
        sizes, kernel_shape, auto_pad, dilations, pads, strides
    ):
        span = (kernel - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = -(-size // stride)
            before, after = _halves(max((count - 1) * stride + span - size, 0), auto_pad)
        else:
            room = before + size + after - span
            count = (-(-room // stride) if ceil_mode else room // stride) + 1
            if count < 1 and size:
                raise InputError(
                    f"a window of {span} does not fit an axis of {size} padded by {before + after}"
                )
            if ceil_mode and (count - 1) * stride >= before + size:  # it would start in the end padding
                count -= 1
        slides.append(Slide(size, kernel, stride, dilation, before, after, max(count, 0)))
    return Windows(slides)


def windows_behind(
    counts: Sizes,
    kernel_shape: Sizes,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    output_padding: Sizes | None = None,
    output_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Windows:
    """For transposed operators: this many windows, over the output. Its pads may be negative."""
    extras = _per_axis("output_padding", output_padding, len(counts), 0)
    if output_shape and len(output_shape) == len(counts) + 2:  # some exporters include batch and channels
        output_shape = output_shape[2:]
    wanted = _per_axis("output_shape", output_shape, len(counts), 1)
    slides = []
    axes = _axes(counts, kernel_shape, auto_pad, dilations, pads, strides)
    for (count, kernel, stride, dilation, before, after), extra, size in zip(
        axes, extras, wanted, strict=True
    ):
        if extra >= max(stride, dilation):
            raise InvalidModelError(f"output_padding {extra} must be less than the stride or the dilation")
        full = (count - 1) * stride + (kernel - 1) * dilation + 1 + extra
        if output_shape or auto_pad.startswith("SAME"):
            size = size if output_shape else count * stride
            before, after = _halves(full - size, auto_pad) if full >= size else (0, full - size)
        elif (size := full - before - after) < 0:
            raise InputError(f"pads of {before} and {after} exceed an output axis of {full}")
        slides.append(Slide(size, kernel, stride, dilation, before, after - extra, count))
    return Windows(slides)
