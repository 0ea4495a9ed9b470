"""Find the inputs of a graph that are KV caches, whatever their names."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.nodes import subgraphs_of
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.kernels.machine import Engine, KvCache
from sonnx_q.ops.registry import INTERNAL, attributes

_VIEWS = {"Identity", "Slice", "Transpose", "Unsqueeze", "Expand", "Reshape", "GroupedHeads"}


class Cache(NamedTuple):
    """An input that comes out again with new tokens behind it."""

    past: ir.Value
    present: ir.Value
    new: ir.Value
    axis: int
    has_row_starts: bool
    """Each sequence of a batch is appended to at its own end, so short ones are padded on the right."""
    narrow: bool
    """It keeps float32 as float16."""

    def holding(self, engine: Engine, contents: Array) -> KvCache:
        return KvCache(engine, contents, self.axis, self.narrow)


def contents_of(state: Any) -> Array:
    return state.array() if isinstance(state, KvCache) else state


def kv_caches(graph: ir.Graph, fast: bool) -> list[Cache]:
    """Of an optimized graph. It is enough that one branch of an If appends."""
    found: dict[ir.Value, Cache] = {}
    for present in graph.outputs:
        for node in _makers(present):
            if (cache := _cache(node, present, fast)) is not None and cache.past.graph is graph:
                found.setdefault(cache.past, cache)
    return list(found.values())


def _makers(value: ir.Value | None) -> Iterator[ir.Node]:
    if value is None or (node := value.producer()) is None:
        return
    if node.op_type == "Identity":
        yield from _makers(node.inputs[0])
    elif node.op_type == "If":
        for branch in subgraphs_of(node):
            yield from _makers(branch.outputs[node.outputs.index(value)])
    else:
        yield node


def _cache(node: ir.Node, present: ir.Value, fast: bool) -> Cache | None:
    has_row_starts = (node.domain, node.op_type) == (INTERNAL, "KVAppend")
    if not has_row_starts and (node.op_type != "Concat" or len(node.inputs) != 2):
        return None
    past, new = node.inputs[:2]
    if past is None or new is None or not past.is_graph_input() or not (sizes := sizes_of(past)):
        return None
    axis = 2 if has_row_starts else attributes(node)["axis"] % len(sizes)
    narrow = fast and _is_attended_to(node.outputs[0])
    return None if isinstance(sizes[axis], int) else Cache(past, present, new, axis, has_row_starts, narrow)


def _is_attended_to(value: ir.Value) -> bool:
    """Only attention reads a narrow cache as it is. Any other reader gets a wide copy in each run."""
    return any(
        position in (1, 2)
        if node.op_type == "SDPA"
        else node.op_type in _VIEWS and _is_attended_to(node.outputs[0])
        for node, position in value.uses()
    )
