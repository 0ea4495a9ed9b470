"""Layer and RMS normalization, and softmax."""

import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, NoKernel, lowering
from sonnx_q.compiler.step import Step
from sonnx_q.formats.dtypes import FLOATS
from sonnx_q.graph.edit import is_read
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import rank_of, sizes_of
from sonnx_q.kernels import rows
from sonnx_q.ops.registry import attributes


@lowering("LayerNormalization", "RMSNormalization")
def _normalization(analysis: Lowering, node: ir.Node) -> Step | None:
    (x, gain, bias), attrs = operands(node, 3), attributes(node)
    if dtype_of(x) not in FLOATS or node.outputs[0].dtype != x.dtype:
        return None
    if attrs["stash_type"] != ir.DataType.FLOAT:
        raise NoKernel("its statistics are not of float32")
    if any(map(is_read, node.outputs[1:])):
        raise NoKernel("its statistics are read")
    axis = attrs["axis"]
    row_rank = -axis if axis < 0 else (rank_of(x) or axis) - axis
    if any(set((sizes_of(p) or ())[:-row_rank]) - {1} for p in (gain, bias)):
        raise NoKernel("its scale or bias differs from row to row")
    kernel = rows.normalize(axis, center=node.op_type == "LayerNormalization", epsilon=attrs["epsilon"])
    return Step(kernel, [x, gain, bias], node.outputs[:1])


@lowering("Softmax", "LogSoftmax")
def _softmax(analysis: Lowering, node: ir.Node) -> Step | None:
    if dtype_of(node.inputs[0]) not in FLOATS:
        return None
    kernel = rows.softmax if node.op_type == "Softmax" else rows.log_softmax
    return Step(kernel(attributes(node)["axis"]), node.inputs, node.outputs)
