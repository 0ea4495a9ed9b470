"""Checks that definitions share. NumPy would broadcast, wrap or promote where ONNX has an error."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, HALVES, Array

Meaning = TypeVar("Meaning")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise InvalidModelError(f"{name} is {value!r}; expected one of {', '.join(map(str, choices))}")


def choice(name: str, value: Any, meanings: Mapping[Any, Meaning]) -> Meaning:
    """What an attribute's value stands for."""
    check_choice(name, value, meanings)
    return meanings[value]


def check_shape(name: str, x: Array | None, shape: tuple[int, ...]) -> None:
    if x is not None and x.shape != shape:
        raise InputError(f"{name} has shape {x.shape}; expected {shape}")


def check_rank(name: str, x: Array, least: int) -> None:
    if x.ndim < least:
        raise InputError(f"{name} has shape {x.shape}; expected at least {least} axes")


def check_broadcasts(name: str, x: Array | None, shape: tuple[int, ...]) -> None:
    """ONNX's unidirectional broadcasting: `x` may stretch, but `shape` may not."""
    if x is not None and (
        x.ndim > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False))
    ):
        raise InputError(f"{name} has shape {x.shape}, which does not broadcast to {shape}")


def check_one_type(first: Array, *others: Array | None) -> None:
    for other in others:
        if (
            other is not None
            and other.dtype != first.dtype
            and not {first.dtype.kind, other.dtype.kind} <= {*"OU"}
        ):
            raise InputError(f"the operands are {first.dtype} and {other.dtype}; expected one element type")


def check_indices(indices: Array, size: int) -> None:
    if indices.dtype.kind not in "iu":
        raise InputError(f"indices are {indices.dtype}; expected integers")
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not -size <= int(index) < size:
            raise InputError(f"index {index} is out of range for an axis of size {size}")


def check_lengths(lengths: Array, batch: int, steps: int) -> None:
    check_shape("sequence_lens", lengths, (batch,))
    if (wrong := (lengths < 0) | (lengths > steps)).any():
        raise InputError(f"sequence length {lengths[wrong][0]} is out of range for {steps} steps")


def axis_of(axis: int, rank: int) -> int:
    """`axis`, counted from the front."""
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    counted = tuple(axis_of(axis, rank) for axis in axes)
    if len(set(counted)) < len(counted):
        raise InputError(f"axes {counted} name an axis twice")
    return counted


def integers(name: str, x: Array) -> list[int]:
    """A list of sizes, axes or the like. Exporters also write a list of one as a scalar."""
    if x.ndim > 1 or x.dtype.kind not in "iu":
        raise InputError(f"{name} is {x.dtype}{list(x.shape)}; expected a list of integers")
    return x.reshape(-1).tolist()


def sizes_in(name: str, x: Array) -> tuple[int, ...]:
    sizes = tuple(integers(name, x))
    if min(sizes, default=0) < 0:
        raise InputError(f"{name} is {sizes}; expected no negative entry")
    return sizes


def single(name: str, x: Array) -> Array:
    """The one element of `x`, with rank 0."""
    if x.size != 1:
        raise InputError(f"{name} has shape {x.shape}; expected one element")
    return x.reshape(())


def wide(x: Array) -> Array:
    """For definitions whose outputs differ in type, and so cannot use `widen`."""
    return x.astype(FLOAT32) if x.dtype in HALVES else np.asarray(x)
