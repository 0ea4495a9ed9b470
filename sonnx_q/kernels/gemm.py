"""Matrix products and convolutions.

A step with weights has the `Operands`. Weights are [groups, segments, length, columns]: a segment meets one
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
MOST_OPERATIONS = 32
MATMUL = Kernel("matmul")
"""Of two operands that both change from run to run."""


class Operands(NamedTuple):
    """Of a step with weights, in order."""

    x: Any
    operand: Any = None
    """The epilogue's."""
    zero_point: Any = None
    scale: Any = None
    offset: Any = None
    """These two are one number or one for each column, for what is known only in the run."""
    neighbour: Any = None
    """See `placed`."""
    weights: Any = None
    weight_zero: Any = None
    """These two are for `integer_matmul` and `integer_convolution`."""


def float_weights(w: Array) -> Weights:
    return Weights({"kind": "float32", "weights": w})


def native_bfloat16(weights: Weights) -> Weights:
    """For `float_weights` or `blocked_weights` of bfloat16, and such activations: use the CPU's products."""
    given = {name: value for name, value in weights.settings.items() if value is not None}
    return Weights(given | {"native_bfloat16": True})


def depthwise_weights(w: Array) -> Weights:
    """float32, or int16 for activations of bytes."""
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


class Input(Enum):
    """An argument of the epilogue that is one of the step's operands."""

    OPERAND = "operand"
    """Of the output's shape."""
    SCALE = "scale"
    """One number, or one for each column."""


@dataclass(frozen=True)
class Earlier:
    """An argument of the epilogue: x as it was before the operation at this position."""

    position: int


class Operation(NamedTuple):
    """x = op(x, b, c), with an `op` of the `map` step, but "copy" is x = b.

    An array has a float32 for each column.
    """

    op: str
    b: Array | np.float32 | float | Input | Earlier | None = None
    c: float | Earlier | None = None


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
    table: Array | None = None
    """Replaces each byte of the output by this entry of 256, counted by its bits."""

    def settings(self) -> dict[str, Any]:
        constants: dict[str, Any] = {}

        def name(argument: Any) -> str:
            if isinstance(argument, Input):
                return str(argument.value)
            if isinstance(argument, Earlier):
                return f"@{argument.position}"
            constants[key := f"constant_{len(constants)}"] = argument
            return key

        lines = [" ".join([op, *(name(x) for x in (b, c) if x is not None)]) for op, b, c in self.operations]
        return constants | {
            "epilogue": ";".join(lines),
            "output_type": None if self.output_type is None else self.output_type.name,
            "offset": self.offset,
            "table": self.table,
            "operand_zero": self.operand_zero,
            "operand_scale": self.operand_scale,
        }


def with_weights(weights: AnyWeights, epilogue: Epilogue | None) -> dict[str, Any]:
    """The settings that all steps with weights have."""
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
    return Kernel("linear", with_weights(weights, epilogue) | options)


def transposed_linear(weights: AnyWeights) -> Kernel:
    """x times the transpose of `blocked_weights`."""
    return Kernel("transposed_linear", {"weights": weights})


def gather_columns(weights: AnyWeights, dtype: DType, or_zeros: bool) -> Kernel:
    """Of indices, the columns of a matrix of float or blocked weights, each as a row.

    With `or_zeros`, an index that is out of range gives zeros.
    """
    return Kernel("gather_columns", {"weights": weights, "type": dtype.name, "or_zeros": or_zeros})


def convolution(weights: AnyWeights, window: Window, epilogue: Epilogue | None = None) -> Kernel:
    return Kernel("convolution", with_weights(weights, epilogue) | window._asdict())


def integer_matmul(epilogue: Epilogue) -> Kernel:
    """Its weights are an operand, so the epilogue has no offset and no constant by column."""
    return Kernel("integer_matmul", _without_offset(epilogue))


def integer_convolution(window: Window, groups: int, epilogue: Epilogue) -> Kernel:
    """Likewise."""
    return Kernel("integer_convolution", _without_offset(epilogue) | window._asdict() | {"groups": groups})


def _without_offset(epilogue: Epilogue) -> dict[str, Any]:
    return {name: value for name, value in epilogue.settings().items() if name != "offset"}


def filter_gradient(window: Window, groups: int = 1) -> Kernel:
    """Of a convolution's input, and the gradient of its output."""
    return Kernel("filter_gradient", window._asdict() | {"groups": groups})
