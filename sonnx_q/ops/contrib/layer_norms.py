"""ONNX Runtime's layer norms, with the additions and embeddings that it fuses into them."""

from typing import Any

import numpy as np

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.composing import cast_like, ints, number_like, plus, positions, size_of, widened, with_rank
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.registry import expansion
from sonnx_q.ops.requirements import require


def _is_asked(g: Builder, position: int) -> bool:
    return any(y.name for y in g.replaced.outputs[position : position + 1])


def _inverse_rms(g: Builder, x: Value, axes: range, epsilon: float) -> Value:
    wide = widened(g, x)
    mean = g("ReduceMean", g("Mul", wide, wide), ints(*axes))
    return g("Reciprocal", g("Sqrt", g("Add", mean, number_like(g, epsilon, mean))))


@expansion("SimplifiedLayerNormalization")  # ONNX Runtime writes it in the default domain
def simplified_layer_norm(
    g: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value | None]:
    y = g("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if not _is_asked(g, 1):
        return y, None
    x, end = (x, 0) if axis < 0 else with_rank(g, x, axis + 1)
    return y, g("Cast", _inverse_rms(g, x, range(axis, end), epsilon), to=stash_type or 1)


expansion("SimplifiedLayerNormalization", domain=DOMAIN)(simplified_layer_norm.form.function)


@expansion("SkipLayerNormalization", domain=DOMAIN)
def skip_layer_norm(
    g: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value | None, Value | None, Value]:
    total = plus(g, widened(g, x), bias, skip)
    inputs = total, cast_like(g, scale, total), shift and cast_like(g, shift, total)
    if not (_is_asked(g, 1) or _is_asked(g, 2)):
        return (
            cast_like(g, g("LayerNormalization", *inputs, epsilon=epsilon), x),
            None,
            None,
            cast_like(g, total, x),
        )
    y, mean, inverse = g.many(3, "LayerNormalization", *inputs, epsilon=epsilon)
    return cast_like(g, y, x), mean, inverse, cast_like(g, total, x)


@expansion("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_simplified_layer_norm(
    g: Builder, x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, Value | None, Value | None, Value]:
    total = plus(g, widened(g, x), bias, skip)
    y = cast_like(g, g("RMSNormalization", total, cast_like(g, scale, total), epsilon=epsilon), x)
    if not (_is_asked(g, 1) or _is_asked(g, 2)):
        return y, None, None, cast_like(g, total, x)
    inverse = g("Cast", _inverse_rms(g, total, range(-1, 0), epsilon), to=1)
    return y, g("ConstantOfShape", g("Shape", inverse)), inverse, cast_like(g, total, x)


def _rows(g: Builder, table: Value, indices: Value, name: str) -> Value:
    """Gather would count a negative index from the end."""
    is_valid = g("GreaterOrEqual", indices, number_like(g, 0, indices))
    return g("Gather", table, require(g, indices, is_valid, f"{name} has an entry below 0"))


def _looked_up(
    g: Builder, ids: Value, segments: Value | None, places: Value | None, *tables: Any
) -> tuple[Value, Value, Value | None]:
    """The rows of the word, position and segment tables. Without `segments`, all tokens are in the first."""
    word_table, position_table, segment_table = tables
    words = _rows(g, word_table, ids, "input_ids")
    if places is None:
        places = g("Gather", position_table, positions(g, size_of(g, ids, 1)))
    else:
        places = _rows(g, position_table, places, "position_ids")
    if segments is None:
        return words, places, segment_table and g("Gather", segment_table, np.int64(0))
    if segment_table is None:
        raise InvalidModelError("segment_ids needs segment_embedding")
    return words, places, _rows(g, segment_table, segments, "segment_ids")


def _lengths(g: Builder, ids: Value, mask: Value | None) -> Value | None:
    if not _is_asked(g, 1):
        return None
    if mask is None:
        return g("ConstantOfShape", size_of(g, ids, 0), value=np.zeros(1, np.int32))
    return g("ReduceSum", cast_like(g, g("Equal", mask, np.int32(1)), mask), ints(1), keepdims=0)


@expansion("EmbedLayerNormalization", domain=DOMAIN)
def embed_layer_norm(
    g: Builder,
    ids: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    places: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value | None, Value]:
    words, *others = _looked_up(g, ids, segments, places, word_table, position_table, segment_table)
    total = plus(g, widened(g, words), *others)
    y = g("LayerNormalization", total, *(cast_like(g, x, total) for x in (scale, shift)), epsilon=epsilon)
    return cast_like(g, y, words), _lengths(g, ids, mask), cast_like(g, total, words)


@expansion("QEmbedLayerNormalization", domain=DOMAIN)
def quantized_embed_layer_norm(
    g: Builder,
    ids: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None,
    word_step: Value,
    position_step: Value,
    segment_step: Value | None,
    scale_step: Value,
    shift_step: Value,
    word_zero: Value,
    position_zero: Value,
    segment_zero: Value | None,
    scale_zero: Value,
    shift_zero: Value,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value | None]:
    words, places, parts = _looked_up(g, ids, segments, None, word_table, position_table, segment_table)
    total = plus(
        g,
        g("DequantizeLinear", words, word_step, word_zero),
        g("DequantizeLinear", places, position_step, position_zero),
        parts and g("DequantizeLinear", parts, segment_step, segment_zero),
    )
    scale = g("DequantizeLinear", scale, scale_step, scale_zero)
    shift = g("DequantizeLinear", shift, shift_step, shift_zero)
    return g("LayerNormalization", total, scale, shift, epsilon=epsilon), _lengths(g, ids, mask)
