"""Scaled dot-product attention: the one operator that every fused or spelled-out attention becomes."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import DType
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import operands
from sonnx_q.graph.shapes import new_symbol, rank_of, sizes_of
from sonnx_q.ops.composing import (
    cast_like,
    ints,
    known_size,
    number_like,
    plus,
    positions,
    size_of,
    times,
    widened,
)
from sonnx_q.ops.registry import INTERNAL, expansion

_FLOAT = int(ir.DataType.FLOAT)


def split_heads(g: Builder, x: Value, heads: int) -> Value:
    """[batch, tokens, heads * size] as [batch, heads, tokens, size]."""
    width = known_size(x, -1)
    return g(
        "Transpose", g("Reshape", x, ints(0, 0, heads, width // heads if width else -1)), perm=(0, 2, 1, 3)
    )


def join_heads(g: Builder, x: Value) -> Value:
    width = (known_size(x, 1) or 0) * (known_size(x, 3) or 0)
    return g("Reshape", g("Transpose", x, perm=(0, 2, 1, 3)), ints(0, 0, width or -1))


def shared_by(g: Builder, x: Value, query: Value) -> Value:
    """Key or value heads, each repeated for its group of query heads."""
    own, wanted = known_size(x, 1), known_size(query, 1)
    if own is not None and own == wanted:
        return x
    heads, one = size_of(g, query, 1), ints(1)
    if own and wanted:
        repeats = g.constant(ints(1, 1, wanted // own, 1, 1))
    else:
        repeats = g("Concat", g("Div", heads, size_of(g, x, 1)), one, one, axis=0)
    shape = g("Concat", size_of(g, x, 0), heads, size_of(g, x, 2), size_of(g, x, 3), axis=0)
    return g("Reshape", g("Expand", g("Unsqueeze", x, ints(2)), repeats), shape, allowzero=1)


def scores_of(g: Builder, query: Value, key: Value, scale: float | None) -> Value:
    """Scaled dot products, in float32 at least. Without a scale, it is one over the root of the head size."""
    products = g("MatMul", widened(g, query), transposed(g, widened(g, key)))
    if scale is None and (size := known_size(query, -1)):
        scale = size**-0.5
    if scale is not None:
        return times(g, products, scale)
    return g("Div", products, g("Sqrt", cast_like(g, size_of(g, query, -1), products)))


def transposed(g: Builder, matrices: Value) -> Value:
    rank = rank_of(matrices) or 4
    return g("Transpose", matrices, perm=(*range(rank - 2), rank - 1, rank - 2))


def weighted(g: Builder, weights: Value, value: Value) -> Value:
    return cast_like(g, g("MatMul", weights, cast_like(g, value, weights)), value)


def exclusion(g: Builder, allowed: Value, penalty: float = -np.inf) -> Value:
    """What to add to the scores so that only the allowed keys count."""
    return g("Where", allowed, np.float32(0), np.float32(penalty))


def _masked(g: Builder, scores: Value, mask: Value, kind: str, fill: float) -> Value:
    if kind in ("add", "at_least"):
        return g("Add" if kind == "add" else "Max", scores, cast_like(g, mask, scores))
    choices = (scores, number_like(g, fill, scores))
    return g("Where", mask, *(choices if kind == "keep_where" else choices[::-1]))


def _softmax_with_sink(g: Builder, logits: Value, sink: Value) -> Value:
    shape = g("Concat", g("Shape", logits, end=-1), ints(1), axis=0)
    column = g("Expand", cast_like(g, sink, logits), shape)
    return g("Slice", g("Softmax", g("Concat", logits, column, axis=-1)), ints(0), ints(-1), ints(-1))


class Stages(NamedTuple):
    scores: Value
    capped: Value
    logits: Value
    weights: Value
    output: Value


def attention_stages(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    first: Value | None = None,
    end: Value | None = None,
    sink: Value | None = None,
    *masks: Value,
    scale: float | None = None,
    softcap: float = 0.0,
    grouped: int = 0,
    mask_kinds: Sequence[str] = (),
    fills: Sequence[float] = (),
    empty_rows: str = "nan",
    rounded: int = _FLOAT,
    rounds: Collection[str] = (),
    softmax_type: int | None = None,
) -> Stages:
    """softmax(masks(softcap * tanh(q k' * scale / softcap))) v, computed in float32 at least.

    - `first`, `end` and `sink` broadcast to [..., queries, 1]. A query attends to the keys in [first, end).
      A sink is one more logit, which takes its share of the weight and has no value.
    - A mask's kind is "add" (the default), "at_least", "keep_where" or "fill_where". The last two put
      their entry of `fills` in place of a score.
    - With `grouped`, each head of keys and values serves a run of query heads. Otherwise heads broadcast.
    - `empty_rows` is "nan", "zero_if_masked" (zeros where all keys are excluded) or "zero_if_nan".
    - `rounds` names the stages that a half-precision graph rounds to the type `rounded`: "product", "scale",
      "masks" and "softmax".
    """

    def after(stage: str, x: Value) -> Value:
        return g("Cast", g("Cast", x, to=rounded), to=_FLOAT) if stage in rounds else x

    if grouped:
        key, value = shared_by(g, key, query), shared_by(g, value, query)
    if "product" in rounds:
        scores = times(g, after("product", scores_of(g, query, key, 1)), 1 if scale is None else scale)
    else:
        scores = scores_of(g, query, key, scale)
    scores = after("scale", scores)
    capped = times(g, g("Tanh", times(g, scores, 1 / softcap)), softcap) if softcap else scores

    keys = (first or end) and positions(g, size_of(g, key, -2))
    bounds = [(test, x) for test, x in (("GreaterOrEqual", first), ("Less", end)) if x is not None]
    exclusions = [cast_like(g, exclusion(g, g(test, keys, x)), capped) for test, x in bounds]
    logits, is_fully_masked = capped, None
    if empty_rows == "zero_if_masked":
        bias = plus(g, *exclusions, *(cast_like(g, mask, capped) for mask in masks))
        is_fully_masked = g("Equal", g("ReduceMax", bias, ints(-1)), number_like(g, -np.inf, bias))
        # Such a row gets no bias, since NaN weights would spoil the gradients of all rows.
        logits, usable = g("Add", capped, bias), g("Add", capped, _zero_where(g, is_fully_masked, bias))
    else:
        for i, mask in enumerate(masks):
            kind, fill = mask_kinds[i] if mask_kinds else "add", fills[i] if fills else 0
            logits = after("masks", _masked(g, logits, mask, kind, fill))
        logits = usable = plus(g, logits, *exclusions)

    if softmax_type is not None:
        usable = g("Cast", usable, to=softmax_type)
    weights = g("Softmax", usable) if sink is None else _softmax_with_sink(g, usable, sink)
    weights = after("softmax", cast_like(g, weights, scores))
    if empty_rows == "zero_if_nan":
        weights = _zero_where(g, g("IsNaN", weights), weights)
    output = _zero_where(g, is_fully_masked, weighted(g, weights, value))
    return Stages(scores, capped, logits, _zero_where(g, is_fully_masked, weights), output)


def _zero_where(g: Builder, condition: Value | None, x: Value) -> Value:
    return x if condition is None else g("Where", condition, number_like(g, 0, x), x)


@expansion("SDPA", domain=INTERNAL)
def sdpa(g: Builder, *inputs: Any, **options: Any) -> Value:
    return attention_stages(g, *inputs, **options).output


@sdpa.types
def _(
    query: DType | None, key: DType | None, value: DType | None, *others: Any, **options: Any
) -> list[DType | None]:
    return [value]


@sdpa.shapes
def _(node: ir.Node) -> None:
    query, key, value = map(sizes_of, operands(node, 3))
    if query and key and value and len(query) == len(key) == len(value):
        # Only a size that is known not to be 1 is safe from broadcasting.
        is_grouped = node.attributes.get_int("grouped", 0)
        leading = [
            n
            if (isinstance(n, int) and n != 1) or {m, o} <= {n, 1} or (is_grouped and axis == 1)
            else new_symbol()
            for axis, (n, m, o) in enumerate(zip(query[:-2], key, value, strict=False))
        ]
        node.outputs[0].shape = ir.Shape([*leading, query[-2], value[-1]])


def attend(g: Builder, *inputs: Value | None, **options: Any) -> Value:
    return g("SDPA", *inputs, domain=INTERNAL, **options)


@expansion("GroupedHeads", domain=INTERNAL)
def grouped_heads(g: Builder, x: Value, shape: Value, query: Value, *, allowzero: int = 0) -> Value:
    """The Reshape that gives keys or values as many heads as `query` has.

    Only a grouped SDPA reads it, so its kernel may leave heads that are merely repeated as they were.
    """
    return g("Reshape", x, shape, allowzero=allowzero)


@grouped_heads.types
def _(x: DType | None, *others: Any, **options: Any) -> list[DType | None]:
    return [x]
