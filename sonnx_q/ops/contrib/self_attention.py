"""ONNX Runtime's attention together with its input projection: Attention and QAttention."""

from collections.abc import Sequence

import numpy as np

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import rank_of
from sonnx_q.ops.composing import cast_like, ints, known_size, plus, size_of
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.contrib.multi_head import attend_heads, causal_end
from sonnx_q.ops.contrib.narrow_weights import matmul_integer_to_float
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.requirements import refuse
from sonnx_q.ops.sdpa import split_heads


def _in_heads(g: Builder, projected: Value, count: int, widths: Sequence[int] = ()) -> list[Value]:
    if widths and len(widths) != 3:
        raise InvalidModelError(f"qkv_hidden_sizes is {list(widths)}; expected three sizes")
    sizes, equal_parts = (ints(*widths), None) if widths else (None, 3)
    return [
        split_heads(g, x, count)
        for x in g.many(3, "Split", projected, sizes, axis=-1, num_outputs=equal_parts)
    ]


def _attend(
    g: Builder,
    heads: Sequence[Value],
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    unidirectional: int,
    mask_filter_value: float,
    scale: float | None,
    with_present: bool,
) -> tuple[Value, Value | None]:
    query, *cache = heads
    if past is not None:
        cache = [g("Concat", g("Gather", past, np.int64(i)), x, axis=2) for i, x in enumerate(cache)]
    if mask is not None and rank_of(mask) == 2 and known_size(mask, 1) in (None, 1):
        # A mask of one column is a placeholder, whatever it holds.
        mask = g("Max", mask, cast_like(g, g("Equal", size_of(g, mask, 1), ints(1)), mask))
    end = causal_end(g, query, query, cache[0]) if unidirectional else None
    y, _ = attend_heads(g, [query, *cache], mask, bias, end, mask_filter_value, scale)
    return y, g("Concat", *(g("Unsqueeze", x, ints(0)) for x in cache), axis=0) if with_present else None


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
    refuse(do_rotary=do_rotary, past_present_share_buffer=past and past_present_share_buffer)
    heads = _in_heads(g, plus(g, g("MatMul", x, weight), bias), num_heads, qkv_hidden_sizes)
    return _attend(
        g, heads, mask, past, attention_bias, unidirectional, mask_filter_value, scale, output_count > 1
    )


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
    num_heads: int,
    output_count: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> tuple[Value, Value | None]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past and past_present_share_buffer)
    projected = matmul_integer_to_float(g, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    heads = _in_heads(g, projected, num_heads)
    return _attend(g, heads, mask, past, None, unidirectional, mask_filter_value, scale, output_count > 1)
