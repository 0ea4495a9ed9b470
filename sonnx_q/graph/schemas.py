"""What ONNX says about an operator at one opset."""

from collections.abc import Sequence
from functools import cache

import onnx
import onnx_ir as ir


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
