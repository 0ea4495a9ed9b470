"""Where the float and the quantized model may hold different rows, or the same rows in another order."""

from collections.abc import Collection

import onnx_ir as ir

from sonnx_q.formats.dtypes import is_float, is_integer
from sonnx_q.graph.nodes import dtype_of, reads_of, subgraphs_of

_DECIDE = {
    *("TopK", "ArgMax", "ArgMin", "NonZero", "Compress", "Unique", "NonMaxSuppression", "Multinomial"),
    *("Floor", "Ceil", "Round", "Hardmax"),
}


def after_selections(graph: ir.Graph, quantized: Collection[ir.Node]) -> set[ir.Value]:
    """The values that depend on a discrete choice which an error of the `quantized` nodes may turn.

    There, the difference between the two models is no small error that a later layer could make up for.
    """
    changed: set[ir.Value] = set()
    selected: set[ir.Value] = set()

    def visit(graph: ir.Graph) -> None:
        for node in graph:
            reads = reads_of(node)
            is_changed = not changed.isdisjoint(reads) and node.op_type not in ("Shape", "Size")
            is_selected = not selected.isdisjoint(reads) or (is_changed and _decides(node))
            for body in subgraphs_of(node):
                changed.update(body.inputs if is_changed else ())
                selected.update(body.inputs if is_selected else ())
                visit(body)
                is_changed |= not changed.isdisjoint(body.outputs)
                is_selected |= not selected.isdisjoint(body.outputs)
                if is_selected and body.inputs:  # a later iteration starts from what this one chose
                    selected.update(body.inputs, (y for inner in body.all_nodes() for y in inner.outputs))
            changed.update(node.outputs if is_changed or node in quantized else ())
            selected.update(node.outputs if is_selected else ())

    visit(graph)
    return selected


def _decides(node: ir.Node) -> bool:
    if node.op_type != "Cast":
        return node.op_type in _DECIDE
    before, after = dtype_of(node.inputs[0]), dtype_of(node.outputs[0])
    return before is not None and after is not None and is_float(before) and is_integer(after)
