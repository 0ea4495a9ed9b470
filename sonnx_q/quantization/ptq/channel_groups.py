"""Which channels of a convolutional network can take a factor that the layers around them cancel.

A convolution's result is the source of new channels. Relu, pools, sums and their like pass a positive factor
on, and the next convolutions take it out again. Any other reader pins the channels as they are.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.edit import Slot
from sonnx_q.graph.nodes import operands
from sonnx_q.graph.shapes import rank_of, sizes_of
from sonnx_q.passes.constants import Constants
from sonnx_q.quantization.ptq.layers import WeightedNode, op_of, stored_array

_PASS_ON = {
    *("Relu", "LeakyRelu", "PRelu", "Dropout", "Resize", "Pad", "Slice", "ReduceMean", "ReduceMax"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"),
}


@dataclass
class ChannelGroup:
    channels: dict[ir.Value, Array] = field(default_factory=dict)
    """For each value, which of the group's factors each index along its axis 1 has."""
    sources: list[WeightedNode] = field(default_factory=list)
    sinks: list[WeightedNode] = field(default_factory=list)
    ceilings: dict[ir.Value, float] = field(default_factory=dict)
    """The results of Clip(0, ceiling), which passes a factor on only below its ceiling."""

    @property
    def size(self) -> int:
        return 1 + max(int(indices.max()) for indices in self.channels.values())


class _Sets:
    """Union-find over numbers from 0."""

    def __init__(self) -> None:
        self._parents: list[int] = []

    def new(self, count: int) -> Array:
        self._parents += range(start := len(self._parents), start + count)
        return np.arange(start, start + count)

    def find(self, i: int) -> int:
        while self._parents[i] != i:
            i = self._parents[i]
        return i

    def join(self, i: int, j: int) -> None:
        self._parents[self.find(i)] = self.find(j)


def channel_groups(
    graph: ir.Graph, layers: Mapping[ir.Node, WeightedNode], constants: Constants
) -> Iterator[ChannelGroup]:
    """`layers` are the convolutions whose weights may be scaled."""
    equal, together = _Sets(), _Sets()
    channels: dict[ir.Value, Array] = {}
    member: dict[ir.Value, int] = {}
    free: set[Slot] = set()
    for node in graph:
        if node in layers:
            free.add((node, 0))
            if layers[node].bias_slot is not None:
                channels[node.outputs[0]] = equal.new(layers[node].layout.channels)
                [member[node.outputs[0]]] = together.new(1)
        elif op_of(node) == "Shape":
            free.add((node, 0))
        elif positions := _passed_on(node, channels, constants):
            given = [x for x in (node.inputs[i] for i in positions) if x is not None]
            parts, y = [channels[x] for x in given], node.outputs[0]
            channels[y], member[y] = (
                np.concatenate(parts if node.op_type == "Concat" else parts[:1]),
                member[given[0]],
            )
            for x in given[1:]:
                together.join(member[x], member[y])
                for i, j in zip(channels[x], channels[y], strict=True) if node.op_type != "Concat" else ():
                    equal.join(i, j)
            free.update((node, i) for i in positions)
    groups: dict[int, list[ir.Value]] = {}
    for value, number in member.items():
        groups.setdefault(together.find(number), []).append(value)
    for values in groups.values():
        if not any(x.is_graph_output() or not free.issuperset(x.uses()) for x in values):
            roots = {x: [equal.find(i) for i in channels[x]] for x in values}
            order = np.unique(np.concatenate(list(roots.values())))
            makers = {x: maker for x in values if (maker := x.producer()) is not None}
            yield ChannelGroup(
                {x: np.searchsorted(order, own) for x, own in roots.items()},
                [layers[node] for node in makers.values() if node in layers],
                [layers[node] for x in values for node in x.consumers() if node in layers],
                {
                    x: float(_ceiling(node, constants) or 0)
                    for x, node in makers.items()
                    if node.op_type == "Clip"
                },
            )


def _passed_on(node: ir.Node, channels: Mapping[ir.Value, Array], constants: Constants) -> list[int]:
    """The inputs whose factors the node's result has."""
    op, sizes = op_of(node), sizes_of(node.outputs[0]) if len(node.outputs) == 1 else None
    known = [i for i, x in enumerate(node.inputs) if x in channels and sizes and rank_of(x) == len(sizes)]
    if not known or sizes is None:
        return []
    if op == "Concat":
        is_of_channels = node.attributes.get_int("axis", 0) % len(sizes) == 1
        return known if is_of_channels and len(known) == len(node.inputs) else []
    widths = [len(channels[x]) for x in (node.inputs[i] for i in known) if x is not None]
    if op in ("Add", "Sub"):
        return known if len(known) == 2 and widths[0] == widths[1] else []
    if op == "Mul":  # by a gate
        return known[:1] if widths[0] > 1 else []
    has_own_numbers = (op == "Pad" and (fill := operands(node, 3)[2]) and constants.scalar(fill) != 0) or (
        node.attributes.get_float("extrapolation_value")
    )
    is_alike = op in _PASS_ON or (op == "Clip" and _ceiling(node, constants) is not None)
    if op == "Slice":
        axes = constants.integers(operands(node, 4)[3])
        is_alike = axes is not None and all(axis % len(sizes) != 1 for axis in axes)
    return [0] if is_alike and known[0] == 0 and sizes[1] == widths[0] and not has_own_numbers else []


def _ceiling(node: ir.Node, constants: Constants) -> float | None:
    """Of a Clip from 0."""
    low, high = (stored_array(x, constants) for x in operands(node, 3)[1:])
    return None if low is None or high is None or low.any() or not high.item() > 0 else float(high.item())
