"""Layer and RMS normalization along the last axis."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32
from sonnx_q.graph.nodes import both_ways, dtype_of, operands
from sonnx_q.graph.shapes import is_last_axis, sizes_of
from sonnx_q.ops.registry import attributes
from sonnx_q.passes.analysis import Analysis
from sonnx_q.passes.fuse.fusion import Fusion

_ONE = np.ones((), FLOAT32)


def recognise(fusion: Fusion, node: ir.Node) -> ir.Value | None:
    analysis, y = fusion.analysis, node.outputs[0]
    if dtype_of(y) != FLOAT32:
        return None
    if folded := _folded_as_batch_norm(analysis, y):
        x, gain, bias, epsilon = folded
        return fusion.node("LayerNormalization", x, gain, bias, epsilon=epsilon)
    for scaled, shift in _with_row(analysis, y, "Add"):
        for unit, scale in _with_row(analysis, scaled, "Mul"):
            if (found := _normalized(analysis, unit)) is None:
                continue
            x, epsilon = found
            if source := _centred(analysis, x):
                return fusion.node("LayerNormalization", source, scale or _ONE, shift, epsilon=epsilon)
            if shift is None:
                return fusion.node("RMSNormalization", x, scale or _ONE, epsilon=epsilon)
    return None


def _is_row(analysis: Analysis, row: ir.Value, x: ir.Value) -> bool:
    """Whether it is a constant that varies only along the last axis of `x`."""
    sizes, own = sizes_of(row), sizes_of(x)
    fits = sizes and own and len(sizes) <= len(own) and set(sizes[:-1]) <= {1} and own[-1] != 1
    return bool(fits) and analysis.is_constant(row)


def _folded_as_batch_norm(
    analysis: Analysis, y: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value, float] | None:
    """TensorFlow's x * f + (bias - mean * f), where f = gain / sqrt(variance + epsilon)."""
    for scaled, offset in both_ways(analysis.producer(y, "Add")):
        if (difference := analysis.producer(offset, "Sub")) is None:
            continue
        bias, scaled_mean = operands(difference, 2)
        for x, factor in both_ways(analysis.producer(scaled, "Mul")):
            means = both_ways(analysis.producer(scaled_mean, "Mul"))
            if not any(other is factor and _mean_of(analysis, mean) is x for mean, other in means):
                continue
            for inverse, gain in both_ways(analysis.producer(factor, "Mul")):
                found = _mean_square(analysis, _inverse_root_of(analysis, inverse))
                is_affine = _is_row(analysis, gain, x) and _is_row(analysis, bias, x)
                if found and is_affine and _centred(analysis, found[0]) is x:
                    return x, gain, bias, found[1]
    return None


def _with_row(analysis: Analysis, y: ir.Value, op_type: str) -> Iterator[tuple[ir.Value, ir.Value | None]]:
    """`y` as a value combined with a constant along its last axis, and as itself."""
    for x, row in both_ways(analysis.producer(y, op_type)):
        if _is_row(analysis, row, x) and analysis.reader_count(x) == 1:
            yield x, row
    yield y, None


def _mean_of(analysis: Analysis, value: ir.Value | None) -> ir.Value | None:
    node = analysis.producer(value, "ReduceMean")
    if node is None or not attributes(node)["keepdims"]:
        return None
    x, axes = operands(node, 2)
    listed = analysis.integers(axes) or []
    return x if len(listed) == 1 and is_last_axis(listed[0], x) else None


def _centred(analysis: Analysis, value: ir.Value) -> ir.Value | None:
    """x, if the value is x - mean(x)."""
    if (node := analysis.producer(value, "Sub")) is None:
        return None
    x, mean = operands(node, 2)
    return x if _mean_of(analysis, mean) is x else None


def _root_of(analysis: Analysis, value: ir.Value) -> ir.Value | None:
    node = analysis.producer(value, "Sqrt")
    return None if node is None else node.inputs[0]


def _inverse_root_of(analysis: Analysis, value: ir.Value) -> ir.Value | None:
    node = analysis.producer(value, "Reciprocal", "Div", "Pow")
    if node is None:
        return None
    a, b = operands(node, 2)
    if node.op_type == "Pow":
        return a if analysis.scalar(b, a) == -0.5 else None
    return _root_of(analysis, b or a) if b is None or analysis.scalar(a, b) == 1 else None


def _mean_square(analysis: Analysis, value: ir.Value | None) -> tuple[ir.Value, float] | None:
    """x and epsilon, if the value is mean(x * x) + epsilon."""
    for mean, small in both_ways(analysis.producer(value, "Add")):
        square = analysis.producer(_mean_of(analysis, mean), "Pow", "Mul")
        if square is None or (epsilon := analysis.scalar(small, mean)) is None:
            continue
        x, second = operands(square, 2)
        is_square = second is x if square.op_type == "Mul" else analysis.scalar(second, x) == 2
        if is_square:
            return x, epsilon
    return None


def _normalized(analysis: Analysis, y: ir.Value) -> tuple[ir.Value, float] | None:
    """x and epsilon, if y is x / sqrt(mean(x * x) + epsilon)."""
    options = [
        (x, _inverse_root_of(analysis, factor)) for x, factor in both_ways(analysis.producer(y, "Mul"))
    ]
    if division := analysis.producer(y, "Div"):
        x, divisor = operands(division, 2)
        options.append((x, _root_of(analysis, divisor)))
    for x, radicand in options:
        if (found := _mean_square(analysis, radicand)) and found[0] is x:
            return found
    return None
