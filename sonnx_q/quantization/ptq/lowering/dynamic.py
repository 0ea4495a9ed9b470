"""The dynamic form of int8: each run quantizes a layer's input by its own range."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from sonnx_q.graph.builder import Inserter
from sonnx_q.graph.edit import Names
from sonnx_q.graph.nodes import attributes_of, nodes_of, operands
from sonnx_q.graph.quantized import QuantizedTensor
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.quantization.ptq.layers import op_of
from sonnx_q.quantization.ptq.lowering.stored import (
    StoredWeight,
    cast_to,
    float_type,
    gemm_result,
    is_stored,
    left_operand,
    replace_output,
)

_FLOAT = ir.DataType.FLOAT


def quantize_inputs_in_each_run(model: ir.Model, op_types: Collection[str]) -> set[str]:
    """y = MatMulInteger(x codes, w codes) (x scale w scale), as runtimes fuse it. Gives the layers' names."""
    done = set()
    names, inputs = Names(model.graph), dict[tuple[object, ir.Value], tuple[ir.Value, ...]]()
    for node in nodes_of(model.graph):
        if op_of(node) == "LSTM" and "LSTM" in op_types and _replace_lstm(node, names):
            done.add(str(node.name))
            model.opset_imports.setdefault(DOMAIN, 1)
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
        done.add(str(node.name))
    return done


def _replace_lstm(node: ir.Node, names: Names) -> bool:
    """By ONNX Runtime's own operator, whose weights are [directions, K, gates]."""
    inputs, attributes = operands(node, 8), attributes_of(node)
    tensors = [x for x in map(QuantizedTensor.from_graph, inputs[1:3]) if x and is_stored(x)]
    forms = [(x.codes.dtype, x.axis, x.block_size, float_type(x), x.zero_point is None) for x in tensors]
    if forms != [(ir.DataType.INT8, 1, 0, _FLOAT, False)] * 2 or attributes.pop("layout", 0):
        return False
    g = Inserter(node, names, f"{node.name}_int8")
    directions = np.array([1 + (attributes.get("direction") == "bidirectional"), 1])
    inputs[1:3] = [g("Transpose", x.codes, perm=(0, 2, 1)) for x in tensors]
    inputs += [g("Expand", each, directions) for x in tensors for each in (x.scale, x.zero_point)]
    results = g.many(len(node.outputs), "DynamicQuantizeLSTM", *inputs, domain=DOMAIN, **attributes)
    for old, new in zip(node.outputs, results, strict=True):
        replace_output(old, new)
    return True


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
    replace_output(node.outputs[0], y, sums)
