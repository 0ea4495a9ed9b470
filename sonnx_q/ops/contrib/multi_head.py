"""ONNX Runtime's attention for encoders and plain decoders: Attention, QAttention and MultiHeadAttention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sonnx_q.graph.builder import Builder, Operand, Value
from sonnx_q.ops.composing import ints, plus, positions, size_of, with_rank
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.contrib.narrow_weights import matmul_integer_to_float
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.requirements import refuse
from sonnx_q.ops.sdpa import attend, attention_stages, exclusion, join_heads, split_heads


def _unmasked(g: Builder, mask: Value, key: Value, has_starts: bool) -> Value:
    """Which keys count, for a mask of ones and zeros or for a list of ends that may be followed by starts."""
    mask, rank = with_rank(g, mask, 2)
    refuse(**{"a mask of rank 4": rank > 3})
    if rank > 1:
        return g("Unsqueeze", g("Greater", mask, np.int32(0)), ints(1, 2) if rank == 2 else ints(1))
    batch, keys = size_of(g, key, 0), positions(g, size_of(g, key, 2))
    bounds = g("Reshape", g("Cast", mask, to=7), ints(-1, 1, 1, 1))
    allowed = g("Less", keys, g("Slice", bounds, ints(0), batch))
    if not has_starts:
        return allowed
    padded = g("Pad", bounds, g("Concat", ints(0), batch, axis=0), None, ints(0))
    return g("And", allowed, g("GreaterOrEqual", keys, g("Slice", padded, batch, g("Add", batch, batch))))


def _causal_end(g: Builder, query: Value, key: Value) -> Value:
    """Where each query's keys end. The last query sees them all."""
    queries, keys = size_of(g, query, 2), size_of(g, key, 2)
    return g(
        "Add", g("Unsqueeze", positions(g, queries), ints(1)), g("Add", g("Sub", keys, queries), ints(1))
    )


def _attend(
    g: Builder,
    heads: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    *,
    has_starts: bool,
    with_logits: bool = False,
    mask_filter_value: float = -10000.0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> tuple[Value, Value | None]:
    query, key, _ = heads
    padding = mask and exclusion(g, _unmasked(g, mask, key, has_starts), mask_filter_value)
    end = _causal_end(g, query, key) if unidirectional else None
    inputs: list[Any] = [*heads, None, end, None, *(x for x in (padding, bias) if x is not None)]
    if not with_logits:
        return join_heads(g, attend(g, *inputs, scale=scale or None)), None
    stages = attention_stages(g, *inputs, scale=scale or None)
    return join_heads(g, stages.output), stages.logits


def _from_projection(
    g: Builder,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    output_count: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> tuple[Value, Value | None]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    widths = ints(*qkv_hidden_sizes) if qkv_hidden_sizes else None
    parts = g.many(3, "Split", projected, widths, axis=-1, num_outputs=None if qkv_hidden_sizes else 3)
    query, *cache = (split_heads(g, x, num_heads) for x in parts)
    if past is not None:
        cache = [g("Concat", g("Gather", past, np.int64(i)), x, axis=2) for i, x in enumerate(cache)]
    options: dict[str, Any] = {
        "mask_filter_value": mask_filter_value,
        "scale": scale,
        "unidirectional": unidirectional,
    }
    y, _ = _attend(g, [query, *cache], mask, bias, has_starts=True, **options)
    return y, g("Concat", *(g("Unsqueeze", x, ints(0)) for x in cache), axis=0) if output_count > 1 else None


@expansion("Attention", domain=DOMAIN)
def attention(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    output_count: int,
    **attributes: Any,
) -> tuple[Value, Value | None]:
    projected = plus(g, g("MatMul", x, weight), bias)
    return _from_projection(g, projected, mask, past, attention_bias, output_count=output_count, **attributes)


@expansion("QAttention", domain=DOMAIN)
def quantized_attention(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    output_count: int,
    **attributes: Any,
) -> tuple[Value, Value | None]:
    projected = matmul_integer_to_float(g, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _from_projection(g, projected, mask, past, None, output_count=output_count, **attributes)


def _unpacked(g: Builder, packed: Value, count: int) -> list[Value]:
    """The parts of [batch, tokens, heads, count, size], each as [batch, tokens, heads * size]."""
    return [g("Reshape", g("Gather", packed, np.int64(i), axis=3), ints(0, 0, -1)) for i in range(count)]


@expansion("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    output_count: int,
    **attributes: Any,
) -> tuple[Value | None, ...]:
    refuse(past_sequence_length=past_length, cache_indirection=cache_indirection)
    if key is None:
        query, key, value = _unpacked(g, query, 3)
    elif value is None:
        key, value = _unpacked(g, key, 2)
    key, rank = with_rank(g, key, 3)
    heads = [query, key, value]
    width = size_of(g, query, -1)
    starts: list[Operand] = [ints(0), width, g("Add", width, width), ints(np.iinfo(np.int64).max)]
    for i in range(3 if rank == 3 else 1):  # keys and values that come in heads have had their bias
        heads[i] = split_heads(g, plus(g, heads[i], bias and g("Slice", bias, *starts[i : i + 2])), num_heads)
    for i, past in enumerate((past_key, past_value), 1):
        heads[i] = heads[i] if past is None else g("Concat", past, heads[i], axis=2)
    y, scores = _attend(
        g, heads, mask, attention_bias, has_starts=False, with_logits=output_count > 3, **attributes
    )
    return y, heads[1], heads[2], scores
