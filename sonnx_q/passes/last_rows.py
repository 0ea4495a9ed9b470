"""Compute only the last positions of an output, such as a decoder's logits."""

import numpy as np
import onnx_ir as ir

from sonnx_q.graph.nodes import constant_value, subgraphs_of
from sonnx_q.graph.shapes import is_last_axis, new_symbol, rank_of, sizes_of
from sonnx_q.ops.registry import attributes

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Clip", "Where", "Cast", "Identity"),
    *("Relu", "Gelu", "Swish", "Sigmoid", "Tanh"),
}
_ALONG_AN_AXIS = {"LayerNormalization", "RMSNormalization", "Softmax", "LogSoftmax"}
_LINEAR = {"QuantizeLinear", "DequantizeLinear"}


def keep_last_rows(graph: ir.Graph, position: int, start: ir.Value) -> None:
    """In place, on an optimized graph: the output y at `position` becomes y[..., start:, :], for start < 0.

    The Slice goes in front of all the nodes that treat each row alone and serve only that output.
    """
    y = graph.outputs[position]
    if list(graph.outputs).count(y) > 1 or y.uses() or not _shorten_maker(y, start):
        graph.append(node := _slice(y, start))
        graph.outputs[position] = node.outputs[0]


def _shorten_maker(y: ir.Value, start: ir.Value) -> bool:
    if (last := y.producer()) is None or last.graph is None:
        return False
    if last.op_type == "If":
        for branch in subgraphs_of(last):
            keep_last_rows(branch, last.outputs.index(y), start)
        y.shape = _shortened(y)
        return True
    rows: dict[ir.Node, list[int]] = {}

    def serves_only_rows(value: ir.Value) -> bool:
        is_inner = value is y or not value.is_graph_output()
        return is_inner and all(index in rows.get(reader, ()) for reader, index in value.uses())

    for node in reversed(last.graph):
        is_read = node is last or any(value.uses() for value in node.outputs)
        if is_read and all(map(serves_only_rows, node.outputs)) and (operands := _row_operands(node)):
            rows[node] = operands
    sliced: dict[ir.Value, ir.Value] = {}
    for node in reversed(rows):
        for index in rows[node]:
            if (x := node.inputs[index]) is not None and x.producer() not in rows:
                if x not in sliced:
                    last.graph.insert_before(node, cut := _slice(x, start))
                    sliced[x] = cut.outputs[0]
                node.replace_input_with(index, sliced[x])
        for value in node.outputs:
            value.shape = _shortened(value)
    return last in rows


def _row_operands(node: ir.Node) -> list[int]:
    """The inputs that have a row for each of the result's, if its rows depend on nothing else that varies."""
    if node.domain or not node.inputs or any(x is not None and x.shape is None for x in node.inputs):
        return []
    x, *others = node.inputs
    if node.op_type in _ELEMENTWISE:
        candidates = range(len(node.inputs))
    elif node.op_type == "MatMul" and (rank_of(others[0]) or 0) >= 2:
        candidates = range(1)
    elif node.op_type in _ALONG_AN_AXIS and is_last_axis(attributes(node)["axis"], x):
        candidates = range(len(node.inputs))
    elif node.op_type in _LINEAR and all(sizes_of(other) in (None, (), (1,)) for other in others):
        candidates = range(1)
    else:
        return []
    # An operand of one row is broadcast, and stays as it is.
    shapes = {index: sizes_of(node.inputs[index]) or () for index in candidates}
    return [index for index, sizes in shapes.items() if len(sizes) >= 2 and sizes[-2] != 1]


def _shortened(value: ir.Value) -> ir.Shape | None:
    sizes = sizes_of(value)
    return ir.Shape([*sizes[:-2], new_symbol(), sizes[-1]]) if sizes else None


def _slice(x: ir.Value, start: ir.Value) -> ir.Node:
    end, axis = (constant_value(np.array([n], np.int64)) for n in (np.iinfo(np.int64).max, -2))
    y = ir.Value(name=f"{x.name}~last", type=x.type, shape=_shortened(x))
    return ir.Node("", "Slice", [x, start, end, axis], outputs=[y], name=y.name)
