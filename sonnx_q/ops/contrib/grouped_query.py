"""ONNX Runtime's attention for language models: GroupQueryAttention."""

from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.formats.dtypes import E4M3, Array, DType
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.shapes import new_symbol, sizes_of
from sonnx_q.ops.arguments import check_choice, choice
from sonnx_q.ops.composing import (
    cast_like,
    has_same_size,
    ints,
    known_size,
    number_like,
    positions,
    size_of,
)
from sonnx_q.ops.contrib.cache_forms import Codes, Window, codes_of, window_of
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.contrib.rotary import rotated
from sonnx_q.ops.registry import INTERNAL, Gradients, expansion
from sonnx_q.ops.requirements import check_pairs, refuse, require
from sonnx_q.ops.sdpa import (
    attend,
    attention_stages,
    join_heads,
    split_heads,
)


@expansion("KVAppend", domain=INTERNAL)
def kv_append(g: Builder, past: Value, new: Value, starts: Value, total: Value) -> Value:
    """Each sequence's past, then its new tokens, then zeros, in a buffer as long as `past` or `total`."""
    missing = g("Max", g("Sub", total, size_of(g, past, 2)), ints(0))
    grown = g("Pad", past, g("Concat", ints(0), missing, axis=0), None, ints(2))
    slots = g("Unsqueeze", positions(g, size_of(g, grown, 2)), ints(1))
    is_past = g("Less", slots, g("Reshape", starts, ints(-1, 1, 1, 1)))
    return g("TensorScatter", g("Where", is_past, grown, number_like(g, 0, new)), new, starts)


@kv_append.on_arrays
def _(past: Array, new: Array, starts: Array, total: Array) -> Array:
    length, tokens = max(past.shape[2], total.item()), new.shape[2]
    fits = past.shape[:2] == new.shape[:2] and past.shape[3:] == new.shape[3:]
    if not fits or starts.shape != new.shape[:1]:
        raise InputError(f"a cache of shape {past.shape} cannot take {new.shape} at {starts.tolist()}")
    y = np.zeros((*past.shape[:2], length, *past.shape[3:]), past.dtype)
    for i, start in enumerate(starts.tolist()):
        if not 0 <= start <= length - tokens:
            raise InputError(f"{tokens} tokens from {start} on do not fit a cache of {length}")
        kept = min(start, past.shape[2])
        y[i, :, :kept], y[i, :, start : start + tokens] = past[i, :, :kept], new[i]
    return y


@kv_append.gradient
def _(dy: Array, y: Array, past: Array, new: Array, starts: Array, total: Array) -> Gradients:
    def of_new() -> Array:
        places = starts[:, None] + np.arange(new.shape[2])
        return dy[np.arange(len(dy))[:, None], :, places].swapaxes(1, 2)

    def of_past() -> Array:
        is_kept = np.arange(past.shape[2])[:, None] < starts.reshape(-1, 1, 1, 1)
        return np.where(is_kept, dy[:, :, : past.shape[2]], 0)

    return [of_past, of_new]


@kv_append.types
def _(past: DType | None, *others: DType | None) -> list[DType | None]:
    return [past]


@kv_append.shapes
def _(node: ir.Node) -> None:
    if sizes := sizes_of(node.inputs[1]):
        node.outputs[0].shape = ir.Shape([*sizes[:2], new_symbol(), *sizes[3:]])


def _check_masking(causal: int, window_size: int, has_window_cache: int, query_lengths: Value | None) -> None:
    check_choice("causal", causal, (0, 1))
    if not causal and (window_size != -1 or query_lengths):
        raise InvalidModelError("local_window_size and query_seqlens need causal attention")
    if has_window_cache and window_size < 1:
        raise InvalidModelError(f"sliding_window_cache needs a local_window_size above 0, not {window_size}")


def _in_heads(
    g: Builder, query: Value, key: Value | None, value: Value | None, heads: int, kv_heads: int
) -> tuple[Value, ...]:
    if kv_heads < 1 or heads < 1 or heads % kv_heads:
        raise InvalidModelError(f"num_heads is {heads}; expected a multiple of kv_num_heads, {kv_heads}")
    if key is None or value is None:
        packed = split_heads(g, query, heads + 2 * kv_heads)
        return g.many(3, "Split", packed, ints(heads, kv_heads, kv_heads), axis=1)
    queries = split_heads(g, query, heads)
    if has_same_size(query, key, 1) or known_size(key, -1):
        return queries, split_heads(g, key, kv_heads), split_heads(g, value, kv_heads)
    shape = g("Concat", ints(0, 0, kv_heads), size_of(g, queries, 3), axis=0)  # no keys would leave a -1 open
    return queries, *(g("Transpose", g("Reshape", x, shape), perm=(0, 2, 1, 3)) for x in (key, value))


def starts_of(g: Builder, lengths: Value, rows: Value, unpadded: Value | None = None) -> Value:
    """Where the last `rows` of each sequence begin, or its last `unpadded` if the rest is padding."""
    if unpadded is None:
        return g("Max", g("Sub", lengths, rows), ints(0))  # a first prompt may be padded on the right
    unpadded = g("Cast", unpadded, to=7)
    holds = g(
        "And", g("GreaterOrEqual", unpadded, ints(0)), g("LessOrEqual", unpadded, g("Min", rows, lengths))
    )
    message = "query_seqlens must be from 0 to the number of keys, and at most seqlens_k + 1"
    return require(g, g("Sub", lengths, unpadded), holds, message)


def _given_places(g: Builder, places: Value, tokens: Value, total: Value | None) -> Value:
    """A first prompt, whose `tokens` are the `total`, counts on from the first entry of position_ids."""
    places = g("Slice", places, ints(0), tokens, ints(1))
    if total is None:
        return places
    counts, start = positions(g, tokens), g("Slice", places, ints(0, 0), ints(1, 1))
    return g("Add", g("Where", g("Equal", tokens, total), start, g("Sub", places, counts)), counts)


def _cached(
    g: Builder,
    past: Value | None,
    new: Value,
    starts: Value,
    total: Value,
    codes: Codes | None,
    window: Window | None,
) -> tuple[Value, Value]:
    """The `total` rows to attend to, and the present cache."""
    cache = stored = codes.encode(g, new) if codes else new
    if codes and codes.dtype == E4M3:  # which ONNX's Slice and Where do not take
        past, cache = past and g("Cast", past, to=1), g("Cast", cache, to=1)
    if past is not None:
        if len({dtype_of(past), dtype_of(cache)} - {None}) > 1:
            raise InvalidModelError(f"the cache is {dtype_of(past)}, but its new rows are {dtype_of(cache)}")
        room = g("Add", total, ints(1)) if window else total
        cache = g("KVAppend", past, cache, starts, room, domain=INTERNAL)
    # A shared cache is read where it lies.
    rows = g("Slice", past if past and known_size(new, 2) == 0 else cache, ints(0), total, ints(2))
    present = window.present(g, cache) if window else cache
    return (codes.decode(g, rows), cast_like(g, present, stored)) if codes else (rows, present)


def _with_scores(g: Builder, stage: int, inputs: list[Any], options: dict[str, Any]) -> tuple[Value, Value]:
    """The output, and the scores before or after the softmax. Keys that a query cannot see score 0."""
    query, keys, _, first, end, *_ = inputs
    stages, columns = attention_stages(g, *inputs, **options), positions(g, size_of(g, keys, 2))
    is_seen = g("Less", columns, end)
    if first is not None:
        is_seen = g("And", is_seen, g("GreaterOrEqual", columns, first))
    scores = choice("qk_output", stage, {1: stages.logits, 2: stages.weights})
    return stages.output, cast_like(g, g("Where", is_seen, scores, number_like(g, 0, scores)), query)


@expansion("GroupQueryAttention", domain=DOMAIN)
def group_query_attention(
    g: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_places: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    places: Value | None = None,
    bias: Value | None = None,
    sink: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
    query_lengths: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float | None = None,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Value, Value, Value, Value | None]:
    _check_masking(causal, local_window_size, sliding_window_cache, query_lengths)
    check_pairs(key=(key, value), past_key=(past_key, past_value), q_norm_weight=(query_norm, key_norm))
    query, key, value = _in_heads(g, query, key, value, num_heads, kv_num_heads)
    if query_norm is not None:
        query = g("RMSNormalization", query, query_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)
        key = g("RMSNormalization", key, key_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)

    tokens, total = size_of(g, query, 2), g("Reshape", g("Cast", total, to=7), ints(1))
    added = tokens if has_same_size(query, key, 2) else size_of(g, key, 2)  # none, if the cache is shared
    lengths = g("Add", g("Reshape", g("Cast", last_places, to=7), ints(-1)), ints(1))
    if past_key is None:
        lengths = require(
            g, lengths, g("LessOrEqual", lengths, added), "seqlens_k counts a past, but there is none"
        )
    starts = starts_of(g, lengths, tokens, query_lengths)
    appends_at = starts if added is tokens else starts_of(g, lengths, added, query_lengths)
    own_places = g("Add", g("Unsqueeze", starts, ints(1)), positions(g, tokens))
    if do_rotary:
        if cos is None or sin is None:
            raise InvalidModelError("do_rotary needs cos_cache and sin_cache")
        if places is not None:
            places = _given_places(g, places, tokens, None if query_lengths else total)
        places = places or own_places
        key_places = places if added is tokens else g("Slice", places, ints(0), added, ints(1))
        query = rotated(g, query, places, cos, sin, rotary_interleaved)
        key = rotated(g, key, key_places, cos, sin, rotary_interleaved)

    window = None
    if sliding_window_cache:
        if past_key is None:
            raise InvalidModelError("sliding_window_cache needs past_key and past_value")
        refuse(**{"qk_output with sliding_window_cache": qk_output})
        if added is not tokens:
            lengths = require(
                g, lengths, g("Equal", added, tokens), "a sliding-window cache cannot be shared"
            )
        window = window_of(g, past_key, local_window_size, starts, tokens, lengths)
        # From here on, positions count from the first row of the staged cache.
        appends_at, lengths = (g("Sub", x, window.dropped) for x in (starts, lengths))
        own_places = g("Sub", own_places, g("Unsqueeze", window.dropped, ints(1)))
        total, bias = window.staged, bias and window.columns(g, bias)
    elif past_key is not None and added is not tokens:
        fits = g("LessOrEqual", g("Sub", total, added), size_of(g, past_key, 2))
        total = require(g, total, fits, "total_sequence_length is more than the past and the new keys hold")

    key_codes = codes_of(g, "k", past_key, key_scale, k_quant_type, kv_cache_bit_width, kv_num_heads)
    value_codes = codes_of(g, "v", past_value, value_scale, v_quant_type, kv_cache_bit_width, kv_num_heads)
    keys, present_key = _cached(g, past_key, key, appends_at, total, key_codes, window)
    values, present_value = _cached(g, past_value, value, appends_at, total, value_codes, window)

    first, end = None, g("Reshape", lengths, ints(-1, 1, 1, 1))
    if causal:
        end = g("Min", g("Add", g("Unsqueeze", own_places, ints(1, 3)), ints(1)), end)
        first = g("Sub", end, ints(local_window_size)) if local_window_size >= 0 else None
    if sink is not None:
        sink = g("Reshape", sink, ints(-1, 1, 1))
    elif smooth_softmax == 1:
        sink = g.constant(np.float32(0))
    inputs: list[Any] = [query, keys, values, first, end, sink, *([bias] if bias else [])]
    options: dict[str, Any] = {"scale": scale or None, "softcap": max(softcap, 0.0), "grouped": 1}
    if bias or not local_window_size:
        options["empty_rows"] = "zero_if_masked"
    y, shown = (
        _with_scores(g, qk_output, inputs, options) if qk_output else (attend(g, *inputs, **options), None)
    )
    return join_heads(g, cast_like(g, y, query) if value_codes else y), present_key, present_value, shown
