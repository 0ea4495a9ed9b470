"""A GEMM with constant weights, and the nodes after it that become its epilogue.

Those are, each optional and in this order: a scale, a bias, a quantization that is undone at once, a
residual, an activation, a gate, and a quantization. They are peeled off the result, the last first.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, Order, lowering
from sonnx_q.compiler.rules.activations import Activation, activation_of
from sonnx_q.compiler.rules.gemm import (
    FLOAT_GEMMS,
    INTEGER_GEMMS,
    QLINEAR_GEMMS,
    GemmCall,
    by_column,
    gemm_of,
)
from sonnx_q.compiler.rules.quantized import QuantParams, dequantized, params_of, quantized
from sonnx_q.compiler.rules.types import INT32
from sonnx_q.compiler.step import Resources, Step
from sonnx_q.formats.dtypes import FLOAT32, FLOATS, HALVES, DType, limits
from sonnx_q.graph.nodes import both_ways, dtype_of, operands
from sonnx_q.graph.shapes import may_broadcast, rank_of, sizes_of
from sonnx_q.kernels.gemm import Epilogue, Input, Operation
from sonnx_q.kernels.kernel import Kernel
from sonnx_q.passes.analysis import Analysis

_GEMMS = (*FLOAT_GEMMS, *INTEGER_GEMMS, *QLINEAR_GEMMS)
_LAST_NODES = {
    *_GEMMS,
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
class _Match:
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
    if node := analysis.producer(codes, *QLINEAR_GEMMS):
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


def _with_operand(analysis: Analysis, match: _Match, *op_types: str) -> Iterator[_Match]:
    node = analysis.producer(match.value, *op_types)
    if (
        node is not None
        and len(node.inputs) == 2
        and match.operand is None
        and dtype_of(match.value) in FLOATS
    ):
        for x, other in both_ways(node):
            alike = not may_broadcast(x, other) and not may_broadcast(other, x)
            if alike and x is not other and analysis.reader_count(x) == 1 and not analysis.is_constant(other):
                yield replace(match, value=x, operand=other, multiplies=node.op_type == "Mul")
    yield match


def _activated(analysis: Analysis, match: _Match) -> _Match:
    found = activation_of(analysis, match.value) if dtype_of(match.value) in FLOATS else None
    if found is None or analysis.reader_count(found.x) > _readers_inside(analysis, match.value, found.x):
        return match
    return replace(match, value=found.x, activation=found)


def _requantized(analysis: Analysis, match: _Match) -> _Match:
    outer = dequantized(analysis, match.value) if match.operand is not None else None
    inner = _unquantized(analysis, outer[0]) if outer and analysis.reader_count(outer[0]) == 1 else None
    return (
        replace(match, value=inner[0], inner=inner[1]) if outer and inner and outer[1] == inner[1] else match
    )


def _affine(analysis: Analysis, match: _Match) -> _Match:
    dtype = dtype_of(match.value)
    # In half precision each node rounds, and constants cannot be merged.
    op_types, longest = (("Add", "Sub", "Mul"), _LONGEST_AFFINE) if dtype == FLOAT32 else (("Add",), 1)
    while (
        dtype in FLOATS
        and len(match.affine) < longest
        and (node := analysis.producer(match.value, *op_types))
    ):
        orders = list(both_ways(node))[: 1 if node.op_type == "Sub" else 2]
        found = next(
            ((x, c) for x, c in orders if analysis.is_constant(c) and analysis.reader_count(x) == 1), None
        )
        if found is None or (rank_of(found[1]) or 0) > (rank_of(found[0]) or 1):
            break
        match = replace(match, value=found[0], affine=((node.op_type, found[1]), *match.affine))
    return match


def _from_integers(analysis: Analysis, match: _Match) -> Iterator[_Match]:
    """Dynamic quantization casts integer sums to float, and scales them by what it measured."""
    for x, scale in [(match.value, None), *both_ways(analysis.producer(match.value, "Mul"))]:
        cast = analysis.producer(x, "Cast", readers=None if scale is None else 1)
        if cast and dtype_of(x) == FLOAT32 and analysis.producer(cast.inputs[0], *INTEGER_GEMMS, readers=1):
            yield replace(match, value=operands(cast, 1)[0], run_time_scale=scale)
    yield match


def _matches(analysis: Analysis, y: ir.Value) -> Iterator[_Match]:
    found = _unquantized(analysis, y)
    for gated in _with_operand(analysis, _Match(*found) if found else _Match(y), "Mul"):
        for match in _with_operand(analysis, _activated(analysis, gated), "Add", "Sum"):
            yield from _from_integers(analysis, _affine(analysis, _requantized(analysis, match)))


def _apply_affine(analysis: Analysis, call: GemmCall, match: _Match) -> bool:
    if match.affine and call.bias is not None and dtype_of(match.value) in FLOATS - {FLOAT32}:
        return False
    for op_type, constant in match.affine:
        row = by_column(analysis, constant, call.columns, call.trailing_axes)
        if row is None or (op_type == "Mul" and match.run_time_scale is not None):
            return False
        row = row.astype(FLOAT32)
        if op_type == "Mul":
            call.scale = row if call.scale is None else call.scale * row
            call.bias = None if call.bias is None else call.bias * row
        else:
            call.bias = (0 if call.bias is None else call.bias) + (row if op_type == "Add" else -row)
    return True


def _divide(call: GemmCall, step: np.float32) -> None:
    call.scale = (np.ones(call.columns, FLOAT32) if call.scale is None else call.scale) / step
    call.bias = None if call.bias is None else call.bias / step


def _operations(
    call: GemmCall, match: _Match, dtype: DType, output_scale: np.float32 | float
) -> list[Operation]:
    operations: list[Operation] = []

    def end_node() -> None:
        """In half precision, each node rounds its result."""
        if dtype in HALVES:
            operations.append(Operation(f"round_{dtype}"))

    if match.run_time_scale is not None:
        operations.append(Operation("mul", Input.SCALE))
    if call.scale is not None:
        operations.append(Operation("mul", call.scale))
    if match.affine:
        end_node()
    if call.bias is not None:
        operations.append(Operation("add", call.bias))
    if inner := match.inner:
        low, high = (limit - inner.zero for limit in limits(inner.dtype))
        operations += [Operation("clip", low, high), Operation("round"), Operation("mul", inner.scale)]
    if match.operand is not None and not match.multiplies:
        end_node()
        operations.append(Operation("add", Input.OPERAND))
    if activation := match.activation:
        if activation.name == "clip":  # its bounds are of the same type, so the rounding can wait
            operations.append(Operation("clip", activation.low, activation.high))
        else:
            end_node()
            operations.append(Operation(activation.name))
    if match.multiplies:
        end_node()
        operations.append(Operation("mul", Input.OPERAND))
    if match.output:
        operations.append(Operation("quantize", output_scale, match.output.zero))
    return operations


def _step(analysis: Lowering, call: GemmCall, match: _Match, y: ir.Value, dtype: DType) -> Step | None:
    if (measured := match.run_time_scale) is not None:
        by_last_axis = ((), (1,), (call.columns,)) if call.kind == "linear" else ((), (1,))
        if sizes_of(measured) not in by_last_axis or match.inner:
            return None
    if not _apply_affine(analysis, call, match):
        return None
    if match.inner:
        _divide(call, match.inner.scale)
    operand, activation = match.operand, match.activation
    output_scale: np.float32 | float = match.output.scale if match.output else 1
    only_clips = operand is None and measured is None and (activation is None or activation.name == "clip")
    if match.output and only_clips:  # then one multiplication does for both scales, as in QLinearConv
        _divide(call, match.output.scale)
        if activation:
            low, high = (float(limit / output_scale) for limit in (activation.low, activation.high))
            match = replace(match, activation=activation._replace(low=low, high=high))
        output_scale = 1
    epilogue = Epilogue(_operations(call, match, dtype, output_scale), dtype, call.offset)
    if found := dequantized(analysis, operand):
        operand, params = found
        epilogue = replace(epilogue, operand_zero=params.zero, operand_scale=params.scale)

    def kernel(resources: Resources) -> Kernel:
        return call.kernel(call.packed(analysis, resources), epilogue=epilogue)

    return Step(kernel, [call.x, operand, call.zero_point, measured], [y], detail=call.detail, note=call.note)


@lowering(*_LAST_NODES, order=Order.FUSION)
def _with_epilogue(analysis: Lowering, node: ir.Node) -> Step | None:
    y = node.outputs[0]
    if (dtype := dtype_of(y)) is None:
        return None
    for match in _matches(analysis, y):
        product = analysis.producer(match.value, *_GEMMS)
        if product is None or analysis.is_constant(match.value):
            continue
        # Bytes come only from a quantization that was matched, and int32 only from the GEMM itself.
        if (match.output is None and dtype not in {*FLOATS, INT32}) or (
            dtype == INT32 and product is not node
        ):
            continue
        if (call := gemm_of(analysis, product, analysis.fast)) and (
            step := _step(analysis, call, match, y, dtype)
        ):
            return step

    return None
