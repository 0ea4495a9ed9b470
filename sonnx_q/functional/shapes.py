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
    """The sizes as a Tensor. An export follows these, where it would keep the numbers in `x.shape`."""
    return call("Shape", x)


def reshape(x: Tensor, shape: Any) -> Tensor:
    return as_tensor(x).reshape(shape)


def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return call("Flatten", x, axis=int(axis))


def transpose(x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """`shape` is the new order of the axes."""
    return as_tensor(x).transpose(shape)


def cat(xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    return call("Concat", *alike(*xs), axis=int(axis))


def squeeze(x: Tensor, axis: Any = ()) -> Tensor:
    return call("Squeeze", x, _optional(axis))


def unsqueeze(x: Tensor, axis: Any = -1) -> Tensor:
    return call("Unsqueeze", x, integers(axis))


def slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    return call("Slice", x, integers(starts), integers(ends), _optional(axes), _optional(steps))


def split(x: Tensor, axis: int, parts: Any, num_output: int | None = None) -> tuple[Tensor, ...]:
    """Into pieces of the sizes in `parts` or, if that is None, into `num_output` equal ones."""
    if (sizes := _optional(parts)) is not None:
        return tuple(call_many(sizes.size(), "Split", x, sizes, axis=int(axis)))
    if not num_output:
        raise InputError("split needs `parts` or `num_output`")
    return tuple(call_many(num_output, "Split", x, axis=int(axis), num_outputs=num_output))


def gather(x: Tensor, axis: int, indices: Any) -> Tensor:
    return call("Gather", x, whole(indices), axis=int(axis))


def embedding(x: Tensor, w: Tensor) -> Tensor:
    """The rows of `w` that `x` lists."""
    return gather(w, 0, x)


def scatter_elements(x: Tensor, indices: Any, updates: Any, axis: int = 0) -> Tensor:
    x, updates = alike(x, updates)
    return call("ScatterElements", x, whole(indices), updates, axis=int(axis))


def tile(x: Tensor, repeats: Any) -> Tensor:
    """As in NumPy, the shorter of the shape and `repeats` gains ones in front."""
    counts = integers(repeats)
    if counts.size() > x.ndim():
        x = unsqueeze(x, list(range(counts.size() - x.ndim())))
    missing = [1] * (x.ndim() - counts.size())
    if missing:
        counts = integers([*missing, repeats] if isinstance(repeats, Tensor | int) else [*missing, *repeats])
    return call("Tile", x, counts)


def expand(x: Tensor, shape: Any) -> Tensor:
    return call("Expand", x, integers(shape))


def pad(x: Tensor, mode: str, pads: Any, constant: float = 0.0) -> Tensor:
    """`pads` lists the start of every axis, then the end of every axis."""
    fill = np.array(constant, x.data.dtype) if mode == "constant" else None
    return call("Pad", x, integers(pads), fill, mode=mode)


def upsample(x: Tensor, mode: str, scales: Any) -> Tensor:
    if mode.lower() != "nearest":
        raise InputError(f"upsample takes the mode 'nearest', not {mode!r}")
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return call("Resize", x, None, as_tensor(scales, FLOAT32), **rounding)


def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    return call("DepthToSpace", x, blocksize=int(blocksize), mode=mode.upper())


def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    """The reverse of `depth_to_space` in the same mode."""
    y = call("SpaceToDepth", x, blocksize=int(blocksize))
    if mode.upper() == "DCR":
        return y
    return gather(y, 1, np.arange(y.shape[1]).reshape(blocksize**2, -1).T.ravel())


def reduce_sum(x: Tensor, axes: Any = None, keepdims: int = 1) -> Tensor:
    return call("ReduceSum", x, _optional(axes), keepdims=int(keepdims))


def reduce_mean(x: Tensor, axes: Any = None, keepdims: int = 1) -> Tensor:
    return call("ReduceMean", x, _optional(axes), keepdims=int(keepdims))


def reduce_max(x: Tensor, axes: Any = None, keepdims: int = 1) -> Tensor:
    return call("ReduceMax", x, _optional(axes), keepdims=int(keepdims))


def nonzero(x: Tensor) -> Tensor:
    return call("NonZero", x)


def onehot(axis: int, indices: Tensor, depth: Any, values: Any) -> Tensor:
    """`values` is (off, on)."""
    count = np.array(array_from(depth).item(), np.int64)
    return call("OneHot", whole(indices), count, as_tensor(values, FLOAT32), axis=int(axis))


def constant_of_shape(x: Any, value: float = 0) -> Tensor:
    return call("ConstantOfShape", integers(x), value=np.array([value], FLOAT32))


def arange(start: Any, stop: Any) -> Tensor:
    """The int64 numbers from `start` up to, and without, `stop`."""
    return call("Range", whole(start), whole(stop), 1)
