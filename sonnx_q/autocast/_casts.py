"""Carry out the plans of a model's nodes: give each reader its tensor in the type that it needs."""

from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from sonnx_q.autocast._plan import Plan, retype
from sonnx_q.autocast._types import (
    FLOAT,
    InitializerConsumerTracker,
    InputIndexTracker,
    Narrower,
    is_float32,
    short_name,
)
from sonnx_q.errors import InputError
from sonnx_q.graph.edit import Names, discard, graphs_of, set_constant, values_of
from sonnx_q.graph.nodes import nodes_of

Needs = dict[tuple[ir.Node, int], ir.DataType]


class Caster:
    """A tensor gets at most one Cast, where it is defined; a constant gets a copy instead."""

    def __init__(self, low: ir.DataType, keep_io_types: bool, most_converted_bytes: int | None) -> None:
        if most_converted_bytes is not None and not most_converted_bytes >= 0:
            raise InputError(f"init_conversion_max_bytes is {most_converted_bytes}; expected 0 or more")
        self._low, self._keep_io_types, self._most_bytes = low, keep_io_types, most_converted_bytes

    def apply(self, graph: ir.Graph, plans: Mapping[ir.Node, Plan]) -> None:
        for value in [value for each in graphs_of(graph) for value in values_of(each)]:
            if not value.is_graph_input():
                discard(value)
        names, nodes, narrow = Names(graph), nodes_of(graph), Narrower(self._low)
        needs = {use: dtype for node in nodes for use, dtype in self._needs(node, plans.get(node)).items()}
        exits = self._add_exits(graph, needs)
        for value in graph.inputs:
            if is_float32(value) and not self._keep_io_types and not value.is_initializer():
                value.type = ir.TensorType(self._low)
        for node in nodes:
            if node in plans:
                retype(node, plans[node], narrow)
        _bypass_casts(nodes, (FLOAT, self._low), FLOAT)
        for value, readers in _readers(needs).items():
            if readers.low_precision_nodes and value.dtype != self._low:
                lowered = self._lowered(value, bool(readers.high_precision_nodes), names, narrow)
                _serve(readers.low_precision_nodes, lowered)
        # Widening comes last, when the readers of a Cast that has become idle have joined those of its input.
        _bypass_casts(nodes, (self._low,), self._low)
        for value, readers in _readers(needs).items():
            if readers.high_precision_nodes and value.dtype == self._low:
                _serve(readers.high_precision_nodes, _add_cast(value, value, FLOAT, names))
        for output, node in exits.items():
            _remove_exit(node, output, exits, names)
        narrow.warn()

    def _add_exits(self, main: ir.Graph, needs: Needs) -> dict[ir.Value, ir.Node]:
        exits = {}
        for graph in list(graphs_of(main)):
            for output in dict.fromkeys(graph.outputs):
                if not output.is_graph_input() and (is_float32(output) or output.dtype == self._low):
                    exits[output] = _add_exit(graph, output)
                    if is_float32(output):
                        needs[exits[output], 0] = (
                            FLOAT if self._keep_io_types or graph is not main else self._low
                        )
        return exits

    def _needs(self, node: ir.Node, plan: Plan | None) -> Needs:
        """The type in which a node needs each input that was float32. Some take whichever there is."""
        floats = {i: x for i, x in enumerate(node.inputs) if x is not None and is_float32(x)}
        if not floats or (not node.domain and node.op_type in ("Shape", "Size")):
            return {}
        if _is_cast(node):
            if node.outputs[0].dtype == self._low:
                return {(node, 0): self._low}
            source = floats[0].producer()
            is_exact = floats[0].is_initializer() or (source and source.op_type in ("Cast", "Constant"))
            return {(node, 0): FLOAT} if is_exact and node.outputs[0].dtype != FLOAT else {}
        return {(node, i): self._low if plan and i in plan.inputs else FLOAT for i in floats}

    def _lowered(self, value: ir.Value, is_shared: bool, names: Names, narrow: Narrower) -> ir.Value:
        """A float32 value in the low type. It is itself changed, unless it is needed in float32 too."""
        low, source = self._low, value.producer()
        if source is not None and _is_cast(source) and source.inputs[0] is not None:
            if is_shared:
                return _add_cast(value, source.inputs[0], low, names)
            source.attributes.add(ir.AttrInt64("to", int(low)))
            value.type = ir.TensorType(low)
            return value
        tensor = ir.convenience.get_const_tensor(value)
        if (
            tensor is None
            or (self._most_bytes is not None and tensor.nbytes > self._most_bytes)
            or (value.is_graph_input() and (is_shared or self._keep_io_types))  # a caller may override it
        ):
            return _add_cast(value, value, low, names)
        converted = narrow(tensor, value.name)
        if not is_shared:
            set_constant(value, converted)
            return value
        copy = ir.val(
            names.value(f"{value.name}_{short_name(low)}"), low, tensor.shape.numpy(), const_value=converted
        )
        assert isinstance(value.graph, ir.Graph)
        value.graph.register_initializer(copy)
        return copy


def _is_cast(node: ir.Node) -> bool:
    return not node.domain and node.op_type == "Cast"


def _readers(needs: Needs) -> dict[ir.Value, InitializerConsumerTracker]:
    readers: dict[ir.Value, InitializerConsumerTracker] = defaultdict(InitializerConsumerTracker)
    for (node, position), dtype in needs.items():
        if (value := node.inputs[position]) is not None:
            tracker = readers[value]
            group = tracker.high_precision_nodes if dtype == FLOAT else tracker.low_precision_nodes
            group.append(InputIndexTracker(node, position))
    return readers


def _serve(readers: list[InputIndexTracker], value: ir.Value) -> None:
    for reader in readers:
        assert isinstance(reader.node, ir.Node)
        reader.node.replace_input_with(reader.node_index, value)


def _bypass_casts(nodes: list[ir.Node], sources: tuple[ir.DataType, ...], target: ir.DataType) -> None:
    for node in filter(_is_cast, nodes):
        if (x := node.inputs[0]) is not None and x.dtype in sources and node.outputs[0].dtype == target:
            _bypass(node)


def _bypass(node: ir.Node) -> None:
    assert node.inputs[0] is not None
    assert node.graph is not None
    node.outputs[0].replace_all_uses_with(node.inputs[0], replace_graph_outputs=True)
    node.graph.remove(node, safe=True)


def _add_cast(value: ir.Value, source: ir.Value, dtype: ir.DataType, names: Names) -> ir.Value:
    """Where `value` is defined, make its twin of another type out of `source`."""
    name, graph = f"{value.name}_cast_to_{short_name(dtype)}", value.graph
    result = ir.val(names.value(name), dtype, value.shape)
    cast = ir.node("Cast", [source], {"to": int(dtype)}, outputs=[result], name=names.node(name))
    assert graph is not None
    if (producer := value.producer()) is None:
        graph.insert_before(graph[0], cast)
    else:
        graph.insert_after(producer, cast)
    return result


def _add_exit(graph: ir.Graph, output: ir.Value) -> ir.Node:
    """An Identity in front of a graph's output, so that the output is served like any other reader."""
    node = ir.node("Identity", [output], outputs=[ir.Value(name=output.name)])
    graph.append(node)
    graph.outputs[:] = [node.outputs[0] if y is output else y for y in graph.outputs]
    return node


def _remove_exit(node: ir.Node, output: ir.Value, outputs: Mapping[ir.Value, ir.Node], names: Names) -> None:
    """Whatever reaches the exit takes the output's name. The Identity stays if that name cannot be had."""
    (source,), (result,) = node.inputs, node.outputs
    assert source is not None
    if source is not output:
        output.name = names.value(f"{output.name}_pre_cast")
    is_local = source.graph is node.graph and not source.is_graph_input() and not source.is_graph_output()
    if is_local and (source is output or source not in outputs):
        source.name = result.name
        _bypass(node)
        result = source
    result.type, result.shape, result.doc_string = source.type, output.shape, output.doc_string
