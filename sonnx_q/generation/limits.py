"""The context length that a decoder's own tables allow."""

from collections.abc import Collection

import onnx_ir as ir

from sonnx_q.graph.nodes import nodes_of
from sonnx_q.graph.shapes import fixed_shape
from sonnx_q.ops.registry import attributes

_KEEP_POSITIONS = {"Cast", "Expand", "Identity", "Reshape", "Squeeze", "Tile", "Unsqueeze"}


def most_positions(graph: ir.Graph, positions: Collection[ir.Value]) -> int | None:
    """The rows of the shortest table, learned or rotary, that an optimized graph reads by position."""

    def is_position(value: ir.Value | None) -> bool:
        node = None if value is None else value.producer()
        if node is None or node.op_type == "Range":
            return node is not None or value in positions
        if node.op_type == "Add":
            return any(map(is_position, node.inputs))
        return node.op_type in _KEEP_POSITIONS and is_position(node.inputs[0])

    gathers = (node for node in nodes_of(graph) if node.op_type == "Gather" and not attributes(node)["axis"])
    tables = (fixed_shape(node.inputs[0]) for node in gathers if is_position(node.inputs[1]))
    return min((shape[0] for shape in tables if shape and len(shape) == 2 and shape[0] > 1), default=None)
