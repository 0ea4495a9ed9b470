"""What every part of the package makes its nodes with."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.edit import Names
from sonnx_q.graph.nodes import constant_value, describe, make_attributes

Value: TypeAlias = ir.Value
Operand: TypeAlias = ir.Value | Array | np.generic | None

_serial = itertools.count()


class NodeBuilder(ABC):
    """Makes nodes. A subclass says where they go, and names them: `name` is only a wish."""

    def __call__(
        self, op_type: str, *inputs: Operand, domain: str = "", name: str | None = None, **attributes: Any
    ) -> ir.Value:
        """One node in its newest form. An array becomes a constant; None leaves an input or attribute out."""
        return self.many(1, op_type, *inputs, domain=domain, name=name, **attributes)[0]

    def many(
        self,
        count: int,
        op_type: str,
        *inputs: Operand,
        domain: str = "",
        name: str | None = None,
        **attributes: Any,
    ) -> tuple[ir.Value, ...]:
        operands = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        while operands and operands[-1] is None:
            operands.pop()
        outputs = [ir.Value(name=self.name(name)) for _ in range(count)]
        node = ir.Node(domain, op_type, operands, make_attributes(attributes), outputs=outputs)
        node.name = self.node_name(op_type, name)
        return self.add(node)

    def constant(self, data: Array | np.generic | ir.TensorProtocol, name: str | None = None) -> ir.Value:
        if isinstance(data, np.ndarray | np.generic):
            value = constant_value(np.asarray(data), self.name(name))
        else:
            value = ir.val(self.name(name), data.dtype, data.shape.numpy(), const_value=data)
        self.add_constant(value)
        return value

    @abstractmethod
    def add(self, node: ir.Node) -> tuple[ir.Value, ...]:
        """Insert a finished node, and give the values that stand for its outputs."""

    @abstractmethod
    def add_constant(self, value: ir.Value) -> None: ...

    @abstractmethod
    def name(self, wish: str | None = None) -> str:
        """A name that no other value has."""

    def node_name(self, op_type: str, wish: str | None = None) -> str:
        return self.name()


class Inserter(NodeBuilder):
    """Makes nodes in front of `before`, with readable names, in a model that will be written out.

    What has no name of its own is called after `stem`. Constants go to `home`, or else beside the nodes.
    """

    def __init__(self, before: ir.Node, names: Names, stem: str, home: ir.Graph | None = None) -> None:
        assert isinstance(before.graph, ir.Graph)
        self._before, self._graph, self._names, self._stem = before, before.graph, names, stem
        self._home = self._graph if home is None else home

    def add(self, node: ir.Node) -> tuple[ir.Value, ...]:
        self._graph.insert_before(self._before, node)
        return tuple(node.outputs)

    def add_constant(self, value: ir.Value) -> None:
        self._home.register_initializer(value)

    def name(self, wish: str | None = None) -> str:
        return self._names.value(wish or self._stem)

    def node_name(self, op_type: str, wish: str | None = None) -> str:
        return self._names.node(f"{wish or self._stem}_{op_type}")


class Builder(NodeBuilder):
    """Makes nodes in front of the one that they will replace. Each result has its type at once."""

    def __init__(self, replaced: ir.Node, normalize_node: Callable[[ir.Node], Sequence[ir.Value]]) -> None:
        assert isinstance(replaced.graph, ir.Graph)
        self.replaced, self._graph, self._normalize = replaced, replaced.graph, normalize_node
        self._made: set[ir.Value] = set()

    def add(self, node: ir.Node) -> tuple[ir.Value, ...]:
        node.meta["origin"] = describe(self.replaced)
        self._graph.insert_before(self.replaced, node)
        results = tuple(self._normalize(node))
        self._made.update(results)
        return results

    def add_constant(self, value: ir.Value) -> None:
        self._graph.register_initializer(value)
        self._made.add(value)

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

    def name(self, wish: str | None = None) -> str:
        """Unique in the process, so that no graph has to be searched."""
        return f"{self.replaced.op_type}~{next(_serial)}"
