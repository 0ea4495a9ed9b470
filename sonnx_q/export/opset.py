"""The lowest opset whose schemas accept a graph's operators, attributes and types."""

from functools import cache
from typing import TypeAlias

import onnx_ir as ir

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.graph.nodes import nodes_of
from sonnx_q.graph.repair import newest_opset
from sonnx_q.graph.schemas import allows, parameter_at, schema_of
from sonnx_q.ops.registry import find

LOWEST = 21
Types: TypeAlias = tuple[ir.DataType | None, ...]


def opsets_for(graph: ir.Graph, asked: int | None) -> dict[str, int]:
    newest = newest_opset("")
    if asked is not None and not (isinstance(asked, int) and LOWEST <= asked <= newest):
        raise InputError(f"opset is {asked!r}; expected None, or a number from {LOWEST} to {newest}")
    opsets = {"": asked or LOWEST}
    for node in nodes_of(graph):
        if node.domain:
            opsets[node.domain] = newest_opset(node.domain)
            continue
        inputs, outputs = (
            tuple(x.dtype if x is not None and isinstance(x.type, ir.TensorType) else None for x in values)
            for values in (node.inputs, node.outputs)
        )
        needed = _lowest_for(node.op_type, frozenset(node.attributes), inputs, outputs)
        types = ", ".join(dtype.name.lower() for dtype in inputs if dtype) if not needed or asked else ""
        if needed is None:
            raise UnsupportedError(f"no opset of ONNX has {node.op_type} on ({types})")
        if asked is not None and needed > asked:
            raise InputError(
                f"opset {asked} is too low: this {node.op_type} on ({types}) needs opset {needed}"
            )
        opsets[""] = max(opsets[""], needed)
    return opsets


@cache
def _lowest_for(op_type: str, attributes: frozenset[str], inputs: Types, outputs: Types) -> int | None:
    candidates = range(max([LOWEST, *find(op_type).upgrades]), newest_opset("") + 1)
    return next((n for n in candidates if _accepts(op_type, n, attributes, inputs, outputs)), None)


def _accepts(op_type: str, opset: int, attributes: frozenset[str], inputs: Types, outputs: Types) -> bool:
    schema = schema_of(op_type, opset)
    if schema is None or not attributes <= schema.attributes.keys():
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
