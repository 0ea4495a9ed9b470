"""What never changes in an imported model: its graph, made ready for the tape, and what its parts are."""

import itertools
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx
import onnx_ir as ir

from sonnx_q.export.fused import mark
from sonnx_q.finetune.batch import open_batch_axis
from sonnx_q.finetune.fewer_nodes import fuse_adapters, share_among_layers
from sonnx_q.finetune.fixed import rotary_inputs
from sonnx_q.finetune.lora import Lora, insert_adapters
from sonnx_q.finetune.packed import pack_layers
from sonnx_q.finetune.roles import ValueRoles
from sonnx_q.finetune.stored import is_narrow, stored_values, untie_statistics
from sonnx_q.graph.edit import Names, Namespace, graphs_of, values_of
from sonnx_q.graph.nodes import ancestors, describe, nodes_of, operands
from sonnx_q.graph.source import Source
from sonnx_q.graph.weights import VIEW_OF, in_memory
from sonnx_q.ops.registry import OPERATORS, weight_axes
from sonnx_q.ops.traits import WeightAxes
from sonnx_q.passes.for_the_tape import normalize_for_the_tape
from sonnx_q.runtime.feeds import Port

MADE_UP = re.compile(r"(\w+)~(\d+)")
# Not TensorRT's, which mark weights that are still to be compressed, and which no other runtime has.
_DOMAINS_HANDED_BACK = ("", "com.microsoft")


@dataclass(frozen=True, eq=False)
class Site:
    """A GEMM or convolution with a float weight, in front of which a quantizer may be put."""

    node: ir.Node
    label: str
    """Its output's name, made unique among the sites."""
    names: tuple[str | None, ...]
    """Of the node, of its weight, and of what that was transposed or reshaped from."""
    axes: WeightAxes
    has_float_bias: bool
    position: int | None
    """Among the nodes of the normalized main graph. None in a subgraph."""


class _Fused(NamedTuple):
    """A fused operator as the file has it."""

    graph: ir.Graph
    number: int
    proto: onnx.NodeProto
    origin: str
    """What the nodes of its decomposition say that they come from."""
    scopes: list[ir.Graph]
    """For each input, the graph that defines it."""


class Structure:
    """The constants of subgraphs are moved to the main graph, and each fused operator leaves a marker."""

    def __init__(self, source: Source, lora: Lora | None = None, any_batch: bool = False) -> None:
        self._source, self.lora = source, lora
        model = self.edited()
        self.opset, self.metadata = model.opset_imports.get(""), dict(model.metadata_props)
        self.ports = {str(x.name): Port(x) for x in model.graph.inputs}
        self.declared = {str(y.name): y.shape and y.shape.copy() for y in model.graph.outputs}
        self.own_names = {x.name for graph in graphs_of(model.graph) for x in values_of(graph)}
        """Those that the file gives. Any other is made up by a decomposition."""
        self.node_names = {node.outputs[0].name: node.name for node in model.graph if node.outputs}
        homes, rotary = [(x.graph, x.name) for x in stored_values(model.graph)], rotary_inputs(model.graph)
        indices = {node: i for i, node in enumerate(nodes_of(model.graph))}
        if lora is not None:
            pack_layers(model)
        if any_batch:
            open_batch_axis(model.graph)
        stored = [x for graph in graphs_of(model.graph) for x in graph.initializers.values()]
        for x in stored:
            if x.const_value is not None and is_narrow(x.const_value.dtype):
                x.const_value = in_memory(x.const_value)
        fused = list(_fused_nodes(model, indices))
        self.graph = normalize_for_the_tape(model)
        if lora is not None:
            fuse_adapters(self.graph, lora)
        _renumber(self.graph, self.own_names)
        by_name = {graph: {x.name: x for x in values_of(graph)} for graph in graphs_of(self.graph)}
        self.stored = [by_name.get(graph, {}).get(name) for graph, name in homes]  # type: ignore[arg-type]
        """What stands for each of the file's `stored_values`, unless that is in a packed layer."""
        self.packed_names = [name for (_, name), x in zip(homes, self.stored, strict=True) if x is None]
        outer = set(self.graph.initializers)
        _hoist_constants(self.graph, self.own_names)
        self.hoisted = self.graph.initializers.keys() - outer
        """What subgraphs store. The first release had none of it in its pickles and checkpoints."""
        for value in (y for node in nodes_of(self.graph) for y in node.outputs):
            value.meta.pop("entries", None)  # on the tape, a shape is read from its tensor in every run
        self.stored_names = [str(x.name) for x in stored if x.graph is self.graph]
        roles = ValueRoles(self.graph, set(self.stored_names), set(filter(None, self.stored)), rotary)
        self.constants = roles.constants
        self.quantized = roles.quantized_weights()
        self.floats = [x for x in self.graph.initializers.values() if roles.is_float_weight(x)]
        self.sites = list(_sites(self.graph, roles))
        self.parts: dict[ir.Node, list[ir.Node]] = {}
        """The decomposition behind each marker."""
        self.packed_in: dict[ir.Value, tuple[int, int]] = {}
        """For codes that a fused operator has as bytes: its position in the file's nodes, and the input's."""
        self.positions = {node: i for i, node in enumerate(self.graph.all_nodes())}
        for each in fused:
            if each.graph in by_name:
                self._mark(each, by_name, roles)
        self.fixed = roles.fixed(self.quantized)
        if lora is not None:
            share_among_layers(self.graph, self.own_names)
        self.positions = {node: i for i, node in enumerate(self.graph.all_nodes())}
        self.values = ir.convenience.create_value_mapping(self.graph, include_subgraphs=False)

    def edited(self) -> ir.Model:
        """A fresh copy of the file, with the changes that are there to stay."""
        model = self._source.model()
        self.untied = untie_statistics(model.graph)
        if self.lora is not None:
            insert_adapters(model.graph, self.lora)
        return model

    def file_name(self, name: str) -> str:
        """Of a constant, or of the bytes whose codes it is."""
        value = self.values.get(name)
        return name if value is None else str(value.meta.get(VIEW_OF, value).name)

    def _mark(
        self, fused: _Fused, by_name: Mapping[ir.Graph, dict[str | None, ir.Value]], roles: ValueRoles
    ) -> None:
        proto, named = fused.proto, by_name[fused.graph]
        inputs = [
            by_name[scope][name] if name else None
            for name, scope in zip(proto.input, fused.scopes, strict=True)
        ]
        if any(name and name not in named for name in proto.output):  # an output that is not computed
            return
        results = [named[name] for name in proto.output if name]
        parts = ancestors(results, lambda x: x in inputs)
        if all(map(roles.constants.is_constant, results)):
            return
        if any(node.meta.get("origin") != fused.origin for node in parts):  # a repair has come between
            return
        made_up = dict.fromkeys(
            x for node in parts for x in node.inputs if x and x not in inputs and not x.producer()
        )
        unpacked = {}
        for x in made_up:
            if x.meta.get(VIEW_OF) is not None and x.meta[VIEW_OF] in inputs:
                unpacked[inputs.index(x.meta[VIEW_OF])] = x
            elif VIEW_OF in x.meta:  # another node's bytes, as a tied table is: they train there alone
                self.quantized.pop(x, None)
            elif x in self.quantized or x in self.floats:  # no input could hold it once it is trained
                return
        parts.sort(key=self.positions.__getitem__)
        marker = mark(proto, inputs, results, parts, unpacked)
        self.parts[marker] = parts
        self.packed_in |= {codes: (fused.number, position) for position, codes in unpacked.items()}
        named.update((y.name, y) for y in marker.outputs)


def _fused_nodes(model: ir.Model, indices: Mapping[ir.Node, int]) -> Iterator[_Fused]:
    for graph in graphs_of(model.graph):
        for node in graph:
            op = OPERATORS.get((node.domain, node.op_type))
            if op is None or not op.expands or node.domain not in _DOMAINS_HANDED_BACK or not node.inputs:
                continue
            if (
                op.upgrade_for(model.opset_imports[node.domain]) is None
                and node.op_identifier() not in model.functions
            ):
                scopes = [graph if x is None else x.graph for x in node.inputs]
                yield _Fused(graph, indices[node], ir.serde.serialize_node(node), describe(node), scopes)  # type: ignore[arg-type]


def _renumber(graph: ir.Graph, own_names: Container[str | None]) -> None:
    """Made-up names are counted through the whole process. Weights need the same ones in every loading."""
    values = [x for each in graphs_of(graph) for x in values_of(each) if x.name not in own_names]
    found = [(int(parts[2]), parts[1], x) for x in values if (parts := MADE_UP.fullmatch(x.name or ""))]
    numbers = itertools.count()
    for _, op_type, x in sorted(found, key=lambda entry: entry[0]):
        x.name = next(name for n in numbers if (name := f"{op_type}~0{n}") not in own_names)


def _hoist_constants(graph: ir.Graph, own_names: set[str | None]) -> None:
    """Subgraphs then read them from outside, as they may any weight. A name that is in use gets a number."""
    graphs, names = list(graphs_of(graph)), Names(graph)
    uses = Counter(x.name for each in graphs for x in values_of(each))
    for body in graphs[1:]:
        for name, x in list(body.initializers.items()):
            if x.is_graph_input():
                continue
            del body.initializers[name]
            if x.is_graph_output():
                body.append(copy := ir.Node("", "Identity", [x], name=names.node(name)))
                copy.outputs[0].name, copy.outputs[0].type = names.value(name), x.type
                body.outputs[:] = [copy.outputs[0] if y is x else y for y in body.outputs]
            if uses[name] > 1:
                uses[name] -= 1
                x.name = names.value(name)
                own_names.add(x.name)
            graph.register_initializer(x)


def _sites(graph: ir.Graph, roles: ValueRoles) -> Iterator[Site]:
    labels, positions = Namespace(), {node: i for i, node in enumerate(graph)}
    for node in filter(roles.has_float_weight, nodes_of(graph)):
        names, value = [node.name], node.inputs[1]
        while value is not None:
            names.append(value.name)
            value = operands(producer, 1)[0] if (producer := value.producer()) else None
        axes, has_bias = weight_axes(node), roles.is_float(operands(node, 3)[2])
        assert axes is not None
        yield Site(node, labels(str(node.outputs[0].name)), tuple(names), axes, has_bias, positions.get(node))
