"""Write tape nodes down as nodes."""

import itertools
from collections import defaultdict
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
from sonnx_q.graph.nodes import attributes_of, constant_of, constant_value, make_attributes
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


class Writer:
    """`values` says what stands for each origin. Names are only claims until `settle_names`."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.values: dict[Origin, ir.Value] = {}
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []
        self.tape_nodes: dict[ir.Node, TapeNode] = {}
        self._claims: dict[ir.Value, tuple[Claim, str]] = {}
        self._shared: dict[Any, ir.Value] = {}
        self._numbers = itertools.count()

    def claim(self, value: ir.Value, name: str, claim: Claim) -> ir.Value:
        self._claims[value], value.name = (claim, name), name
        return value

    def settle_names(self) -> None:
        taken: set[str] = set()
        suffixes: dict[str, Any] = defaultdict(lambda: itertools.count(1))
        for value, (_, wish) in sorted(self._claims.items(), key=lambda item: item[1][0]):
            name = wish
            while name in taken:
                name = f"{wish}_{next(suffixes[wish])}"
            taken.add(name)
            value.name = name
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
                    self._shared[key] = self.constant(origin.data, otherwise_named, Claim.MADE_UP)
                return self._shared[key]
            claim = Claim.WEIGHT if origin.name else Claim.MADE_UP
            self.values[origin] = self.constant(origin.data, str(origin.name or otherwise_named), claim)
        return self.values[origin]

    def constant(self, array: Array, name: str, claim: Claim = Claim.WEIGHT) -> ir.Value:
        self.constants.append(self.claim(constant_value(np.asarray(array, order="C")), name, claim))
        return self.constants[-1]

    def node(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        self.nodes.append(self._node(find(op_type), inputs, attributes, 1))
        return self.nodes[-1].outputs[0]

    def write(self, tape_node: TapeNode, name: str | None = None) -> None:
        name = name or self._next_name(tape_node.op)
        results = (
            [self._stored(tape_node, name)]
            if self.trace.is_stored(tape_node)
            else self._applied(tape_node, name)
        )
        for position, value in enumerate(results):
            self.values.setdefault(
                Output(tape_node, position), value
            )  # an input may be cut out of the middle
            label = tape_node.labels.get(position)
            if label and not label.is_input and self._claims[value][0] == Claim.MADE_UP:
                self.claim(value, label.name, Claim.IMPORTED)

    def _next_name(self, op: Operator) -> str:
        return f"{op.name}#{next(self._numbers)}"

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
        node = self._node(
            tape_node.op,
            self._operands(tape_node, name),
            attributes,
            1 if form else len(tape_node.types),
            name,
        )
        self.nodes.append(node)
        self.tape_nodes[node] = tape_node
        return node.outputs

    def _node(
        self,
        op: Operator,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        count: int,
        name: str | None = None,
    ) -> ir.Node:
        name = name or self._next_name(op)
        outputs = [self.claim(ir.Value(), f"{name}:{i}", Claim.MADE_UP) for i in range(count)]
        if op.name == "Loop":  # ONNX Runtime insists on the shapes of the counter and the condition
            for x in attributes["body"].inputs[:2]:
                x.shape = ir.Shape([])
        needed = make_attributes({key: x for key, x in attributes.items() if _is_needed(op, key, x)})
        return ir.Node(op.domain, op.name, inputs, needed, outputs=outputs, name=name)

    def _copied(self, body: ir.Graph, outer: Mapping[ir.Value, ir.Value]) -> ir.Graph:
        """A subgraph that reads this graph's values. Its constants move out to this graph too."""
        scope, nodes = dict(outer), []
        for x in body.inputs:
            scope[x] = self.claim(ir.Value(type=x.type), str(x.name), Claim.IMPORTED)
        for x in body.initializers.values():
            scope[x] = self.constant(np.array(constant_of(x)), str(x.name), Claim.IMPORTED)
        for old in body:
            attributes = {
                key: self._copied(x, scope) if isinstance(x, ir.Graph) else x
                for key, x in attributes_of(old).items()
            }
            inputs = [None if x is None else scope[x] for x in old.inputs]
            nodes.append(self._node(find(old.op_type, old.domain), inputs, attributes, len(old.outputs)))
            for before, after in zip(old.outputs, nodes[-1].outputs, strict=True):
                scope[before], after.type = after, before.type
        results = [self._node(find("Identity"), [scope[y]], {}, 1) for y in body.outputs]
        for before, result in zip(body.outputs, results, strict=True):
            result.outputs[0].type = before.type
        inputs, outputs = [scope[x] for x in body.inputs], [result.outputs[0] for result in results]
        return ir.Graph(inputs, outputs, nodes=nodes + results, name=body.name or "body")  # type: ignore[arg-type]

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
                self._shared[key] = self.constant(
                    tape_node.op.compute(operands, tape_node.attributes)[0], weight
                )
        return self._shared[key]

    def _dequantized(self, encoded: Encoded | None, weight: Array, name: str) -> ir.Value:
        if encoded is None:
            return self.constant(weight, name)
        scale = self.constant(encoded.scale, f"{name}_scale")
        if encoded.tensor_scale is not None:
            scale = self.node(
                "DequantizeLinear", scale, self.constant(encoded.tensor_scale, f"{name}_tensor_scale")
            )
        elif encoded.scale.dtype != FLOAT32:
            scale = self.node("Cast", scale, to=int(onnx_type(FLOAT32)))
        codes = self.constant(encoded.codes, name)
        y = self.node("DequantizeLinear", codes, scale, axis=encoded.axis, block_size=encoded.block_size)
        if encoded.codes.shape != weight.shape:
            y = self.node("Reshape", y, self.constant(np.array(weight.shape, np.int64), f"{name}_shape"))
        return y if weight.dtype == FLOAT32 else self.node("Cast", y, to=int(onnx_type(weight.dtype)))


def _name_behind(tape_node: TapeNode) -> str | None:
    """The name of the leaf that a weight was transposed, reshaped or cast from."""
    origin = tape_node.sources[0]
    while isinstance(origin, Output):
        origin = next(iter(origin.node.sources), None)
    return None if origin is None else origin.name
