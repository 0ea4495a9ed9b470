"""Operators that read a shape, or give the same elements another one."""

import math
from typing import Any

import numpy as np

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import axes_of, check_choice, integers, sizes_in
from sonnx_q.ops.composing import attributes_became_inputs
from sonnx_q.ops.elementwise import unbroadcast
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.traits import Moves


@operator("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@operator("Reshape", moves=Moves.REARRANGES)
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = integers("shape", shape)
    if min(sizes, default=0) < -1 or (not allowzero and 0 in sizes[x.ndim :]):
        raise InputError(f"shape {x.shape} cannot become {sizes}")
    return x.reshape([x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(sizes)])


@operator("Flatten", moves=Moves.REARRANGES)
def flatten(x: Array, *, axis: int = 1) -> Array:
    if not -x.ndim <= axis <= x.ndim:
        raise InputError(f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", moves=Moves.REARRANGES)
def squeeze(x: Array, axes: Array | None = None) -> Array:
    return x.squeeze(None if axes is None else tuple(set(integers("axes", axes))))


@operator("Unsqueeze", moves=Moves.REARRANGES)
def unsqueeze(x: Array, axes: Array) -> Array:
    return np.expand_dims(x, integers("axes", axes))


attributes_became_inputs(squeeze, before=13, axes=np.int64)
attributes_became_inputs(unsqueeze, before=13, axes=np.int64)


@reshape.gradient
@flatten.gradient
@squeeze.gradient
@unsqueeze.gradient
def _(dy: Array, y: Array, x: Array, sizes: Array | None = None, **attributes: Any) -> Gradients:
    return [dy.reshape(x.shape), None]


@operator("Transpose", moves=Moves.REARRANGES)
def transpose(x: Array, *, perm: tuple[int, ...] | None = None) -> Array:
    if perm is not None and sorted(perm) != list(range(x.ndim)):
        raise InputError(f"perm {perm} is not an order of the {x.ndim} axes")
    return x.transpose(perm)


@transpose.checks
def _(x: Any, *, perm: tuple[int, ...] | None) -> None:
    if perm == () and x.shape:
        raise InvalidModelError(f"perm is empty, but the input has {len(x.shape)} axes")


@transpose.gradient
def _(dy: Array, y: Array, x: Array, *, perm: tuple[int, ...] | None) -> Gradients:
    return [dy.transpose(None if perm is None else np.argsort(axes_of(perm, x.ndim)).tolist())]


@operator("Expand", moves=Moves.SELECTS)
def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, sizes_in("shape", shape)))


@expand.gradient
def _(dy: Array, y: Array, x: Array, shape: Array) -> Gradients:
    return [unbroadcast(dy, x.shape), None]


@operator("Tile")
def tile(x: Array, repeats: Array) -> Array:
    counts = sizes_in("repeats", repeats)
    if len(counts) != x.ndim:
        raise InputError(f"repeats is {counts}; expected one for each of the {x.ndim} axes")
    return np.tile(x, counts)


@tile.gradient
def _(dy: Array, y: Array, x: Array, repeats: Array) -> Gradients:
    pairs = [n for pair in zip(integers("repeats", repeats), x.shape, strict=True) for n in pair]
    return [dy.reshape(pairs).sum(tuple(range(0, len(pairs), 2))), None]


def _check_blocks(x: Array, blocksize: int, mode: str) -> None:
    check_choice("mode", mode, ("DCR", "CRD"))
    if x.ndim != 4 or blocksize < 1:
        raise InputError(f"expected 4 axes and a positive blocksize, not shape {x.shape} and {blocksize}")


@operator("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _check_blocks(x, blocksize, mode)
    (n, c, h, w), b = x.shape, blocksize
    if c % (b * b):
        raise InputError(f"{c} channels do not divide into blocks of {b} by {b}")
    c //= b * b
    if mode == "DCR":
        return x.reshape(n, b, b, c, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(n, c, h * b, w * b)
    return x.reshape(n, c, b, b, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, c, h * b, w * b)


@operator("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _check_blocks(x, blocksize, mode)
    (n, c, h, w), b = x.shape, blocksize
    if h % b or w % b:
        raise InputError(f"an image of {h} by {w} does not divide into blocks of {b} by {b}")
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape(n, c, h // b, b, w // b, b).transpose(order).reshape(n, c * b * b, h // b, w // b)


@depth_to_space.gradient
def _(dy: Array, y: Array, x: Array, **attributes: Any) -> Gradients:
    return [space_to_depth(dy, **attributes)]


@space_to_depth.gradient
def _(dy: Array, y: Array, x: Array, **attributes: Any) -> Gradients:
    return [depth_to_space(dy, **attributes)]
