"""How many terms a node sums or multiplies into one result."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from sonnx_q.autocast._ranges import Range
from sonnx_q.graph.weights import array_of

_REDUCTIONS = {f"Reduce{n}" for n in ("L1", "L2", "LogSum", "LogSumExp", "Mean", "Prod", "Sum", "SumSquare")}


def depth_of(node: ir.Node, ranges: Mapping[str, Range]) -> float:
    """0 for a node that reduces nothing, and infinite if a size is neither fixed nor measured."""
    shapes = [_shape(x, ranges) for x in node.inputs]
    op_type = "" if node.domain else node.op_type
    try:
        if op_type == "MatMul":
            return min(_size(shapes[0], -1), _size(shapes[1], -2 if len(shapes[1] or ()) > 1 else 0))
        if op_type == "Gemm":
            flip_a, flip_b = (bool(node.attributes.get_int(name)) for name in ("transA", "transB"))
            return min(_size(shapes[0], 1 - flip_a), _size(shapes[1], flip_b))
        if op_type == "Conv":
            return math.inf if shapes[1] is None else math.prod(shapes[1][1:])
        if op_type in ("GlobalAveragePool", "GlobalLpPool"):
            return math.inf if shapes[0] is None else math.prod(shapes[0][2:])
        if op_type == "Attention":
            return _size(shapes[0], -1)
        if op_type in ("Mean", "Sum"):
            return len(node.inputs)
        if op_type == "CumSum" or op_type in _REDUCTIONS:
            return _reduced(node, shapes[0])
    except IndexError:  # an axis out of range, which running the node reports
        return math.inf
    return 0


def _shape(value: ir.Value | None, ranges: Mapping[str, Range]) -> tuple[float, ...] | None:
    if value is not None and value.name and value.name in ranges:
        return ranges[value.name].shape
    if value is None or value.shape is None:
        return None
    return tuple(n if isinstance(n, int) and n >= 0 else math.inf for n in value.shape)


def _size(shape: tuple[float, ...] | None, axis: int) -> float:
    return math.inf if shape is None else shape[axis]


def _reduced(node: ir.Node, shape: tuple[float, ...] | None) -> float:
    if shape is None:
        return math.inf
    axes = list(node.attributes.get_ints("axes") or ())
    if len(node.inputs) > 1 and (given := node.inputs[1]) is not None:
        if (tensor := ir.convenience.get_const_tensor(given)) is None:
            return math.prod(shape)
        axes = array_of(tensor).reshape(-1).tolist()
    if not axes and not node.attributes.get_int("noop_with_empty_axes"):
        return math.prod(shape)
    return math.prod(shape[axis] for axis in axes)
