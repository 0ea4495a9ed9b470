"""ONNX Runtime's layer norms, with the additions and embeddings that it fuses into them."""

import numpy as np

from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.composing import cast_like, ints, number_like, plus, positions, size_of, widened, with_rank
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.registry import expansion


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
    return y, _inverse_rms(g, x, range(axis, end), epsilon)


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
) -> tuple[Value | None, ...]:
    total = plus(g, x, bias, skip)
    if _is_asked(g, 1) or _is_asked(g, 2):
        return *g.many(3, "LayerNormalization", total, scale, shift, epsilon=epsilon), total
    return g("LayerNormalization", total, scale, shift, epsilon=epsilon), None, None, total


@expansion("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_simplified_layer_norm(
    g: Builder, x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value | None, ...]:
    total = plus(g, x, bias, skip)
    y = g("RMSNormalization", total, scale, epsilon=epsilon)
    if not (_is_asked(g, 1) or _is_asked(g, 2)):
        return y, None, None, total
    inverse = _inverse_rms(g, total, range(-1, 0), epsilon)
    return y, g("ConstantOfShape", g("Shape", inverse)), inverse, total


def _looked_up(
    g: Builder, ids: Value, segments: Value | None, places: Value | None, *tables: Value | None
) -> list[Value | None]:
    """The rows of the word, position and segment tables."""
    indices = (ids, places or positions(g, size_of(g, ids, 1)), segments)
    return [
        table and index and g("Gather", table, index) for table, index in zip(tables, indices, strict=True)
    ]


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
) -> tuple[Value | None, ...]:
    words, *others = _looked_up(g, ids, segments, places, word_table, position_table, segment_table)
    assert words is not None
    total = plus(g, words, *others)
    return g("LayerNormalization", total, scale, shift, epsilon=epsilon), _lengths(g, ids, mask), total


@expansion("QEmbedLayerNormalization", domain=DOMAIN)
def quantized_embed_layer_norm(
    g: Builder, ids: Value, segments: Value | None, *inputs: Value | None, epsilon: float = 1e-12
) -> tuple[Value | None, ...]:
    """`inputs` are three tables, the norm's scale and shift, a mask, five scales and five zero points."""
    codes = [*_looked_up(g, ids, segments, None, *inputs[:3]), *inputs[3:5]]
    words, places, parts, scale, shift = (
        x and g("DequantizeLinear", x, step, zero)
        for x, step, zero in zip(codes, inputs[6:11], inputs[11:], strict=True)
    )
    assert words is not None
    y = g("LayerNormalization", plus(g, words, places, parts), scale, shift, epsilon=epsilon)
    return y, _lengths(g, ids, inputs[5])
