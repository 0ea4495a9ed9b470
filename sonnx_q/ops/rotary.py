"""Rotary position embedding (RoPE)."""

from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import Array, DType
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.nodes import operands
from sonnx_q.graph.shapes import new_symbol, sizes_of
from sonnx_q.kernels import attention
from sonnx_q.kernels.dispatch import dispatches_to
from sonnx_q.ops.composing import ints, known_size, size_of, with_rank
from sonnx_q.ops.elementwise import unbroadcast
from sonnx_q.ops.registry import INTERNAL, Gradients, expansion
from sonnx_q.ops.sdpa import join_heads, split_heads

_LAST, _END = ints(-1), ints(2**63 - 1)


@expansion("Rotate", domain=INTERNAL)
def rotate(
    g: Builder, x: Value, cos: Value, sin: Value, *, width: int = 0, interleaved: int = 0, by_channel: int = 0
) -> Value:
    """Each pair (a, b) of the first `width` channels, or of all, becomes (a cos - b sin, b cos + a sin).

    Pairs are neighbours if `interleaved`, and otherwise half the width apart. The tables have an entry for
    each pair, or for each channel if `by_channel`.
    """

    def pairs(row: Value) -> tuple[Value, ...]:
        if interleaved:
            return tuple(g("Slice", row, ints(start), _END, _LAST, ints(2)) for start in (0, 1))
        return g.many(2, "Split", row, axis=-1, num_outputs=2)

    a, b = pairs(g("Slice", x, ints(0), ints(width), _LAST) if width else x)
    (cos_a, cos_b), (sin_a, sin_b) = (pairs(table) if by_channel else (table, table) for table in (cos, sin))
    new_a = g("Sub", g("Mul", a, cos_a), g("Mul", b, sin_a))
    new_b = g("Add", g("Mul", b, cos_b), g("Mul", a, sin_b))
    if interleaved:
        shape = g("Concat", g("Shape", new_a, end=-1), g("Mul", size_of(g, new_a, -1), ints(2)), axis=0)
        stacked = g("Concat", g("Unsqueeze", new_a, _LAST), g("Unsqueeze", new_b, _LAST), axis=-1)
        y = g("Reshape", stacked, shape, allowzero=1)
    else:
        y = g("Concat", new_a, new_b, axis=-1)
    return g("Concat", y, g("Slice", x, ints(width), _END, _LAST), axis=-1) if width else y


def _halves(width: int, interleaved: int) -> tuple[slice, slice]:
    return (
        (slice(0, width, 2), slice(1, width, 2))
        if interleaved
        else (slice(width // 2), slice(width // 2, width))
    )


@rotate.on_arrays
@dispatches_to(
    lambda x, cos, sin, width=0, interleaved=0: attention.rotate(width, interleaved, False)(x, cos, sin)
)
def _rotated(x: Array, cos: Array, sin: Array, *, width: int = 0, interleaved: int = 0) -> Array:
    """With an entry for each pair, as operators have their tables."""
    first, second = _halves(width or x.shape[-1], interleaved)
    a, b = x[..., first], x[..., second]
    new_a = a * cos - b * sin
    y = np.broadcast_to(x, (*new_a.shape[:-1], x.shape[-1])).copy()
    y[..., first], y[..., second] = new_a, b * cos + a * sin
    return y


@rotate.gradient
def _(
    dy: Array, y: Array, x: Array, cos: Array, sin: Array, *, width: int, interleaved: int, by_channel: int
) -> Gradients:
    a, b, of_a, of_b = (z[..., half] for z in (x, dy) for half in _halves(width or x.shape[-1], interleaved))
    return [
        lambda: unbroadcast(_rotated(dy, cos, -sin, width=width, interleaved=interleaved), x.shape),
        lambda: unbroadcast(of_a * a + of_b * b, cos.shape),
        lambda: unbroadcast(of_b * a - of_a * b, sin.shape),
    ]


@rotate.types
def _(x: DType | None, *tables: DType | None, **options: Any) -> list[DType | None]:
    return [x]


@rotate.shapes
def _(node: ir.Node) -> None:
    x, cos, sin = map(sizes_of, operands(node, 3))
    if x and cos and sin and len(x) >= max(len(cos), len(sin)):
        cos, sin = ((1,) * (len(x) - len(table)) + table for table in (cos, sin))
        leading = [
            n if (isinstance(n, int) and n != 1) or {c, s} <= {n, 1} else new_symbol()
            for n, c, s in zip(x[:-1], cos, sin, strict=False)
        ]
        node.outputs[0].shape = ir.Shape([*leading, x[-1]])


@expansion("RotaryEmbedding")
def rotary_embedding(
    g: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    places: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    x, rank = with_rank(g, x, 3 if num_heads else 4)
    if rank not in (3, 4) or (rank == 3 and num_heads < 1):
        raise InvalidModelError("expected an input of rank 4, or of rank 3 with num_heads")
    heads = split_heads(g, x, num_heads) if rank == 3 else x
    width, pairs = rotary_embedding_dim or known_size(heads, -1), known_size(cos, -1)
    if width and (width % 2 or pairs not in (None, width // 2)):
        raise InvalidModelError(f"{width} channels cannot be rotated by tables of {pairs} pairs")
    tables = [
        g("Unsqueeze", g("Gather", table, places) if places else table, ints(1)) for table in (cos, sin)
    ]
    y = g("Rotate", heads, *tables, domain=INTERNAL, width=rotary_embedding_dim, interleaved=interleaved)
    return join_heads(g, y) if rank == 3 else y
