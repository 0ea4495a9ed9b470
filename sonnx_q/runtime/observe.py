"""Watch a model's inner values go by, without holding them all."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from sonnx_q.graph.nodes import ancestors, reads_of, subgraphs_of
from sonnx_q.graph.shapes import fixed_shape, known_entries
from sonnx_q.ops.interpreter import Interpreter, Scope
from sonnx_q.passes.constants import Constants
from sonnx_q.passes.normalize import normalize
from sonnx_q.runtime.feeds import Port, by_name

Swap = Callable[[str, Any], Any]
"""From a value's name and data, what later nodes are to read in its place."""
_MOST_KEPT = 1 << 14  # elements of a constant that is no weight


class _Watching(Interpreter):
    """Keeps in `fixed` what constant nodes give, and in `visits` the scopes that subgraphs start with."""

    def __init__(self, constants: Constants, fixed: Scope, swap: Swap | None = None) -> None:
        self._constants, self._fixed, self._swap = constants, fixed, swap
        self.visits: dict[ir.Graph, list[Scope]] = {}

    def is_put_off(self, value: ir.Value) -> bool:
        return False

    def step(self, node: ir.Node, scope: Scope) -> None:
        if not all(map(self._constants.is_constant, [*reads_of(node), *node.outputs])):
            return super().step(node, scope)
        if node.outputs[0] not in self._fixed:
            self._fixed.update({x: scope[x] for x in reads_of(node) if x in scope and x not in self._fixed})
            super().step(node, self._fixed)
        return scope.update({y: self._fixed[y] for y in node.outputs})

    def run(self, graph: ir.Graph, scope: Scope) -> list[Any]:
        if graph in self.visits:
            self.visits[graph].append(dict(scope))
        self._show(graph.inputs, scope)
        for node in self.walk(list(graph), scope, graph.outputs):
            self._show(node.outputs, scope)
        return [self.read(y, scope) for y in graph.outputs]

    def _show(self, values: Sequence[ir.Value], scope: Scope) -> None:
        for value in values:
            if value.name and self._swap and value in scope:
                scope[value] = self._swap(value.name, scope[value])


class _Frugal(_Watching):
    """Computes a large constant for each node that reads it, and keeps none."""

    def is_put_off(self, value: ir.Value) -> bool:
        return math.prod(fixed_shape(value) or ()) > _MOST_KEPT and self._constants.is_constant(value)

    def step(self, node: ir.Node, scope: Scope) -> None:
        if not any(map(self.is_put_off, node.outputs)):
            Interpreter.step(self, node, scope)

    def constant(self, value: ir.Value) -> Any:
        if value.producer() is None:
            return super().constant(value)
        nodes = ancestors([value], lambda x: known_entries(x) is not None)
        sizes = {
            x: entries for node in nodes for x in reads_of(node) if (entries := known_entries(x)) is not None
        }
        return Interpreter().evaluate(nodes, sizes, [value])[0]

    def capture(self, values: Sequence[ir.Value], scope: Scope) -> dict[ir.Value, Any]:
        return super().capture([x for x in values if not self.is_put_off(x)], scope)


class Observer:
    """Takes over a model, such as `Source(path).model()`, and runs it node by node. Values are read-only.

    `graph` is the normalized graph. Values keep their names in it; expansions add some of their own.
    A `frugal` one holds one layer's weights at a time, and does not show large constants.
    """

    def __init__(self, model: ir.Model, frugal: bool = False) -> None:
        self._interpreter = _Frugal if frugal else _Watching
        self._ports = {str(x.name): Port(x) for x in model.graph.inputs if x.const_value is None}
        self.graph = normalize(model)
        self.constants = Constants()
        self._fixed: Scope = {}  # what constant nodes gave: a weight is dequantized only once

    def scope(self, feed: Any) -> Scope:
        """A list, dict or single array, checked, as the scope that the main graph starts with."""
        given = by_name(feed, self._ports, list(self._ports))
        return {x: self._ports[str(x.name)].accept(given[str(x.name)]) for x in self.graph.inputs}

    def watch(self, feed: Any, swap: Swap) -> list[Any]:
        """The outputs. `swap` sees all inputs and node outputs: those of subgraphs in every iteration."""
        return self._interpreter(self.constants, self._fixed, swap).run(self.graph, self.scope(feed))

    def values(self, feed: Any, swap: Swap | None = None) -> Iterator[tuple[str, Any]]:
        """`walk` of the main graph, by name."""
        return ((str(x.name), data) for x, data in self.walk(self.graph, self.scope(feed), swap))

    def walk(
        self, graph: ir.Graph, start: Scope, swap: Swap | None = None, bodies: Collection[ir.Graph] = ()
    ) -> Iterator[tuple[ir.Value | ir.Graph, Any]]:
        """Yield a graph's inputs, each node's outputs, and outputs that are initializers, with their data.

        Nothing is computed ahead, so stopping early saves the rest of the work. Ahead of a node's outputs
        comes each of its subgraphs that is among `bodies`, with the scope that each of its runs started with.
        """
        scope, interpreter = dict(start), self._interpreter(self.constants, self._fixed)
        interpreter.visits = {body: [] for body in bodies}

        def show(value: ir.Value) -> Iterator[tuple[ir.Value, Any]]:
            if value.name and (value.is_graph_output() or not interpreter.is_put_off(value)):
                data = interpreter.read(value, scope)
                yield value, data
                if swap is not None:
                    scope[value] = swap(value.name, data)

        for value in graph.inputs:
            yield from show(value)
        for node in interpreter.walk(list(graph), scope, ()):
            yield from ((x, interpreter.visits.pop(x)) for x in subgraphs_of(node) if x in interpreter.visits)
            for value in node.outputs:
                yield from show(value)
        for value in graph.outputs:
            if value.producer() is None and value.const_value is not None:
                yield from show(value)
