"""Write tape nodes down as nodes."""

import itertools
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from sonnx_q.eager.tape import Origin, Output, TapeNode
from sonnx_q.export.trace import Trace, sources_of
from sonnx_q.formats.dtypes import FLOAT32, Array, onnx_type
from sonnx_q.formats.table import Encoded
from sonnx_q.graph.builder import NodeBuilder
from sonnx_q.graph.copying import Copier
from sonnx_q.graph.edit import Namespace, graphs_of
from sonnx_q.graph.nodes import attributes_of, constant_of, make_attributes, nodes_of
from sonnx_q.graph.quantized import StoredTensor, Suffixes
from sonnx_q.graph.repair import newest_opset
from sonnx_q.graph.schemas import parameter_at, schema_of
from sonnx_q.ops.contrib.fake_quantize import encode_bias, encode_weight
from sonnx_q.ops.interpreter import Subgraph
from sonnx_q.ops.registry import Operator, find

_LARGEST_SHARED_CONSTANT = 64
_SINGA_ROLES = {"input_mean": "mean", "input_var": "var"}


class Claim(IntEnum):
    """Who keeps a name that two values ask for."""

    INTERFACE = 0
    WEIGHT = 1
    IMPORTED = 2
    MADE_UP = 3


def role_of(op: Operator, position: int) -> str:
    """What an operator calls one of its inputs."""
    schema = _newest_schema(op)
    name = parameter_at(schema.inputs, position).name if schema else f"input{position}"
    return _SINGA_ROLES.get(name, name)


def _newest_schema(op: Operator) -> onnx.defs.OpSchema | None:
    return schema_of(op.name, newest_opset(op.domain), op.domain)


def _is_needed(op: Operator, name: str, value: Any) -> bool:
    """An attribute at its default is left out, so that older opsets can hold the node."""
    schema, default = _newest_schema(op), op.form.defaults.get(name)
    if default is None or (
        schema is not None and name in schema.attributes and schema.attributes[name].required
    ):
        return True
    if isinstance(value, float) and isinstance(default, float | int):
        return bool(np.float32(value) != np.float32(default))
    return not np.array_equal(value, default)


class Writer(NodeBuilder):
    """`values` says what stands for each origin. Names are only claims until `settle_names`."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.values: dict[Origin, ir.Value] = {}
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []
        self.tape_nodes: dict[ir.Node, TapeNode] = {}
        self._claims: dict[ir.Value, tuple[Claim, str]] = {}
        self._shared: dict[Any, ir.Value] = {}
        self._numbers, self._node_names = itertools.count(), Namespace()

    def claim(self, value: ir.Value, name: str, claim: Claim) -> ir.Value:
        self._claims[value], value.name = (claim, name), name
        return value

    def settle_names(self) -> None:
        free = Namespace()
        for value, (_, wish) in sorted(self._claims.items(), key=lambda item: item[1][0]):
            value.name = name = free(wish)
            if value.const_value is not None:
                value.const_value.name = name

    def read(self, origin: Origin, otherwise_named: str) -> ir.Value:
        if origin not in self.values:
            assert not isinstance(origin, Output)
            if (
                origin.name is None
                and not origin.stores_grad
                and origin.data.size <= _LARGEST_SHARED_CONSTANT
            ):
                key = origin.data.dtype, origin.data.shape, origin.data.tobytes()
                if key not in self._shared:
                    self._shared[key] = self.leaf(origin.data, otherwise_named, Claim.MADE_UP)
                return self._shared[key]
            claim = Claim.WEIGHT if origin.name else Claim.MADE_UP
            self.values[origin] = self.leaf(origin.data, str(origin.name or otherwise_named), claim)
        return self.values[origin]

    def leaf(self, array: Array, name: str, claim: Claim = Claim.WEIGHT) -> ir.Value:
        return self.claim(self.constant(np.asarray(array, order="C"), name), name, claim)

    def add_constant(self, value: ir.Value) -> None:
        self.constants.append(self.claim(value, str(value.name), Claim.WEIGHT))

    def add(self, node: ir.Node) -> tuple[ir.Value, ...]:
        self._tidy(node)
        self.nodes.append(node)
        return tuple(node.outputs)

    def name(self, wish: str | None = None) -> str:
        return wish or "value"

    def node_name(self, op_type: str, wish: str | None = None) -> str:
        return self._node_names(f"{op_type}#{next(self._numbers)}")

    def write(self, tape_node: TapeNode, name: str | None = None) -> None:
        imported = tape_node.labels[0].node_name if 0 in tape_node.labels else None
        name = name or (self._node_names(imported) if imported else self.node_name(tape_node.op.name))
        results = (
            [self._stored(tape_node, name)]
            if self.trace.is_stored(tape_node)
            else self._applied(tape_node, name)
        )
        for position, value in enumerate(results):
            # An input may be cut out of the middle.
            self.values.setdefault(Output(tape_node, position), value)
            label = tape_node.labels.get(position)
            if label and not label.is_input and self._claims[value][0] == Claim.MADE_UP:
                self.claim(value, label.name, Claim.IMPORTED)

    def _operands(self, tape_node: TapeNode, name: str) -> list[ir.Value | None]:
        sources = enumerate(sources_of(tape_node))
        return [None if x is None else self.read(x, f"{name}:{role_of(tape_node.op, i)}") for i, x in sources]

    def _applied(self, tape_node: TapeNode, name: str) -> Sequence[ir.Value]:
        form = tape_node.inference_form
        attributes = dict(tape_node.attributes if form is None else form.attributes)
        for key, body in attributes.items():
            if isinstance(body, Subgraph):
                outer = {x: self.read(tape_node.captured[x], str(x.name)) for x in body.captured}
                attributes[key] = self._copied(body.graph, outer)
        op, outputs = tape_node.op, 1 if form else len(tape_node.types)
        inputs = self._operands(tape_node, name)
        node = ir.Node(
            op.domain, op.name, inputs, make_attributes(attributes), num_outputs=outputs, name=name
        )
        self.tape_nodes[node] = tape_node
        return self.add(node)

    def _tidy(self, node: ir.Node) -> None:
        op = find(node.op_type, node.domain)
        for key, value in attributes_of(node).items():
            if not _is_needed(op, key, value):
                del node.attributes[key]
        for i, y in enumerate(node.outputs):
            if y not in self._claims:
                self.claim(y, f"{node.name}:{i}", Claim.MADE_UP)

    def _copied(self, body: ir.Graph, outer: Mapping[ir.Value, ir.Value]) -> ir.Graph:
        """A subgraph that reads this graph's values. Its constants move out to this graph too."""
        copies: dict[ir.Value | None, ir.Value | None] = {**outer}  # type: ignore[dict-item]
        for x in (x for graph in graphs_of(body) for x in graph.initializers.values()):
            copies[x] = self.leaf(np.array(constant_of(x)), str(x.name), Claim.IMPORTED)
        given = set(copies)
        copy = Copier(self, copies, {}).graph(body)
        for old, new in copies.items():
            if old is not None and new is not None and old not in given:
                new.shape = None  # inference has its own symbols, which mean nothing to others
                if old.name:
                    self.claim(new, old.name, Claim.IMPORTED)
        for graph in graphs_of(copy):
            graph.name = graph.name or "body"
            for i, y in enumerate(graph.outputs):
                if y.producer() is None or y in graph.outputs[:i]:
                    graph.append(node := ir.Node("", "Identity", [y]))
                    graph.outputs[i], node.outputs[0].type = node.outputs[0], y.type
        for node in nodes_of(copy):
            node.name = self.node_name(node.op_type)
            self._tidy(node)
        return copy

    def _stored(self, tape_node: TapeNode, name: str) -> ir.Value:
        """A weight as its codes. One that was rounded for several products is stored once."""
        key = tape_node.op, *tape_node.sources, *sorted(tape_node.attributes.items())
        if key not in self._shared:
            operands = [self.trace.present_value(x) for x in tape_node.sources]
            weight = _name_behind(tape_node) or name
            if tape_node.op.name == "FakeQuantize":
                encoded = encode_weight(operands[0], **tape_node.attributes)
                self._shared[key] = self._dequantized(encoded, operands[0], weight)
            elif tape_node.op.name == "FakeQuantizeBias":
                encoded_bias = encode_bias(*operands, **tape_node.attributes)
                self._shared[key] = self._dequantized(encoded_bias, operands[0], weight)
            else:
                self._shared[key] = self.leaf(tape_node.op.compute(operands, tape_node.attributes)[0], weight)
        return self._shared[key]

    def _dequantized(self, encoded: Encoded | None, weight: Array, name: str) -> ir.Value:
        if encoded is None:
            return self.leaf(weight, name)
        y = StoredTensor(self, encoded, name, Suffixes(codes="")).to_graph(self)
        if encoded.codes.shape != weight.shape:
            y = self("Reshape", y, self.leaf(np.array(weight.shape, np.int64), f"{name}_shape"))
        return y if weight.dtype == FLOAT32 else self("Cast", y, to=int(onnx_type(weight.dtype)))


def _name_behind(tape_node: TapeNode) -> str | None:
    """The name of the leaf that a weight was transposed, reshaped or cast from."""
    origin = tape_node.sources[0]
    while isinstance(origin, Output):
        origin = next(iter(origin.node.sources), None)
    return None if origin is None else origin.name
