"""Where ONNX has two ways to say one thing, keep the one that patterns and kernels are written for."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32
from sonnx_q.graph.builder import Builder
from sonnx_q.graph.nodes import dtype_of, error_context, nodes_of, operands
from sonnx_q.graph.shapes import rank_of, sizes_of
from sonnx_q.ops.composing import ints
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.constants import Constants
from sonnx_q.passes.einsum import as_matmul
from sonnx_q.passes.normalize import normalize_node
from sonnx_q.passes.one_hot import as_lookup


def _as_cast(g: Builder, constants: Constants, node: ir.Node) -> ir.Value | None:
    x, like = operands(node, 2)
    return None if dtype_of(like) is None else g("Cast", x, to=int(like.dtype), **attributes(node))


def _reduction(g: Builder, constants: Constants, node: ir.Node) -> ir.Value | None:
    x, axes = operands(node, 2)
    if dtype_of(x) != FLOAT32:
        return None
    if node.op_type != "ReduceLogSum":
        x = g("Abs", x) if node.op_type == "ReduceL1" else g("Mul", x, x)
    total = g("ReduceSum", x, axes, **attributes(node))
    last = {"ReduceL2": "Sqrt", "ReduceLogSum": "Log"}.get(node.op_type)
    return total if last is None else g(last, total)


def _mean(g: Builder, constants: Constants, node: ir.Node) -> ir.Value | None:
    if {*map(dtype_of, node.inputs)} != {FLOAT32}:
        return None
    total = reduce(lambda a, b: g("Add", a, b), operands(node, len(node.inputs)))
    return g("Div", total, np.float32(len(node.inputs)))


def _mod(g: Builder, constants: Constants, node: ir.Node) -> ir.Value | None:
    """Of integers by a positive constant. Div rounds towards zero."""
    x, divisor = operands(node, 2)
    if x.dtype not in (ir.DataType.INT32, ir.DataType.INT64) or (constants.scalar(divisor) or 0) <= 0:
        return None
    rest = g("Sub", x, g("Mul", g("Div", x, divisor), divisor))
    if attributes(node)["fmod"]:
        return rest
    return g("Where", g("Less", rest, np.zeros((), dtype_of(x))), g("Add", rest, divisor), rest)


def _sequence_at(g: Builder, constants: Constants, node: ir.Node) -> ir.Value | None:
    """A known part of a tensor that was split into known sizes, as PyTorch writes unbind and chunk."""
    sequence, position = operands(node, 2)
    split = sequence.producer()
    if split is None or (split.domain, split.op_type) != ("", "SplitToSequence"):
        return None
    (x, given), attrs, index = operands(split, 2), attributes(split), constants.scalar(position)
    axis, sizes = attrs["axis"], sizes_of(x) or ()
    widths = [1] if given is None else constants.integers(given)
    if index is None or not widths or not -len(sizes) <= axis < len(sizes):
        return None
    if not isinstance(length := sizes[axis], int) or min(widths) <= 0:
        return None
    is_even = given is None or rank_of(given) == 0
    if not is_even and sum(widths) != length:
        return None
    starts = range(0, length, widths[0]) if is_even else np.cumsum([0, *widths[:-1]]).tolist()
    if not -len(starts) <= index < len(starts):
        return None
    start, width = starts[int(index)], widths[0 if is_even else int(index)]
    part = g("Slice", x, ints(start), ints(start + width), ints(axis))
    return g("Squeeze", part, ints(axis)) if given is None and not attrs["keepdims"] else part


_RULES: dict[str, Callable[[Builder, Constants, ir.Node], ir.Value | None]] = {
    "CastLike": _as_cast,
    "Einsum": as_matmul,
    "MatMul": as_lookup,
    "Mean": _mean,
    "Mod": _mod,
    "SequenceAt": _sequence_at,
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare"), _reduction),
}


def canonicalize(graph: ir.Graph) -> None:
    """In place, on a normalized graph and its bodies."""
    constants = Constants()
    for node in nodes_of(graph):
        if not node.domain and node.op_type in _RULES:
            builder = Builder(node, normalize_node)
            with error_context(node, InvalidModelError):
                if (result := _RULES[node.op_type](builder, constants, node)) is not None:
                    builder.replace_with([result])
