"""Attention. Its stages are peeled off the last MatMul, the last first:

    MatMul(q, k') -> scale -> softcap -> masks -> sink -> Softmax -> guard -> MatMul(weights, v)

All but the products and the Softmax are optional, and Casts may stand between any two.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, FLOATS, onnx_type
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import entries_of, is_last_axis, rank_of, sizes_of
from sonnx_q.kernels.attention import MOST_MASKS
from sonnx_q.ops.registry import INTERNAL, attributes
from sonnx_q.passes.analysis import Analysis
from sonnx_q.passes.fuse.fusion import Fusion
from sonnx_q.passes.fuse.logits import Mask, logits_of, uncast, unscaled_fully
from sonnx_q.passes.fuse.merged_heads import merge_heads, only_splits_heads, split_heads


def _without_nan_guard(analysis: Analysis, value: ir.Value) -> ir.Value:
    """x, where the value is Where(IsNaN(x), 0, x)."""
    if where := analysis.producer(value, "Where", readers=1):
        condition, zero, x = operands(where, 3)
        test = analysis.producer(condition, "IsNaN", readers=1)
        if test and operands(test, 1) == [x] and analysis.scalar(zero, x) == 0:
            return x
    return value


def _without_row_guard(analysis: Analysis, value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """x and the condition, where the value is x with whole rows set to 0, as ONNX's Attention does."""
    if where := analysis.producer(value, "Where", readers=1):
        condition, zero, x = operands(where, 3)
        sizes = sizes_of(condition)
        is_by_row = sizes and sizes[-1] == 1 and len(sizes) <= (rank_of(x) or 0)
        if is_by_row and analysis.scalar(zero, x) == 0 and analysis.reader_count(x) == 1:
            return x, condition
    return value, None


def _zeroed(fusion: Fusion, y: ir.Value, rows: ir.Value) -> ir.Value:
    """Times 0, and not replaced by it, since zero weights let NaN in the values through."""
    like = ir.Value(name=rows.name, type=y.type, shape=rows.shape)
    factor = fusion.node("Where", rows, np.zeros((), dtype_of(y)), np.ones((), dtype_of(y)), like=like)
    return fusion.node("Mul", y, factor)


def _without_last_column(analysis: Analysis, value: ir.Value) -> ir.Value:
    """x, where the value is x[..., :-1]."""
    if node := analysis.producer(value, "Slice", readers=1):
        x, *settings = operands(node, 5)
        starts, ends, axes, steps = map(analysis.integers, settings)
        is_last = axes is not None and len(axes) == 1 and is_last_axis(axes[0], x)
        if is_last and (starts, ends) == ([0], [-1]) and (settings[3] is None or steps == [1]):
            return x
    return value


def _without_shift(analysis: Analysis, value: ir.Value) -> ir.Value:
    """x, where the value is x - max(x) along the last axis, which a softmax ignores."""
    if dtype_of(value) == FLOAT32 and (node := analysis.producer(value, "Sub", readers=1)):
        x, shift = operands(node, 2)
        largest = analysis.producer(shift, "ReduceMax", readers=1)
        if largest and operands(largest, 1) == [x] and attributes(largest)["keepdims"]:
            axes = analysis.integers(operands(largest, 2)[1]) or []
            return (
                x if len(axes) == 1 and is_last_axis(axes[0], x) and analysis.reader_count(x) == 2 else value
            )
    return value


def _split_sink(analysis: Analysis, value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    node = analysis.producer(value, "Concat")
    if node is None or len(node.inputs) != 2 or not is_last_axis(attributes(node)["axis"], value):
        return None
    logits, sink = operands(node, 2)
    return (
        (logits, sink) if (sizes_of(sink) or (0,))[-1] == 1 and analysis.reader_count(logits) == 1 else None
    )


def _untransposed(analysis: Analysis, value: ir.Value) -> ir.Value | None:
    """x, where the value is x with its last two axes swapped. PyTorch does that between two Reshapes."""
    rank = rank_of(value) or 0
    if (node := analysis.producer(value, "Transpose")) is not None:
        return node.inputs[0] if attributes(node)["perm"] == (*range(rank - 2), rank - 1, rank - 2) else None
    outer = analysis.producer(value, "Reshape")
    if outer is None or analysis.producer(outer.inputs[0], "Transpose") is None:
        return None
    inner = analysis.producer(_untransposed(analysis, operands(outer, 1)[0]), "Reshape")
    if inner is None or (sizes := sizes_of(inner.inputs[0])) is None or len(sizes) != rank:
        return None
    flat, target = entries_of(inner.inputs[1]), entries_of(outer.inputs[1])
    if flat is None or target is None or 0 in sizes:
        return None
    swaps = flat.tolist()[-2:] == [*sizes[-2:]] and target.tolist() == [*sizes[:-2], sizes[-1], sizes[-2]]
    return inner.inputs[0] if swaps else None


def _repeating(analysis: Analysis, value: ir.Value | None) -> ir.Node | None:
    """The Reshape with which heads are repeated: of [batch, KV heads, repeats, tokens, size]."""
    reshape = analysis.producer(value, "Reshape")
    source = reshape and analysis.producer(reshape.inputs[0], "Expand", "Tile")
    return reshape if source and rank_of(value) == 4 and rank_of(source.outputs[0]) in (5, None) else None


def _grouped(fusion: Fusion, reshape: ir.Node, query: ir.Value) -> ir.Value:
    [y] = reshape.outputs
    batch, _, tokens, size = sizes_of(y) or ()
    like = ir.val(str(y.name), y.dtype, [batch, None, tokens, size])  # its kernel may give fewer heads
    return fusion.node(
        "GroupedHeads", *reshape.inputs, query, domain=INTERNAL, like=like, **attributes(reshape)
    )


def _heads(
    fusion: Fusion, query: ir.Value, turned_key: ir.Value, value: ir.Value
) -> tuple[list[ir.Value], bool]:
    """The keys and the values as SDPA takes them, and whether they are grouped."""
    analysis = fusion.analysis
    key = _untransposed(analysis, turned_key)
    reshapes = [node for x in (key, value) if (node := _repeating(analysis, x))]
    heads = [(sizes_of(x) or (0, 0))[1] for x in (query, turned_key, value)]
    if len(reshapes) == 2 and len({n for n in heads if isinstance(n, int)}) <= 1:
        return [_grouped(fusion, reshape, query) for reshape in reshapes], True
    if key is None:
        *leading, size, keys = sizes_of(turned_key) or ()
        order = (*range(len(leading)), len(leading) + 1, len(leading))
        like = ir.Value(name=turned_key.name, type=turned_key.type, shape=ir.Shape([*leading, keys, size]))
        key = fusion.node("Transpose", turned_key, like=like, perm=order)
    return [key, value], False


def recognise(fusion: Fusion, node: ir.Node) -> ir.Value | None:
    analysis, (weights, value) = fusion.analysis, operands(node, 2)
    weights, after_guard = uncast(analysis, weights)
    weights, zeroed_rows = _without_row_guard(analysis, weights)
    guarded, after_softmax = uncast(analysis, weights)
    unguarded = _without_nan_guard(analysis, guarded)
    result = _without_last_column(analysis, unguarded)
    softmax = analysis.producer(result, "Softmax", readers=1 if guarded is unguarded else 2)
    if softmax is None or not is_last_axis(attributes(softmax)["axis"], result):
        return None
    [shifted] = operands(softmax, 1)
    scores, sink = _without_shift(analysis, shifted), None
    if analysis.reader_count(shifted) > 1:
        return None
    if result is not unguarded:
        if (parts := _split_sink(analysis, scores)) is None:
            return None
        scores, sink = parts
    merge = analysis.producer(scores, "Reshape", readers=1)
    if (logits := logits_of(analysis, operands(merge, 1)[0] if merge else scores)) is None:
        return None

    narrowed = logits.narrowed | {"softmax": after_softmax | after_guard}
    types = set().union(*narrowed.values())
    query, turned_key = operands(logits.product, 2)
    ranks = {rank_of(x) for x in (query, turned_key, value)}
    if len(types) > 1 or not {*types, dtype_of(value)} <= FLOATS or ranks not in ({2}, {3}, {4}):
        return None
    if analysis.is_constant(turned_key) or analysis.is_constant(value):  # weights have kernels of their own
        return None
    split = logits.split
    if (split or merge) and not (
        split
        and merge
        and sink is None
        and only_splits_heads(analysis, split, merge, [query, turned_key, value])
    ):
        return None
    if zeroed_rows is not None:
        if split or sink or len(logits.masks) == MOST_MASKS:
            return None
        logits.masks.append(Mask(zeroed_rows, "fill_where", 0.0))  # any finite weights will do
    if dtype_of(query) == FLOAT32 and not narrowed["product"]:
        (query, first), (turned_key, second) = (unscaled_fully(analysis, x) for x in (query, turned_key))
        logits.scale *= first * second
    heads, grouped = _heads(fusion, query, turned_key, value)
    options: dict[str, Any] = {
        "scale": float(logits.scale),
        "softcap": float(logits.softcap),
        "grouped": int(grouped),
        "mask_kinds": [mask.kind for mask in logits.masks],
        "fills": [mask.fill for mask in logits.masks],
        "empty_rows": "nan" if guarded is unguarded else "zero_if_nan",
        "rounded": int(onnx_type(next(iter(types), None) or FLOAT32)),
        "rounds": [stage for stage, own in narrowed.items() if own],
    }
    masks = [mask.value for mask in logits.masks]
    if not (split and merge):
        y = fusion.node("SDPA", query, *heads, None, None, sink, *masks, domain=INTERNAL, **options)
        return y if zeroed_rows is None else _zeroed(fusion, y, zeroed_rows)
    apart = [split_heads(fusion, x, split) for x in (query, *heads)]
    like = ir.val(
        str(node.outputs[0].name), value.dtype, [None, None, *(sizes_of(node.outputs[0]) or ())[-2:]]
    )
    y = fusion.node("SDPA", *apart, None, None, None, *masks, domain=INTERNAL, like=like, **options)
    return merge_heads(fusion, y, merge)
