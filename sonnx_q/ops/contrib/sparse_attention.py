"""SparseAttention: GroupQueryAttention in which each block of queries sees some blocks of keys."""

import numpy as np

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.composing import ints, positions, size_of
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.contrib.grouped_query import group_query_attention, starts_of
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.requirements import require
from sonnx_q.ops.sdpa import exclusion


def _dense(g: Builder, rows: Value, columns: Value) -> Value:
    """From compressed sparse rows to [layout, block of queries, block of keys], as what to add to a score."""
    rows, columns = (g("Unsqueeze", g("Cast", x, to=7), ints(2)) for x in (rows, columns))
    blocks, entries = g("Sub", size_of(g, rows, 1), ints(1)), positions(g, size_of(g, columns, 1))
    starts, ends = (
        g("Slice", rows, ints(0), blocks, ints(1)),
        g("Slice", rows, ints(1), size_of(g, rows, 1), ints(1)),
    )
    in_row = g("And", g("GreaterOrEqual", entries, starts), g("Less", entries, ends))
    in_column = g("Equal", columns, positions(g, blocks))
    counts = g("MatMul", g("Cast", in_row, to=1), g("Cast", in_column, to=1))
    return exclusion(g, g("Greater", counts, np.float32(0)))


@expansion("SparseAttention", domain=DOMAIN)
def sparse_attention(
    g: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value,
    past_value: Value,
    block_rows: Value,
    block_columns: Value,
    total: Value,
    lengths: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float | None = None,
) -> tuple[Value, Value, Value]:
    """The heads take the layouts in turn. Blocks that are left out are masked, and save no work."""
    if sparse_block_size < 1:
        raise InvalidModelError(f"sparse_block_size is {sparse_block_size}; expected a size above 0")
    layouts, size = _dense(g, block_rows, block_columns), ints(sparse_block_size)
    tokens, lengths = size_of(g, query, 1), g("Reshape", g("Cast", lengths, to=7), ints(-1))
    total = g("Reshape", g("Cast", total, to=7), ints(1))
    fits = g("LessOrEqual", total, g("Mul", size_of(g, layouts, 1), size))
    total = require(g, total, fits, "total_sequence_length is more than the block mask covers")
    places = g("Add", g("Unsqueeze", starts_of(g, lengths, tokens), ints(1)), positions(g, tokens))
    by_head = g("Gather", layouts, g("Mod", np.arange(num_heads, dtype=np.int64), size_of(g, block_rows, 0)))
    by_query = g("Transpose", g("Gather", by_head, g("Div", places, size), axis=1), perm=(1, 0, 2, 3))
    bias = g("Gather", by_query, g("Div", positions(g, total), size), axis=3)
    y, present_key, present_value, _ = group_query_attention(
        g,
        *(query, key, value, past_key, past_value, g("Sub", lengths, ints(1)), total, cos, sin, None, bias),
        kv_num_heads=kv_num_heads,
        num_heads=num_heads,
        do_rotary=do_rotary,
        rotary_interleaved=rotary_interleaved,
        scale=scale,
    )
    return y, present_key, present_value
