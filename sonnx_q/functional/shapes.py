"""Moving, picking and reducing. Where sizes or positions are expected, Tensors may stand for numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sonnx_q.eager.tensor import Tensor, alike, array_from, as_tensor, call, call_many, integers, whole
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32


def _optional(sizes: Any) -> Tensor | None:
    return None if sizes is None or (isinstance(sizes, list | tuple) and not sizes) else integers(sizes)


def shape(x: Tensor) -> Tensor:
    """The sizes of `x` as a Tensor. An export follows these, where it would keep the numbers in `x.shape`.

    Example:
        >>> autograd.shape(m)
        [2 3]
    """
    return call("Shape", x)


def reshape(x: Tensor, shape: Any) -> Tensor:
    """`x` in another `shape`, in which 0 keeps a size and -1 takes what is left.

    Example:
        >>> autograd.reshape(image, [0, 2, -1]).shape
        (1, 2, 8)
    """
    return as_tensor(x).reshape(shape)


def flatten(x: Tensor, axis: int = 1) -> Tensor:
    """`x` as a matrix: the axes before `axis` become its rows, and the others its columns.

    Example:
        >>> autograd.flatten(image).shape
        (1, 16)
    """
    return call("Flatten", x, axis=int(axis))


def transpose(x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes in the order `shape`, by default reversed.

    Example:
        >>> autograd.transpose(image, (0, 2, 3, 1)).shape
        (1, 4, 4, 1)
    """
    return as_tensor(x).transpose(shape)


def cat(xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    """The Tensors `xs`, joined along `axis`.

    Example:
        >>> autograd.cat([m, m], axis=1).shape
        (2, 6)
    """
    return call("Concat", *alike(*xs), axis=int(axis))


def squeeze(x: Tensor, axis: Any = ()) -> Tensor:
    """`x` without the axes in `axis`, which have size 1. By default without all such.

    Example:
        >>> autograd.squeeze(image).shape
        (4, 4)
    """
    return call("Squeeze", x, _optional(axis))


def unsqueeze(x: Tensor, axis: Any = -1) -> Tensor:
    """`x` with a new axis of size 1 at each position in `axis`, as counted in the result.

    Example:
        >>> autograd.unsqueeze(m, [0, 2]).shape
        (1, 2, 1, 3)
    """
    return call("Unsqueeze", x, integers(axis))


def slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    """`x[starts:ends:steps]` on each of `axes`, by default the first ones.

    Example:
        >>> autograd.slice(m, [0], [3], axes=[1], steps=[2])
        [[1. 3.]
         [4. 6.]]
    """
    return call("Slice", x, integers(starts), integers(ends), _optional(axes), _optional(steps))


def split(x: Tensor, axis: int, parts: Any, num_output: int | None = None) -> tuple[Tensor, ...]:
    """`x` cut along `axis`, into the sizes in `parts` or, if that is None, into `num_output` equal pieces.

    Example:
        >>> autograd.split(m[0], 0, [1, 2])
        ([1.], [2. 3.])
    """
    if (sizes := _optional(parts)) is not None:
        return tuple(call_many(sizes.size(), "Split", x, sizes, axis=int(axis)))
    if not num_output:
        raise InputError("split needs `parts` or `num_output`")
    return tuple(call_many(num_output, "Split", x, axis=int(axis), num_outputs=num_output))


def gather(x: Tensor, axis: int, indices: Any) -> Tensor:
    """The slices of `x` along `axis` that `indices` lists. A negative index counts from the end.

    Example:
        >>> autograd.gather(m, 1, [-1, 0])
        [[3. 1.]
         [6. 4.]]
    """
    return call("Gather", x, whole(indices), axis=int(axis))


def embedding(x: Tensor, w: Tensor) -> Tensor:
    """The rows of `w` that `x` lists.

    Example:
        >>> autograd.embedding(Tensor(data=[1]), m)
        [[4. 5. 6.]]
    """
    return gather(w, 0, x)


def scatter_elements(x: Tensor, indices: Any, updates: Any, axis: int = 0) -> Tensor:
    """A copy of `x` with each element of `updates` put where that of `indices` says along `axis`.

    Example:
        >>> autograd.scatter_elements(m, [[2], [0]], [[0], [0]], axis=1)
        [[1. 2. 0.]
         [0. 5. 6.]]
    """
    x, updates = alike(x, updates)
    return call("ScatterElements", x, whole(indices), updates, axis=int(axis))


def tile(x: Tensor, repeats: Any) -> Tensor:
    """`x` laid end to end `repeats` times on each axis. The shorter of the two gains ones in front.

    Example:
        >>> autograd.tile(m[0], 2)
        [1. 2. 3. 1. 2. 3.]
    """
    counts = integers(repeats)
    if counts.size() > x.ndim():
        x = unsqueeze(x, list(range(counts.size() - x.ndim())))
    missing = [1] * (x.ndim() - counts.size())
    if missing:
        counts = integers([*missing, repeats] if isinstance(repeats, Tensor | int) else [*missing, *repeats])
    return call("Tile", x, counts)


def expand(x: Tensor, shape: Any) -> Tensor:
    """`x` broadcast with `shape`.

    Example:
        >>> autograd.expand(m, [4, 1, 1]).shape
        (4, 2, 3)
    """
    return call("Expand", x, integers(shape))


def pad(x: Tensor, mode: str, pads: Any, constant: float = 0.0) -> Tensor:
    """`x` with a border.

    Args:
        x: Of any rank.
        mode: "constant", "reflect", "edge" or "wrap".
        pads: The width at the start of every axis, and then at the end of every axis.
        constant: What the first mode fills in.

    Example:
        >>> autograd.pad(m[0], "reflect", [2, 1])
        [3. 2. 1. 2. 3. 2.]
    """
    fill = np.array(constant, x.data.dtype) if mode == "constant" else None
    return call("Pad", x, integers(pads), fill, mode=mode)


def upsample(x: Tensor, mode: str, scales: Any) -> Tensor:
    """`x` enlarged by `scales`, which has a factor for each axis. The only `mode` is "nearest".

    Example:
        >>> autograd.upsample(m, "nearest", [1, 2])[0]
        [1. 1. 2. 2. 3. 3.]
    """
    if mode.lower() != "nearest":
        raise InputError(f"upsample takes the mode 'nearest', not {mode!r}")
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return call("Resize", x, None, as_tensor(scales, FLOAT32), **rounding)


def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    """The images `x` with their channels spread over squares of side `blocksize`.

    The channels are read as (row, column, channel) in the `mode` "DCR", and (channel, row, column) in "CRD".

    Example:
        >>> autograd.depth_to_space(Tensor((1, 8, 3, 3)), 2).shape
        (1, 2, 6, 6)
    """
    return call("DepthToSpace", x, blocksize=int(blocksize), mode=mode.upper())


def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    """The reverse of `depth_to_space` on `x`, with the same `blocksize` and `mode`.

    Example:
        >>> autograd.space_to_depth(image, 2)[0, :, 0, 0]
        [0. 1. 4. 5.]
    """
    if mode.upper() not in ("DCR", "CRD"):
        raise InputError(f"mode is {mode!r}; expected DCR or CRD")
    y = call("SpaceToDepth", x, blocksize=int(blocksize))
    if mode.upper() == "DCR":
        return y
    return gather(y, 1, np.arange(y.shape[1]).reshape(blocksize**2, -1).T.ravel())


def reduce_sum(x: Tensor, axes: Any = None, keepdims: int = 1) -> Tensor:
    """The sum of `x` over `axes`, by default all. With `keepdims` they stay, with size 1.

    Example:
        >>> autograd.reduce_sum(m, 0)
        [[5. 7. 9.]]
    """
    return call("ReduceSum", x, _optional(axes), keepdims=int(keepdims))


def reduce_mean(x: Tensor, axes: Any = None, keepdims: int = 1) -> Tensor:
    """The mean of `x` over `axes`, by default all. With `keepdims` they stay, with size 1.

    Example:
        >>> autograd.reduce_mean(m, 1, keepdims=0)
        [2. 5.]
    """
    return call("ReduceMean", x, _optional(axes), keepdims=int(keepdims))


def reduce_max(x: Tensor, axes: Any = None, keepdims: int = 1) -> Tensor:
    """The maximum of `x` over `axes`, by default all. With `keepdims` they stay, with size 1.

    Example:
        >>> autograd.reduce_max(m)
        [[6.]]
    """
    return call("ReduceMax", x, _optional(axes), keepdims=int(keepdims))


def nonzero(x: Tensor) -> Tensor:
    """Where `x` is not 0, with a row of positions for each axis.

    Example:
        >>> autograd.nonzero(m > 4)
        [[1 1]
         [1 2]]
    """
    return call("NonZero", x)


def onehot(axis: int, indices: Tensor, depth: Any, values: Any) -> Tensor:
    """A new `axis` of size `depth`, which is on at each of `indices`. `values` is (off, on).

    Example:
        >>> autograd.onehot(-1, Tensor(data=[2, 0]), 3, [0, 1])
        [[0. 0. 1.]
         [1. 0. 0.]]
    """
    count = np.array(array_from(depth).item(), np.int64)
    return call("OneHot", whole(indices), count, as_tensor(values, FLOAT32), axis=int(axis))


def constant_of_shape(x: Any, value: float = 0) -> Tensor:
    """A float32 Tensor of the shape `x`, filled with `value`.

    Example:
        >>> autograd.constant_of_shape([1, 2], 7)
        [[7. 7.]]
    """
    return call("ConstantOfShape", integers(x), value=np.array([value], FLOAT32))


def arange(start: Any, stop: Any) -> Tensor:
    """The int64 numbers from `start` up to, and without, `stop`.

    Example:
        >>> autograd.arange(2, 5)
        [2 3 4]
    """
    return call("Range", whole(start), whole(stop), 1)
