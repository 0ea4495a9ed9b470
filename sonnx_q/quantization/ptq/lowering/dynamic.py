"""The dynamic form of int8: each run quantizes a layer's input by its own range."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from sonnx_q.graph.builder import Inserter
from sonnx_q.graph.edit import Names
from sonnx_q.graph.nodes import attributes_of, nodes_of, operands
from sonnx_q.quantization.ptq.lowering.stored import (
    StoredWeight,
    cast_to,
    gemm_result,
    left_operand,
    replace_node,
)

_FLOAT = ir.DataType.FLOAT


def quantize_inputs_in_each_run(model: ir.Model, op_types: Collection[str]) -> None:
    """y = MatMulInteger(x codes, w codes) (x scale w scale), in the spelling that runtimes fuse."""
    names, inputs = Names(model.graph), dict[tuple[object, ir.Value], tuple[ir.Value, ...]]()
    for node in nodes_of(model.graph):
        weight = StoredWeight.of(node) if node.op_type in op_types else None
        if weight is None or weight.codes.dtype != ir.DataType.INT8 or weight.tensor.block_size:
            continue
        if node.op_type == "Conv" and weight.k == 1 < node.attributes.get_int("group", 1):
            continue  # depthwise: too little arithmetic to repay a pass over the input
        g = Inserter(node, names, f"{node.name}_int8")
        x = left_operand(g, node)
        if (node.graph, x) not in inputs:
            wide = x if weight.dtype == _FLOAT else g("Cast", x, to=int(_FLOAT))
            inputs[node.graph, x] = g.many(3, "DynamicQuantizeLinear", wide, name=f"{x.name}_dynamic")
        _replace(g, weight, *inputs[node.graph, x])


def _replace(g: Inserter, weight: StoredWeight, codes: ir.Value, scale: ir.Value, zero: ir.Value) -> None:
    node, scales, bias = weight.node, cast_to(g, weight.scale, _FLOAT), operands(weight.node, 3)[2]
    per_channel = np.array([-1] + [1] * (len(weight.shape) - 2))
    if is_conv := node.op_type == "Conv":
        sums = g("ConvInteger", codes, weight.codes, zero, **attributes_of(node))
        scales = g("Reshape", scales, per_channel)
    else:
        matrix = g("Transpose", weight.codes, perm=(1, 0)) if weight.k_axis else weight.codes
        sums = g("MatMulInteger", codes, matrix, zero, weight.tensor.zero_point)
    y = g("Mul", g("Cast", sums, to=int(_FLOAT)), g("Mul", scale, scales))
    y = y if weight.dtype == _FLOAT else g("Cast", y, to=int(weight.dtype))
    if not is_conv:
        y = gemm_result(g, weight, y)
    elif bias is not None:
        y = g("Add", y, g("Reshape", bias, per_channel))
    replace_node(node, y, sums)
