"""Nodes that pick elements by their values."""

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, lowering
from sonnx_q.compiler.rules.types import INT64, WIDENING
from sonnx_q.compiler.step import Step
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.kernels import selection
from sonnx_q.ops.registry import attributes

_COMPARABLE = {*WIDENING, INT64, np.dtype(np.float64)}


@lowering("ArgMax", "ArgMin", "TopK", "NonZero", "NonMaxSuppression")
def _selection(analysis: Lowering, node: ir.Node) -> Step | None:
    if dtype_of(node.inputs[0]) not in _COMPARABLE:
        return None
    attrs = attributes(node)
    match node.op_type:
        case "TopK":
            kernel = selection.top_k(attrs["axis"], attrs["largest"])
        case "NonZero":
            kernel = selection.NON_ZERO
        case "NonMaxSuppression":
            kernel = selection.non_max_suppression(attrs["center_point_box"])
        case name:
            options = attrs["keepdims"], attrs["select_last_index"]
            kernel = selection.arg_extreme(attrs["axis"], name == "ArgMax", *options)
    return Step(kernel, node.inputs, node.outputs)
