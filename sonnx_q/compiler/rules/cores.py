"""The matrix product or convolution at the heart of a fused step, and the kernel that its weights get."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.rules.matrices import (
    as_signed,
    block_for,
    narrow_matrix,
    quantized_constant,
)
from sonnx_q.compiler.rules.quantized import dequantized, params_of
from sonnx_q.compiler.rules.reductions import window_of
from sonnx_q.compiler.rules.types import BYTES, FLOATS, NIBBLES
from sonnx_q.compiler.step import Operand, Settings
from sonnx_q.compiler.view import View
from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import fixed_shape
from sonnx_q.ops.kernels.windows import depthwise_segments, is_depthwise, segments
from sonnx_q.ops.registry import attributes, weight_axes

FLOAT_PRODUCTS = ("MatMul", "Gemm", "Conv")
INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
QLINEAR_PRODUCTS = ("QLinearMatMul", "QLinearConv")
# int32 holds any sum of this many products of bytes, and float32 (for depthwise kernels) of this few.
_DEEPEST_INTEGER_SUM, _MOST_DEPTHWISE_TAPS = 32768, 256


@dataclass
class Core:
    """Gives sums * scale + bias, with an entry of each for every column."""

    kind: str
    x: ir.Value
    columns: int
    trailing_axes: int
    """How many axes of the result follow the one of the columns."""
    settings: Settings
    weights: Callable[[], Settings] = dict
    detail: str = "float32"
    note: str = ""
    zero_point: Operand = None
    scale: Array | None = None
    bias: Array | None = None
    arrange: Callable[[Array], Array] = field(default=np.asarray, repr=False)
    """From the node's weights to [groups, segments, length, columns]."""


def _frame(node: ir.Node, x: ir.Value, weights: ir.Value) -> Core | None:
    """The geometry, which the kinds of weights share."""
    shape, attrs = fixed_shape(weights) or (), attributes(node)
    if "Conv" not in node.op_type:
        if len(shape) != 2:
            return None
        turned = bool(attrs.get("transB"))
        settings = {"matrix": node.op_type == "Gemm", "transposed": attrs.get("transA")}
        return Core(
            "linear", x, shape[not turned], 0, settings, arrange=lambda w: (w.T if turned else w)[None, None]
        )
    groups, window = attrs.get("group", 1), window_of(node, shape[2:])
    if len(shape) < 3 or window is None or groups < 1 or shape[0] % groups:
        return None
    core = Core("convolution", x, shape[0], len(shape) - 2, window)
    if is_depthwise(shape, groups) and math.prod(shape[2:]) <= _MOST_DEPTHWISE_TAPS:
        core.settings["kind"] = "depthwise"
        core.arrange = lambda w: depthwise_segments(w).astype(FLOAT32)
        return core
    # Along the last axis, neighbouring taps are one contiguous stretch of a channels-last input.
    joined = shape[-1] if groups == 1 and (window["dilations"] or (1,))[-1] == 1 else 1
    core.arrange = lambda w: segments(w, groups, joined)
    return core


def by_column(view: View, value: ir.Value | None, columns: int, trailing_axes: int = 0) -> Array | None:
    """A constant that, when broadcast, varies only along the axis of the columns."""
    shape = fixed_shape(value)
    if value is None or shape is None or not view.is_constant(value):
        return None
    if math.prod(shape) > 1 and (math.prod(shape) != columns or shape[-trailing_axes - 1 :][0] != columns):
        return None
    if math.prod(shape) > 1 and len(shape) <= trailing_axes:
        return None
    return np.broadcast_to(view.array(value).reshape(-1), columns)


def _use_integers(core: Core, codes: Callable[[], Array], zeros: Array, offset: Array | None = None) -> Core:
    def weights() -> Settings:
        signed, zero_points = as_signed(codes(), zeros)
        sums = {"offset": np.int32(0) if offset is None else offset}
        if core.settings.get("kind") == "depthwise":
            return sums | {"weights": core.arrange(signed) - zero_points.astype(FLOAT32)}
        layout = {"kind": "integers", "weights": core.arrange(signed)}
        return sums | layout | {"weight_zero": zero_points if zero_points.any() else None}

    core.weights, core.detail = weights, "int8"
    return core


def _integer_product(view: View, node: ir.Node) -> Core | None:
    if qlinear := node.op_type in QLINEAR_PRODUCTS:
        x, x_scale, x_zero, w, w_scale, w_zero, _, _, offset = operands(node, 9)
    else:
        x, w, x_zero, w_zero, offset = operands(node, 5)
    core = _frame(node, x, w)
    if core is None or not view.is_constant(w) or not {dtype_of(x), dtype_of(w)} <= BYTES:
        return None
    by_filter = (w_zero, w_scale) if qlinear else (w_zero,)
    if core.kind == "convolution" and any(len(fixed_shape(p) or ()) > 1 for p in by_filter):
        return None
    zeros = np.zeros(core.columns, np.int8) if w_zero is None else by_column(view, w_zero, core.columns)
    if zeros is None or (x_zero is not None and fixed_shape(x_zero) not in ((), (1,))):
        return None
    core.zero_point, offsets = x_zero, by_column(view, offset, core.columns)
    if qlinear:
        params, scales = params_of(view, x, x_scale, x_zero), by_column(view, w_scale, core.columns)
        if params is None or scales is None or (offset is not None and offsets is None):
            return None
        if offset is not None and fixed_shape(offset) != (core.columns,):
            return None
        core.scale = params.scale * scales
    return _use_integers(core, lambda: view.array(w), zeros, offsets)


def _try_integers(view: View, node: ir.Node, core: Core, w: ir.Value) -> str:
    """Makes a product of two dequantized operands an integer one, or says why it is not."""
    activations, weights = dequantized(view, core.x), quantized_constant(view, w)
    if isinstance(weights, str) or weights.dtype not in BYTES or weights.rounded != FLOAT32:
        return "the weights are not 8-bit integers with float32 scales"
    if activations is None:
        return "the input is not 8-bit integers with one constant float32 scale"
    shape, (numbers, spans) = fixed_shape(w) or (), weights.numbers
    axes = weight_axes(node)
    assert axes is not None
    axis = axes.outputs_in_w
    rows = np.moveaxis(numbers, axis, 0).reshape(numbers.shape[axis], -1)
    if (rows != rows[:, :1]).any():
        return "the weights' scales vary within an output channel"
    if math.prod(shape) // core.columns > _DEEPEST_INTEGER_SUM:
        return "the sums could overflow int32"
    which = rows[np.arange(core.columns) // spans[axis], 0]
    scale, zero_point = weights.tensor.scale, weights.tensor.zero_point
    scales = weights.parameter(scale, which).astype(FLOAT32)
    if not np.isfinite(scales).all():
        return "the weights' scales are not finite"
    core.x, params = activations
    core.zero_point = np.array(params.zero, params.dtype)
    core.scale = params.scale * scales
    _use_integers(core, weights.codes, weights.parameter(zero_point, which))
    return ""


def _try_narrow(view: View, node: ir.Node, core: Core, w: ir.Value, fast: bool) -> str:
    """Keeps a matrix in its narrow type, or says why it is widened."""
    matrix = narrow_matrix(view, w, bool(attributes(node).get("transB")))
    if not isinstance(matrix, str):
        rounds = fast and matrix.dtype in NIBBLES and matrix.block >= 16
        core.weights = lambda: matrix.settings(rounds) | {"round_rows": rounds}
        core.detail = f"{matrix.dtype} x int8" if rounds else str(matrix.dtype)
        return ""
    if dtype_of(w) != FLOAT32:
        block = block_for(math.prod(fixed_shape(w) or ()) // core.columns)
        core.weights = lambda: {"kind": "narrow", "weights": core.arrange(view.array(w)), "block": block}
        core.detail = str(dtype_of(w))
    return matrix


def _float_product(view: View, node: ir.Node, fast: bool) -> Core | None:
    x, w, bias = operands(node, 3)
    core, attrs = _frame(node, x, w), attributes(node)
    if core is None or not view.is_constant(w) or dtype_of(w) not in FLOATS:
        return None
    if bias is not None and attrs.get("beta", 1) != 0:
        found = by_column(view, bias, core.columns)
        if found is None or (node.op_type == "Conv" and fixed_shape(bias) != (core.columns,)):
            return None
        core.bias = found.astype(FLOAT32) * np.float32(attrs.get("beta", 1))
    kind = core.settings.get("kind", "floats")
    core.weights = lambda: {"kind": kind, "weights": core.arrange(view.array(w).astype(FLOAT32, copy=False))}
    quantized_input = view.producer(x, "DequantizeLinear") is not None
    if missed := _try_integers(view, node, core, w) if quantized_input else "the input is not quantized":
        if core.kind == "linear":
            core.note = _try_narrow(view, node, core, w, fast) or (missed if quantized_input else "")
        elif quantized_input or quantized_constant(view, w) != "":
            core.note = missed
    if attrs.get("alpha", 1) != 1:
        core.scale = np.float32(attrs["alpha"]) * (
            np.ones(core.columns, FLOAT32) if core.scale is None else core.scale
        )
    return core


def core_of(view: View, node: ir.Node, fast: bool) -> Core | None:
    return (
        _float_product(view, node, fast) if node.op_type in FLOAT_PRODUCTS else _integer_product(view, node)
    )
