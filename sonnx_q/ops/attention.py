"""Attention and FlexAttention. Attention has a body, but one that rounds half floats at every step."""

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.copying import inline_graph
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.attention_steps import (
    capped,
    exclusion,
    join_heads,
    scores_of,
    shared_by,
    split_heads,
    weighted,
)
from sonnx_q.ops.composing import cast_like, ints, number_like, plus, positions, size_of, with_rank
from sonnx_q.ops.registry import expansion


def _mask_bias(g: Builder, mask: Value, scores: Value, keys: Value) -> Value:
    """A mask may be shorter than the keys, and then excludes the rest."""
    bias = cast_like(g, exclusion(g, mask) if dtype_of(mask) == np.bool_ else mask, scores)
    missing = g("Max", g("Sub", keys, size_of(g, mask, -1)), ints(0))
    return g("Pad", bias, g("Concat", ints(0), missing, axis=0), number_like(g, -np.inf, bias), ints(-1))


def _position_biases(
    g: Builder, queries: Value, total: Value, past: Value | None, lengths: Value | None, left: int, right: int
) -> list[Value]:
    """Exclude padding, and keys more than `left` before or `right` after the query. Negative is no limit."""
    if lengths is None and max(left, right) < 0:
        return []
    keys, places, allowed = positions(g, total), g("Unsqueeze", positions(g, queries), ints(1)), []
    if lengths is not None:
        lengths = g("Reshape", lengths, ints(-1, 1, 1, 1))
        allowed.append(g("Less", keys, lengths))
    places = plus(g, places, size_of(g, past, 2) if past else lengths and g("Sub", lengths, queries))
    if left >= 0:
        allowed.append(g("GreaterOrEqual", keys, g("Sub", places, ints(left))))
    if right >= 0:
        allowed.append(g("LessOrEqual", keys, g("Add", places, ints(right))))
    return [exclusion(g, x) for x in allowed]


@expansion("Attention")
def attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    output_count: int,
) -> tuple[Value | None, ...]:
    query, rank = with_rank(g, query, 3 if q_num_heads else 4)
    if rank == 3:
        if q_num_heads < 1 or kv_num_heads < 1:
            raise InvalidModelError("inputs of rank 3 need q_num_heads and kv_num_heads")
        query = split_heads(g, query, q_num_heads)
        key, value = split_heads(g, key, kv_num_heads), split_heads(g, value, kv_num_heads)
    if past_key or past_value:
        key, value = g("Concat", past_key, key, axis=2), g("Concat", past_value, value, axis=2)
    raw = scores_of(g, query, shared_by(g, key, query), scale)
    scores = masked = capped(g, raw, softcap)
    sizes = size_of(g, query, 2), size_of(g, key, 2)
    biases = _position_biases(
        g, *sizes, past_key, lengths, left_window_size, 0 if is_causal else right_window_size
    )
    biases = [cast_like(g, x, raw) for x in biases] + ([_mask_bias(g, mask, raw, sizes[1])] if mask else [])
    logits, is_blind = scores, None
    if biases:
        bias = plus(g, *biases)
        logits = masked = g("Add", scores, bias)
        if mask or lengths or left_window_size >= 0:  # a query may be left with no key, and then gives zeros
            is_blind = g("Equal", g("ReduceMax", bias, ints(-1)), number_like(g, -np.inf, bias))
            logits = g("Add", scores, g("Where", is_blind, number_like(g, 0, bias), bias))

    def sighted(x: Value) -> Value:
        return g("Where", is_blind, number_like(g, 0, x), x) if is_blind else x

    if softmax_precision and softmax_precision != logits.dtype:
        weights = cast_like(g, g("Softmax", g("Cast", logits, to=softmax_precision)), raw)
    else:
        weights = g("Softmax", logits)
    y = sighted(weighted(g, weights, shared_by(g, value, query)))
    shown = None
    if output_count > 3:
        stages = dict(enumerate([raw, scores, masked, sighted(weights)]))
        shown = cast_like(g, choice("qk_matmul_output_mode", qk_matmul_output_mode, stages), query)
    return cast_like(g, join_heads(g, y) if rank == 3 else y, query), key, value, shown


@expansion("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    *,
    prob_mod: ir.Graph | None = None,
    scale: float | None = None,
    score_mod: ir.Graph | None = None,
    softmax_precision: int | None = None,
) -> Value:
    scores = scores_of(g, query, shared_by(g, key, query), scale)
    if softmax_precision:
        scores = g("Cast", scores, to=softmax_precision)
    if score_mod is not None:
        [scores] = inline_graph(g, score_mod, scores)
    weights = g("Softmax", scores)
    if prob_mod is not None:
        [weights] = inline_graph(g, prob_mod, weights)
    return weighted(g, weights, shared_by(g, value, query))
