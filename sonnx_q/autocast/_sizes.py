"""Sizes and positions that pass through floats. float16 counts only to 2048, and bfloat16 to 256."""

import onnx_ir as ir

from sonnx_q.autocast._types import is_float32
from sonnx_q.graph.nodes import ancestors


def nodes_on_sizes(graph: ir.Graph) -> set[ir.Node]:
    """The float nodes that make integers, Resize's scales or a Range from integers and constants alone."""
    counted: set[ir.Value | None] = {None}
    ends: list[ir.Value] = []
    for node in graph.all_nodes():
        floats = [x for x in node.inputs if x is not None and is_float32(x)]
        is_lookup = node.op_type == "DequantizeLinear" or node.op_type.startswith("Random")
        if not is_lookup and all(x in counted or _is_small_constant(x) for x in floats):
            counted.update(y for y in node.outputs if node.op_type != "Constant" or _is_small_constant(y))
        if node.op_type in ("Resize", "Upsample"):
            ends += [x for x in floats if x is not node.inputs[0]]
        elif node.op_type == "Range" or not any(map(is_float32, node.outputs)):
            ends += floats if node.op_type not in ("Shape", "Size", "QuantizeLinear") else []
    return set(ancestors(ends, lambda x: x not in counted or not is_float32(x)))


def _is_small_constant(value: ir.Value) -> bool:
    """No larger than a shape, so no weight."""
    return (tensor := ir.convenience.get_const_tensor(value)) is not None and tensor.size <= 8
