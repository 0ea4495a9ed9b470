"""What passes and lowering rules ask of a graph that has no dead node."""

import copy
from collections.abc import Container, Iterable
from typing import Self

import onnx_ir as ir

from sonnx_q.graph.nodes import ancestors
from sonnx_q.passes.constants import Constants


class Analysis(Constants):
    """Of an outer graph it sees the constants. Other values from there are inputs to it."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__()
        self.graph = graph

    def inside(self, body: ir.Graph) -> Self:
        inner = copy.copy(self)
        inner.graph = body
        return inner

    def node_of(self, value: ir.Value | None) -> ir.Node | None:
        """The standard node that makes `value`, if a pattern may include it."""
        node = None if value is None else value.producer()
        if node is None or node.domain:
            return None
        return node if node.graph is self.graph or self.is_constant(value) else None

    def reader_count(self, value: ir.Value) -> int:
        return len(value.consumers()) + value.is_graph_output()

    def producer(self, value: ir.Value | None, *op_types: str, readers: int | None = None) -> ir.Node | None:
        """The standard node of one of these types that makes `value`, if at most `readers` nodes read it."""
        node = None if value is None else value.producer()
        if value is None or node is None or node.op_type not in op_types or self.node_of(value) is None:
            return None
        fits = value is node.outputs[0] and (readers is None or self.reader_count(value) <= readers)
        return node if fits else None

    def between(self, given: Container[ir.Value], wanted: Iterable[ir.Value]) -> list[ir.Node]:
        """The nodes of this graph that lead from `given` and from constants to `wanted`."""
        return ancestors(wanted, lambda x: x in given or x.graph is not self.graph or self.is_constant(x))
