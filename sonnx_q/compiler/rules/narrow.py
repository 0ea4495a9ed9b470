"""Along which of its axes a narrow matrix can stay packed."""

import onnx_ir as ir

from sonnx_q.compiler.rules.bnb4 import bnb4_weights
from sonnx_q.compiler.rules.weights import blocked_matrix
from sonnx_q.graph.nodes import operands
from sonnx_q.graph.shapes import rank_of
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.analysis import Analysis


def _has_blocks_along_k(analysis: Analysis, w: ir.Value, transposed: bool) -> bool:
    return bool(bnb4_weights(analysis, w, transposed)) or not isinstance(
        blocked_matrix(analysis, w, transposed), str
    )


def blocks_along_n(analysis: Analysis, w: ir.Value, transposed: bool = False) -> tuple[ir.Value, bool] | None:
    """For a right operand that can be packed only as its transpose: that, and whether it is read transposed.

    A Transpose node is looked through, so that a backward product shares the weights of the forward one.
    """
    if not analysis.is_constant(w) or rank_of(w) != 2 or _has_blocks_along_k(analysis, w, transposed):
        return None
    node = analysis.producer(w, "Transpose")
    if node and tuple(attributes(node)["perm"] or (1, 0)) == (1, 0):
        source = operands(node, 1)[0], transposed
    else:
        source = w, not transposed
    return source if _has_blocks_along_k(analysis, *source) else None


def stays_packed(analysis: Analysis, w: ir.Value, transposed: bool) -> bool:
    return analysis.is_constant(w) and (
        _has_blocks_along_k(analysis, w, transposed) or blocks_along_n(analysis, w, transposed) is not None
    )
