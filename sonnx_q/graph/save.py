"""Turn a graph into a ModelProto that passes the checker."""

import math

import onnx
import onnx_ir as ir
from onnx import helper

from sonnx_q.errors import InvalidModelError, SonnxError
from sonnx_q.graph.nodes import nodes_of, type_initializers
from sonnx_q.graph.protos import DENOTATIONS, restore_map_types
from sonnx_q.graph.repair import repair, sort

_LARGEST_SHAPE_OPERAND = 4096
_OLDEST_IR_VERSION = 4  # before it, every initializer had to be an input
_IR_VERSION_OF_FUNCTIONS = 8
# The last element type code that each IR version knows.
_LAST_TYPE = {8: 16, 9: 20, 10: 22, 11: 23, 12: 24, 13: 26, 14: 28}


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model, sorted and named in place, with its weights inside the proto even above 2 GB.

    The IR version is the lowest that holds it, or the model's own if that is higher. Declared types and
    shapes that inference contradicts are replaced, and outputs without any get them. A graph that is
    ill-typed at its opset raises an `InvalidModelError`.
    """
    sort(model.graph)  # a caller's edits are no flaw to be logged
    repair(model)
    type_initializers(model.graph)
    _declare_loop_counters(model.graph)
    model.graph.name = model.graph.name or "main"
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None and not isinstance(cause, SonnxError):
            cause = cause.__cause__
        raise InvalidModelError(f"the model cannot be written: {cause}") from cause
    restore_map_types(proto)
    _settle_declarations(proto)
    for port in (*proto.graph.input, *proto.graph.output):
        if denotation := model.graph.meta.get(DENOTATIONS, {}).get(port.name):
            port.type.denotation = denotation
    proto.ir_version = max(model.ir_version, _lowest_ir_version(model, proto))
    return proto


def _declare_loop_counters(graph: ir.Graph) -> None:
    """ONNX Runtime insists on the shapes of the counter and the condition."""
    for node in nodes_of(graph):
        if (node.domain, node.op_type) == ("", "Loop"):
            for x in node.attributes["body"].as_graph().inputs[:2]:
                x.shape = ir.Shape([]) if x.shape is None and x.type is not None else x.shape


def _lowest_ir_version(model: ir.Model, proto: onnx.ModelProto) -> int:
    codes = [0]
    for graph in model.graphs():
        values = [*graph.inputs, *(y for node in graph for y in node.outputs)]
        codes += [value.dtype for value in values if isinstance(value.type, ir.TensorType) and value.dtype]
        codes += [x.const_value.dtype for x in graph.initializers.values() if x.const_value is not None]
    last = max(codes)
    return max(
        _OLDEST_IR_VERSION,
        _IR_VERSION_OF_FUNCTIONS if proto.functions else 0,
        helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True),
        1 + max((version for version, known in _LAST_TYPE.items() if last > known), default=0),
    )


def _outline(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The model without the values of its weights: inference copies what it is given, and stops at 2 GB."""
    outline = onnx.ModelProto(
        ir_version=onnx.IR_VERSION, opset_import=proto.opset_import, functions=proto.functions
    )
    _outline_graph(proto.graph, outline.graph)
    return outline


def _outline_graph(graph: onnx.GraphProto, into: onnx.GraphProto) -> None:
    into.MergeFrom(
        onnx.GraphProto(name=graph.name, input=graph.input, output=graph.output, value_info=graph.value_info)
    )
    into.initializer.extend(map(_outline_tensor, graph.initializer))
    for node in graph.node:
        names = {
            field: getattr(node, field)
            for field in ("name", "domain", "op_type", "overload", "input", "output")
        }
        attributes = into.node.add(**names).attribute
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _outline_graph(attribute.g, attributes.add(name=attribute.name, type=attribute.type).g)
            elif node.op_type == "Constant" and attribute.HasField("t"):
                attributes.add(name=attribute.name, type=attribute.type, t=_outline_tensor(attribute.t))
            else:
                attributes.append(attribute)


def _outline_tensor(tensor: onnx.TensorProto) -> onnx.TensorProto:
    if math.prod(tensor.dims) <= _LARGEST_SHAPE_OPERAND:
        return tensor
    return onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)


def _forget_inner_types(graph: onnx.GraphProto) -> None:
    graph.ClearField("value_info")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_inner_types(attribute.g)


def _forget_output_shapes(graph: onnx.GraphProto) -> None:
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")


def _forget_output_types(graph: onnx.GraphProto) -> None:
    for output in graph.output:
        output.ClearField("type")


def _is_declared(kind: onnx.TypeProto) -> bool:
    return kind.tensor_type.HasField("shape") or kind.WhichOneof("value") not in (None, "tensor_type")


def _settle_declarations(proto: onnx.ModelProto) -> None:
    """Forget as little of what the graph declares as lets strict inference succeed."""
    declared = [onnx.TypeProto.FromString(y.type.SerializeToString()) for y in proto.graph.output]
    remedies = [_forget_inner_types, _forget_output_shapes, _forget_output_types]
    while True:
        try:
            inferred = onnx.shape_inference.infer_shapes(_outline(proto), check_type=True, strict_mode=True)
            break
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            if not remedies:
                raise InvalidModelError(f"the graph is ill-typed: {' '.join(str(error).split())}") from error
            remedies.pop(0)(proto.graph)
    for output, found, old in zip(proto.graph.output, inferred.graph.output, declared, strict=True):
        if _is_declared(output.type):
            continue
        output.type.CopyFrom(found.type if found.type.WhichOneof("value") else old)
        if not _is_declared(output.type) and old.tensor_type.HasField("shape"):
            output.type.tensor_type.shape.CopyFrom(old.tensor_type.shape)
