"""ONNX Runtime's attention on projected inputs: MultiHeadAttention and DecoderMaskedMultiHeadAttention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.builder import Builder, Operand, Value
from sonnx_q.graph.shapes import rank_of
from sonnx_q.ops.composing import (
    cast_like,
    has_same_size,
    ints,
    number_like,
    plus,
    positions,
    size_of,
    with_rank,
)
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.requirements import check_pairs, refuse, require
from sonnx_q.ops.sdpa import attend, attention_stages, exclusion, join_heads, split_heads

_LOWEST = float(np.finfo(np.float32).min)


def _unmasked(g: Builder, mask: Value, query: Value, key: Value) -> Value:
    """Which keys count, for a mask of ones and zeros or for a list that begins with each sequence's end.

    In a list of 2 * batch the ends are followed by starts, and in one of 3 * batch + 2 by a GPU's offsets.
    """
    mask, rank = with_rank(g, mask, 2)
    refuse(**{"a mask of rank 4": rank > 3})
    if rank > 1:
        return g("Unsqueeze", g("Greater", mask, np.int32(0)), ints(1, 2) if rank == 2 else ints(1))
    batch, count, bounds = size_of(g, query, 0), size_of(g, mask, 0), g("Cast", mask, to=7)
    twice = g("Add", batch, batch)
    has_starts, has_offsets = (
        g("Equal", count, twice),
        g("Equal", count, plus(g, twice, batch, g.constant(ints(2)))),
    )
    fits = g("Or", g("Equal", count, batch), g("Or", has_starts, has_offsets))
    message = "a mask of rank 1 must have batch, 2 * batch or 3 * batch + 2 entries, and none below 0"
    bounds = require(g, bounds, g("And", fits, g("GreaterOrEqual", g("ReduceMin", bounds), ints(0))), message)
    starts = g("Slice", g("Concat", bounds, bounds, axis=0), batch, twice)
    first, end = (
        g("Reshape", x, ints(-1, 1, 1, 1))
        for x in (g("Where", has_starts, starts, ints(0)), g("Slice", bounds, ints(0), batch))
    )
    keys = positions(g, size_of(g, key, 2))
    return g("And", g("GreaterOrEqual", keys, first), g("Less", keys, end))


def causal_end(g: Builder, query: Value, new_key: Value, key: Value) -> Value:
    """Where each query's keys end. The first query stands at the first new key, and the last sees all."""
    queries, keys = size_of(g, query, 2), size_of(g, key, 2)
    counts = g("Add", g("Unsqueeze", positions(g, queries), ints(1)), ints(1))
    end = g("Add", counts, g("Sub", keys, size_of(g, new_key, 2)))
    return end if has_same_size(query, new_key, 2) else g("Where", g("Equal", counts, queries), keys, end)


def attend_heads(
    g: Builder,
    heads: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    end: Value | None,
    mask_filter_value: float,
    scale: float | None,
    with_logits: bool = False,
) -> tuple[Value, Value | None]:
    query, key, _ = heads
    padding = mask and exclusion(g, _unmasked(g, mask, query, key), mask_filter_value)
    inputs: list[Any] = [*heads, None, end, None, *(x for x in (padding, bias) if x is not None)]
    if not with_logits:
        return join_heads(g, attend(g, *inputs, scale=scale or None)), None
    stages = attention_stages(g, *inputs, scale=scale or None)
    logits = stages.logits
    if end is not None:
        is_seen = g("Less", positions(g, size_of(g, key, 2)), end)
        logits = g("Where", is_seen, logits, number_like(g, _LOWEST, logits))
    return join_heads(g, stages.output), cast_like(g, logits, query)


def _unpacked(g: Builder, packed: Value, count: int) -> list[Value]:
    """The parts of [batch, tokens, heads, count, size], each as [batch, tokens, heads * size]."""
    if rank_of(packed) not in (None, 5):
        raise InvalidModelError(f"{packed.name!r} has rank {rank_of(packed)}; expected 5, since it is packed")
    return [g("Reshape", g("Gather", packed, np.int64(i), axis=3), ints(0, 0, -1)) for i in range(count)]


def _in_heads(
    g: Builder, query: Value, key: Value, value: Value, bias: Value | None, count: int
) -> list[Value]:
    key, rank = with_rank(g, key, 3)
    heads = [query, key, value]
    width = size_of(g, query, -1)
    starts: list[Operand] = [ints(0), width, g("Add", width, width), ints(np.iinfo(np.int64).max)]
    for i in range(3 if rank == 3 else 1):  # keys and values that come in heads have had their bias
        heads[i] = split_heads(g, plus(g, heads[i], bias and g("Slice", bias, *starts[i : i + 2])), count)
    return heads


def _by_beam(g: Builder, rows: Value, beams: Value, past_length: Value) -> Value:
    """Each past token from the beam that made it. `beams` is [batch, beam, token]."""
    width, count = size_of(g, beams, 1), size_of(g, rows, 2)
    own = g("Reshape", positions(g, size_of(g, rows, 0)), ints(-1, 1, 1, 1))
    first = g("Mul", g("Div", own, width), width)
    beams = g("Slice", g("Cast", g("Flatten", beams, axis=2), to=7), ints(0), count, ints(1))
    is_past = g("Less", g("Unsqueeze", positions(g, count), ints(1)), past_length)
    beams = g("Where", is_past, g("Unsqueeze", beams, ints(1, 3)), g("Sub", own, first))
    holds = g("And", g("GreaterOrEqual", beams, ints(0)), g("Less", beams, width))
    sources = require(g, g("Add", first, beams), holds, "cache_indirection names a beam that there is not")
    return g("GatherElements", rows, g("Expand", sources, g("Shape", rows)), axis=0)


def _cached(
    g: Builder, past: Value | None, new: Value, past_length: Value | None, beams: Value | None
) -> tuple[Value, Value]:
    """The rows to attend to, and the present cache. With a `past_length`, that is as long as the past one."""
    if past is None or past_length is None:
        rows = new if past is None else g("Concat", past, new, axis=2)
        return rows, rows
    start = g("Reshape", g("Cast", past_length, to=7), ints(1))
    total = g("Add", start, size_of(g, new, 2))
    fits = g("And", g("GreaterOrEqual", start, ints(0)), g("LessOrEqual", total, size_of(g, past, 2)))
    start = require(g, start, fits, "past_sequence_length leaves no room for the new tokens in the cache")
    present = g("TensorScatter", past, new, g("Expand", start, size_of(g, new, 0)))
    rows = g("Slice", present, ints(0), total, ints(2))
    return rows if beams is None else _by_beam(g, rows, beams, start), present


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
    mask_filter_value: float = -10000.0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> tuple[Value, Value, Value, Value | None]:
    check_pairs(past_key=(past_key, past_value))
    if past_key and cache_indirection and not past_length:
        raise InvalidModelError("cache_indirection needs past_sequence_length")
    if key is None:
        query, key, value = _unpacked(g, query, 3)
    elif value is None:
        key, value = _unpacked(g, key, 2)
    query, key, value = _in_heads(g, query, key, value, bias, num_heads)
    keys, present_key = _cached(g, past_key, key, past_length, cache_indirection)
    values, present_value = _cached(g, past_value, value, past_length, cache_indirection)
    end = causal_end(g, query, key, keys) if unidirectional else None
    y, logits = attend_heads(
        g, (query, keys, values), mask, attention_bias, end, mask_filter_value, scale, output_count > 3
    )
    return y, present_key, present_value, logits


@expansion("DecoderMaskedMultiHeadAttention", domain=DOMAIN)
def decoder_masked_multi_head_attention(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beam_width: Value | None = None,
    cache_indirection: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    scale: float | None = None,
) -> tuple[Value, Value, Value, Value | None]:
    """MultiHeadAttention for one token. The shape of `cache_indirection` says what `beam_width` does."""
    check_pairs(key=(key, value))
    if past_key and not (past_present_share_buffer and past_length):
        raise InvalidModelError("a past needs past_present_share_buffer and past_sequence_length")
    if past_length and beam_width and not cache_indirection:
        message = "a beam_width above 1 needs cache_indirection"
        past_length = require(g, past_length, g("LessOrEqual", beam_width, np.int32(1)), message)
    if key is None:
        query, key, value = g.many(3, "Split", query, axis=-1, num_outputs=3)
    inputs = (
        query,
        key,
        value,
        bias,
        mask,
        attention_bias,
        past_key,
        past_value,
        past_length,
        cache_indirection,
    )
    options = {"num_heads": num_heads, "mask_filter_value": mask_filter_value, "scale": scale}
    return multi_head_attention(g, *inputs, output_count=4 if output_qk else 3, **options)
