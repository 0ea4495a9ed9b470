"""What the stored codes of an imported graph stand for, as the nodes that read them tell."""

from collections.abc import Container, Iterator, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.eager.tensor import Tensor, constant
from sonnx_q.graph.nodes import operands
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.registry import attributes

MOVES = ("Gather", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Identity", "Expand")
_INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")


class Grid(NamedTuple):
    """A code stands for (code - zero point) times the product of `scales`."""

    scales: tuple[ir.Value | None, ...]
    zero_point: ir.Value | None
    axis: int
    block_size: int = 0

    def values(self) -> list[ir.Value]:
        return [x for x in (*self.scales, self.zero_point) if x is not None]

    def parameters(self, known: Mapping[ir.Value, Tensor]) -> tuple[Tensor, Tensor | None]:
        """The scale and the zero point, as DequantizeLinear takes them."""
        scales = [known[x] for x in self.scales if x is not None]
        zero_point = None if self.zero_point is None else known[self.zero_point]
        if self.block_size or (len(scales) == 1 and all(known[x].ndim() < 2 for x in self.values())):
            return scales[0], zero_point
        scale = reduce(np.multiply, (x.data.reshape(-1) for x in scales))
        return constant(scale), None if zero_point is None else constant(zero_point.data.reshape(-1))


def _fits(parameter: ir.Value, codes: ir.Value | None, axis: int) -> bool:
    """Whether it has one entry for all the codes, or one for each position along their axis."""
    sizes, along = sizes_of(parameter), sizes_of(codes) or ()
    if sizes is None:
        return False
    varying = [size for size in sizes if size != 1]
    return not varying or (len(along) > 1 and varying == [along[axis]])


def scales_of_sums(node: ir.Node, fixed: Container[ir.Value | None]) -> list[ir.Value]:
    """An integer product has no scales of its own: they are the first two factors that its sums meet.

    This gives those that are fixed.
    """
    factors: list[ir.Value | None] = []
    sums, is_float = node.outputs[0], False
    while node.op_type in _INTEGER_PRODUCTS and len(factors) < 2:
        uses = [use for use in sums.uses() if (use.node.op_type, use.idx) != ("CastLike", 1)]
        if len(uses) != 1:
            break
        [(reader, position)] = uses
        if reader.op_type == "Mul" and (factor := reader.inputs[1 - position]) is not None:
            producer = factor.producer()
            factors += producer.inputs if producer is not None and producer.op_type == "Mul" else [factor]
        elif reader.op_type != "Cast" and (reader.op_type != "Add" or is_float):
            break
        sums, is_float = reader.outputs[0], is_float or reader.op_type == "Cast"
    return [x for x in map(_before_cast_like, factors) if x is not None and x in fixed]


def _before_cast_like(x: ir.Value | None) -> ir.Value | None:
    producer = None if x is None else x.producer()
    return producer.inputs[0] if producer is not None and producer.op_type == "CastLike" else x


def _scale_of_weights(node: ir.Node, fixed: Container[ir.Value | None]) -> ir.Value | None:
    """The factor that varies by output channel or, failing that, the last that does not vary."""
    after_channels = len(sizes_of(node.inputs[1]) or ()) - 2 if "Conv" in node.op_type else 0
    found = None
    for scale in scales_of_sums(node, fixed):
        sizes = sizes_of(scale)
        varying = [i for i, size in enumerate(reversed(sizes or ())) if size != 1]
        if varying == [after_channels]:
            return scale
        found = scale if sizes is not None and not varying else found
    return found


def _grid_at(node: ir.Node, position: int, fixed: Container[ir.Value | None]) -> Grid | None:
    channels = 0 if "Conv" in node.op_type else -1
    match node.op_type, position:
        case "DequantizeLinear", 0:
            layout = attributes(node)
            return Grid((node.inputs[1],), operands(node, 3)[2], layout["axis"], layout["block_size"])
        case (("QLinearConv" | "QLinearMatMul"), 3):
            grid = Grid((node.inputs[4],), node.inputs[5], channels)
        case "QLinearMatMul", 0:
            grid = Grid((node.inputs[1],), node.inputs[2], -2)
        case "QLinearConv", 8:  # a bias has the channels of the filters
            grid, position = Grid((node.inputs[1], node.inputs[4]), None, 0), 3
        case (("MatMulInteger" | "ConvInteger"), 1) if scale := _scale_of_weights(node, fixed):
            grid = Grid((scale,), operands(node, 4)[3], channels)
        case _:
            return None
    return grid if all(_fits(x, node.inputs[position], grid.axis) for x in grid.values()) else None


def _grids_of(codes: ir.Value, fixed: Container[ir.Value | None]) -> Iterator[Grid | None]:
    """For each reader. Codes that are moved before they are read must have one scale for all."""
    waiting = [codes]
    while waiting:
        value = waiting.pop()
        if value.is_graph_output():
            yield None
        for node, position in value.uses():
            if node.graph is not codes.graph:
                yield None
            elif node.op_type in MOVES and position == 0:
                waiting.append(node.outputs[0])
            elif node.op_type not in ("Shape", "Size"):
                grid = _grid_at(node, position, fixed)
                is_uniform = grid is not None and all(sizes_of(x) in ((), (1,)) for x in grid.values())
                yield grid if value is codes or is_uniform else None


def grid_of(codes: ir.Value, fixed: Container[ir.Value | None]) -> Grid | None:
    """That of the first reader, if every reader has one that depends on no input."""
    grids = list(_grids_of(codes, fixed))
    known = all(grid is not None and all(x in fixed for x in grid.values()) for grid in grids)
    return grids[0] if grids and known else None
