"""Function bodies: those of a model's own functions, and those that ONNX gives with its schemas."""

from functools import lru_cache

import onnx
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.repair import newest_opset
from sonnx_q.graph.schemas import schema_of
from sonnx_q.ops.registry import check_attributes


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
