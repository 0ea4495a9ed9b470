"""Nodes that quantize an activation in blocks, with scales from each run's own values.

`g` is a node builder, or the tape's `call`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, onnx_type
from sonnx_q.formats.table import NumberFormat

V = TypeVar("V")

_SMALLEST_SCALE = np.float32(2.0**-100)
_SMALLEST_E4M3 = np.float32(2.0**-9)


def block_absmax(
    g: Callable[..., V], x: V, axis: int, size: int, length: int | None = None, rank: int | None = None
) -> V:
    """Of each block along `axis`. Where the axis's `length` is not known, the blocks must be whole."""
    magnitudes = g("Abs", x)
    is_last = axis == -1 or axis + 1 == rank
    blocks: list[Any]
    if length is None:
        count = g("Div", g("Shape", x, start=axis, end=axis + 1 or None), np.array([size]))
        blocks = [count, np.array([size])]
    else:
        blocks = [np.array([-(-length // size), size])]
        if length % size:
            magnitudes = g("Pad", magnitudes, np.array([0, -length % size]), None, np.array([axis]))
    if is_last and length is not None and rank is not None:
        split = g("Reshape", magnitudes, np.array([*[0] * (rank - 1), *blocks[0]]))
    else:
        after = [] if is_last else [g("Shape", x, start=axis + 1)]
        shape = g("Concat", g("Shape", x, end=axis), *blocks, *after, axis=0)
        split = g("Reshape", magnitudes, shape, allowzero=1)
    return g("ReduceMax", split, np.array([axis + 1 if axis >= 0 else axis]), keepdims=0)


def block_scales(
    g: Callable[..., V], row: NumberFormat, absmax: V, tensor_scale: Any = None, clamp: bool = True
) -> tuple[V, V]:
    """The scales as the format stores them, and as float32. Without `clamp` they may underflow to 0."""
    if row.two_level:
        assert row.scale_dtype is not None
        unit = _times(g, tensor_scale, row.top)
        absmax = g("Max", absmax, _times(g, unit, _SMALLEST_E4M3)) if clamp else absmax
        stored = g("QuantizeLinear", absmax, unit, output_dtype=int(onnx_type(row.scale_dtype)))
        return stored, g("DequantizeLinear", stored, tensor_scale)
    scales = g("Div", absmax, row.top)
    scales = g("Max", scales, _SMALLEST_SCALE) if clamp else scales
    if row.scale_dtype is None:
        return scales, scales
    stored = g("Cast", scales, to=int(onnx_type(row.scale_dtype)), round_mode="up")
    return stored, g("Cast", stored, to=int(onnx_type(FLOAT32)))


def block_codes(g: Callable[..., V], row: NumberFormat, x: V, scales: V, axis: int, size: int) -> V:
    return g(
        "QuantizeLinear", x, scales, axis=axis, block_size=size, output_dtype=int(onnx_type(row.element))
    )


def _times(g: Callable[..., Any], x: Any, factor: np.float32) -> Any:
    return x * factor if isinstance(x, np.ndarray | np.floating) else g("Mul", x, factor)
