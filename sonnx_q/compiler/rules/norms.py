"""Layer and RMS normalization, as single nodes and as exporters spell them out."""

from collections.abc import Iterator

import onnx_ir as ir

from sonnx_q.compiler.rules.types import FLOATS
from sonnx_q.compiler.step import Step
from sonnx_q.compiler.view import View
from sonnx_q.formats.dtypes import FLOAT32
from sonnx_q.graph.nodes import both_ways, dtype_of, operands
from sonnx_q.graph.shapes import is_last_axis, rank_of, sizes_of
from sonnx_q.ops.registry import attributes


def lower(view: View, node: ir.Node) -> Step | None:
    y = node.outputs[0]
    if node.op_type in ("LayerNormalization", "RMSNormalization"):
        return _single(view, node)
    if node.op_type not in ("Add", "Mul", "Div") or dtype_of(y) != FLOAT32:
        return None
    for scaled, bias in _with_row(view, y, "Add"):
        for unit, gain in _with_row(view, scaled, "Mul"):
            if (unit is y or view.reader_count(unit) == 1) and (found := _normalized(view, unit)):
                x, epsilon = found
                source = _centred(view, x)
                settings = {"center": source is not None, "epsilon": epsilon}
                return Step("normalize", [source or x, gain, bias], [y], settings)
    return None


def _single(view: View, node: ir.Node) -> Step | None:
    x, gain, bias = operands(node, 3)
    attrs, dtype = attributes(node), dtype_of(x)
    if dtype not in FLOATS or node.outputs[0].dtype != x.dtype or attrs["stash_type"] != ir.DataType.FLOAT:
        return None
    rank, axis = rank_of(x), attrs["axis"]
    row_rank = -axis if axis < 0 else (rank or axis) - axis
    by_row = all(p is None or set((sizes_of(p) or ())[:-row_rank]) <= {1} for p in (gain, bias))
    if not by_row or any(map(view.is_read, node.outputs[1:])):
        return None
    settings = {"axis": axis, "center": node.op_type == "LayerNormalization", "epsilon": attrs["epsilon"]}
    return Step("normalize", [x, gain, bias], node.outputs[:1], settings)


def _with_row(view: View, y: ir.Value, op_type: str) -> Iterator[tuple[ir.Value, ir.Value | None]]:
    """`y` as a value combined with a constant along its last axis, and as itself."""
    for x, row in both_ways(view.producer(y, op_type)):
        sizes, own = sizes_of(row), sizes_of(x)
        is_row = sizes and own and len(sizes) <= len(own) and set(sizes[:-1]) <= {1} and own[-1] != 1
        if is_row and view.is_constant(row) and view.reader_count(x) == 1:
            yield x, row
    yield y, None


def _mean_of(view: View, value: ir.Value | None) -> ir.Value | None:
    node = view.producer(value, "ReduceMean")
    if node is None or not attributes(node)["keepdims"]:
        return None
    x, axes = operands(node, 2)
    listed = view.integers(axes) or []
    return x if len(listed) == 1 and is_last_axis(listed[0], x) else None


def _centred(view: View, value: ir.Value) -> ir.Value | None:
    x, mean = operands(node, 2) if (node := view.producer(value, "Sub")) else (None, None)
    return x if node is not None and _mean_of(view, mean) is x else None


def _root_of(view: View, value: ir.Value) -> ir.Value | None:
    node = view.producer(value, "Sqrt")
    return None if node is None else node.inputs[0]


def _inverse_root_of(view: View, value: ir.Value) -> ir.Value | None:
    node = view.producer(value, "Reciprocal", "Div", "Pow")
    if node is None:
        return None
    a, b = operands(node, 2)
    if node.op_type == "Pow":
        return a if view.scalar(b, a) == -0.5 else None
    return _root_of(view, b or a) if b is None or view.scalar(a, b) == 1 else None


def _normalized(view: View, y: ir.Value) -> tuple[ir.Value, float] | None:
    """x and epsilon, if y is x / sqrt(mean(x * x) + epsilon)."""
    options = [(x, _inverse_root_of(view, factor)) for x, factor in both_ways(view.producer(y, "Mul"))]
    if division := view.producer(y, "Div"):
        x, divisor = operands(division, 2)
        options.append((x, _root_of(view, divisor)))
    for x, radicand in options:
        for mean, small in both_ways(view.producer(radicand, "Add")):
            square, epsilon = view.producer(_mean_of(view, mean), "Pow", "Mul"), view.scalar(small, mean)
            if square is not None and epsilon is not None and square.inputs[0] is x:
                second = square.inputs[1]
                if second is x if square.op_type == "Mul" else view.scalar(second, x) == 2:
                    return x, epsilon
    return None
