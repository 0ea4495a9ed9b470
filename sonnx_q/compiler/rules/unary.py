"""Elementwise nodes that together are a function of one value. Between bytes, that is a table."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering, lowering
from sonnx_q.compiler.rules.elementwise import Chain, fits_chain
from sonnx_q.compiler.rules.types import BYTES
from sonnx_q.compiler.step import Operand, Step
from sonnx_q.formats.dtypes import FLOATS, UINT8, Array
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.shapes import rank_of, sizes_of
from sonnx_q.kernels import gemm
from sonnx_q.kernels.elementwise import look_up
from sonnx_q.kernels.kernel import Kernel
from sonnx_q.ops.registry import attributes

_MOST_NODES = 32
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_COMMUTES = ("add", "mul")


class Unary(NamedTuple):
    """y = f(x), with constants."""

    x: ir.Value
    nodes: tuple[ir.Node, ...]
    """From the last to the first."""
    is_closed: bool
    """Whether nothing else reads x, or any value on the way."""


def _unary(analysis: Lowering, y: ir.Value, takes: Callable[[ir.Node], bool]) -> Iterator[Unary]:
    """Ever longer ones. A node joins once all its readers have, or, as a last resort, if it dequantizes."""
    readers, is_closed = Counter({y: analysis.reader_count(y)}), True
    nodes: list[ir.Node] = []

    def joins(value: ir.Value) -> bool:
        node = analysis.node_of(value)
        return node is not None and fits_chain(analysis, node) and takes(node)

    while len(nodes) < _MOST_NODES:
        value = next((v for v, n in readers.items() if n == analysis.reader_count(v) and joins(v)), None)
        if value is None:
            is_closed = False
            value = next((v for v in readers if analysis.producer(v, "DequantizeLinear") and joins(v)), None)
        if value is None or (node := value.producer()) is None or node in nodes:
            return
        del readers[value]
        nodes.append(node)
        readers.update({x for x in node.inputs if x is not None and not analysis.is_constant(x)})
        if len(readers) == 1:
            [(x, count)] = readers.items()
            yield Unary(x, tuple(nodes), is_closed and count == analysis.reader_count(x))


def formulas(analysis: Lowering, y: ir.Value) -> Iterator[Unary]:
    """Closed functions from floats to floats, whose constants do not add axes."""

    def takes(node: ir.Node) -> bool:
        ranks = [rank_of(x) for x in node.inputs if x is not None and not analysis.is_constant(x)]
        return node.op_type not in _CONVERSIONS and rank_of(y) is not None and set(ranks) == {rank_of(y)}

    if dtype_of(y) in FLOATS:
        yield from (f for f in _unary(analysis, y, takes) if f.is_closed and dtype_of(f.x) == dtype_of(y))


def as_operations(
    analysis: Lowering, formula: Unary, first: int, by_column: Callable[[ir.Value], Array | None]
) -> list[gemm.Operation] | None:
    """For an epilogue that has `first` operations already, and works on one running value."""
    inputs, program = Chain(analysis, formula.nodes[0], formula.nodes).program()

    def argument(x: Operand) -> Array | float | gemm.Earlier | None:
        if not isinstance(x, ir.Value):
            return float(x) if isinstance(x, np.ndarray) else None
        if x is formula.x:
            return gemm.Earlier(first)
        column = by_column(x)
        if column is None:
            return None
        return float(column[0]) if all(n == 1 for n in sizes_of(x) or ()) else column.astype(np.float32)

    values = [argument(x) for x in inputs]
    operations: list[gemm.Operation] = []
    if any(value is None for value in values):
        return None
    for op, operands in program:
        a, b, c = (*(values[i] for i in operands), None, None)[:3]
        running = gemm.Earlier(first + len(operations))
        if op in _COMMUTES and isinstance(b, gemm.Earlier) and b == running:
            a, b = b, a
        if isinstance(c, np.ndarray):
            return None
        if not (isinstance(a, gemm.Earlier) and a == running):
            operations.append(gemm.Operation("copy", a))
        if op != "copy":
            operations.append(gemm.Operation(op, b, c))
        values.append(gemm.Earlier(first + len(operations)))
    return operations


def tables(analysis: Lowering, y: ir.Value) -> list[Unary]:
    """The functions from bytes to the bytes `y` whose constants are single numbers, the longest first."""

    def takes(node: ir.Node) -> bool:
        constants = [x for x in node.inputs if x is not None and analysis.is_constant(x)]
        if node.op_type in _CONVERSIONS:
            is_plain = len(constants) + 1 == sum(x is not None for x in node.inputs)
            shapes = {sizes_of(x) for x in constants}
            return is_plain and shapes <= {(), (1,)} and not attributes(node)["block_size"]
        beside = next((x for x in node.inputs if x is not None and x not in constants), None)
        return all(analysis.scalar(x, beside) is not None for x in constants)

    found = _unary(analysis, y, takes) if dtype_of(y) in BYTES else ()
    return [each for each in found if dtype_of(each.x) in BYTES][::-1]


def entries_of_table(analysis: Lowering, table: Unary) -> Array:
    """By the kernels and not by NumPy, whose last bits depend on the CPU."""
    known = {table.x: np.arange(256, dtype=np.uint8).view(dtype_of(table.x) or UINT8)}
    for node in reversed(table.nodes):
        [step] = Chain(analysis, node, ()).steps() or []
        arrays = [
            (known[x] if x in known else analysis.array(x)) if isinstance(x, ir.Value) else x
            for x in step.inputs
        ]
        assert isinstance(step.kernel, Kernel)
        known[node.outputs[0]] = step.kernel(*arrays).reshape(-1)
    return known[table.nodes[0].outputs[0]]


@lowering("QuantizeLinear")
def _look_up(analysis: Lowering, node: ir.Node) -> Step | None:
    table = next(iter(tables(analysis, node.outputs[0])), None)
    if table is None:
        return None
    return Step(lambda _: look_up(entries_of_table(analysis, table)), [table.x], node.outputs)
