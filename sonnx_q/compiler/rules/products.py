"""A product with constant weights, and the nodes after it that its kernel applies before it stores a result.

Those are, each optional and in this order: a scale, a bias, a quantization that is undone at once, a
residual, an activation, a gate, and a quantization. They are peeled off the result, the last first.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.fingerprint import fingerprint
from sonnx_q.compiler.registry import Lowering, Order, lowering
from sonnx_q.compiler.rules.activations import Activation, activation_of
from sonnx_q.compiler.rules.cores import (
    FLOAT_PRODUCTS,
    INTEGER_PRODUCTS,
    QLINEAR_PRODUCTS,
    Core,
    by_column,
    core_of,
)
from sonnx_q.compiler.rules.pools import window_of
from sonnx_q.compiler.rules.quantized import QuantParams, dequantized, params_of, quantized
from sonnx_q.compiler.rules.types import FLOATS, INT32
from sonnx_q.compiler.step import Resources, Step
from sonnx_q.formats.dtypes import FLOAT32, limits
from sonnx_q.graph.nodes import both_ways, dtype_of, error_context, operands
from sonnx_q.graph.shapes import fixed_shape, may_broadcast, rank_of, sizes_of
from sonnx_q.kernels import gemm
from sonnx_q.kernels.kernel import Kernel, Weights
from sonnx_q.ops.registry import attributes
from sonnx_q.ops.windows import windows_behind
from sonnx_q.passes.analysis import Analysis

_PRODUCTS = (*FLOAT_PRODUCTS, *INTEGER_PRODUCTS, *QLINEAR_PRODUCTS)
_ENDINGS = {
    *_PRODUCTS,
    "Add",
    "Cast",
    "Clip",
    "Gelu",
    "HardSwish",
    "Mul",
    "QuantizeLinear",
    "Relu",
    "Sum",
    "Swish",
}
_LONGEST_AFFINE = 4


@dataclass(frozen=True)
class _Tail:
    """What has been peeled off, and the value that is left."""

    value: ir.Value
    output: QuantParams | None = None
    operand: ir.Value | None = None
    multiplies: bool = False
    activation: Activation | None = None
    inner: QuantParams | None = None
    affine: tuple[tuple[str, ir.Value], ...] = ()
    """Add, Sub and Mul by constants, from the first to the last."""
    run_time_scale: ir.Value | None = None


def _unquantized(analysis: Analysis, codes: ir.Value) -> tuple[ir.Value, QuantParams] | None:
    """A QLinear product stands for its own unquantized result."""
    if node := analysis.producer(codes, *QLINEAR_PRODUCTS):
        params = params_of(analysis, codes, *operands(node, 8)[6:])
        return None if params is None else (codes, params)
    found = quantized(analysis, codes)
    return (
        found
        if found and analysis.reader_count(found[0]) <= _readers_inside(analysis, codes, found[0])
        else None
    )


def _readers_inside(analysis: Analysis, result: ir.Value, x: ir.Value) -> int:
    return sum(x in node.inputs for node in analysis.between({x}, [result]))


def _with_operand(analysis: Analysis, tail: _Tail, *op_types: str) -> Iterator[_Tail]:
    node = analysis.producer(tail.value, *op_types)
    if node is not None and len(node.inputs) == 2 and tail.operand is None and dtype_of(tail.value) in FLOATS:
        for x, other in both_ways(node):
            alike = not may_broadcast(x, other) and not may_broadcast(other, x)
            if alike and x is not other and analysis.reader_count(x) == 1 and not analysis.is_constant(other):
                yield replace(tail, value=x, operand=other, multiplies=node.op_type == "Mul")
    yield tail


def _activated(analysis: Analysis, tail: _Tail) -> _Tail:
    found = activation_of(analysis, tail.value) if dtype_of(tail.value) in FLOATS else None
    if found is None or analysis.reader_count(found.x) > _readers_inside(analysis, tail.value, found.x):
        return tail
    return replace(tail, value=found.x, activation=found)


def _requantized(analysis: Analysis, tail: _Tail) -> _Tail:
    outer = dequantized(analysis, tail.value) if tail.operand is not None else None
    inner = _unquantized(analysis, outer[0]) if outer and analysis.reader_count(outer[0]) == 1 else None
    return replace(tail, value=inner[0], inner=inner[1]) if outer and inner and outer[1] == inner[1] else tail


def _affine(analysis: Analysis, tail: _Tail) -> _Tail:
    dtype = dtype_of(tail.value)
    # In half precision each node rounds, and the kernel has room for that only around one bias.
    op_types, longest = (("Add", "Sub", "Mul"), _LONGEST_AFFINE) if dtype == FLOAT32 else (("Add",), 1)
    while (
        dtype in FLOATS and len(tail.affine) < longest and (node := analysis.producer(tail.value, *op_types))
    ):
        orders = list(both_ways(node))[: 1 if node.op_type == "Sub" else 2]
        found = next(
            ((x, c) for x, c in orders if analysis.is_constant(c) and analysis.reader_count(x) == 1), None
        )
        if found is None or (rank_of(found[1]) or 0) > (rank_of(found[0]) or 1):
            break
        tail = replace(tail, value=found[0], affine=((node.op_type, found[1]), *tail.affine))
    return tail


def _from_sums(analysis: Analysis, tail: _Tail) -> Iterator[_Tail]:
    """Dynamic quantization casts integer sums to float, and scales them by what it measured."""
    for x, scale in [(tail.value, None), *both_ways(analysis.producer(tail.value, "Mul"))]:
        cast = analysis.producer(x, "Cast", readers=None if scale is None else 1)
        if (
            cast
            and dtype_of(x) == FLOAT32
            and analysis.producer(cast.inputs[0], *INTEGER_PRODUCTS, readers=1)
        ):
            yield replace(tail, value=operands(cast, 1)[0], run_time_scale=scale)
    yield tail


def _tails(analysis: Analysis, y: ir.Value) -> Iterator[_Tail]:
    found = _unquantized(analysis, y)
    for gated in _with_operand(analysis, _Tail(*found) if found else _Tail(y), "Mul"):
        for tail in _with_operand(analysis, _activated(analysis, gated), "Add", "Sum"):
            yield from _from_sums(analysis, _affine(analysis, _requantized(analysis, tail)))


def _apply_affine(analysis: Analysis, core: Core, tail: _Tail) -> bool:
    if tail.affine and core.bias is not None and dtype_of(tail.value) in FLOATS - {FLOAT32}:
        return False
    for op_type, constant in tail.affine:
        row = by_column(analysis, constant, core.columns, core.trailing_axes)
        if row is None or (op_type == "Mul" and tail.run_time_scale is not None):
            return False
        row = row.astype(FLOAT32)
        if op_type == "Mul":
            core.scale = row if core.scale is None else core.scale * row
            core.bias = None if core.bias is None else core.bias * row
        else:
            core.bias = (0 if core.bias is None else core.bias) + (row if op_type == "Add" else -row)
    return True


def _divide(core: Core, step: np.float32) -> None:
    core.scale = (np.ones(core.columns, FLOAT32) if core.scale is None else core.scale) / step
    core.bias = None if core.bias is None else core.bias / step


def _step(analysis: Lowering, core: Core, tail: _Tail, y: ir.Value) -> Step | None:
    if (measured := tail.run_time_scale) is not None:
        by_last_axis = ((), (1,), (core.columns,)) if core.kind == "linear" else ((), (1,))
        if sizes_of(measured) not in by_last_axis or tail.inner:
            return None
    if not _apply_affine(analysis, core, tail):
        return None
    settings: dict[str, Any] = {"output_type": str(dtype_of(y)), "operand_multiplies": tail.multiplies}
    if dtype_of(y) in FLOATS:
        settings |= {"rounded": str(dtype_of(y)), "round_before_bias": bool(tail.affine)}
    if inner := tail.inner:
        _divide(core, inner.scale)
        low, high = (limit - inner.zero for limit in limits(inner.dtype))
        settings |= {"inner_low": low, "inner_high": high, "inner_scale": inner.scale}
    operand, activation = tail.operand, tail.activation
    if found := dequantized(analysis, operand):
        operand = found[0]
        settings |= {"operand_zero": found[1].zero, "operand_scale": found[1].scale}
    if output := tail.output:
        settings["output_zero"] = output.zero
        # Where only a clip follows the scale, one multiplication does for both, as in QLinearConv.
        if operand is None and measured is None and (activation is None or activation.name == "clip"):
            _divide(core, output.scale)
            if activation:
                low, high = (float(limit / output.scale) for limit in (activation.low, activation.high))
                activation = activation._replace(low=low, high=high)
        else:
            settings["divisor"] = output.scale
    if activation:
        settings |= {"activation": activation.name, "low": activation.low, "high": activation.high}
    epilogue = gemm.Epilogue(offset=core.offset, scale=core.scale, bias=core.bias, **settings)

    def kernel(resources: Resources) -> Kernel:
        key = fingerprint(analysis, core.w), core.kind, core.detail, *core.layout
        return core.kernel(resources.packed(key, core.weights), epilogue=epilogue)

    return Step(kernel, [core.x, operand, core.zero_point, measured], [y], detail=core.detail, note=core.note)


@lowering("ConvTranspose")
def _transposed_convolution(analysis: Lowering, node: ir.Node) -> Step | None:
    (x, w, bias), attrs = operands(node, 3), attributes(node)
    shape, groups = fixed_shape(w) or (), attrs["group"]
    window = window_of(node, shape[2:])
    if (
        len(shape) < 3
        or not analysis.is_constant(w)
        or dtype_of(w) not in FLOATS
        or groups < 1
        or shape[0] % groups
    ):
        return None
    if window is None or window.same or attrs["output_shape"]:
        return None
    if bias is not None and (not analysis.is_constant(bias) or fixed_shape(bias) != (groups * shape[1],)):
        return None
    checked = {name: attrs[name] for name in ("dilations", "output_padding", "strides")}
    with error_context(node):
        windows_behind((1,) * len(shape[2:]), shape[2:], **checked)  # raises for bad attributes

    def weights() -> Weights:
        return gemm.float_weights(gemm.transposed_segments(analysis.array(w).astype(FLOAT32), groups))

    def kernel(resources: Resources) -> Kernel:
        packed = resources.packed((fingerprint(analysis, w), "transposed", groups), weights)
        extra = attrs["output_padding"] or (0,) * len(shape[2:])
        return gemm.transposed_convolution(
            packed, window, extra, bias and analysis.array(bias).astype(FLOAT32)
        )

    return Step(kernel, [x], node.outputs, detail="float32")


@lowering(*_ENDINGS, order=Order.FUSION)
def _with_epilogue(analysis: Lowering, node: ir.Node) -> Step | None:
    y = node.outputs[0]
    if dtype_of(y) is None:
        return None
    for tail in _tails(analysis, y):
        product = analysis.producer(tail.value, *_PRODUCTS)
        if product is None or analysis.is_constant(tail.value):
            continue
        # Bytes come only from a grid that was peeled off, and int32 only straight from the sums.
        if (tail.output is None and dtype_of(y) not in {*FLOATS, INT32}) or (
            dtype_of(y) == INT32 and product is not node
        ):
            continue
        if (core := core_of(analysis, product, analysis.fast)) and (step := _step(analysis, core, tail, y)):
            return step

    return None


@lowering("MatMul")
def _matmul(analysis: Lowering, node: ir.Node) -> Step | None:
    if dtype_of(node.outputs[0]) not in FLOATS:
        return None
    is_quantized = any(analysis.producer(x, "DequantizeLinear") for x in node.inputs)
    note = "the right operand is not one constant matrix with blocks along its rows" if is_quantized else ""
    return Step(gemm.MATMUL, node.inputs, node.outputs, note=note)
