"""Rotary embedding of the two halves of the last axis, or of its even and odd channels."""

from typing import NamedTuple

import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOATS
from sonnx_q.graph.nodes import both_ways, dtype_of, operands
from sonnx_q.graph.shapes import is_last_axis, sizes_of
from sonnx_q.ops.registry import INTERNAL, attributes
from sonnx_q.passes.analysis import Analysis
from sonnx_q.passes.fuse.fusion import Fusion


class _Pairs(NamedTuple):
    """The channels of `x`, as first and second members of pairs."""

    x: ir.Value
    interleaved: bool


def _member(analysis: Analysis, value: ir.Value | None) -> tuple[_Pairs, int] | None:
    """Of which pairs `value` holds one member each, and which one."""
    node = analysis.node_of(value)
    if value is None or node is None or node.op_type not in ("Slice", "Split"):
        return None
    x, starts, ends, axes, steps = operands(node, 5)
    size, half = (sizes_of(x) or (None,))[-1], (sizes_of(value) or (None,))[-1]
    if not isinstance(half, int) or size != 2 * half or not half:
        return None
    if node.op_type == "Split":
        return (_Pairs(x, False), value.index() or 0) if len(node.outputs) == 2 else None
    if len(analysis.integers(axes) or ()) != 1 or not analysis.is_constant(ends):
        return None
    start, step = analysis.integers(starts), [1] if steps is None else analysis.integers(steps)
    if step == [2] and start in ([0], [1]):
        return _Pairs(x, True), int(start == [1])
    return (_Pairs(x, False), int(start != [0])) if step == [1] and start in ([0], [half], [-half]) else None


def _pairs_of(analysis: Analysis, first: ir.Value | None, second: ir.Value | None) -> _Pairs | None:
    found = _member(analysis, first)
    return found[0] if found and found[1] == 0 and _member(analysis, second) == (found[0], 1) else None


def _along_last_axis(node: ir.Node | None) -> list[ir.Value] | None:
    """The two parts that a Concat joins along the last axis."""
    if node is None or len(node.inputs) != 2 or not is_last_axis(attributes(node)["axis"], node.outputs[0]):
        return None
    return operands(node, 2)


def _joined(analysis: Analysis, value: ir.Value, like: ir.Value) -> tuple[list[ir.Value], bool] | None:
    """The first and second members that `value` is made of, and whether they are interleaved."""
    if parts := _along_last_axis(analysis.producer(value, "Concat")):
        return parts, False
    reshape = analysis.producer(value, "Reshape")
    stacked = reshape and _along_last_axis(analysis.producer(reshape.inputs[0], "Concat"))
    if not stacked or sizes_of(value) != sizes_of(like):
        return None
    nodes = [analysis.producer(part, "Unsqueeze") for part in stacked]
    last = ([-1], [len(sizes_of(like) or ())])
    parts = [operands(node, 1)[0] for node in nodes if node and analysis.integers(node.inputs[1]) in last]
    return (parts, True) if len(parts) == 2 else None


def _vary_along_channels(*tables: ir.Value) -> bool:
    return all((sizes_of(table) or (1,))[-1] != 1 for table in tables)


def recognise_by_channel(fusion: Fusion, node: ir.Node) -> ir.Value | None:
    """x * cos + join(-b, a) * sin."""
    analysis = fusion.analysis
    for straight, crossed in both_ways(node) if dtype_of(node.outputs[0]) in FLOATS else ():
        for x, cos in both_ways(analysis.producer(straight, "Mul")):
            for rotated, sin in both_ways(analysis.producer(crossed, "Mul")):
                if (joined := _joined(analysis, rotated, x)) is None:
                    continue
                (minus_b, a), interleaved = joined
                negation = analysis.producer(minus_b, "Neg")
                pairs = negation and _pairs_of(analysis, a, negation.inputs[0])
                if pairs == (x, interleaved) and _vary_along_channels(cos, sin):
                    return fusion.node(
                        "Rotate", x, cos, sin, domain=INTERNAL, interleaved=int(interleaved), by_channel=1
                    )
    return None


def recognise_by_pair(fusion: Fusion, node: ir.Node) -> ir.Value | None:
    """concat(a * cos - b * sin, b * cos + a * sin)."""
    analysis, parts = fusion.analysis, _along_last_axis(node)
    if parts is None or dtype_of(node.outputs[0]) not in FLOATS:
        return None
    difference, total = analysis.producer(parts[0], "Sub"), analysis.producer(parts[1], "Add")
    if difference is None or total is None:
        return None
    terms = {frozenset(product.inputs) for x in total.inputs if (product := analysis.producer(x, "Mul"))}
    for a, cos in both_ways(analysis.producer(difference.inputs[0], "Mul")):
        for b, sin in both_ways(analysis.producer(difference.inputs[1], "Mul")):
            pairs = _pairs_of(analysis, a, b)
            is_rotation = terms == {frozenset((b, cos)), frozenset((a, sin))}
            if pairs and not pairs.interleaved and is_rotation and _vary_along_channels(cos, sin):
                return fusion.node("Rotate", pairs.x, cos, sin, domain=INTERNAL)
    return None
