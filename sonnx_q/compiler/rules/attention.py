"""Attention with grouped heads, and rotary embedding."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import onnx_ir as ir

from sonnx_q.compiler.rules.types import FLOATS
from sonnx_q.compiler.step import Settings, Step
from sonnx_q.compiler.view import View
from sonnx_q.formats.dtypes import FLOAT32, DType
from sonnx_q.graph.nodes import both_ways, dtype_of, operands
from sonnx_q.graph.shapes import is_last_axis, rank_of, sizes_of
from sonnx_q.ops.registry import attributes


def lower(view: View, node: ir.Node) -> Step | None:
    if node.op_type not in ("MatMul", "Add") or dtype_of(node.outputs[0]) not in FLOATS:
        return None
    return _attention(view, node) if node.op_type == "MatMul" else _rotary(view, node)


def _before(view: View, value: ir.Value, op_type: str) -> ir.Value:
    node = view.producer(value, op_type, readers=1)
    return value if node is None else operands(node, 1)[0]


def _unscaled(view: View, value: ir.Value) -> tuple[ir.Value, float]:
    for x, factor in both_ways(view.producer(value, "Mul", readers=1)):
        if (number := view.scalar(factor, x)) is not None:
            return x, number
    if division := view.producer(value, "Div", readers=1):
        x, divisor = operands(division, 2)
        if number := view.scalar(divisor, x):
            return x, 1 / number
    return value, 1


def _before_zeroing_nan(view: View, value: ir.Value) -> ir.Value:
    if where := view.producer(value, "Where", readers=1):
        test, zero, x = operands(where, 3)
        if _before(view, test, "IsNaN") is x is not test and view.scalar(zero, x) == 0:
            return x
    return value


def _unmasked(view: View, scores: ir.Value) -> Iterator[tuple[ir.Value, ir.Value | None]]:
    yield scores, None
    for x, mask in both_ways(view.producer(scores, "Add", readers=1)):
        if (rank_of(mask) or 0) <= (rank_of(x) or 0):
            yield x, mask


def _repeated(view: View, value: ir.Value | None) -> tuple[ir.Value, list[ir.Value]] | None:
    """The heads that Unsqueeze, Expand and Reshape repeat, and the two shapes, which each run checks."""
    reshape = view.producer(value, "Reshape")
    expand = reshape and view.producer(reshape.inputs[0], "Expand")
    unsqueeze = expand and view.producer(expand.inputs[0], "Unsqueeze")
    if not reshape or not expand or not unsqueeze or view.integers(unsqueeze.inputs[1]) not in ([2], [-3]):
        return None
    x, wide, merged = operands(unsqueeze, 1)[0], operands(expand, 2)[1], operands(reshape, 2)[1]
    return (x, [wide, merged]) if (rank_of(x), rank_of(value), sizes_of(wide)) == (4, 4, (5,)) else None


def _uncast(view: View, value: ir.Value) -> tuple[ir.Value, set[DType | None]]:
    """What a value was before any casts, and the types other than float32 that it has been in."""
    types = {dtype_of(value)}
    while (source := _before(view, value, "Cast")) is not value:
        types.add(dtype_of(value := source))
    return value, types - {FLOAT32}


def _attention(view: View, node: ir.Node) -> Step | None:
    weights, values = operands(node, 2)
    guarded, after_softmax = _uncast(view, weights)
    result = _before_zeroing_nan(view, guarded)
    softmax = view.producer(result, "Softmax", readers=1 if result is guarded else 2)
    if softmax is None or not is_last_axis(attributes(softmax)["axis"], result):
        return None
    scores, after_mask = _uncast(view, operands(softmax, 1)[0])
    for masked, mask in _unmasked(view, scores):
        scaled, after_scale = _uncast(view, masked) if mask else (masked, after_mask)
        unscaled, scale = _unscaled(view, scaled)
        raw, after_product = _uncast(view, unscaled)
        stages = [after_product, after_scale, after_mask, after_softmax]
        halves = set().union(*stages)
        if (product := view.producer(raw, "MatMul", readers=1)) and len(halves) <= 1 and halves <= FLOATS:
            rounding: Settings = {"rounded": str(halves.pop())} if halves else {}
            rounding["stages"] = sum(bool(types) << i for i, types in enumerate(stages))
            settings = rounding | {"scale": scale, "zero_nan": result is not guarded}
            return _attention_step(view, [*operands(product, 2), values, mask], node, settings)
    return None


def _attention_step(view: View, inputs: list[Any], node: ir.Node, settings: Settings) -> Step | None:
    queries, keys, values, mask = inputs
    if dtype_of(queries) == FLOAT32:
        (queries, first), (keys, second) = _unscaled(view, queries), _unscaled(view, keys)
        settings["scale"] *= first * second
    ranks = {rank_of(x) for x in (queries, keys, values)}
    if ranks not in ({2}, {3}, {4}) or _batch_broadcasts(queries, keys, values):
        return None
    transpose = view.producer(keys, "Transpose")
    turned = transpose is not None and attributes(transpose)["perm"] == (0, 1, 3, 2)
    k, v = _repeated(view, transpose.inputs[0] if transpose and turned else None), _repeated(view, values)
    if k and v:
        return Step(
            "attention", [queries, k[0], v[0], mask, *k[1], *v[1]], node.outputs, settings | {"grouped": True}
        )
    return Step("attention", [queries, keys, values, mask], node.outputs, settings)


def _batch_broadcasts(*tensors: ir.Value) -> bool:
    """The step repeats keys and values for the queries, not the other way round."""
    leading = [(sizes_of(x) or ())[:-2] for x in tensors]
    return any(
        a == 1 and isinstance(b, int) and b != 1
        for small, large in pairwise(leading)
        for a, b in zip(small, large, strict=True)
    )


def _half_of(view: View, value: ir.Value | None) -> tuple[ir.Value, int, int] | None:
    """x, which half of its last axis `value` is, and the size of a half."""
    node = view.node_of(value)
    if value is None or node is None or node.op_type not in ("Slice", "Split"):
        return None
    x, starts, ends, axes, steps = operands(node, 5)
    size, own = (sizes_of(x) or (None,))[-1], (sizes_of(value) or (None,))[-1]
    if not isinstance(own, int) or size != 2 * own:
        return None
    if node.op_type == "Split":
        return (x, value.index() or 0, own) if len(node.outputs) == 2 else None
    first, along = view.integers(starts), view.integers(axes) or []
    simple = len(along) == 1 and view.is_constant(ends) and (steps is None or view.integers(steps) == [1])
    return (x, first != [0], own) if simple and first in ([0], [own], [-own]) else None


def _rotary(view: View, node: ir.Node) -> Step | None:
    """x * cos + concat(-second half, first half) * sin."""
    for straight, crossed in both_ways(node):
        for rotated, sin in both_ways(view.producer(crossed, "Mul")):
            concat = view.producer(rotated, "Concat")
            if not concat or len(concat.inputs) != 2 or not is_last_axis(attributes(concat)["axis"], rotated):
                continue
            negation = view.producer(concat.inputs[0], "Neg")
            second = _half_of(view, negation.inputs[0]) if negation else None
            if not second or not second[1] or _half_of(view, concat.inputs[1]) != (second[0], 0, second[2]):
                continue
            for x, cos in both_ways(view.producer(straight, "Mul")):
                if x is second[0] and all((sizes_of(table) or (1,))[-1] != 1 for table in (cos, sin)):
                    return Step("rotate", [x, cos, sin], node.outputs, {"half": second[2]})
    return None
