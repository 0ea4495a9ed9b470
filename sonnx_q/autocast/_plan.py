"""What it takes to run one node in low precision, or why it cannot."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from sonnx_q.autocast._prepare import is_unknown
from sonnx_q.autocast._types import FLOAT, Narrower, is_float32, short_name
from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.nodes import subgraphs_of
from sonnx_q.graph.schemas import allows, parameter_at, schema_of
from sonnx_q.passes.annotate import infer_outputs

_ALWAYS_FLOAT32 = {"BitCast", "Celu", "LSTM", "NonMaxSuppression", "Range", "Upsample"}
_COUNTS = {"OneHot": {0, 1}}  # float inputs that stand for integers
_FOLLOW_THEIR_NEIGHBOURS = {"Cast", "Constant", "Shape", "Size"}


@dataclass(frozen=True)
class Plan:
    """The positions of the float32 inputs and outputs that take the low type."""

    inputs: frozenset[int]
    outputs: frozenset[int]


def has_a_precision(node: ir.Node) -> bool:
    """Whether there is anything to decide. Casts and constants take the type that their readers need."""
    if not node.domain and node.op_type in _FOLLOW_THEIR_NEIGHBOURS:
        return False
    return any(map(is_float32, [*node.inputs, *node.outputs]))


def plan_for(
    node: ir.Node, low: ir.DataType, opsets: dict[str, int], custom_ops: Collection[str]
) -> Plan | str:
    """A plan, or the reason why there is none."""
    inputs = {i for i, x in enumerate(node.inputs) if is_float32(x)}
    outputs = {i for i, y in enumerate(node.outputs) if is_float32(y)}
    if list(subgraphs_of(node)):
        return "values enter and leave a subgraph in float32; the nodes inside are converted one by one"
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.name and not isinstance(value.type, ir.TensorType):
            return f"{value.name!r} {'has no known type' if value.type is None else 'is not a tensor'}"
    schema = schema_of(node.op_type, opsets[node.domain], node.domain)
    if schema is None:
        if node.op_type in custom_ops or is_unknown(node, opsets):
            return Plan(frozenset(inputs), frozenset(outputs))
        return f"ONNX does not say which types {node.op_type} takes, and it is not in custom_ops"
    if node.op_type in _ALWAYS_FLOAT32:
        return f"{node.op_type} always stays in float32"
    refusal = f"{node.op_type} does not take {short_name(low)} in opset {opsets[node.domain]}"
    inputs -= _COUNTS.get(node.op_type, set())
    lowered = {i for i in inputs if allows(parameter_at(schema.inputs, i), low)}
    if inputs and min(inputs) not in lowered:
        return refusal
    if _states_its_type(node):
        results = outputs
    elif not lowered:
        return f"no input sets the type of {node.op_type}'s result"
    else:
        try:
            found = infer_outputs(node, opsets, dict.fromkeys(lowered, low))
        except InvalidModelError:
            return refusal
        if not found or any(found[i].dtype not in (low, FLOAT) for i in outputs):
            return f"the type of {node.op_type}'s result cannot be inferred"
        results = {i for i in outputs if found[i].dtype == low}
    if not all(allows(parameter_at(schema.outputs, i), low) for i in results):
        return refusal
    return Plan(frozenset(lowered), frozenset(results))


def _states_its_type(node: ir.Node) -> bool:
    if node.op_type == "DequantizeLinear":
        return node.attributes.get_int("output_dtype") == FLOAT
    return node.op_type == "ConstantOfShape"


def retype(node: ir.Node, plan: Plan, narrow: Narrower) -> None:
    """Carry out a plan, but for the casts that the node's inputs need."""
    low = narrow.low
    for i in plan.outputs:
        node.outputs[i].type = ir.TensorType(low)
    if node.domain or not _states_its_type(node):
        return
    if node.op_type == "DequantizeLinear":
        node.attributes.add(ir.AttrInt64("output_dtype", int(low)))
    else:
        fill = node.attributes.get_tensor("value", ir.tensor([0.0], FLOAT))
        node.attributes.add(ir.AttrTensor("value", narrow(fill, node.name)))
