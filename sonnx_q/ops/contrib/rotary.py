"""ONNX Runtime's rotary embeddings: by one position for each token, or by its time, height and width."""

from collections.abc import Sequence

import numpy as np

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.arguments import check_choice
from sonnx_q.ops.composing import cast_like, ints, known_size, positions, size_of, times, widened, with_rank
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.sdpa import join_heads, split_heads


def rotated(
    g: Builder, heads: Value, places: Value, cos: Value, sin: Value, interleaved: int, width: int = 0
) -> Value:
    """The first `width` channels, by default those that the tables have entries for."""
    if width := width or 2 * (known_size(cos, -1) or 0):
        return g(
            "RotaryEmbedding", heads, cos, sin, places, interleaved=interleaved, rotary_embedding_dim=width
        )
    end = g("Mul", size_of(g, cos, -1), ints(2))
    part = g(
        "RotaryEmbedding", g("Slice", heads, ints(0), end, ints(3)), cos, sin, places, interleaved=interleaved
    )
    return g("Concat", part, g("Slice", heads, end, size_of(g, heads, 3), ints(3)), axis=3)


def _in_heads(g: Builder, x: Value, cos: Value, count: int) -> tuple[Value, int]:
    """And the rank of `x`. Without a `count`, a head is as wide as the tables say."""
    x, rank = with_rank(g, x, 3)
    check_choice("the rank of the input", rank, (3, 4))
    if rank == 4 or count:
        return x if rank == 4 else split_heads(g, x, count), rank
    shape = g("Concat", ints(0, 0, -1), g("Mul", size_of(g, cos, -1), ints(2)), axis=0)
    return g("Transpose", g("Reshape", x, shape), perm=(0, 2, 1, 3)), rank


def _in_rows_of(g: Builder, table: Value, pairs: int) -> Value:
    """ONNX Runtime reads rows of `pairs` entries, even from a table that is declared wider."""
    if not pairs or (known_size(table, -1) or pairs + 1) <= pairs:
        return table
    rows = size_of(g, table, 0)
    entries = g("Slice", g("Reshape", table, ints(-1)), ints(0), g("Mul", rows, ints(pairs)))
    return g("Reshape", entries, g("Concat", rows, ints(pairs), axis=0))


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
    """In ONNX Runtime neither `is_packed_batching` nor `scale` changes the result."""
    x, rank = _in_heads(g, x, cos, num_heads)
    places, places_rank = with_rank(g, places, 2)
    if places_rank < 2:  # the position of the first token
        if sizes_of(places) != () and known_size(places, 0) not in (None, 1):
            raise InvalidModelError("position_ids must be one number, or have shape [batch, tokens]")
        places = g("Add", g("Reshape", places, ints(1, 1)), positions(g, size_of(g, x, 2)))
    if rotary_embedding_dim % 2:
        raise InvalidModelError(f"rotary_embedding_dim is {rotary_embedding_dim}; expected an even number")
    cos, sin = (_in_rows_of(g, table, rotary_embedding_dim // 2) for table in (cos, sin))
    y = rotated(g, x, places, cos, sin, interleaved, rotary_embedding_dim)
    return join_heads(g, y) if rank == 3 else y


def _streams(sections: Sequence[int], layout: int) -> Array:
    """For each pair of channels, whether it turns with time (0), height (1) or width (2)."""
    check_choice("mrope_layout", layout, (0, 1))
    if len(sections) != 3 or min(sections) < 0:
        raise InvalidModelError(f"mrope_section is {list(sections)}; expected three sizes")
    if layout == 0:
        return np.repeat(ints(0, 1, 2), sections)
    rounds, streams = np.divmod(np.arange(sum(sections), dtype=np.int64), 3)
    return np.where(rounds < np.take(sections, streams), streams, 0)


@expansion("MRotaryEmbedding", domain=DOMAIN)
def multimodal_rotary_embedding(
    g: Builder,
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    x, rank = _in_heads(g, x, cos, num_heads)
    streams = _streams(mrope_section, mrope_layout)
    if (width := rotary_embedding_dim or known_size(x, -1)) not in (None, 2 * len(streams)):
        raise InvalidModelError(f"mrope_section has {len(streams)} pairs, but {width} channels are rotated")

    def mixed(table: Value) -> Value:
        rows = g("Gather", _in_rows_of(g, table, len(streams)), places)
        time, height, across = (g("Gather", rows, np.int64(i)) for i in range(3))
        entries = g("Where", streams == 0, time, g("Where", streams == 1, height, across))
        return entries if scale == 1 else cast_like(g, times(g, widened(g, entries), scale), table)

    cos, sin = mixed(cos), mixed(sin)
    y = g("RotaryEmbedding", x, cos, sin, interleaved=interleaved, rotary_embedding_dim=rotary_embedding_dim)
    return join_heads(g, y) if rank == 3 else y
