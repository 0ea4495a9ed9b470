"""Matrix products and convolutions.

A step with weights has these operands: x, and optionally the epilogue's operand, the zero point of x, and a
scale that is known only in the run. Weights are [groups, segments, length, columns]: a segment meets one
contiguous stretch of a row of x.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from sonnx_q.kernels.kernel import Kernel, Weights
from sonnx_q.kernels.machine import Array, DType, PackedWeights
from sonnx_q.kernels.windows import Window

AnyWeights: TypeAlias = Weights | PackedWeights
MATMUL = Kernel("matmul")
"""Of two operands that both change from run to run."""


def float_weights(w: Array) -> Weights:
    return Weights({"kind": "floats", "weights": w})


def depthwise_weights(w: Array) -> Weights:
    return Weights({"kind": "depthwise", "weights": w})


def int8_weights(w: Array, zero_points: Array | None) -> Weights:
    """With an int32 zero point for each column."""
    return Weights({"kind": "integers", "weights": w, "weight_zero": zero_points})


def blocked_weights(
    codes: Array,
    block: int,
    scales: Array | None = None,
    factors: np.float32 | None = None,
    zero_points: Array | None = None,
    rounded: DType | None = None,
) -> Weights:
    """A [K, N] matrix that stays narrow. Each `block` rows have a row of scales and of int8 zero points.

    Scales are float32, or E4M3 under `factors`. A decoded weight is `rounded` to that type.
    """
    parameters = {"scales": scales, "factors": factors, "zero_points": zero_points}
    layout = {"kind": "narrow", "weights": codes[None, None], "block": block}
    return Weights(layout | parameters | {"weight_type": None if rounded is None else rounded.name})


def is_depthwise(w_shape: tuple[int, ...], groups: int) -> bool:
    return groups > 1 and w_shape[:2] == (groups, 1)


def depthwise_segments(w: Array) -> Array:
    """Filters [channel, 1, *kernel], as a segment for each tap."""
    return w.reshape(len(w), math.prod(w.shape[2:])).T[None, :, None]


def segments(w: Array, groups: int, window: Window, join_taps: bool = True) -> Array:
    """Filters [filter, channel, *kernel]. Neighbouring taps along the last axis can share a segment.

    That makes longer segments, at the price of a copy of the filters.
    """
    each, channels, taps = len(w) // groups, w.shape[1], math.prod(w.shape[2:])
    are_contiguous = groups == 1 and (window.dilations or (1,))[-1] == 1
    joined = w.shape[-1] if join_taps and are_contiguous else 1
    by_tap = w.reshape(groups, each, channels, taps).swapaxes(2, 3)
    return by_tap.reshape(groups, each, taps // joined, joined * channels).transpose(0, 2, 3, 1)


def transposed_segments(w: Array, groups: int) -> Array:
    """ConvTranspose's filters [channel, filter, *kernel], with a column for each tap of each filter."""
    by_tap = w.reshape(len(w), w.shape[1], -1).swapaxes(1, 2)
    return by_tap.reshape(groups, 1, len(w) // groups, -1)


@dataclass(frozen=True)
class Epilogue:
    """What turns accumulators into results, in this order. None is a stage left out."""

    offset: Array | None = None
    scale: Array | None = None
    bias: Array | None = None
    rounded: str | None = None
    round_before_bias: bool = False
    inner_low: float | None = None
    inner_high: float | None = None
    inner_scale: np.float32 | None = None
    operand_zero: float | None = None
    operand_scale: np.float32 | None = None
    operand_multiplies: bool = False
    activation: str | None = None
    low: float | None = None
    high: float | None = None
    divisor: np.float32 | None = None
    output_zero: float | None = None
    output_type: str | None = None


def _settings(weights: AnyWeights, epilogue: Epilogue | None) -> dict[str, Any]:
    return {"weights": weights} | ({} if epilogue is None else vars(epilogue))


def linear(
    weights: AnyWeights,
    epilogue: Epilogue | None = None,
    *,
    matrix: bool = False,
    transposed: bool = False,
    quantize_rows: bool = False,
) -> Kernel:
    """`matrix` refuses an x of another rank than 2. `quantize_rows` rounds x to int8 for 4-bit weights."""
    options = {"matrix": matrix, "transposed": transposed, "round_rows": quantize_rows}
    return Kernel("linear", _settings(weights, epilogue) | options)


def convolution(weights: AnyWeights, window: Window, epilogue: Epilogue | None = None) -> Kernel:
    return Kernel("convolution", _settings(weights, epilogue) | window._asdict())


def transposed_convolution(
    weights: AnyWeights, window: Window, extra: Sequence[int], bias: Array | None = None
) -> Kernel:
    """`extra` is added to the size of the output."""
    settings = {"weights": weights, "extra": extra, "output_bias": bias}
    return Kernel("transposed_convolution", settings | window._asdict())


def filter_gradient(window: Window, groups: int = 1) -> Kernel:
    """Of a convolution's input, and the gradient of its output."""
    return Kernel("filter_gradient", window._asdict() | {"groups": groups})
