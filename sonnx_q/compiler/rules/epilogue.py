"""A GEMM with constant weights, and the nodes after it that become its epilogue.

Those are, each optional and in this order: a scale, a bias, a quantization that is undone at once, a
residual, an activation, a gate, a quantization, and a table. An activation is any elementwise formula of
one value. They are peeled off the result, the last first.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, Order, lowering
from sonnx_q.compiler.rules.activations import Activation, activation_of
from sonnx_q.compiler.rules.elementwise import ELEMENTWISE
from sonnx_q.compiler.rules.gemm import FLOAT_GEMMS, gemm_of
from sonnx_q.compiler.rules.gemm_call import GemmCall, by_column
from sonnx_q.compiler.rules.integer_gemm import INTEGER_GEMMS, QLINEAR_GEMMS
from sonnx_q.compiler.rules.quantized import QuantParams, dequantized, params_of, quantized
from sonnx_q.compiler.rules.types import INT32
from sonnx_q.compiler.rules.unary import Unary, as_operations, entries_of_table, formulas, tables
from sonnx_q.compiler.step import Operand, Resources, Step
from sonnx_q.formats.dtypes import FLOAT32, FLOATS, HALVES, Array, DType, limits
from sonnx_q.graph.nodes import both_ways, dtype_of, operands
from sonnx_q.graph.shapes import may_broadcast, rank_of, sizes_of
from sonnx_q.kernels.gemm import MOST_OPERATIONS, Epilogue, Input, Operands, Operation
from sonnx_q.kernels.kernel import Kernel
from sonnx_q.passes.analysis import Analysis

_GEMMS = (*FLOAT_GEMMS, *INTEGER_GEMMS, *QLINEAR_GEMMS)
_LONGEST_AFFINE = 4


@dataclass(frozen=True)
class _Match:
    """What has been peeled off, and the value that is left."""

    value: ir.Value
    output: QuantParams | None = None
    operand: ir.Value | None = None
    multiplies: bool = False
    activation: Activation | None = None
    formula: Unary | None = None
    """An activation that is more than one operation."""
    inner: QuantParams | None = None
    affine: tuple[tuple[str, ir.Value], ...] = ()
    """Add, Sub and Mul by constants, from the first to the last."""
    run_time_scale: ir.Value | None = None
    run_time_offset: ir.Value | None = None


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


def _activated(analysis: Lowering, match: _Match) -> Iterator[_Match]:
    found = activation_of(analysis, match.value) if dtype_of(match.value) in FLOATS else None
    if found is None or analysis.reader_count(found.x) > _readers_inside(analysis, match.value, found.x):
        yield match
    else:
        yield replace(match, value=found.x, activation=found)
    yield from (
        replace(match, value=formula.x, formula=formula) for formula in formulas(analysis, match.value)
    )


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
        if cast is None or dtype_of(x) != FLOAT32 or analysis.reader_count(sums := operands(cast, 1)[0]) > 1:
            continue
        for product, offset in [(sums, None), *both_ways(analysis.producer(sums, "Add"))]:
            if analysis.producer(product, *INTEGER_GEMMS, readers=1) and product is not offset:
                yield replace(match, value=product, run_time_scale=scale, run_time_offset=offset)
    yield match


def _matches(analysis: Lowering, y: ir.Value) -> Iterator[_Match]:
    found = _unquantized(analysis, y)
    for gated in _with_operand(analysis, _Match(*found) if found else _Match(y), "Mul"):
        for activated in _activated(analysis, gated):
            for match in _with_operand(analysis, activated, "Add", "Sum"):
                inner = _requantized(analysis, match)
                yield from _from_integers(analysis, affine := _affine(analysis, inner))
                if affine.affine:  # weights that vary take their scales as an operand
                    yield from _from_integers(analysis, inner)


def _is_by_column(value: ir.Value | None, product: ir.Value, trailing_axes: int) -> bool:
    """Whether it is absent, one number, or one for each column."""
    own, sizes = sizes_of(value), sizes_of(product) or ()
    if value is None or own in ((), (1,)):
        return True
    if own is None or len(own) > len(sizes):
        return False
    return all(n == 1 or (i == trailing_axes and n == sizes[-i - 1]) for i, n in enumerate(reversed(own)))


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
    analysis: Lowering,
    call: GemmCall,
    match: _Match,
    dtype: DType,
    output_scale: np.float32 | float,
    has_scale: bool,
) -> list[Operation] | None:
    operations: list[Operation] = []

    def by_each(row: Array) -> Array | float:
        return row if call.arrangements else float(row[0])

    def end_node() -> None:
        """In half precision, each node rounds its result."""
        if dtype in HALVES:
            operations.append(Operation(f"round_{dtype}"))

    if has_scale:
        operations.append(Operation("mul", Input.SCALE))
    if call.scale is not None:
        operations.append(Operation("mul", by_each(call.scale)))
    if match.affine:
        end_node()
    if call.bias is not None:
        operations.append(Operation("add", by_each(call.bias)))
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
    if match.formula:
        end_node()
        column = partial(by_column, analysis, columns=call.columns, trailing_axes=call.trailing_axes)
        if (more := as_operations(analysis, match.formula, len(operations), column)) is None:
            return None
        operations += more
    if match.multiplies:
        end_node()
        operations.append(Operation("mul", Input.OPERAND))
    if match.output:
        operations.append(Operation("quantize", output_scale, match.output.zero))
    return operations if len(operations) <= MOST_OPERATIONS else None


def _step(analysis: Lowering, call: GemmCall, match: _Match, y: ir.Value, table: Unary | None) -> Step | None:
    measured, offset = match.run_time_scale, match.run_time_offset or call.run_time_offset
    if not all(_is_by_column(x, match.value, call.trailing_axes) for x in (measured, match.run_time_offset)):
        return None
    if (measured is not None and match.inner) or (dtype := dtype_of(y)) is None:
        return None
    if not _apply_affine(analysis, call, match):
        return None
    if match.inner:
        _divide(call, match.inner.scale)
    operand, activation = match.operand, match.activation
    output_scale: np.float32 | float = match.output.scale if match.output else 1
    only_clips = operand is None and measured is None and (activation is None or activation.name == "clip")
    only_clips = only_clips and match.formula is None
    if match.output and only_clips:  # then one multiplication does for both scales, as in QLinearConv
        _divide(call, match.output.scale)
        if activation:
            low, high = (float(limit / output_scale) for limit in (activation.low, activation.high))
            match = replace(match, activation=activation._replace(low=low, high=high))
        output_scale = 1
    scale: Operand = measured
    if not call.arrangements and measured is None and call.scale is not None:
        scale, call.scale = call.scale, None  # as an operand, it gets the fast paths
    if (operations := _operations(analysis, call, match, dtype, output_scale, scale is not None)) is None:
        return None
    epilogue = Epilogue(operations, dtype, call.offset)
    if found := dequantized(analysis, operand):
        operand, params = found
        epilogue = replace(epilogue, operand_zero=params.zero, operand_scale=params.scale)

    def kernel(resources: Resources) -> Kernel:
        entries = entries_of_table(analysis, table) if table else None
        return call.kernel(*call.packed(analysis, resources), epilogue=replace(epilogue, table=entries))

    inputs = Operands(call.x, operand, call.zero_point, scale, offset, None, *call.run_time_weights)
    step = Step(kernel, inputs, table.nodes[0].outputs if table else [y], detail=call.detail, note=call.note)
    step.neighbour = Operands._fields.index("neighbour") if call.kind == "convolution" else None
    return step


def _ending_in(analysis: Lowering, y: ir.Value, table: Unary | None = None) -> Step | None:
    dtype = dtype_of(y)
    for match in _matches(analysis, y):
        product = analysis.producer(match.value, *_GEMMS)
        if product is None or analysis.is_constant(match.value):
            continue
        # Bytes come only from a quantization that was matched, and int32 only from the GEMM itself.
        if (match.output is None and dtype not in {*FLOATS, INT32}) or (
            dtype == INT32 and match.value is not y
        ):
            continue
        if (call := gemm_of(analysis, product, analysis.fast)) and (
            step := _step(analysis, call, match, y, table)
        ):
            return step
    return None


@lowering(*_GEMMS, *ELEMENTWISE, "QuantizeLinear", order=Order.FUSION)
def _with_epilogue(analysis: Lowering, node: ir.Node) -> Step | None:
    y = node.outputs[0]
    if step := _ending_in(analysis, y):
        return step
    steps = (_ending_in(analysis, table.x, table) for table in tables(analysis, y) if table.is_closed)
    return next(filter(None, steps), None)
