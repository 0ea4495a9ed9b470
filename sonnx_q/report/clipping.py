"""Count the values that QuantizeLinear nodes saturate."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, Array, DType, is_integer, limits
from sonnx_q.formats.linear import spread
from sonnx_q.graph.nodes import constant_of
from sonnx_q.report.matching import Codes


def _reach(element: DType) -> tuple[float, float]:
    """Up to half a step past the last code, a value is only rounded."""
    low, high = limits(element)
    step = 1 if is_integer(element) else 2 ** (np.floor(np.log2(high)) - ml_dtypes.finfo(element).nmant)
    return low - step / 2, high + step / 2


class ClipCounter:
    """Is shown each value of a run. It holds a QuantizeLinear's operands until that node's turn."""

    def __init__(self, graph: ir.Graph, coded: Mapping[ir.Value, Codes]) -> None:
        self._coded = coded
        nodes = [node for node in graph if node.op_type == "QuantizeLinear" and node.outputs[0] not in coded]
        self._quantizers = {node.outputs[0]: node for node in nodes}
        self._last_reader = {x: node for node in nodes for x in node.inputs if x is not None}
        self._held: dict[ir.Value, Array] = {}
        self._clipped: Counter[ir.Value] = Counter()
        self._seen: Counter[ir.Value] = Counter()

    def see(self, value: ir.Value, data: Any, expected: Any) -> None:
        if value in self._last_reader:
            self._held[value] = data
        if (codes := self._coded.get(value)) is not None:
            # Their saturation may be a fused Relu, so count what they would clip of the original's value.
            self._count(value, data.dtype, 0, 0, expected, codes.scale, codes.zero_point)
        elif (node := self._quantizers.get(value)) is not None:
            operands = [self._held.get(x, constant_of(x)) for x in node.inputs if x is not None]
            self._held = {x: held for x, held in self._held.items() if self._last_reader[x] is not node}
            layout = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
            self._count(value, data.dtype, *layout, *operands)

    def _count(self, value: ir.Value, element: DType, axis: int, block_size: int, *operands: Any) -> None:
        x, *parameters = (np.asarray(each, FLOAT32) for each in operands if each is not None)
        scale, *zero_point = (spread(each, x.shape, axis, block_size) for each in parameters)
        with np.errstate(all="ignore"):
            codes = x / scale + sum(zero_point)
        low, high = _reach(element)
        self._clipped[value] += int(np.count_nonzero((codes < low) | (codes > high)))
        self._seen[value] += x.size

    def shares(self) -> dict[ir.Value, float]:
        """By the value that holds the codes."""
        return {value: self._clipped[value] / seen for value, seen in self._seen.items() if seen}
