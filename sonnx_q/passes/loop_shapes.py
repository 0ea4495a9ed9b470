"""Shapes for the values that a Loop or a Scan carries, without which little can be fused in its body.

The proof is by induction: assume the shapes that the values start with, infer the body, and give up
each size that does not come back the same.
"""

from collections.abc import Sequence

import onnx_ir as ir

from sonnx_q.graph.nodes import nodes_of, subgraphs_of
from sonnx_q.graph.shapes import Size, new_symbol, sizes_of
from sonnx_q.ops.registry import attributes, find
from sonnx_q.passes.normalize import infer_node
from sonnx_q.passes.subgraphs import type_body_inputs

_Assumed = Sequence[Size | None] | None
"""None is a size, or a rank, that may change."""


def infer_loop_shapes(graph: ir.Graph) -> None:
    """In place, on a normalized graph."""
    if any(map(_is_loop, nodes_of(graph))):
        _infer(graph, with_induction=True)


def _is_loop(node: ir.Node) -> bool:
    return not node.domain and node.op_type in ("Loop", "Scan")


def _infer(graph: ir.Graph, with_induction: bool) -> None:
    """Trial passes go without, or the work would be exponential in the depth of the nesting."""
    for node in graph:
        final: list[_Assumed] = []
        for body in subgraphs_of(node):
            type_body_inputs(node, body)
            if with_induction and _is_loop(node):
                final = _assume_what_is_invariant(node, body)
            _infer(body, with_induction)
        for y in node.outputs:
            y.meta.pop("entries", None)
        infer_node(node, find(node.op_type, node.domain))
        for y, sizes in zip(node.outputs, final, strict=False):
            y.shape = _shape(sizes)


def _shape(sizes: _Assumed) -> ir.Shape | None:
    return None if sizes is None else ir.Shape([new_symbol() if n is None else n for n in sizes])


def _assume_what_is_invariant(node: ir.Node, body: ir.Graph) -> list[_Assumed]:
    if node.op_type == "Loop":
        starts, inputs, results = node.inputs[2:], body.inputs[2:], body.outputs[1:]
        for counter in body.inputs[:1]:
            counter.shape = ir.Shape([])
    else:
        starts, inputs, results = (
            node.inputs[: -attributes(node)["num_scan_inputs"]],
            body.inputs,
            body.outputs,
        )
    if min(len(inputs), len(results)) < len(starts):
        return []
    assumed: list[_Assumed] = [sizes_of(x) for x in starts]
    while True:
        for x, sizes in zip(inputs, assumed, strict=False):
            x.shape = _shape(sizes)
        _infer(body, with_induction=False)
        kept = [_common(sizes, sizes_of(y)) for sizes, y in zip(assumed, results, strict=False)]
        if kept == assumed:
            return assumed
        assumed = kept


def _common(assumed: _Assumed, found: Sequence[Size] | None) -> _Assumed:
    if assumed is None or found is None or len(assumed) != len(found):
        return None
    return tuple(n if n == m else None for n, m in zip(assumed, found, strict=True))
