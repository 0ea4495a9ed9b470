"""Where ONNX has two operators for one thing, keep the one that patterns are written in."""

from collections.abc import Callable

import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.builder import Builder
from sonnx_q.graph.nodes import dtype_of, error_context, nodes_of, operands
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.constants import Constants
from sonnx_q.passes.einsum import as_matmul
from sonnx_q.passes.normalize import normalize_node


def _as_cast(g: Builder, constants: Constants, node: ir.Node) -> ir.Value | None:
    x, like = operands(node, 2)
    return None if dtype_of(like) is None else g("Cast", x, to=int(like.dtype), **attributes(node))


_RULES: dict[str, Callable[[Builder, Constants, ir.Node], ir.Value | None]] = {
    "CastLike": _as_cast,
    "Einsum": as_matmul,
}


def canonicalize(graph: ir.Graph) -> None:
    """In place, on a normalized graph and its bodies."""
    constants = Constants()
    for node in nodes_of(graph):
        if not node.domain and node.op_type in _RULES and len(node.inputs) == 2:
            builder = Builder(node, normalize_node)
            with error_context(node, InvalidModelError):
                if (result := _RULES[node.op_type](builder, constants, node)) is not None:
                    builder.replace_with([result])
