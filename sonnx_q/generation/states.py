"""The inputs that a decoder carries from one run to the next."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.generation.config import Config
from sonnx_q.generation.roles import key_of
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.runtime.caches import Cache
from sonnx_q.runtime.feeds import Port


class Carried(NamedTuple):
    port: Port
    cache: Cache | None
    """None for any other state, such as a convolution's."""
    batch_axis: int | None
    """None if it has room for one sequence only."""

    def empty(self, config: Config) -> Array:
        """Before the first token. Sizes that the file leaves open come from the graph, or else the config."""
        port, cache = self.port, self.cache
        if port.shape is None or port.dtype is None:
            raise UnsupportedError(f"the state {port.name!r} must be a tensor of a declared type and rank")
        sizes = [port.size(axis) for axis in range(len(port.shape))]
        if cache is not None:
            new = sizes_of(cache.new) or sizes
            sizes = [n or (m if isinstance(m, int) else None) for n, m in zip(sizes, new, strict=True)]
            sizes[cache.axis] = 0
        if self.batch_axis is not None:
            # Bloom's first axis has all heads of all sequences.
            is_shared = "head" in _name_of(port, self.batch_axis)
            sizes[self.batch_axis] = config.kv_heads if is_shared else 1
        for axis in (axis for axis, n in enumerate(sizes) if n is None and axis != self.batch_axis):
            if re.search("head_?(size|dim)|cache_dim", name := _name_of(port, axis)):
                sizes[axis] = config.head_size
            elif "head" in name:
                sizes[axis] = config.kv_heads
            elif 0 not in sizes:
                sizes[axis] = 0
        if None in sizes:
            raise UnsupportedError(
                f"the state {port.name!r} has the shape {port.shape}, "
                f"and neither the graph nor a config gives the size of its axis {sizes.index(None)}"
            )
        return np.zeros([n or 0 for n in sizes], port.dtype)


def _name_of(port: Port, axis: int) -> str:
    return str(port.shape[axis]).lower() if port.shape else ""


def batch_axis_of(port: Port, cache: Cache | None) -> int | None:
    free = [axis for axis in range(len(port.shape or ())) if port.size(axis) is None]
    free = [axis for axis in free if cache is None or axis != cache.axis]
    named = [axis for axis in free if "batch" in _name_of(port, axis)]
    return next(iter(named), 0 if 0 in free else None)


def paired(inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> dict[ir.Value, ir.Value]:
    """States that are no KV caches, with their outputs: by name, and then in order if all shapes agree."""
    by_key = {(key_of(y.name), y.dtype): y for y in outputs}
    pairs = {x: by_key[key] for x in inputs if (key := (key_of(x.name), x.dtype)) in by_key}
    inputs, outputs = [x for x in inputs if x not in pairs], [y for y in outputs if y not in pairs.values()]
    if len(inputs) == len(outputs) and all(map(_may_follow, inputs, outputs)):
        pairs |= zip(inputs, outputs, strict=True)
    return pairs


def _may_follow(x: ir.Value, y: ir.Value) -> bool:
    before, after = sizes_of(x), sizes_of(y)
    if x.type != y.type or before is None or after is None or len(before) != len(after):
        return False
    return all(m == n for m, n in zip(before, after, strict=True) if isinstance(m, int))
