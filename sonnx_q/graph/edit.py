"""Edits that the tools which turn one model into another have in common."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import onnx_ir as ir

from sonnx_q.graph.nodes import nodes_of, reads_of, subgraphs_of

Slot: TypeAlias = tuple[ir.Node, int]
"""A node, and the position of one of its inputs."""
DERIVED_FROM = "derived_from"
"""The key in `node.meta` for the name and type of each node that it stands in for, outermost first."""


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """The values that a graph defines, without those of its subgraphs."""
    outputs = (y for node in graph for y in node.outputs)
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs]))


def graphs_of(graph: ir.Graph) -> Iterator[ir.Graph]:
    """A graph and all of its subgraphs, each after the one that holds it."""
    yield graph
    for node in graph:
        for subgraph in subgraphs_of(node):
            yield from graphs_of(subgraph)


class Namespace:
    """Hands out each name once: as it is wanted, or with a number behind it."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._numbers: Counter[str] = Counter()

    def __call__(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._numbers[wanted] += 1
            name = f"{wanted}_{self._numbers[wanted]}"
        self._taken.add(name)
        return name


class Names:
    """Names that are free in a graph and in all of its subgraphs."""

    def __init__(self, graph: ir.Graph) -> None:
        self.value = Namespace(str(value.name) for each in graphs_of(graph) for value in values_of(each))
        self.node = Namespace(str(node.name) for node in nodes_of(graph))


def set_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Give an initializer, or the output of a Constant node, other contents."""
    if (node := value.producer()) is None:
        value.const_value = tensor
    else:
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", tensor))
    value.type = ir.TensorType(tensor.dtype)


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def discard(value: ir.Value | None) -> None:
    """Remove a value that nothing reads any more, and whatever served only to make it."""
    pending = [value]
    while pending:
        if (value := pending.pop()) is None or is_read(value) or (graph := value.graph) is None:
            continue
        if (node := value.producer()) is not None:
            if not any(map(is_read, node.outputs)):
                pending += reads_of(node)
                for inner in (each for body in subgraphs_of(node) for each in nodes_of(body)):
                    inner.resize_inputs(0)  # or what it captured would still count as read
                graph.remove(node, safe=True)
        elif value.is_initializer():
            if value.is_graph_input():
                graph.inputs.remove(value)
            del graph.initializers[str(value.name)]


def owners_of(graph: ir.Graph) -> dict[ir.Graph, ir.Node]:
    """The node that holds each subgraph, at any depth."""
    return {body: node for node in nodes_of(graph) for body in subgraphs_of(node)}


def only_use(value: ir.Value) -> Slot | None:
    uses = list(value.uses())
    return uses[0] if len(uses) == 1 and not value.is_graph_output() else None


def stored_behind(value: ir.Value | None, through: Callable[[ir.Node], bool]) -> ir.Value | None:
    """The initializer or Constant output that a value comes from, by nodes that `through` accepts."""
    while value is not None and (node := value.producer()) is not None and through(node):
        value = node.inputs[0]
    return None if value is None or ir.convenience.get_const_tensor(value) is None else value
