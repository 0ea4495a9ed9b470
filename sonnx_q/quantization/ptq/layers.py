"""A layer: a node that multiplies by a constant weight, or looks rows up in one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from sonnx_q.formats.dtypes import Array, DType
from sonnx_q.graph.edit import Slot, stored_behind
from sonnx_q.graph.nodes import operands
from sonnx_q.graph.quantized import QuantizedTensor
from sonnx_q.ops.registry import rearranges_or_casts
from sonnx_q.passes.bias import added_to, bias_slot
from sonnx_q.passes.constants import Constants
from sonnx_q.quantization.ptq.layouts import Im2col, Layout

CONVOLUTIONS = ("Conv", "ConvTranspose")
_PRODUCTS = ("MatMul", "Gemm", *CONVOLUTIONS)


def op_of(node: ir.Node | None) -> str:
    """The type of a standard node, else an empty string."""
    return "" if node is None or node.domain else node.op_type


def operand(slot: Slot) -> ir.Value:
    value = slot[0].inputs[slot[1]]
    assert value is not None
    return value


def stored_array(value: ir.Value | None, constants: Constants) -> Array | None:
    """The array of a value that is a stored constant, or only a rearrangement or a cast of one."""
    if value is None or stored_behind(value, rearranges_or_casts) is None or not constants.is_constant(value):
        return None
    return constants.array(value)


class Site(NamedTuple):
    """A value as one graph sees it. A subgraph sees an outer value only in the feeds that reach it."""

    graph: ir.Graph
    value: ir.Value


@dataclass(eq=False)
class WeightedNode:
    """A node and the slot of its weight. It reads the graph afresh, so it stays true through edits."""

    node: ir.Node
    slot: int
    root: ir.Value
    """What the weight is a rearrangement or a cast of."""
    dtype: DType
    layout: Layout
    im2col: Im2col | None  # None where calibration cannot inform the weight
    constants: Constants

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def graph(self) -> ir.Graph:
        assert isinstance(self.node.graph, ir.Graph)
        return self.node.graph

    @property
    def place(self) -> str:
        """The branches of a merged decoder repeat each other's names."""
        return f"{self.name} in {self.graph.name}"

    @property
    def is_table(self) -> bool:
        return self.node.op_type in ("Gather", "EmbedLayerNormalization")

    @property
    def is_product(self) -> bool:
        """Whether it is one of the standard products, which runtimes can compute on narrow inputs."""
        return op_of(self.node) in _PRODUCTS

    @property
    def input_slot(self) -> Slot:
        return self.node, 0 if self.slot else 1

    @property
    def input(self) -> ir.Value:
        return operand(self.input_slot)

    @property
    def site(self) -> "Site":
        return Site(self.graph, self.input)

    @property
    def is_calibratable(self) -> bool:
        return self.im2col is not None and not self.constants.is_constant(self.input)

    @property
    def weight(self) -> Array:
        return self.constants.array(operand((self.node, self.slot)))

    @property
    def reads_last_axis(self) -> bool:
        return self.im2col is not None and not self.im2col.kernel and self.im2col.input_axis == -1

    @property
    def reads_matrix(self) -> bool:
        """If so, runtimes make one Gemm of a MatMul and the Add of its bias."""
        return self.input.shape is not None and len(self.input.shape) == 2

    @property
    def reads_codes(self) -> bool:
        return QuantizedTensor.from_graph(self.input, rearranges_or_casts) is not None

    @property
    def may_gain_a_bias(self) -> bool:
        return self.bias_slot is not None and self.bias is None

    @property
    def is_plain(self) -> bool:
        """Whether the product and the bias enter the output unscaled."""
        return all(self.node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))

    @property
    def bias_slot(self) -> Slot | None:
        """Where a constant is added to each channel, or could be without a new node."""
        if self.slot != 1 or not self.is_plain or not self.is_product:
            return None
        if (slot := bias_slot(self.node, self.constants)) is None:
            return None
        if (value := operands(slot[0], 3)[slot[1]]) is None:
            return slot
        bias = stored_array(value, self.constants)
        is_per_channel = bias is not None and bias.shape[-1:] == (bias.size,) == (self.layout.channels,)
        return slot if is_per_channel else None

    @property
    def bias(self) -> Array | None:
        slot = self.bias_slot
        return None if slot is None else stored_array(operands(slot[0], 3)[slot[1]], self.constants)

    @property
    def shortcut_slot(self) -> Slot | None:
        """Where a residual connection joins the output."""
        slot = added_to(self.node.outputs[0])
        if slot is not None and slot == self.bias_slot:
            slot = added_to(slot[0].outputs[0])
        is_linear = self.is_plain and self.is_product
        return slot if slot and is_linear and slot[0].graph is self.node.graph else None


def is_once_a_graph(group: Sequence[WeightedNode]) -> bool:
    """Whether layers that share a weight are each in a graph of their own, as in a merged decoder."""
    return len({layer.graph for layer in group}) == len(group)
