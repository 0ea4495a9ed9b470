"""Types and shapes of a node's outputs, from those of its inputs. What a file declares is not trusted.

Sizes that are not known get symbols, and two sizes with one symbol are equal in every run. Small integer
tensors are followed entry by entry, so that a shape which the graph computes still gives a rank and sizes.
"""

from collections.abc import Container
from functools import lru_cache
from typing import Any

import onnx
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import onnx_type
from sonnx_q.graph.nodes import attributes_of, dtype_of, serialized_attributes, subgraphs_of
from sonnx_q.graph.repair import newest_opset
from sonnx_q.graph.schemas import schema_of
from sonnx_q.graph.shapes import MOST_FOLLOWED, known_entries, new_symbol, sizes_of
from sonnx_q.ops.registry import Operator
from sonnx_q.passes.symbolic import follow

_TYPE_CODES = tuple(map(int, ir.DataType))
_EVERY_AXIS = range(64)


def declare_input(value: ir.Value) -> None:
    """Give each open size of an input a symbol of its own: callers need not honour the file's names."""
    if value.shape is not None:
        value.shape = ir.Shape([n if isinstance(n, int) and n >= 0 else new_symbol() for n in value.shape])


def infer(node: ir.Node, op: Operator) -> None:
    for output in node.outputs:
        output.type, output.shape = None, None
    if op.type_rule is not None:
        dtypes = op.type_rule(*map(dtype_of, node.inputs), **{**op.form.defaults, **attributes_of(node)})
        for output, dtype in zip(node.outputs, dtypes, strict=False):
            output.type = None if dtype is None else ir.TensorType(onnx_type(dtype))
    elif bodies := subgraphs_of(node):
        _infer_from_bodies(node, bodies)
    elif schema_of(node.op_type, newest_opset(node.domain), node.domain) and all(
        x is None or x.type is not None for x in node.inputs
    ):
        _infer_from_schema(node)
        if not node.domain:
            follow(node, op)
            _doubt_rounded_sizes(node)


def _doubt_rounded_sizes(node: ir.Node) -> None:
    """Where a size comes from rounding, ONNX's inference and the operator's text may disagree."""
    axes: Container[int] = ()
    if node.op_type == "Range" and node.outputs[0].dtype not in (ir.DataType.INT64, ir.DataType.INT32):
        axes = _EVERY_AXIS
    elif node.op_type.endswith("Pool") or node.op_type == "ConvTranspose":
        same = node.attributes.get_string("auto_pad", "").startswith("SAME")
        axes = _EVERY_AXIS[2:] if same or attributes_of(node).get("ceil_mode") else ()
    for y in node.outputs if axes else ():
        if (sizes := sizes_of(y)) is not None:
            y.shape = ir.Shape([new_symbol() if axis in axes else n for axis, n in enumerate(sizes)])


def _infer_from_bodies(node: ir.Node, bodies: list[ir.Graph]) -> None:
    if node.op_type in ("If", "Loop", "Scan"):
        results = list(bodies[0].outputs)[node.op_type == "Loop" :]
        for output, result in zip(node.outputs, results, strict=False):
            output.type = result.type


def _infer_from_schema(node: ir.Node) -> None:
    if (code := attributes_of(node).get("output_dtype", 0)) not in _TYPE_CODES:  # onnx checks it from 1.24 on
        raise InvalidModelError(f"output_dtype is {code}, which is not an ONNX element type")
    # Symbols are numbered within the node, so that the layers of a model ask the same question.
    symbols: dict[str, str] = {}
    operands: list[Any] = []
    for x in node.inputs:
        if x is None:
            operands.append(None)
            continue
        sizes, data = sizes_of(x), None
        if sizes is not None:
            sizes = tuple(
                n if isinstance(n, int) else symbols.setdefault(n, f"d{len(symbols)}") for n in sizes
            )
        if (tensor := x.const_value) is not None and _may_set_a_shape(node, tensor):
            data = tensor.tobytes()
        elif (entries := known_entries(x)) is not None:
            data = entries.tobytes()
        operands.append((x.type, sizes, data))
    attributes = serialized_attributes(node)
    present = tuple(bool(y.name) for y in node.outputs)
    answers = _ask_schema(node.domain, node.op_type, attributes, tuple(operands), present)
    back = {local: symbol for symbol, local in symbols.items()}
    for output, (kind, sizes) in zip(node.outputs, answers, strict=True):
        output.type = kind
        if sizes is not None:
            output.shape = ir.Shape([n if isinstance(n, int) else back.get(n) or new_symbol() for n in sizes])


def _may_set_a_shape(node: ir.Node, tensor: ir.TensorProtocol) -> bool:
    counts = tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32) or node.op_type in ("Resize", "Range")
    return counts and len(tensor.shape) <= 1 and tensor.size <= MOST_FOLLOWED


@lru_cache(maxsize=4096)
def _ask_schema(
    domain: str,
    op_type: str,
    attributes: tuple[bytes, ...],
    operands: tuple[Any, ...],
    present: tuple[bool, ...],
) -> list[tuple[ir.TypeProtocol | None, tuple[Any, ...] | None]]:
    inputs = [f"input {i}" if operand else "" for i, operand in enumerate(operands)]
    outputs = [f"output {i}" if named else "" for i, named in enumerate(present)]
    node = onnx.NodeProto(domain=domain, op_type=op_type, input=inputs, output=outputs)
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    types, constants = {}, {}
    for name, operand in zip(inputs, operands, strict=True):
        if operand:
            kind, sizes, data = operand
            types[name] = ir.serde.serialize_type(kind)
            if sizes is not None:
                types[name] = onnx.helper.make_tensor_type_proto(kind.dtype, sizes)
            if data is not None:
                constants[name] = onnx.TensorProto(data_type=kind.dtype, dims=sizes, raw_data=data)
    schema = onnx.defs.get_schema(op_type, domain)
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, constants)
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        ValueError,
        RuntimeError,
    ) as error:
        raise InvalidModelError(" ".join(str(error).split())) from error
    return [_type_and_sizes(found.get(name)) for name in outputs]


def _type_and_sizes(proto: onnx.TypeProto | None) -> tuple[ir.TypeProtocol | None, tuple[Any, ...] | None]:
    if proto is None:
        return None, None
    try:
        kind = ir.serde.deserialize_type_proto_for_type(proto)
    except (ir.serde.SerdeError, NotImplementedError):  # maps have no type in onnx-ir
        return None, None
    if not proto.tensor_type.HasField("shape"):
        return kind, None
    dims = proto.tensor_type.shape.dim
    return kind, tuple(d.dim_value if d.HasField("dim_value") else d.dim_param for d in dims)
