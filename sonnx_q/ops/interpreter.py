"""Run a normalized graph node by node. Whatever needs more than the definitions overrides a hook."""

from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.nodes import attributes_of, captured_by, constant_of, error_context, reads_of
from sonnx_q.ops.registry import Operator, find

Scope: TypeAlias = MutableMapping[ir.Value, Any]


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute as a definition receives it: a function from its inputs to a list of its outputs."""

    graph: ir.Graph
    captured: Mapping[ir.Value, Any]
    interpreter: "Interpreter"

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            raise InvalidModelError(f"the subgraph takes {len(self.graph.inputs)} inputs, not {len(inputs)}")
        scope = {**self.captured, **dict(zip(self.graph.inputs, inputs, strict=True))}
        return self.interpreter.run(self.graph, scope)


def _bound(node: ir.Node) -> tuple[Operator, dict[str, Any], dict[str, list[ir.Value]]]:
    """What a node needs at each call, worked out once: a loop body runs many times."""
    if "bound" not in node.meta:
        attributes = attributes_of(node)
        captures = {name: captured_by(a) for name, a in attributes.items() if isinstance(a, ir.Graph)}
        node.meta["bound"] = find(node.op_type, node.domain), attributes, captures
    return node.meta["bound"]


class Interpreter:
    """Computes on arrays. `constant`, `compute` and `run` are the hooks, and they hold in subgraphs too."""

    def constant(self, value: ir.Value) -> Any:
        """A value that is not in the scope."""
        if value.const_value is None:
            raise InvalidModelError(f"value {value.name!r} is not defined")
        return constant_of(value)

    def compute(
        self, node: ir.Node, op: Operator, inputs: list[Any], attributes: Mapping[str, Any]
    ) -> Sequence[Any]:
        return op.compute(inputs, attributes, len(node.outputs))

    def run(self, graph: ir.Graph, scope: Scope) -> list[Any]:
        """A graph's outputs. `scope` holds its inputs, and any constants that are overridden."""
        return self.evaluate(list(graph), scope, graph.outputs)

    def evaluate(self, nodes: Sequence[ir.Node], scope: Scope, wanted: Sequence[ir.Value]) -> list[Any]:
        for _ in self.walk(nodes, scope, wanted):
            pass
        return [self.read(value, scope) for value in wanted]

    def walk(self, nodes: Sequence[ir.Node], scope: Scope, kept: Collection[ir.Value]) -> Iterator[ir.Node]:
        """Yield each node once its outputs are in `scope`. Values not `kept` go after their last use."""
        dead_after, live = [], set(kept)
        for node in reversed(nodes):
            dead_after.append({*reads_of(node), *node.outputs} - live)
            live |= dead_after[-1]
        for node, dead in zip(nodes, reversed(dead_after), strict=True):
            self.step(node, scope)
            yield node
            for value in dead:
                scope.pop(value, None)

    def step(self, node: ir.Node, scope: Scope) -> None:
        """Apply one node to the values in `scope`, and add its outputs to them."""
        op, attributes, captures = _bound(node)
        with error_context(node):
            bodies = {
                name: Subgraph(attributes[name], self.capture(values, scope), self)
                for name, values in captures.items()
            }
            inputs = [None if x is None else self.read(x, scope) for x in node.inputs]
            scope.update(zip(node.outputs, self.compute(node, op, inputs, attributes | bodies), strict=True))

    def capture(self, values: Sequence[ir.Value], scope: Scope) -> dict[ir.Value, Any]:
        """What a subgraph reads from outside. It asks `constant` for any that is left out."""
        return {x: self.read(x, scope) for x in values}

    def read(self, value: ir.Value, scope: Scope) -> Any:
        return scope[value] if value in scope else self.constant(value)
