"""The rules that keep a node in float32. Each gives its reason, or None."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from sonnx_q.autocast._depth import depth_of
from sonnx_q.autocast._prepare import Lineage, names_in
from sonnx_q.autocast._ranges import Range
from sonnx_q.autocast._types import absmax_of, is_float32, short_name
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import numpy_type
from sonnx_q.graph.weights import array_of
from sonnx_q.ops.registry import moves

_SMALLEST_MASK = 1e9  # a constant this large stands for infinity
_CARRIES_A_MASK = {
    *("Add", "Cast", "Concat", "ConstantOfShape", "Expand", "Gather", "Identity", "Max", "Min", "Mul"),
    *("Reshape", "Slice", "Squeeze", "Sub", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"),
}
_MULTIPLIES = {"Div", "MatMul", "Mul"}
_GUARDS = {"Add", "Clip", "Max", "Min", "Sub", "Where"}
_COMPARES = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_NEEDS_ITS_GUARD = {"Div": 1, "Log": 0, "Pow": 0, "Reciprocal": 0, "Sqrt": 0}  # the input that must not be 0


class Matcher:
    """Regular expressions for the start of a node's name, and exact operator types."""

    def __init__(self, names: Collection[str] | None, op_types: Collection[str] | None, verb: str) -> None:
        self._verb, self._op_types = verb, names_in(op_types, f"op_types_to_{verb}")
        try:
            self._patterns = [re.compile(pattern) for pattern in names_in(names, f"nodes_to_{verb}")]
        except re.error as error:
            raise InputError(
                f"{error.pattern!r} in nodes_to_{verb} is no regular expression: {error}"
            ) from None

    def match(self, lineage: Lineage) -> str | None:
        for name, op_type in lineage:
            if op_type in self._op_types:
                return f"{op_type} is in op_types_to_{self._verb}"
            if pattern := next((pattern for pattern in self._patterns if pattern.match(name)), None):
                return f"{name!r} matches {pattern.pattern!r} in nodes_to_{self._verb}"
        return None


def limit_of(given: float | None, label: str) -> float:
    """None turns a limit off."""
    if given is not None and not (isinstance(given, int | float | np.integer | np.floating) and given >= 0):
        raise InputError(f"{label} is {given!r}; expected a number that is not negative, or None")
    return math.inf if given is None else float(given)


def rule_of(custom_rule: Any) -> Callable[[ir.Node], str | None]:
    """`custom_rule` is None, a function of a NodeProto, or has such a function as its method `check`."""
    check = getattr(custom_rule, "check", custom_rule)
    if check is not None and not callable(check):
        raise InputError(f"custom_rule is {custom_rule!r}; expected a function of a NodeProto")
    return lambda node: "custom_rule excludes it" if check and check(ir.serde.serialize_node(node)) else None


def _reaches_a_division(node: ir.Node) -> bool:
    """Or a root or a logarithm, which turn an epsilon into a large part of the result."""
    return any(
        _NEEDS_ITS_GUARD.get(reader.op_type) == position
        or (
            (moves(reader) is not None or reader.op_type in ("Cast", "Clip", "Max", "Min"))
            and _reaches_a_division(reader)
        )
        for reader, position in node.outputs[0].uses()
    )


class Limits:
    """The rules on magnitudes and depth. `follow` must see every node, in order."""

    def __init__(
        self,
        low: ir.DataType,
        ranges: Mapping[str, Range],
        data_max: float,
        init_max: float,
        max_depth: float,
    ) -> None:
        self._ranges, self._data_max, self._init_max, self._max_depth = ranges, data_max, init_max, max_depth
        self._low, self._tiny = short_name(low), float(ml_dtypes.finfo(numpy_type(low)).smallest_normal)
        self._absmax: dict[ir.TensorProtocol, float] = {}
        self._masks: dict[ir.Value | None, str] = {}
        self._floors: dict[ir.Value | None, tuple[str, float]] = {}

    def follow(self, node: ir.Node) -> None:
        """Track where a mask's huge constant or a tiny epsilon may end up: most feeds show neither."""
        if (floor := self._floor_of(node)) is not None:
            self._floors.update((y, floor) for y in node.outputs if is_float32(y))
        if node.op_type in _CARRIES_A_MASK:
            least = max(_SMALLEST_MASK, self._init_max)
            sources = [name for name, absmax in self._constants(node).items() if least <= absmax < math.inf]
            sources += [self._masks[x] for x in node.inputs if x in self._masks]
            self._masks.update((y, sources[0]) for y in node.outputs if sources and is_float32(y))

    def _floor_of(self, node: ir.Node) -> tuple[str, float] | None:
        """An epsilon that the result may equal, and that the low type has too few digits for."""
        if node.op_type == "Sqrt" and (floor := self._floors.get(node.inputs[0])):
            return (floor[0], root) if (root := math.sqrt(floor[1])) < self._tiny else None
        if moves(node) is not None or node.op_type == "Cast":
            return self._floors.get(node.inputs[0])
        if node.op_type not in _GUARDS:
            return None
        floors = [self._floors[x] for x in node.inputs if x in self._floors]
        floors += [(name, size) for name, size in self._constants(node).items() if 0 < size < self._tiny]
        return floors[0] if floors and _reaches_a_division(node) else None

    def _epsilon(self, node: ir.Node) -> str | None:
        floors = [self._floors[x] for x in (*node.inputs, *node.outputs) if x in self._floors]
        if node.op_type in _COMPARES:
            floors += [x for x in self._constants(node).items() if 0 < x[1] < self._tiny]
        return f"it may meet the epsilon {floors[0][0]!r}, too small for {self._low}" if floors else None

    def objection(self, node: ir.Node) -> str | None:
        rules = (
            self._constant_range,
            self._scale,
            self._measured_range,
            self._mask,
            self._epsilon,
            self._depth,
        )
        return next(filter(None, (rule(node) for rule in rules)), None)

    def _constants(self, node: ir.Node) -> dict[str, float]:
        tensors = {
            str(x.name): ir.convenience.get_const_tensor(x) for x in node.inputs if x and is_float32(x)
        }
        if node.op_type == "ConstantOfShape" and is_float32(node.outputs[0]):
            tensors[str(node.outputs[0].name)] = node.attributes.get_tensor("value")
        for tensor in tensors.values():
            if tensor is not None and tensor not in self._absmax:
                self._absmax[tensor] = absmax_of(array_of(tensor))
        return {name: self._absmax[tensor] for name, tensor in tensors.items() if tensor is not None}

    def _constant_range(self, node: ir.Node) -> str | None:
        for name, absmax in self._constants(node).items():
            if absmax > self._init_max:
                return f"constant {name!r} reaches {absmax:g}, above init_max = {self._init_max:g}"
            if node.op_type in _MULTIPLIES and 0 < absmax < self._tiny:
                return f"constant {name!r} is at most {absmax:g}, too small a factor for {self._low}"
        return None

    def _scale(self, node: ir.Node) -> str | None:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear") or not is_float32(node.inputs[1]):
            return None
        scale, codes = node.inputs[1], node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
        assert scale is not None
        if codes is not None and codes.dtype and codes.dtype.bitwidth > 8:
            return f"its {codes.dtype.name} codes are finer than {self._low}"
        if (tensor := ir.convenience.get_const_tensor(scale)) is None:
            return f"its scale {scale.name!r} is computed, and may be too small for {self._low}"
        sizes = np.abs(array_of(tensor))
        if (least := sizes.min(where=sizes > 0, initial=np.inf)) < self._tiny:
            return f"its scale {scale.name!r} goes down to {least:g}, too small for {self._low}"
        return None

    def _measured_range(self, node: ir.Node) -> str | None:
        if self._data_max == math.inf:
            return None
        for value in (*node.inputs, *node.outputs):
            if value is None or not value.name or not is_float32(value):
                continue
            if ir.convenience.get_const_tensor(value) is not None:
                continue
            if value.name not in self._ranges:
                return (
                    f"{value.name!r} was not measured: no feed reaches it, or a custom operator comes first"
                )
            if (absmax := self._ranges[value.name].absmax) > self._data_max:
                return f"{value.name!r} reaches {absmax:g}, above data_max = {self._data_max:g}"
            if 0 < absmax < self._tiny:
                return f"{value.name!r} is at most {absmax:g}, too small for {self._low}"
        return None

    def _mask(self, node: ir.Node) -> str | None:
        for x in node.inputs:
            if x is not None and x in self._masks:
                return f"{x.name!r} may hold the mask constant {self._masks[x]!r}, which is above init_max"
        return None

    def _depth(self, node: ir.Node) -> str | None:
        if self._max_depth == math.inf or (depth := depth_of(node, self._ranges)) <= self._max_depth:
            return None
        count = "an unknown number of" if depth == math.inf else int(depth)
        return f"it reduces {count} terms, and max_depth_of_reduction = {self._max_depth:g}"
