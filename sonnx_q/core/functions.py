"""Function bodies: those of a model's own functions, and those that ONNX gives with its schemas."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import lru_cache

import onnx
import onnx_ir as ir

from sonnx_q.core.builder import Builder
from sonnx_q.core.registry import check_attributes
from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.repair import newest_opset
from sonnx_q.graph.schemas import schema_of

CALLS = "function"
"""The key in `node.meta` under which a call of a model's own function keeps it."""


def schema_with_body(op_type: str, domain: str, opset: int | None = None) -> onnx.defs.OpSchema | None:
    newest = newest_opset(domain)
    schema = schema_of(op_type, min(max(opset or newest, 1), newest), domain) or schema_of(
        op_type, newest, domain
    )
    return schema if schema and (schema.has_function or schema.has_context_dependent_function) else None  # type: ignore[attr-defined]


def schema_body(node: ir.Node, schema: onnx.defs.OpSchema) -> ir.Function:
    """The body for this node: ONNX builds some from the attributes and the input types."""
    check_attributes(node.attributes, schema.attributes.keys())
    call = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    call.input.extend("" if x is None else f"x{i}" for i, x in enumerate(node.inputs))
    call.output.extend(f"y{i}" if y.name else "" for i, y in enumerate(node.outputs))
    call.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    types = tuple(_serialized_type(x) for x in node.inputs)
    return _build_body(call.SerializeToString(), types, schema.since_version)


def _serialized_type(value: ir.Value | None) -> bytes:
    if value is None or value.type is None:
        return b""
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        return ir.serde.serialize_type(value.type).SerializeToString()
    sizes = [n if isinstance(n, int) else None for n in value.shape]
    return onnx.helper.make_tensor_type_proto(value.type.dtype, sizes).SerializeToString()


@lru_cache(maxsize=256)
def _build_body(call: bytes, types: tuple[bytes, ...], since: int) -> ir.Function:
    node = onnx.NodeProto.FromString(call)
    schema = onnx.defs.get_schema(node.op_type, since, node.domain)
    try:
        if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
            body = schema.get_context_dependent_function_with_opset_version(max(versions), call, types)  # type: ignore[attr-defined]
        else:
            body = schema.get_function_with_opset_version(max(schema.function_opset_versions))  # type: ignore[attr-defined]
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InvalidModelError(str(error)) from error
    if not body:
        raise InvalidModelError("its attributes do not suit its inputs, or the inputs' types are not known")
    proto = onnx.FunctionProto.FromString(body)
    # A body names every optional output, but computes only those that the call asks for.
    proto.output[:] = [
        name if wanted else proto.input[0] for name, wanted in zip(proto.output, node.output, strict=False)
    ]
    if missing := set(proto.output) - {*proto.input, *(y for inner in proto.node for y in inner.output)}:
        raise InvalidModelError(f"with these inputs and attributes there is no output {min(missing)}")
    del proto.attribute[:]
    proto.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    proto.attribute.extend(name for name, a in schema.attributes.items() if not a.default_value.name)
    function = ir.serde.deserialize_function(proto)
    for inner in function.all_nodes():
        inner.version = function.opset_imports.get(inner.domain, since)
    return function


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
        g: Builder,
        values: MutableMapping[ir.Value | None, ir.Value | None],
        arguments: Mapping[str, ir.Attr],
    ) -> None:
        self._g, self._values, self._arguments = g, values, arguments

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
            yield ir.Attr(name, given.type, self._graph(given.value) if is_graph else given.value)

    def _graph(self, old: ir.Graph) -> ir.Graph:
        inputs = [self.value(x) for x in old.inputs]
        initializers = [self.value(x) for x in old.initializers.values() if not x.is_graph_input()]
        nodes = [self.node(node) for node in old]
        outputs = [self._values.get(y) or y for y in old.outputs]
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name=old.name)
