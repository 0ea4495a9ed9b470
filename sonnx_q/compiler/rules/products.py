"""A product with constant weights, and the nodes after it that its kernel applies before it stores a result.

Those are, each optional and in this order: a scale, a bias, a quantization that is undone at once, a
residual, an activation, a gate, and a quantization. They are peeled off the result, the last first.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.rules.activations import Activation, activation_of
from sonnx_q.compiler.rules.cores import (
    FLOAT_PRODUCTS,
    INTEGER_PRODUCTS,
    QLINEAR_PRODUCTS,
    Core,
    by_column,
    core_of,
)
from sonnx_q.compiler.rules.quantized import QuantParams, dequantized, params_of, quantized
from sonnx_q.compiler.rules.reductions import window_of
from sonnx_q.compiler.rules.types import FLOATS, INT32
from sonnx_q.compiler.step import Settings, Step
from sonnx_q.compiler.view import View
from sonnx_q.formats.dtypes import FLOAT32, limits
from sonnx_q.graph.nodes import both_ways, dtype_of, operands
from sonnx_q.graph.shapes import fixed_shape, may_broadcast, rank_of, sizes_of
from sonnx_q.ops.registry import attributes
from sonnx_q.ops.windows import windows_behind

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


def _unquantized(view: View, codes: ir.Value) -> tuple[ir.Value, QuantParams] | None:
    """A QLinear product stands for its own unquantized result."""
    if node := view.producer(codes, *QLINEAR_PRODUCTS):
        params = params_of(view, codes, *operands(node, 8)[6:])
        return None if params is None else (codes, params)
    found = quantized(view, codes)
    return found if found and view.reader_count(found[0]) <= _readers_inside(view, codes, found[0]) else None


def _readers_inside(view: View, result: ir.Value, x: ir.Value) -> int:
    return sum(x in node.inputs for node in view.between({x}, [result]))


def _with_operand(view: View, tail: _Tail, *op_types: str) -> Iterator[_Tail]:
    node = view.producer(tail.value, *op_types)
    if node is not None and len(node.inputs) == 2 and tail.operand is None and dtype_of(tail.value) in FLOATS:
        for x, other in both_ways(node):
            alike = not may_broadcast(x, other) and not may_broadcast(other, x)
            if alike and x is not other and view.reader_count(x) == 1 and not view.is_constant(other):
                yield replace(tail, value=x, operand=other, multiplies=node.op_type == "Mul")
    yield tail


def _activated(view: View, tail: _Tail) -> _Tail:
    found = activation_of(view, tail.value) if dtype_of(tail.value) in FLOATS else None
    if found is None or view.reader_count(found.x) > _readers_inside(view, tail.value, found.x):
        return tail
    return replace(tail, value=found.x, activation=found)


def _requantized(view: View, tail: _Tail) -> _Tail:
    outer = dequantized(view, tail.value) if tail.operand is not None else None
    inner = _unquantized(view, outer[0]) if outer and view.reader_count(outer[0]) == 1 else None
    return replace(tail, value=inner[0], inner=inner[1]) if outer and inner and outer[1] == inner[1] else tail


def _affine(view: View, tail: _Tail) -> _Tail:
    dtype = dtype_of(tail.value)
    # In half precision each node rounds, and the kernel has room for that only around one bias.
    op_types, longest = (("Add", "Sub", "Mul"), _LONGEST_AFFINE) if dtype == FLOAT32 else (("Add",), 1)
    while dtype in FLOATS and len(tail.affine) < longest and (node := view.producer(tail.value, *op_types)):
        orders = list(both_ways(node))[: 1 if node.op_type == "Sub" else 2]
        found = next(((x, c) for x, c in orders if view.is_constant(c) and view.reader_count(x) == 1), None)
        if found is None or (rank_of(found[1]) or 0) > (rank_of(found[0]) or 1):
            break
        tail = replace(tail, value=found[0], affine=((node.op_type, found[1]), *tail.affine))
    return tail


def _from_sums(view: View, tail: _Tail) -> Iterator[_Tail]:
    """Dynamic quantization casts integer sums to float, and scales them by what it measured."""
    for x, scale in [(tail.value, None), *both_ways(view.producer(tail.value, "Mul"))]:
        cast = view.producer(x, "Cast", readers=None if scale is None else 1)
        if cast and dtype_of(x) == FLOAT32 and view.producer(cast.inputs[0], *INTEGER_PRODUCTS, readers=1):
            yield replace(tail, value=operands(cast, 1)[0], run_time_scale=scale)
    yield tail


def _tails(view: View, y: ir.Value) -> Iterator[_Tail]:
    found = _unquantized(view, y)
    for gated in _with_operand(view, _Tail(*found) if found else _Tail(y), "Mul"):
        for tail in _with_operand(view, _activated(view, gated), "Add", "Sum"):
            yield from _from_sums(view, _affine(view, _requantized(view, tail)))


def _apply_affine(view: View, core: Core, tail: _Tail) -> bool:
    if tail.affine and core.bias is not None and dtype_of(tail.value) in FLOATS - {FLOAT32}:
        return False
    for op_type, constant in tail.affine:
        row = by_column(view, constant, core.columns, core.trailing_axes)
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


def _step(view: View, core: Core, tail: _Tail, y: ir.Value) -> Step | None:
    if (measured := tail.run_time_scale) is not None:
        by_last_axis = ((), (1,), (core.columns,)) if core.kind == "linear" else ((), (1,))
        if sizes_of(measured) not in by_last_axis or tail.inner:
            return None
    if not _apply_affine(view, core, tail):
        return None
    settings: Settings = {"output_type": str(dtype_of(y)), "operand_multiplies": tail.multiplies}
    if dtype_of(y) in FLOATS:
        settings |= {"rounded": str(dtype_of(y)), "round_before_bias": bool(tail.affine)}
    if inner := tail.inner:
        _divide(core, inner.scale)
        low, high = (limit - inner.zero for limit in limits(inner.dtype))
        settings |= {"inner_low": low, "inner_high": high, "inner_scale": inner.scale}
    operand, activation = tail.operand, tail.activation
    if found := dequantized(view, operand):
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
    settings |= core.settings | {"scale": core.scale, "bias": core.bias}
    inputs = [core.x, operand, core.zero_point, measured]
    return Step(core.kind, inputs, [y], settings, core.weights, detail=core.detail, note=core.note)


def _transposed_convolution(view: View, node: ir.Node) -> Step | None:
    (x, w, bias), attrs = operands(node, 3), attributes(node)
    shape, groups = fixed_shape(w) or (), attrs["group"]
    window = window_of(node, shape[2:])
    if (
        len(shape) < 3
        or not view.is_constant(w)
        or dtype_of(w) not in FLOATS
        or groups < 1
        or shape[0] % groups
    ):
        return None
    if window is None or window["same"] or attrs["output_shape"]:
        return None
    if bias is not None and (not view.is_constant(bias) or fixed_shape(bias) != (groups * shape[1],)):
        return None
    checked = {name: attrs[name] for name in ("dilations", "output_padding", "strides")}
    windows_behind((1,) * len(shape[2:]), shape[2:], **checked)  # raises for attributes that are not valid

    def weights() -> Settings:
        by_tap = view.array(w).astype(FLOAT32).reshape(shape[0], shape[1], -1).swapaxes(1, 2)
        arranged = by_tap.reshape(groups, 1, shape[0] // groups, -1)
        return {
            "kind": "floats",
            "weights": arranged,
            "output_bias": bias and view.array(bias).astype(FLOAT32),
        }

    extra = attrs["output_padding"] or (0,) * len(shape[2:])
    return Step(
        "transposed_convolution", [x], node.outputs, window | {"extra": extra}, weights, detail="float32"
    )


def lower(view: View, node: ir.Node, fast: bool) -> Step | None:
    if node.op_type == "ConvTranspose":
        return _transposed_convolution(view, node)
    y = node.outputs[0]
    if node.op_type not in _ENDINGS or dtype_of(y) is None:
        return None
    for tail in _tails(view, y):
        product = view.producer(tail.value, *_PRODUCTS)
        if product is None or view.is_constant(tail.value):
            continue
        # Bytes come only from a grid that was peeled off, and int32 only straight from the sums.
        if (tail.output is None and dtype_of(y) not in {*FLOATS, INT32}) or (
            dtype_of(y) == INT32 and product is not node
        ):
            continue
        if (core := core_of(view, product, fast)) and (step := _step(view, core, tail, y)):
            return step
    if node.op_type == "MatMul" and dtype_of(y) in FLOATS:
        quantized_operand = any(view.producer(x, "DequantizeLinear") for x in node.inputs)
        note = (
            "the right operand is not one constant matrix with blocks along its rows"
            if quantized_operand
            else ""
        )
        return Step("matmul", node.inputs, [y], note=note)
    return None
