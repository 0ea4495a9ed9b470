"""Copy nodes from a function or another graph."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence

import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.builder import Builder, NodeBuilder

CALLS = "function"
"""The key in `node.meta` under which a call of a model's own function keeps it."""


def inline(g: Builder, function: ir.Function) -> Sequence[ir.Value | None]:
    """Add a copy of the function's body for the call that `g` replaces, and give the call's results."""
    call = g.replaced
    if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
        raise InvalidModelError(
            f"the function has {len(function.inputs)} inputs and {len(function.outputs)} outputs, "
            f"not {len(call.inputs)} and {len(call.outputs)}"
        )
    values: dict[ir.Value | None, ir.Value | None] = dict.fromkeys(function.inputs)
    values.update(zip(function.inputs, call.inputs, strict=False))
    Copier(g, values, {**function.attributes, **call.attributes}).add(function)
    return [
        values.get(y) if asked.name else None
        for y, asked in zip(function.outputs, call.outputs, strict=False)
    ]


def inline_graph(g: Builder, graph: ir.Graph, *inputs: ir.Value) -> list[ir.Value]:
    """Add a copy of a subgraph's nodes, applied to `inputs`, and give its results."""
    values: dict[ir.Value | None, ir.Value | None] = dict(zip(graph.inputs, inputs, strict=True))
    values.update(
        {x: g.constant(x.const_value) for x in graph.initializers.values() if x.const_value is not None}
    )
    Copier(g, values, {}).add(graph)
    return [values.get(y) or y for y in graph.outputs]


class Copier:
    """Copies nodes under new names. A value that is not in `values` is read from where it is."""

    def __init__(
        self,
        g: NodeBuilder,
        values: MutableMapping[ir.Value | None, ir.Value | None],
        arguments: Mapping[str, ir.Attr],
    ) -> None:
        self._g, self._values, self._arguments = g, values, arguments
        self._replaced = set(values)

    def add(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            self._values.update(zip(node.outputs, self._g.add(self.node(node)), strict=True))

    def value(self, old: ir.Value) -> ir.Value:
        new = ir.Value(name=self._g.name() if old.name else "", type=old.type, shape=old.shape)
        new.const_value = old.const_value
        self._values[old] = new
        return new

    def node(self, old: ir.Node) -> ir.Node:
        new = ir.Node(
            old.domain,
            old.op_type,
            [self._values.get(x, x) for x in old.inputs],
            list(self._attributes(old)),
            overload=old.overload,
            outputs=[self.value(y) for y in old.outputs],
            version=old.version,
            name=self._g.name(),
        )
        new.meta.update({key: old.meta[key] for key in (CALLS, "origin") if key in old.meta})
        return new

    def _attributes(self, node: ir.Node) -> Iterator[ir.Attr]:
        for name, attribute in node.attributes.items():
            given = self._arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            if given is None or given.value is None:
                continue
            is_graph = given.type == ir.AttributeType.GRAPH
            yield ir.Attr(name, given.type, self.graph(given.value) if is_graph else given.value)

    def graph(self, old: ir.Graph) -> ir.Graph:
        inputs = [self.value(x) for x in old.inputs]
        initializers = [
            self.value(x)
            for x in old.initializers.values()
            if not x.is_graph_input() and x not in self._replaced
        ]
        nodes = [self.node(node) for node in old]
        outputs = [self._values.get(y) or y for y in old.outputs]
        for i, (y, result) in enumerate(zip(old.outputs, outputs, strict=True)):
            if result not in inputs + initializers and result.producer() not in nodes:  # an outer graph's
                nodes.append(
                    ir.Node("", "Identity", [result], outputs=[ir.Value(name=self._g.name(), type=y.type)])
                )
                outputs[i] = nodes[-1].outputs[0]
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name=old.name)
