"""Measure values against the range of the narrow format that holds them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, HALVES, Array, DType, is_float_tensor, limits, reach
from sonnx_q.formats.linear import spread
from sonnx_q.graph.nodes import constant_of
from sonnx_q.graph.quantized import QuantizedTensor
from sonnx_q.report.findings import RangeFinding
from sonnx_q.report.matching import Codes


def _became_half(before: Any, after: Any) -> bool:
    return (
        is_float_tensor(before)
        and is_float_tensor(after)
        and after.dtype in HALVES
        and before.dtype != after.dtype
    )


@dataclass
class _Tally:
    element: DType
    lowest: float = math.inf
    highest: float = -math.inf
    clipped: int = 0
    seen: int = 0

    def add(self, codes: Array) -> None:
        low, high = map(np.float64, reach(self.element))
        self.clipped += int(np.count_nonzero((codes < low) | (codes > high)))
        self.seen += codes.size
        finite = np.isfinite(codes)
        self.lowest = min(self.lowest, float(codes.min(initial=math.inf, where=finite)))
        self.highest = max(self.highest, float(codes.max(initial=-math.inf, where=finite)))

    def finding(self, name: str) -> RangeFinding:
        share = self.clipped / self.seen
        return RangeFinding(name, self.element.name, self.lowest, self.highest, *limits(self.element), share)


class ClipCounter:
    """Is shown each value of a run. It holds a QuantizeLinear's operands until that node's turn."""

    def __init__(self, graph: ir.Graph, coded: Mapping[ir.Value, Codes]) -> None:
        self._coded = coded
        nodes = [node for node in graph if node.op_type == "QuantizeLinear" and node.outputs[0] not in coded]
        self._quantizers = {node.outputs[0]: QuantizedTensor.written_by(node) for node in nodes}
        self._last_reader = {x: node for node in nodes for x in node.inputs if x is not None}
        self._held: dict[ir.Value, Array] = {}
        self._tallies: dict[ir.Value, _Tally] = {}

    def hold(self, value: ir.Value, data: Any) -> None:
        if value in self._last_reader:
            self._held[value] = data

    def see(self, value: ir.Value, data: Any, expected: Any) -> None:
        self.hold(value, data)
        if (codes := self._coded.get(value)) is not None:
            # Their saturation may be a fused Relu, so count what they would clip of the original's value.
            if expected is not None:
                self._count(value, data.dtype, 0, 0, expected, codes.scale, codes.zero_point)
        elif (tensor := self._quantizers.get(value)) is not None:
            node = tensor.node
            operands = [self._held.get(x, constant_of(x)) for x in node.inputs if x is not None]
            if any(x is None for x in operands):  # a weight, which is not shown
                return
            self._held = {x: held for x, held in self._held.items() if self._last_reader[x] is not node}
            self._count(value, data.dtype, tensor.axis, tensor.block_size, *operands)
        elif _became_half(expected, data):
            wide = np.asarray(expected, FLOAT32)
            self._tallies.setdefault(value, _Tally(data.dtype)).add(wide[np.isfinite(wide)])

    def _count(self, value: ir.Value, element: DType, axis: int, block_size: int, *operands: Any) -> None:
        x, *parameters = (np.asarray(each, FLOAT32) for each in operands if each is not None)
        scale, *zero_point = (spread(each, x.shape, axis, block_size) for each in parameters)
        with np.errstate(all="ignore"):
            codes = x / scale + sum(zero_point)
        self._tallies.setdefault(value, _Tally(element)).add(codes)

    def ranges(self) -> dict[ir.Value, RangeFinding]:
        """By the narrow value."""
        return {value: tally.finding(str(value.name)) for value, tally in self._tallies.items() if tally.seen}
