"""What rules ask of a graph: which values are constant, and what produces the others."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.core.borrowing import borrowing_from
from sonnx_q.core.infer import entries_of, sizes_of
from sonnx_q.core.registry import find
from sonnx_q.core.replay import can_fold, replay_node
from sonnx_q.core.tape import no_record
from sonnx_q.core.tensor import constant
from sonnx_q.formats.dtypes import Array, is_float, is_integer
from sonnx_q.graph.nodes import attributes_of, constant_of, reads_of

NOT_FOLDED = "not_folded"
"""In a node's `meta`: run it each time, because its result is much larger than what it reads."""
_MOST_BYTES_CACHED = 1 << 14


def attributes(node: ir.Node) -> dict[str, Any]:
    """All of a node's attributes, with the defaults."""
    if "attributes" not in node.meta:
        node.meta["attributes"] = find(node.op_type, node.domain).form.defaults | attributes_of(node)
    return node.meta["attributes"]


def operands(node: ir.Node, count: int) -> list[Any]:
    """The first `count` inputs, with None for those left out."""
    return [*node.inputs, *[None] * count][:count]


def both_ways(node: ir.Node | None) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The operands of a commutative node, in each order."""
    if node is not None:
        a, b = operands(node, 2)
        yield from ((a, b), (b, a))


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def is_last_axis(axis: int, value: ir.Value | None) -> bool:
    return axis == -1 or axis + 1 == rank_of(value)


def may_broadcast(value: ir.Value, against: ir.Value) -> bool:
    """Whether the graph shows that `value` can have fewer elements than `against`, or shows nothing."""
    own, other = sizes_of(value), sizes_of(against)
    if own is None or other is None:
        return True
    return len(own) < len(other) or any(a == 1 != b for a, b in zip(own[::-1], other[::-1], strict=False))


def surely_covers(x: ir.Value, operand: ir.Value) -> bool:
    """Whether the graph shows that broadcasting with `operand` leaves the shape of `x` as it is."""
    own, other = sizes_of(x), sizes_of(operand)
    if own is None or other is None or len(other) > len(own):
        return False
    return all(b in (1, a) for a, b in zip(own[::-1], other[::-1], strict=False))


class View:
    """Of an `outer` graph, a subgraph's view sees the constants; other values from there are inputs to it."""

    def __init__(self, graph: ir.Graph, outer: "View | None" = None) -> None:
        self.nodes, self._outer = list(graph), outer
        self._position = {node: i for i, node in enumerate(self.nodes)}
        self._readers: dict[ir.Value, set[ir.Node | None]] = defaultdict(set)
        self._folded: set[ir.Value] = set()
        self._cache: dict[ir.Value, Any] = {}
        for value in graph.outputs:
            self._readers[value].add(None)
        for node in self.nodes:
            self._fold(node)
        for node in reversed(self.nodes):
            if any(y in self._readers and y not in self._cache for y in node.outputs):
                for value in reads_of(node):
                    self._readers[value].add(node)

    def _fold(self, node: ir.Node) -> None:
        if all(x is None or self.is_constant(x) for x in node.inputs):
            if can_fold(node) and NOT_FOLDED not in node.meta:
                self._folded.update(node.outputs)
        elif node.outputs and "entries" in (value := node.outputs[0]).meta:
            entries = entries_of(value)
            if entries is not None and all(isinstance(entry, int) for entry in entries.flat):
                self._folded.add(value)
                self._cache[value] = entries.astype(np.int64)

    def is_constant(self, value: ir.Value | None) -> bool:
        if value is None:
            return False
        return value.const_value is not None or value in self._folded or self._is_outer_constant(value)

    def _is_outer_constant(self, value: ir.Value) -> bool:
        return self._outer is not None and self._outer.is_constant(value)

    def node_of(self, value: ir.Value | None) -> ir.Node | None:
        """The standard node that makes `value`, if the plan can do without it."""
        node = None if value is None else value.producer()
        return (
            node if node and not node.domain and (node in self._position or self.is_constant(value)) else None
        )

    def is_read(self, value: ir.Value) -> bool:
        return bool(self._readers.get(value))

    def reader_count(self, value: ir.Value) -> int:
        return len(self._readers.get(value, ()))

    def producer(self, value: ir.Value | None, *op_types: str, readers: int | None = None) -> ir.Node | None:
        """The standard node of one of these types that makes `value`, if at most `readers` nodes read it."""
        node = self.node_of(value)
        if value is None or node is None or node.op_type not in op_types:
            return None
        fits = value is node.outputs[0] and (readers is None or self.reader_count(value) <= readers)
        return node if fits else None

    def array(self, value: ir.Value) -> Array:
        """A constant's value. It may be a view of a file."""
        if value in self._cache:
            return self._cache[value]
        if self._outer is not None and self._outer.is_constant(value):
            return self._outer.array(value)
        array = constant_of(value) if value.const_value is not None else self.evaluate({}, [value])[0]
        if isinstance(array, np.ndarray) and array.nbytes <= _MOST_BYTES_CACHED:
            array = self._cache[value] = array.copy()
        return array  # type: ignore[return-value]

    def scalar(self, value: ir.Value | None, beside: ir.Value | None = None) -> float | None:
        """A constant of one element, unless broadcasting it would raise the rank of `beside`."""
        sizes = sizes_of(value)
        if value is None or not self.is_constant(value) or sizes is None or any(n != 1 for n in sizes):
            return None
        if beside is not None and len(sizes) > (rank_of(beside) or 0):
            return None
        array = self.array(value)
        return float(array.reshape(())) if is_float(array.dtype) or is_integer(array.dtype) else None

    def integers(self, value: ir.Value | None) -> list[int] | None:
        if value is None or not self.is_constant(value) or (array := self.array(value)).ndim > 1:
            return None
        return array.reshape(-1).tolist()

    def between(self, given: Container[ir.Value], wanted: Iterable[ir.Value], folded: bool) -> list[ir.Node]:
        """In order, the nodes that lead from `given` to `wanted`, with or without those that were folded."""
        found: set[ir.Node] = set()
        pending = list(wanted)
        while pending:
            value = pending.pop()
            node = value.producer()
            if (
                node is None
                or node not in self._position
                or node in found
                or value in given
                or value in self._cache
            ):
                continue
            if folded or value not in self._folded:
                found.add(node)
                pending += reads_of(node)
        return sorted(found, key=self._position.__getitem__)

    def evaluate(self, given: dict[ir.Value, Any], wanted: Sequence[ir.Value]) -> list[Any]:
        return self.replay(self.between(given, wanted, folded=True), given, wanted)

    def replay(
        self, nodes: Collection[ir.Node], given: dict[ir.Value, Any], wanted: Sequence[ir.Value]
    ) -> list[Any]:
        scope = {value: constant(data) for value, data in given.items()}
        with no_record(), borrowing_from(math.inf):
            for node in nodes:
                known = [x for x in reads_of(node) if x in self._cache or self._is_outer_constant(x)]
                scope.update({x: constant(self.array(x)) for x in known if x not in scope})
                replay_node(node, scope)
        return [scope[value].data for value in wanted]
