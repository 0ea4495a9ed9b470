"""An Einsum of two operands as a MatMul, so that its weights are packed and attention is recognised."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOATS
from sonnx_q.graph.builder import Builder
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import Size, sizes_of
from sonnx_q.ops.composing import ints
from sonnx_q.ops.einsum import spelled_out
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.constants import Constants


def as_matmul(g: Builder, constants: Constants, node: ir.Node) -> ir.Value | None:
    """[batch, rows, K] times [batch, K, columns]. None for diagonals, lone sums and broadcasts along K."""
    a, b = operands(node, 2)
    a_sizes, b_sizes = sizes_of(a), sizes_of(b)
    if len(node.inputs) != 2 or not a_sizes or not b_sizes or dtype_of(a) not in FLOATS:
        return None
    terms, result = spelled_out(attributes(node)["equation"], [len(a_sizes), len(b_sizes)])
    left, right = (dict(zip(t, s, strict=False)) for t, s in zip(terms, (a_sizes, b_sizes), strict=True))
    is_one_letter_each = [*map(len, terms)] == [len(left), len(right)] == [len(a_sizes), len(b_sizes)]
    if not is_one_letter_each or not 0 < len(result) == len(set(result) & {*left, *right}):
        return None
    is_turned = result[-1] not in right and not constants.is_constant(b)
    if constants.is_constant(a) or is_turned:  # weights belong on the right
        a, b, left, right = b, a, right, left

    batch = [axis for axis in result if axis in left and axis in right]
    rows = [axis for axis in result if axis not in right]
    columns = [axis for axis in result if axis not in left]
    summed = [axis for axis in left if axis not in result]
    if len(batch + summed + columns) != len(right) or any(left[k] != right.get(k) for k in summed):
        return None
    merged = [axis for axes in (summed, columns) if len(axes) > 1 for axis in axes]
    are_fixed = all(isinstance(right[axis], int) and right[axis] for axis in merged)
    if not (rows and columns and summed and are_fixed) or (batch and len(rows) > 1):
        return None

    a, b = _ordered(g, a, left, batch + rows + summed), _ordered(g, b, right, batch + summed + columns)
    k_size, width = (
        math.prod(int(right[x]) for x in axes) if len(axes) > 1 else -1 for axes in (summed, columns)
    )
    outer = [0] * len(batch + rows)  # in a Reshape, 0 keeps a size
    if len(summed) > 1:
        a = g("Reshape", a, ints(*outer, k_size))
    if merged:
        b = g("Reshape", b, ints(*[0] * len(batch), k_size if len(summed) > 1 else 0, width))
    y = g("MatMul", a, b)
    if len(columns) > 1:
        y = g("Reshape", y, ints(*outer, *(int(right[axis]) for axis in columns)))
    return g("Transpose", y, perm=tuple(map((batch + rows + columns).index, result)))


def _ordered(g: Builder, x: ir.Value, axes: Mapping[str, Size], order: list[str]) -> ir.Value:
    return g("Transpose", x, perm=tuple(map(list(axes).index, order)))
