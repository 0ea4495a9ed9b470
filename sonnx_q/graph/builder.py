"""What upgrades, expansions and fusions make their nodes with."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.nodes import constant_value, describe, make_attributes

Value: TypeAlias = ir.Value
Operand: TypeAlias = ir.Value | Array | np.generic | None

_serial = itertools.count()


class Builder:
    """Makes nodes in front of the one that they will replace. Each result has its type at once."""

    def __init__(self, replaced: ir.Node, normalize_node: Callable[[ir.Node], Sequence[ir.Value]]) -> None:
        assert isinstance(replaced.graph, ir.Graph)
        self.replaced, self._graph, self._normalize = replaced, replaced.graph, normalize_node
        self._made: set[ir.Value] = set()

    def __call__(self, op_type: str, *inputs: Operand, domain: str = "", **attributes: Any) -> ir.Value:
        """One node in its newest form. An array becomes a constant; None leaves an input or attribute out."""
        return self.many(1, op_type, *inputs, domain=domain, **attributes)[0]

    def many(
        self, count: int, op_type: str, *inputs: Operand, domain: str = "", **attributes: Any
    ) -> tuple[ir.Value, ...]:
        operands = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        while operands and operands[-1] is None:
            operands.pop()
        outputs = [ir.Value(name=self.name()) for _ in range(count)]
        return self.add(
            ir.Node(domain, op_type, operands, make_attributes(attributes), outputs=outputs, name=self.name())
        )

    def add(self, node: ir.Node) -> tuple[ir.Value, ...]:
        """Insert a finished node, and give the values that stand for its outputs."""
        node.meta["origin"] = describe(self.replaced)
        self._graph.insert_before(self.replaced, node)
        results = tuple(self._normalize(node))
        self._made.update(results)
        return results

    def constant(self, data: Array | np.generic | ir.TensorProtocol) -> ir.Value:
        if isinstance(data, np.ndarray | np.generic):
            value = constant_value(np.asarray(data), self.name())
        else:
            kind = ir.TensorType(data.dtype)
            value = ir.Value(
                name=self.name(), shape=ir.Shape(data.shape.numpy()), type=kind, const_value=data
            )
        self._graph.register_initializer(value)
        self._made.add(value)
        return value

    def subgraph(self, input_count: int, build: Callable[..., Sequence[ir.Value]]) -> ir.Graph:
        """A graph attribute, from `build(builder, *inputs)`. It is typed with the node that holds it."""
        inputs = [ir.Value(name=self.name()) for _ in range(input_count)]
        end = ir.Node("", self.replaced.op_type, [], num_outputs=0)
        end.meta["origin"] = describe(self.replaced)
        graph = ir.Graph(inputs, [], nodes=[end], name=self.name())
        graph.outputs.extend(build(Builder(end, lambda node: node.outputs), *inputs))
        graph.remove(end)
        return graph

    def replace_with(self, results: Sequence[ir.Value | None]) -> list[ir.Value]:
        """Put `results` in the place of the replaced node's outputs, under their names."""
        placed = []
        for old, new in zip(self.replaced.outputs, results, strict=True):
            if new is None:
                if old.uses() or old.is_graph_output():
                    raise UnsupportedError(f"output {old.index()} ({old.name!r}) is not computed")
                placed.append(old)
                continue
            own = new if new in self._made else self("Identity", new)
            self._made.discard(own)
            if old.uses() or old.is_graph_output():
                old.replace_all_uses_with(own, replace_graph_outputs=True)
            if old.name:
                own.name = old.name
            placed.append(own)
        self._graph.remove(self.replaced, safe=True)
        return placed

    def name(self) -> str:
        """A name that no other node or value has."""
        return f"{self.replaced.op_type}~{next(_serial)}"
