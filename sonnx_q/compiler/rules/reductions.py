"""Reductions, running sums and the global pools."""

from typing import Any

import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, NoKernel, lowering
from sonnx_q.compiler.rules.quantized import dequantized
from sonnx_q.compiler.rules.types import INT32, INT64
from sonnx_q.compiler.step import Step
from sonnx_q.formats.dtypes import FLOATS
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import rank_of
from sonnx_q.kernels import rows
from sonnx_q.ops.registry import attributes

_OF_FLOATS: dict[str, Any] = {
    "ReduceMean": "mean",
    "ReduceSum": "sum",
    "ReduceMax": "max",
    "ReduceMin": "min",
}
_OF_INTEGERS: dict[str, Any] = {
    "ReduceSum": "add",
    "ReduceProd": "mul",
    "ReduceMax": "max",
    "ReduceMin": "min",
}


@lowering(*_OF_FLOATS | _OF_INTEGERS)
def _reduction(analysis: Lowering, node: ir.Node) -> Step | None:
    (x, given), attrs = operands(node, 2), attributes(node)
    if (axes := [] if given is None else analysis.integers(given)) is None:
        raise NoKernel("its axes are not constant")
    if not axes and attrs["noop_with_empty_axes"]:
        return None
    if dtype_of(x) in FLOATS and node.op_type in _OF_FLOATS:
        x, params = dequantized(analysis, x) or (x, None)
        kernel = rows.reduce(_OF_FLOATS[node.op_type], axes, attrs["keepdims"], from_bytes=params)
        return Step(kernel, [x], node.outputs)
    if dtype_of(x) in {INT32, INT64} and node.op_type in _OF_INTEGERS:
        return Step(
            rows.reduce_integers(_OF_INTEGERS[node.op_type], axes, attrs["keepdims"]), [x], node.outputs
        )
    return None


@lowering("CumSum")
def _cumulative_sum(analysis: Lowering, node: ir.Node) -> Step | None:
    if dtype_of(node.inputs[0]) not in {*FLOATS, INT32, INT64}:
        return None
    attrs = attributes(node)
    return Step(rows.cumulative_sum(attrs["exclusive"], attrs["reverse"]), node.inputs, node.outputs)


@lowering("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(analysis: Lowering, node: ir.Node) -> Step | None:
    [x] = operands(node, 1)
    if dtype_of(x) not in FLOATS or (rank_of(x) or 0) <= 2:
        return None
    x, params = dequantized(analysis, x) or (x, None)
    kernel = rows.reduce(
        "max" if node.op_type == "GlobalMaxPool" else "mean", first_axis=2, from_bytes=params
    )
    return Step(kernel, [x], node.outputs)
