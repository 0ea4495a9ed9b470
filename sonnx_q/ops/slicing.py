"""Cutting tensors into regular pieces, and joining and padding them."""

from typing import Any

import numpy as np

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.arguments import (
    axes_of,
    axis_of,
    check_choice,
    check_one_type,
    check_rank,
    integers,
    single,
    sizes_in,
)
from sonnx_q.ops.arithmetic import clamped_like
from sonnx_q.ops.composing import attributes_became_inputs
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.traits import Moves


@operator("Concat")
def concat(*parts: Array, axis: int) -> Array:
    check_one_type(*parts)
    return np.concatenate(parts, axis)


@concat.gradient
def _(dy: Array, y: Array, *parts: Array, axis: int) -> Gradients:
    return np.split(dy, np.cumsum([part.shape[axis] for part in parts[:-1]], dtype=int), axis)


@operator("Split")
def split(
    x: Array,
    lengths: Array | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int = 0,
) -> tuple[Array, ...]:
    size = x.shape[axis_of(axis, x.ndim)]
    _check_parts(x, lengths, num_outputs=num_outputs)
    if lengths is not None:
        sizes = sizes_in("split", lengths)
    elif num_outputs:
        chunk = -(-size // num_outputs)
        sizes = (*[chunk] * (num_outputs - 1), size - chunk * (num_outputs - 1))
    if output_count not in (0, len(sizes)):
        raise InputError(f"there are {len(sizes)} parts for {output_count} outputs")
    if sum(sizes) != size or sizes[-1] < 0:
        raise InputError(f"an axis of size {size} cannot be split into {sizes}")
    return tuple(np.split(x, np.cumsum(sizes[:-1], dtype=int), axis))


@split.checks
def _check_parts(x: Any, lengths: Any = None, *, num_outputs: int | None, **others: Any) -> None:
    if (lengths is None) == (num_outputs is None) or (num_outputs is not None and num_outputs < 1):
        raise InvalidModelError("expected either the input split or a positive num_outputs")


@split.gradient
def _(
    dy: tuple[Array | None, ...], y: Any, x: Array, lengths: Array | None = None, **attributes: Any
) -> Gradients:
    dx = np.zeros(x.shape, next(part.dtype for part in dy if part is not None))
    for target, part in zip(split(dx, lengths, **attributes), dy, strict=False):
        if part is not None:
            target[...] = part
    return [dx, None]


@split.upgrade(before=18)
def _(
    g: Builder,
    x: Value,
    lengths: Value | None = None,
    *,
    axis: int = 0,
    split: tuple[int, ...] = (),
    output_count: int,
) -> tuple[Value, ...]:
    given = np.array(split, np.int64) if split else lengths
    size = None if (sizes := sizes_of(x)) is None else sizes[axis_of(axis, len(sizes))]
    if given is None and isinstance(size, int) and size % output_count:
        raise InvalidModelError(f"an axis of size {size} cannot be split into {output_count} equal parts")
    return g.many(
        output_count, "Split", x, given, axis=axis, num_outputs=output_count if given is None else None
    )


def _region(
    shape: tuple[int, ...], starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> tuple[Any, ...]:
    firsts, lasts = integers("starts", starts), integers("ends", ends)
    along = axes_of(range(len(firsts)) if axes is None else integers("axes", axes), len(shape))
    strides = [1] * len(firsts) if steps is None else integers("steps", steps)
    if not len(firsts) == len(lasts) == len(along) == len(strides):
        raise InputError("starts, ends, axes and steps differ in length")
    region = [slice(None)] * len(shape)
    for axis, first, last, stride in zip(along, firsts, lasts, strides, strict=True):
        # Going backwards from before the front, ONNX takes the first element where Python takes none.
        region[axis] = slice(max(first, -shape[axis]), last, stride)
    return (*region, ...)


@operator("Slice", moves=Moves.SELECTS)
def slice_of(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    return x[_region(x.shape, starts, ends, axes, steps)]


@slice_of.gradient
def _(dy: Array, y: Array, x: Array, *bounds: Any) -> Gradients:
    dx = np.zeros(x.shape, dy.dtype)
    dx[_region(x.shape, *bounds)] = dy
    return [dx, *[None] * len(bounds)]


attributes_became_inputs(slice_of, before=10, starts=np.int64, ends=np.int64, axes=np.int64)


def _blank(x: Array) -> Array:
    return np.array("" if x.dtype.kind in "OU" else 0).astype(x.dtype)


def _pad_sources(shape: tuple[int, ...], pads: Array, axes: Array | None, mode: Any) -> dict[int, Array]:
    """For each changed axis, the index that each output position copies, or -1 for the constant."""
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    along = range(len(shape)) if axes is None else axes_of(integers("axes", axes), len(shape))
    widths = integers("pads", pads)
    if len(widths) != 2 * len(along):
        raise InputError(f"pads is {widths}; expected two for each of {len(along)} axes")
    sources = {}
    for axis, before, after in zip(along, widths, widths[len(along) :], strict=False):
        size = shape[axis]
        if size + before + after < 0:
            raise InputError(
                f"pads of {before} and {after} remove more than the {size} elements of axis {axis}"
            )
        if mode == "constant" and (before or after):
            positions = np.arange(-before, size + after)
            sources[axis] = np.where((positions >= 0) & (positions < size), positions, -1)
        elif before or after:
            kept = np.arange(max(-before, 0), size - max(-after, 0))
            sources[axis] = np.pad(kept, (max(before, 0), max(after, 0)), mode)
    return sources


@operator("Pad")
def pad(
    x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, *, mode: str = "constant"
) -> Array:
    check_one_type(x, value)
    fill = _blank(x) if value is None or not value.size else single("constant_value", value)
    for axis, source in _pad_sources(x.shape, pads, axes, mode).items():
        border = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), fill, x.dtype)
        x = (np.concatenate([x, border], axis) if mode == "constant" else x).take(source, axis)
    return x


@pad.gradient
def _(
    dy: Array,
    y: Array,
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: str,
) -> Gradients:
    dx = dy
    for axis, source in _pad_sources(x.shape, pads, axes, mode).items():
        dx = sum_by_index(dx, source, x.shape[axis] + 1, axis)[(slice(None),) * axis + (slice(-1),)]
    return [dx, None, None if value is None else lambda: np.full(value.shape, dy.sum() - dx.sum()), None]


@pad.upgrade(before=11)
def _(g: Builder, x: Value, *, pads: tuple[int, ...], mode: str = "constant", value: float = 0.0) -> Value:
    return g("Pad", x, np.array(pads, np.int64), clamped_like(g, value, x) if value else None, mode=mode)


def sum_by_index(parts: Array, indices: Array, size: int, axis: int) -> Array:
    """The transpose of `take` with a list of indices. `np.add.at` is slow on whole rows."""
    total = np.zeros((*parts.shape[:axis], size, *parts.shape[axis + 1 :]), parts.dtype)
    if indices.size == 1:
        total[(slice(None),) * axis + (indices,)] = parts
    elif indices.size:
        order = np.argsort(indices % size, kind="stable")
        targets, starts, counts = np.unique(indices[order] % size, return_index=True, return_counts=True)
        rows, sums = np.moveaxis(parts, axis, 0), np.moveaxis(total, axis, 0)
        # Few passes either way: the k-th occurrence of every rare index at once, and a common index at once.
        common = counts > len(indices) ** 0.5
        for target, start, count in zip(targets[common], starts[common], counts[common], strict=True):
            sums[target] = rows[order[start : start + count]].sum(0)
        for occurrence in range(counts.max(where=~common, initial=0)):
            left = ~common & (counts > occurrence)
            sums[targets[left]] += rows[order[starts[left] + occurrence]]
    return total


@operator("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    check_rank("the input", x, 2)
    diagonal = 0 if k is None else int(single("k", k))
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return np.where(offsets >= diagonal if upper else offsets <= diagonal, x, _blank(x))


@trilu.gradient
def _(dy: Array, y: Array, x: Array, k: Array | None = None, *, upper: int) -> Gradients:
    return [trilu(dy, k, upper=upper), None]
