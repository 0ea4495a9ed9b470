"""What ONNX's inference does not follow: shapes that the graph computes, and the sizes that they give."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import SonnxError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.nodes import attributes_of, operands
from sonnx_q.graph.shapes import (
    Size,
    entries_of,
    is_zero_with,
    known_array,
    listed_entries,
    new_symbol,
    product_of,
    quotient_of,
    sizes_of,
)
from sonnx_q.ops.registry import Operator

_LARGEST = 2**31 - 1  # of a computed entry, so that none has wrapped around in its type


def follow(node: ir.Node, op: Operator) -> None:
    """For a standard node whose outputs have what ONNX infers."""
    y = node.outputs[0]
    if (rule := _SIZES.get(node.op_type)) and (sizes := rule(node)) is not None:
        y.shape = ir.Shape(sizes)
    if entries_of(y) is not None and (entries := _entries(node, op)) is not None:
        y.meta["entries"] = np.asarray(entries, object)


def _reshaped(node: ir.Node) -> list[Size] | None:
    sizes, target = sizes_of(node.inputs[0]), listed_entries(node.inputs[1])

    def size(axis: int, entry: Any) -> Size:
        own = sizes[axis] if sizes is not None and axis < len(sizes) else None
        if entry is None or (isinstance(entry, int) and entry < 0):
            return new_symbol()
        if node.attributes.get_int("allowzero", 0) or (isinstance(entry, int) and entry):
            return entry
        # 0 copies a size. A symbol may be 0, which does no harm if that size then is too.
        if own is not None and (entry == 0 or is_zero_with(entry, own)):
            return entry or own
        return new_symbol()

    if target is None:
        return None
    found = [size(axis, entry) for axis, entry in enumerate(target)]
    if sizes is not None and target.count(-1) == 1:
        axis = target.index(-1)
        rest = product_of(*found[:axis], *found[axis + 1 :])
        found[axis] = quotient_of(product_of(*sizes), rest) or found[axis]
    return found


def _expanded(node: ir.Node) -> list[Size] | None:
    def size(own: Size, entry: Any) -> Size:
        if entry in (1, own) or (isinstance(own, int) and own != 1):
            return own
        return entry if isinstance(entry, int) or (own == 1 and entry is not None) else new_symbol()

    sizes, target = sizes_of(node.inputs[0]), listed_entries(node.inputs[1])
    if sizes is None or target is None:
        return None
    pairs = itertools.zip_longest(reversed(sizes), reversed(target), fillvalue=1)
    return [size(own, entry) for own, entry in pairs][::-1]


def _sliced(node: ir.Node) -> list[Size] | None:
    """Whatever the bounds, the other axes keep their sizes."""
    x, _, _, axes = operands(node, 4)
    sizes, inferred, cut = sizes_of(x), sizes_of(node.outputs[0]), known_array(axes)
    if not sizes or inferred is None or cut is None:
        return None
    cut = cut % len(sizes)
    return [n if axis in cut else own for axis, (own, n) in enumerate(zip(sizes, inferred, strict=True))]


def _counted(node: ir.Node) -> list[Size] | None:
    start, limit, step = (None if (x := entries_of(v)) is None or x.ndim else x.item() for v in node.inputs)
    return [limit] if (start, step) == (0, 1) and isinstance(limit, str) else None


_SIZES: dict[str, Callable[[ir.Node], list[Size] | None]] = {
    "Reshape": _reshaped,
    "Expand": _expanded,
    "Slice": _sliced,
    "Range": _counted,
}


def _of_numbers(function: Callable[[int, int], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(a, b) if isinstance(a, int) and isinstance(b, int) else None


def _is_size(entry: Any) -> bool:
    return isinstance(entry, str) or (isinstance(entry, int) and entry >= 0)


def _times(a: Any, b: Any) -> Any:
    return product_of(a, b) if _is_size(a) and _is_size(b) else _of_numbers(operator.mul)(a, b)


def _divided(a: Any, b: Any) -> Any:
    if not (_is_size(a) and isinstance(b, int) and b > 0):
        return None
    return a // b if isinstance(a, int) else quotient_of(a, b)


def _equal(a: Any, b: Any) -> bool | None:
    if a is None or b is None:
        return None
    is_decided = a == b or _is_size(a) != _is_size(b) or (isinstance(a, int) and isinstance(b, int))
    return a == b if is_decided else None


_BY_ENTRY: dict[str, Callable[..., Any]] = {
    "Add": _of_numbers(operator.add),
    "Sub": _of_numbers(operator.sub),
    "Mul": _times,
    "Div": _divided,
    "Equal": _equal,
    "Where": lambda condition, a, b: None if condition is None else a if condition else b,
    "Cast": lambda x: int(x) if isinstance(x, int) else x,
}


def _entries(node: ir.Node, op: Operator) -> Any:
    if node.op_type == "Shape":
        sizes, attributes = sizes_of(node.inputs[0]), attributes_of(node)
        return None if sizes is None else sizes[attributes.get("start") : attributes.get("end")]
    if node.op_type in _BY_ENTRY:
        return _computed(node)
    if node.op_type == "Concat":
        given = [entries_of(x) for x in node.inputs]
    elif op.moves:
        given = [entries_of(node.inputs[0]), *map(known_array, node.inputs[1:])]
    elif node.op_type == "ConstantOfShape":
        given = [known_array(node.inputs[0])]
    else:
        return None
    if any(known is None and x is not None for known, x in zip(given, node.inputs, strict=True)):
        return None
    try:
        return op.compute(given, attributes_of(node))[0]
    except SonnxError:  # reported if the node is ever run
        return None


def _computed(node: ir.Node) -> Array | None:
    given = [entries_of(x) for x in node.inputs]
    if any(x is None for x in given) or (
        node.op_type == "Cast" and node.outputs[0].dtype == ir.DataType.BOOL
    ):
        return None

    def entry(*entries: Any) -> Any:
        result = _BY_ENTRY[node.op_type](*entries)
        return None if isinstance(result, int) and abs(result) > _LARGEST else result

    return np.frompyfunc(entry, len(given), 1)(*given)
