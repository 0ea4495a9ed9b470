"""ONNX Runtime's attention for language models: GroupQueryAttention and RotaryEmbedding."""

from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import DType
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import new_symbol, sizes_of
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.composing import (
    cast_like,
    ints,
    known_size,
    number_like,
    positions,
    size_of,
    with_rank,
)
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.contrib.multi_head import refuse
from sonnx_q.ops.registry import INTERNAL, expansion
from sonnx_q.ops.sdpa import (
    attend,
    attention_stages,
    join_heads,
    split_heads,
)


def _rotated(
    g: Builder, heads: Value, places: Value, cos: Value, sin: Value, interleaved: int, width: int = 0
) -> Value:
    width = width or 2 * (known_size(cos, -1) or 0)
    return g("RotaryEmbedding", heads, cos, sin, places, interleaved=interleaved, rotary_embedding_dim=width)


@expansion("RotaryEmbedding", domain=DOMAIN)
def rotary_embedding(
    g: Builder,
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    x, rank = with_rank(g, x, 3)
    if rank == 3 and num_heads:
        x = split_heads(g, x, num_heads)
    elif rank == 3:
        shape = g("Concat", ints(0, 0, -1), g("Mul", size_of(g, cos, -1), ints(2)), axis=0)
        x = g("Transpose", g("Reshape", x, shape), perm=(0, 2, 1, 3))
    places, places_rank = with_rank(g, places, 2)
    if places_rank < 2:  # the position of the first token
        places = g("Unsqueeze", g("Add", places, positions(g, size_of(g, x, 2))), ints(0))
    y = _rotated(g, x, places, cos, sin, interleaved, rotary_embedding_dim)
    return join_heads(g, y) if rank == 3 else y


@expansion("KVAppend", domain=INTERNAL)
def kv_append(g: Builder, past: Value, new: Value, starts: Value, total: Value) -> Value:
    """Each sequence's past, then its new tokens, then zeros, in a buffer as long as `past` or `total`."""
    missing = g("Max", g("Sub", total, size_of(g, past, 2)), ints(0))
    grown = g("Pad", past, g("Concat", ints(0), missing, axis=0), None, ints(2))
    slots = g("Unsqueeze", positions(g, size_of(g, grown, 2)), ints(1))
    is_past = g("Less", slots, g("Reshape", starts, ints(-1, 1, 1, 1)))
    return g("TensorScatter", g("Where", is_past, grown, number_like(g, 0, new)), new, starts)


@kv_append.types
def _(past: DType | None, *others: DType | None) -> list[DType | None]:
    return [past]


@kv_append.shapes
def _(node: ir.Node) -> None:
    if sizes := sizes_of(node.inputs[1]):
        node.outputs[0].shape = ir.Shape([*sizes[:2], new_symbol(), *sizes[3:]])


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
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Value | None, ...]:
    refuse(
        query_seqlens=query_lengths,
        sliding_window_cache=sliding_window_cache,
        **{"a quantized cache": key_scale or value_scale or {k_quant_type, v_quant_type} != {"NONE"}},
    )
    counts = (num_heads, kv_num_heads, kv_num_heads)
    if key is None or value is None:
        query, key, value = g.many(3, "Split", split_heads(g, query, sum(counts)), ints(*counts), axis=1)
    else:
        query, key, value = (split_heads(g, x, n) for x, n in zip((query, key, value), counts, strict=True))
    if query_norm is not None:
        query = g("RMSNormalization", query, query_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)
        key = g("RMSNormalization", key, key_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)

    tokens, total = size_of(g, query, 2), g("Reshape", g("Cast", total, to=7), ints(1))
    lengths = g("Add", g("Reshape", g("Cast", last_places, to=7), ints(-1)), ints(1))
    starts = g("Max", g("Sub", lengths, tokens), ints(0))  # a first prompt may be padded on the right
    own_places = g("Add", g("Unsqueeze", starts, ints(1)), positions(g, tokens))
    if do_rotary:
        if cos is None or sin is None:
            raise InvalidModelError("do_rotary needs cos_cache and sin_cache")
        query, key = (
            _rotated(g, x, places or own_places, cos, sin, rotary_interleaved) for x in (query, key)
        )

    key, value = (
        new if past is None else g("KVAppend", past, new, starts, total, domain=INTERNAL)
        for past, new in ((past_key, key), (past_value, value))
    )
    keys, values = (g("Slice", x, ints(0), total, ints(2)) for x in (key, value))

    first, end = None, g("Reshape", lengths, ints(-1, 1, 1, 1))
    if causal:
        end = g("Min", g("Add", g("Unsqueeze", own_places, ints(1, 3)), ints(1)), end)
        first = g("Sub", end, ints(local_window_size)) if local_window_size >= 0 else None
    if sink is not None:
        sink = g("Reshape", sink, ints(-1, 1, 1))
    elif smooth_softmax == 1:
        sink = g.constant(np.float32(0))
    inputs: list[Any] = [query, keys, values, first, end, sink, *([bias] if bias else [])]
    options: dict[str, Any] = {"scale": scale or None, "softcap": softcap, "grouped": 1}
    if not qk_output:
        return join_heads(g, attend(g, *inputs, **options)), key, value, None
    stages = attention_stages(g, *inputs, **options)
    shown = choice("qk_output", qk_output, {1: stages.logits, 2: stages.weights})
    return join_heads(g, stages.output), key, value, cast_like(g, shown, query)
