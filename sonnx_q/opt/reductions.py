"""Sums over the ranks: of whole vectors, of their float16 roundings, and of their largest values."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT16, Array
from sonnx_q.opt.ranks import world


def buckets(sizes: Sequence[int], threshold: int) -> Iterator[list[int]]:
    """Positions, grouped as in SINGA: one above the threshold is alone, and the others fill up to it."""
    bucket: list[int] = []
    filled = 0
    for position, size in enumerate(sizes):
        if size > threshold:
            yield [position]
            continue
        bucket.append(position)
        if (filled := filled + size) > threshold:
            yield bucket
            bucket, filled = [], 0
    if bucket:
        yield bucket


def joined(arrays: Sequence[Array]) -> Array:
    """A new vector, in which halves are widened to a type that MPI can add."""
    types = (np.float32 if x.dtype.itemsize < 4 and x.dtype.kind not in "iu" else x.dtype for x in arrays)
    return np.concatenate([x.ravel() for x in arrays], dtype=np.result_type(*types))


def parted(vector: Array, like: Sequence[Array]) -> list[Array]:
    parts = np.split(vector, np.cumsum([x.size for x in like])[:-1])
    return [part.reshape(x.shape) for part, x in zip(parts, like, strict=True)]


def dense_sum(values: Array, most: int) -> Array:
    """In place, and at most so many values in a message."""
    for start in range(0, values.size, most):
        world().reduce(values[start : start + most])
    return values


def half_sum(values: Array) -> Array:
    """MPI cannot add float16. So each rank gets one slice from all, adds them in float32, and hands it on."""
    ranks = world()
    rows = np.zeros((ranks.size, -(-values.size // ranks.size)), FLOAT16)
    with np.errstate(over="ignore", invalid="ignore"):
        rows.reshape(-1)[: values.size] = values
        own = ranks.exchange(rows).sum(0, np.float32).astype(FLOAT16)
    total = np.concatenate(ranks.concatenate(own), dtype=values.dtype)[: values.size]
    if not np.isfinite(total).all():
        raise InputError("a sum over the ranks is NaN, or too large for float16; clip it, or send float32")
    return total


def sparse_sum(values: Array, spars: float, top_k: bool) -> Array:
    """Each rank sends the share `spars` of its values or those of that magnitude. `values` keeps the rest."""
    if not 0 <= spars <= (1 if top_k else math.inf):
        raise InputError(f"spars is {spars}; expected {'a share from 0 to 1' if top_k else 'a magnitude'}")
    if not top_k:
        chosen = np.flatnonzero(~(np.abs(values) < spars))  # a NaN is sent, not hidden
    elif count := math.ceil(spars * values.size):
        chosen = np.argpartition(np.abs(values), -count)[-count:]
    else:
        chosen = np.empty(0, np.intp)
    sent = np.empty(len(chosen), [("at", np.uint32), ("value", values.dtype)])
    sent["at"], sent["value"], values[chosen] = chosen, values[chosen], 0
    total = np.zeros_like(values)
    for part in world().concatenate(sent):
        total[part["at"]] += part["value"]
    return total
