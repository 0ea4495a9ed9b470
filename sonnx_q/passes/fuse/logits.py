"""Attention's logits: MatMul(q, k') -> scale -> softcap -> masks, with Casts between any two."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, DType
from sonnx_q.graph.nodes import both_ways, dtype_of, operands
from sonnx_q.graph.shapes import rank_of
from sonnx_q.kernels.attention import MOST_MASKS
from sonnx_q.passes.analysis import Analysis


class Mask(NamedTuple):
    value: ir.Value
    kind: str
    fill: float = 0.0


@dataclass
class Logits:
    product: ir.Node
    scale: float
    softcap: float
    narrowed: dict[str, set[DType | None]]
    """For each stage, the types other than float32 that its result passes through."""
    split: ir.Node | None
    """A Reshape between the product and the masks."""
    masks: list[Mask] = field(default_factory=list)


def uncast(analysis: Analysis, value: ir.Value) -> tuple[ir.Value, set[DType | None]]:
    """What a value was before any Casts, and the types other than float32 that it has been in."""
    types = {dtype_of(value)}
    while cast := analysis.producer(value, "Cast", readers=1):
        [value] = operands(cast, 1)
        types.add(dtype_of(value))
    return value, types - {FLOAT32}


def _unscaled(analysis: Analysis, value: ir.Value) -> tuple[ir.Value, float]:
    """x and c, where the value is x * c."""
    for x, factor in both_ways(analysis.producer(value, "Mul", readers=1)):
        if (number := analysis.scalar(factor, x)) and math.isfinite(number):
            return x, number
    if division := analysis.producer(value, "Div", readers=1):
        x, divisor = operands(division, 2)
        if (number := analysis.scalar(divisor, x)) and math.isfinite(number):
            return x, 1 / number
    return value, 1.0


def unscaled_fully(analysis: Analysis, value: ir.Value) -> tuple[ir.Value, float]:
    """In half precision each factor rounds, so only float32 has more than one taken off."""
    x, scale = _unscaled(analysis, value)
    if x is value or dtype_of(value) != FLOAT32:
        return x, scale
    x, earlier = unscaled_fully(analysis, x)
    return x, earlier * scale


def _unmasked_logits(analysis: Analysis, value: ir.Value) -> Logits | None:
    if split := analysis.producer(value, "Reshape", readers=1):
        [value] = operands(split, 1)
    scaled, after_scale = uncast(analysis, value)
    x, scale = unscaled_fully(analysis, scaled)
    softcap = 0.0
    if (tanh := analysis.producer(x, "Tanh", readers=1)) and not after_scale:
        softcap = scale
        x, inner = unscaled_fully(analysis, operands(tanh, 1)[0])
        scale = inner * softcap
    raw, after_product = uncast(analysis, x)
    product = analysis.producer(raw, "MatMul", readers=1)
    narrowed = {"product": after_product, "scale": after_scale}
    return None if product is None else Logits(product, scale, softcap, narrowed, split)


def _masked(analysis: Analysis, value: ir.Value) -> Iterator[tuple[ir.Value, Mask]]:
    """Each way to see the value as scores under a mask."""
    for op_type, kind in ("Add", "add"), ("Max", "at_least"):
        node = analysis.producer(value, op_type)
        for x, mask in both_ways(node if node and len(node.inputs) == 2 else None):
            yield x, Mask(mask, kind)
    if where := analysis.producer(value, "Where"):
        condition, a, b = operands(where, 3)
        for x, other, kind in (a, b, "keep_where"), (b, a, "fill_where"):
            if (fill := analysis.scalar(other, x)) is not None:
                yield x, Mask(condition, kind, fill)


def logits_of(analysis: Analysis, value: ir.Value, masks_left: int = MOST_MASKS) -> Logits | None:
    if found := _unmasked_logits(analysis, value):
        return found
    masked, narrowed = uncast(analysis, value)
    for x, mask in _masked(analysis, masked) if masks_left else ():
        if analysis.reader_count(x) > 1 or (rank_of(mask.value) or 0) > (rank_of(x) or 0):
            continue
        found = logits_of(analysis, x, masks_left - 1)
        if found and found.narrowed.setdefault("masks", narrowed) == narrowed:
            found.masks.append(mask)
            return found
    return None
