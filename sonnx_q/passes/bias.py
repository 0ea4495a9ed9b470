"""Where a GEMM or convolution gets its bias."""

import onnx_ir as ir

from sonnx_q.graph.edit import Slot, only_use
from sonnx_q.graph.nodes import operands
from sonnx_q.passes.constants import Constants


def added_to(value: ir.Value) -> Slot | None:
    """The other operand of the Add that alone reads a value."""
    use = only_use(value)
    return (
        (use[0], 1 - use[1]) if use is not None and (use[0].domain, use[0].op_type) == ("", "Add") else None
    )


def bias_slot(node: ir.Node, constants: Constants) -> Slot | None:
    """Where a constant is added to a float node's result, or could be without a new node."""
    slot = added_to(node.outputs[0]) if node.op_type == "MatMul" else (node, 2)
    if slot is None:
        return None
    bias = operands(slot[0], 3)[slot[1]]
    return slot if bias is None or constants.is_constant(bias) else None
