"""Matrix products and convolutions.

A step with weights has these operands: x, and optionally the epilogue's operand, the zero point of x, and a
scale that is known only in the run. Weights are [groups, segments, length, columns]: a segment meets one
contiguous part of a row of x.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sonnx_q.kernels.kernel import Kernel, Weights
from sonnx_q.kernels.machine import Array, DType, PackedWeights
from sonnx_q.kernels.windows import Window

AnyWeights: TypeAlias = Weights | PackedWeights
MATMUL = Kernel("matmul")
"""Of two operands that both change from run to run."""


def float_weights(w: Array) -> Weights:
    return Weights({"kind": "float32", "weights": w})


def depthwise_weights(w: Array) -> Weights:
    return Weights({"kind": "depthwise", "weights": w})


def int8_weights(w: Array, zero_points: Array | None) -> Weights:
    """With an int32 zero point for each column."""
    return Weights({"kind": "int8", "weights": w, "weight_zero": zero_points})


class NibblePairs(NamedTuple):
    """A matrix of 4-bit codes as files hold it: two to a uint8 along `axis`, the first in the low half."""

    pairs: Array
    dtype: DType
    axis: int


def blocked_weights(
    codes: Array | NibblePairs,
    block: int,
    scales: Array | None = None,
    global_scale: np.float32 | None = None,
    zero_points: Array | None = None,
    dequantized_type: DType | None = None,
    codebook: Array | None = None,
) -> Weights:
    """A [K, N] matrix that stays in its type. Each `block` rows have a row of scales and of int8 zero points.

    Scales are floats, or E4M3 under `global_scale`. Both they and the zero points may broadcast.
    A `codebook` has the values of the 16 codes of uint4.
    """
    settings: dict[str, Any] = {"kind": "blocks", "block": block, "codebook": codebook}
    settings |= {"scales": scales, "global_scale": global_scale, "zero_points": zero_points}
    settings["dequantized_type"] = None if dequantized_type is None else dequantized_type.name
    if isinstance(codes, NibblePairs):
        settings |= {"packed_type": codes.dtype.name, "packed_axis": 2 + codes.axis}
        codes = codes.pairs
    return Weights(settings | {"weights": codes[None, None]})


def dequantize_codebook(codebook: Array, shape: tuple[int, int], block: int) -> Kernel:
    """Of bytes, with the first code in the high half, and a scale for each block of the flattened matrix."""
    return Kernel("dequantize_codebook", {"codebook": codebook, "shape": shape, "block": block})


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


class Input(Enum):
    """An argument of the epilogue that is one of the step's operands."""

    OPERAND = "operand"
    """Of the output's shape."""
    SCALE = "scale"
    """One number, or one for each column."""


class Operation(NamedTuple):
    """x = op(x, b, c), with an `op` of the `map` step. An array has a float32 for each column."""

    op: str
    b: Array | np.float32 | float | Input | None = None
    c: float | None = None


@dataclass(frozen=True)
class Epilogue:
    """What turns accumulators into results."""

    operations: Sequence[Operation] = ()
    output_type: DType | None = None
    offset: Array | None = None
    """Integer accumulators need one: int32 that is added before they become floats."""
    operand_zero: float = 0
    operand_scale: np.float32 | float = 1
    """These two dequantize an operand of bytes."""

    def settings(self) -> dict[str, Any]:
        constants: dict[str, Any] = {}

        def name(argument: Any) -> str:
            if isinstance(argument, Input):
                return str(argument.value)
            constants[key := f"constant_{len(constants)}"] = argument
            return key

        lines = [" ".join([op, *(name(x) for x in (b, c) if x is not None)]) for op, b, c in self.operations]
        return constants | {
            "epilogue": ";".join(lines),
            "output_type": None if self.output_type is None else self.output_type.name,
            "offset": self.offset,
            "operand_zero": self.operand_zero,
            "operand_scale": self.operand_scale,
        }


def _settings(weights: AnyWeights, epilogue: Epilogue | None) -> dict[str, Any]:
    return {"weights": weights} | ({} if epilogue is None else epilogue.settings())


def linear(
    weights: AnyWeights,
    epilogue: Epilogue | None = None,
    *,
    only_matrix: bool = False,
    transpose_a: bool = False,
    quantize_a: bool = False,
) -> Kernel:
    """`only_matrix` refuses an x of another rank than 2.

    `quantize_a` rounds x to int8, for blocks of 4-bit or int8 weights.
    """
    options = {"only_matrix": only_matrix, "transpose_a": transpose_a, "quantize_a": quantize_a}
    return Kernel("linear", _settings(weights, epilogue) | options)


def transposed_linear(weights: AnyWeights) -> Kernel:
    """x times the transpose of `blocked_weights`."""
    return Kernel("transposed_linear", {"weights": weights})


def gather_columns(weights: AnyWeights, dtype: DType, or_zeros: bool) -> Kernel:
    """Of indices, the columns of a matrix of float or blocked weights, each as a row.

    With `or_zeros`, an index that is out of range gives zeros.
    """
    return Kernel("gather_columns", {"weights": weights, "type": dtype.name, "or_zeros": or_zeros})


def convolution(weights: AnyWeights, window: Window, epilogue: Epilogue | None = None) -> Kernel:
    return Kernel("convolution", _settings(weights, epilogue) | window._asdict())


def transposed_convolution(
    weights: AnyWeights, window: Window, output_padding: Sequence[int], bias: Array | None = None
) -> Kernel:
    settings = {"weights": weights, "output_padding": output_padding, "output_bias": bias}
    return Kernel("transposed_convolution", settings | window._asdict())


def filter_gradient(window: Window, groups: int = 1) -> Kernel:
    """Of a convolution's input, and the gradient of its output."""
    return Kernel("filter_gradient", window._asdict() | {"groups": groups})
