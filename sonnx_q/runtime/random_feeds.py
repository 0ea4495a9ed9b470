"""Made-up inputs, for when a model must run and there is no data."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array, is_float
from sonnx_q.graph.nodes import dtype_of


def random_feeds(
    inputs: Sequence[ir.Value], open_size: int, sizes: Mapping[str, int] | None = None
) -> Iterator[dict[str, Array]]:
    """Floats in [-1, 1] and integers 0 or 1. A second feed flips the booleans, for the other branches.

    An open axis has the size that `sizes` gives its name, or else 1 for a batch and `open_size` otherwise.
    """
    random, feed = np.random.default_rng(0), {}
    batches = {x.shape[0] for x in inputs if x.shape is not None and len(x.shape) > 1}
    for x in inputs:
        if (dtype := dtype_of(x)) is None or dtype.kind == "O" or x.shape is None:
            raise InputError(f"input {x.name!r} is not a tensor of numbers with a known rank")
        shape = [
            n
            if isinstance(n, int) and n >= 0
            else (sizes or {}).get(str(n), 1 if _is_batch(n, axis, batches) else open_size)
            for axis, n in enumerate(x.shape)
        ]
        if is_float(dtype):
            feed[str(x.name)] = random.uniform(-1, 1, shape).astype(dtype)
        else:
            drawn = random.integers(0, 2, shape)
            feed[str(x.name)] = (drawn if drawn.size > 1 else np.ones_like(drawn)).astype(dtype)
    yield feed
    if flipped := {name: np.asarray(~x) for name, x in feed.items() if x.dtype == bool}:
        yield feed | flipped


def _is_batch(size: int | ir.SymbolicDim, axis: int, batches: set[int | ir.SymbolicDim]) -> bool:
    return size in batches and (axis == 0 or (isinstance(size, ir.SymbolicDim) and size.value is not None))
