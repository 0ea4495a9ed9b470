"""What ONNX says about an operator at one opset."""

from collections.abc import Sequence
from functools import cache
from typing import TypeAlias

import onnx
import onnx_ir as ir

Types: TypeAlias = tuple[ir.DataType | None, ...]


@cache
def schema_of(op_type: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op_type, opset, domain) if onnx.defs.has(op_type, opset, domain) else None


def parameter_at(
    parameters: Sequence[onnx.defs.OpSchema.FormalParameter], position: int
) -> onnx.defs.OpSchema.FormalParameter:
    """The last parameter stands for all further positions, as it may be variadic."""
    return parameters[min(position, len(parameters) - 1)]


def allows(parameter: onnx.defs.OpSchema.FormalParameter, dtype: ir.DataType) -> bool:
    return f"tensor({dtype.name.lower()})" in parameter.types


def lowest_opset(node: ir.Node, start: int) -> int | None:
    """The first from `start` on whose schema accepts a standard node's attributes and types."""
    return _lowest_for(
        node.op_type, start, frozenset(node.attributes), _types(node.inputs), _types(node.outputs)
    )


def _types(values: Sequence[ir.Value | None]) -> Types:
    return tuple(x.dtype if x is not None and isinstance(x.type, ir.TensorType) else None for x in values)


@cache
def _lowest_for(
    op_type: str, start: int, attributes: frozenset[str], inputs: Types, outputs: Types
) -> int | None:
    candidates = range(start, onnx.defs.onnx_opset_version() + 1)
    return next((n for n in candidates if _accepts(op_type, n, attributes, inputs, outputs)), None)


def _accepts(op_type: str, opset: int, attributes: frozenset[str], inputs: Types, outputs: Types) -> bool:
    schema = schema_of(op_type, opset)
    if schema is None or schema.deprecated or not attributes <= schema.attributes.keys():
        return False
    if len(inputs) > schema.max_input or len(outputs) > schema.max_output:
        return False
    bound: dict[str, ir.DataType] = {}
    for parameters, dtypes in (schema.inputs, inputs), (schema.outputs, outputs):
        for position, dtype in enumerate(dtypes):
            if dtype is None:
                continue
            parameter = parameter_at(parameters, position)
            clashes = parameter.is_homogeneous and bound.setdefault(parameter.type_str, dtype) != dtype
            if clashes or not allows(parameter, dtype):
                return False
    return True
