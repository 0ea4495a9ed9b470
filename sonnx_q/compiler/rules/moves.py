"""Nodes that move or pick elements without changing them, and the arithmetic of shapes."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.rules import reductions
from sonnx_q.compiler.rules.quantized import dequantized, quantized
from sonnx_q.compiler.rules.types import INT32, INT64, MOVABLE
from sonnx_q.compiler.step import Step
from sonnx_q.compiler.view import View
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import entries_of, sizes_of
from sonnx_q.ops.registry import attributes, find, moves

# The native steps of these names take the same inputs and attributes.
_SAME_NAME = {
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "Reshape",
    "Shape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}


def lower(view: View, node: ir.Node) -> Step | None:
    if not node.inputs:
        return None
    x, y, op_type = node.inputs[0], node.outputs[0], node.op_type
    if op_type == "Identity" or (op_type == "Cast" and dtype_of(x) in MOVABLE and x and x.dtype == y.dtype):
        return Step("identity", [x], [y])
    if dtype_of(x) not in MOVABLE:
        return None
    if (
        op_type == "Dropout"
        and node.inputs[2:] in ((), (None,))
        and not any(map(view.is_read, node.outputs[1:]))
    ):
        return Step("identity", node.inputs, [y])
    if op_type == "Range" and dtype_of(x) in {INT32, INT64}:
        return Step("range", node.inputs, [y])
    if op_type == "Pad":
        return _pad(node)
    if op_type not in _SAME_NAME or attributes(node).get("num_outputs") not in (None, len(node.outputs)):
        return None
    if attributes(node).get("perm") == ():  # which the step would take for the default
        return None
    step = Step(op_type.lower(), node.inputs, node.outputs, attributes(node))
    return (op_type == "Reshape" and _reshape_to_own_sizes(view, node)) or step


def _pad(node: ir.Node) -> Step | None:
    x, pads, value, axes = operands(node, 4)
    if attributes(node)["mode"] != "constant" or axes is not None:
        return None
    return Step("pad", [x, pads, value or np.zeros((), dtype_of(x))], node.outputs)


def _reshape_to_own_sizes(view: View, node: ir.Node) -> Step | None:
    """A target that is computed from the input's own sizes is a constant, and its computation is dead."""
    x, shape = operands(node, 2)
    entries, sizes = entries_of(shape), sizes_of(x)
    if view.is_constant(shape) or entries is None or entries.ndim != 1 or sizes is None:
        return None
    kept = [axis < len(sizes) and entry == sizes[axis] for axis, entry in enumerate(entries)]
    if not all(same or (isinstance(entry, int) and entry) for same, entry in zip(kept, entries, strict=True)):
        return None

    target = np.where(kept, 0, entries).astype(np.int64)
    return Step("reshape", [x, target], node.outputs, fallback=(node, find("Reshape")))


def lower_requantized(view: View, node: ir.Node) -> Step | None:
    """Dequantize, move, and quantize to the same grid: the bytes can be moved instead."""
    if (outer := quantized(view, node.outputs[0])) is None:
        return None
    mover = view.node_of(outer[0])
    if mover is not None and not (moves(mover) or mover.op_type == "MaxPool"):
        mover = None
    inner = dequantized(view, outer[0] if mover is None else mover.inputs[0])
    if inner is None or inner[1] != outer[1]:
        return None
    if mover is None:
        return Step("identity", [inner[0]], node.outputs)
    step = lower(view, mover) or reductions.lower(view, mover)
    return step and replace(step, inputs=[inner[0], *step.inputs[1:]], outputs=node.outputs)
