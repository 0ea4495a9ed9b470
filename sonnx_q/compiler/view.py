"""What rules ask of a graph: which values are constant, and what produces the others."""

from collections import defaultdict
from collections.abc import Container, Iterable

import onnx_ir as ir

from sonnx_q.graph.nodes import ancestors, reads_of
from sonnx_q.passes.constants import Constants


class View(Constants):
    """Values from an outer graph that are not constant are inputs to a subgraph."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__()
        self.nodes = list(graph)
        self._position = {node: i for i, node in enumerate(self.nodes)}
        self._readers: dict[ir.Value, set[ir.Node | None]] = defaultdict(set)
        for value in graph.outputs:
            self._readers[value].add(None)
        for node in reversed(self.nodes):
            if any(
                y in self._readers and not (self.is_constant(y) and y in self._cache) for y in node.outputs
            ):
                for value in reads_of(node):
                    self._readers[value].add(node)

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

    def between(self, given: Container[ir.Value], wanted: Iterable[ir.Value]) -> list[ir.Node]:
        """The nodes that lead from `given` and from constants to `wanted`."""
        return ancestors(wanted, lambda x: x in given or self.is_constant(x))
