"""Attention and FlexAttention. Attention has a body, but one that rounds half floats at every step."""

from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import FLOAT32, is_float
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.copying import inline_graph
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.composing import cast_like, ints, number_like, plus, positions, size_of, with_rank
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.sdpa import (
    attend,
    attention_stages,
    exclusion,
    join_heads,
    scores_of,
    shared_by,
    split_heads,
    weighted,
)


def _mask_bias(g: Builder, mask: Value, key: Value) -> Value:
    """A mask may be shorter than the keys, and then excludes the rest."""
    bias = exclusion(g, mask) if dtype_of(mask) == np.bool_ else mask
    if not is_float(dtype_of(bias) or FLOAT32):
        bias = cast_like(g, bias, key)
    missing = g("Max", g("Sub", size_of(g, key, 2), size_of(g, mask, -1)), ints(0))
    return g("Pad", bias, g("Concat", ints(0), missing, axis=0), number_like(g, -np.inf, bias), ints(-1))


def _key_bounds(
    g: Builder, query: Value, past: Value | None, lengths: Value | None, left: int, right: int
) -> tuple[Value | None, Value | None]:
    """Exclude padding, and keys more than `left` before or `right` after the query. Negative is no limit."""
    lengths = lengths and g("Reshape", lengths, ints(-1, 1, 1, 1))
    if max(left, right) < 0:
        return None, lengths
    queries = size_of(g, query, 2)
    offset = size_of(g, past, 2) if past else lengths and g("Sub", lengths, queries)
    places = plus(g, g("Unsqueeze", positions(g, queries), ints(1)), offset)
    first = g("Sub", places, ints(left)) if left >= 0 else None
    end = g("Add", places, ints(right + 1)) if right >= 0 else None
    return first, g("Min", end, lengths) if end and lengths else end or lengths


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
    bounds = _key_bounds(g, query, past_key, lengths, left_window_size, 0 if is_causal else right_window_size)
    inputs: list[Any] = [query, key, value, *bounds, None, *([_mask_bias(g, mask, key)] if mask else [])]
    may_lack_keys = mask or lengths or left_window_size >= 0
    options: dict[str, Any] = {
        "scale": scale or None,
        "softcap": softcap,
        "grouped": 1,
        "empty_rows": "zero_if_masked" if may_lack_keys else "nan",
    }
    usual_type = ir.DataType.DOUBLE if query.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    softmax_type = softmax_precision if softmax_precision not in (None, 0, usual_type) else None
    shown = None
    if output_count > 3 or softmax_type:
        stages = attention_stages(g, *inputs, softmax_type=softmax_type, **options)
        y = stages.output
        shown = cast_like(
            g, choice("qk_matmul_output_mode", qk_matmul_output_mode, dict(enumerate(stages[:4]))), query
        )
    else:
        y = attend(g, *inputs, **options)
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
    if score_mod is None and prob_mod is None and not softmax_precision:
        return attend(g, query, key, value, scale=scale or None, grouped=1)
    scores = scores_of(g, query, shared_by(g, key, query), scale or None)
    if softmax_precision:
        scores = g("Cast", scores, to=softmax_precision)
    if score_mod is not None:
        [scores] = inline_graph(g, score_mod, scores)
    weights = g("Softmax", scores)
    if prob_mod is not None:
        [weights] = inline_graph(g, prob_mod, weights)
    return weighted(g, weights, shared_by(g, value, query))
