"""The steps of attention, which its many operators share."""

import numpy as np

from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.composing import cast_like, ints, known_size, size_of, times, widened


def split_heads(g: Builder, x: Value, heads: int) -> Value:
    """[batch, tokens, heads * size] as [batch, heads, tokens, size]."""
    width = known_size(x, -1)
    return g(
        "Transpose", g("Reshape", x, ints(0, 0, heads, width // heads if width else -1)), perm=(0, 2, 1, 3)
    )


def join_heads(g: Builder, x: Value) -> Value:
    width = (known_size(x, 1) or 0) * (known_size(x, 3) or 0)
    return g("Reshape", g("Transpose", x, perm=(0, 2, 1, 3)), ints(0, 0, width or -1))


def shared_by(g: Builder, x: Value, query: Value) -> Value:
    """Key or value heads, each repeated for its group of query heads."""
    own, wanted = known_size(x, 1), known_size(query, 1)
    if own is not None and own == wanted:
        return x
    heads, one = size_of(g, query, 1), ints(1)
    if own and wanted:
        repeats = g.constant(ints(1, 1, wanted // own, 1, 1))
    else:
        repeats = g("Concat", g("Div", heads, size_of(g, x, 1)), one, one, axis=0)
    shape = g("Concat", size_of(g, x, 0), heads, size_of(g, x, 2), size_of(g, x, 3), axis=0)
    return g("Reshape", g("Expand", g("Unsqueeze", x, ints(2)), repeats), shape, allowzero=1)


def scores_of(g: Builder, query: Value, key: Value, scale: float | None) -> Value:
    """Scaled dot products, in float32 at least. Without a scale, it is one over the root of the head size."""
    products = g("MatMul", widened(g, query), g("Transpose", widened(g, key), perm=(0, 1, 3, 2)))
    if size := known_size(query, -1):
        scale = scale or size**-0.5
    if scale:
        return times(g, products, scale)
    return g("Div", products, g("Sqrt", cast_like(g, size_of(g, query, -1), products)))


def weighted(g: Builder, weights: Value, value: Value) -> Value:
    return cast_like(g, g("MatMul", weights, cast_like(g, value, weights)), value)


def exclusion(g: Builder, allowed: Value, penalty: float = -np.inf) -> Value:
    """What to add to the scores so that only the allowed keys count."""
    return g("Where", allowed, np.float32(0), np.float32(penalty))


def capped(g: Builder, scores: Value, softcap: float) -> Value:
    return times(g, g("Tanh", times(g, scores, 1 / softcap)), softcap) if softcap else scores
