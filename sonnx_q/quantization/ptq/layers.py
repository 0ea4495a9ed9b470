"""Find the products with a constant weight, and see each as a matrix product."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, HALVES, Array
from sonnx_q.graph.edit import Slot, stored_behind
from sonnx_q.graph.nodes import attributes_of, operands
from sonnx_q.ops.registry import find, rearranges_or_casts, weight_axes
from sonnx_q.passes.bias import added_to, bias_slot
from sonnx_q.passes.constants import Constants

CONVOLUTIONS = ("Conv", "ConvTranspose")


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


@dataclass(frozen=True)
class Layout:
    """How a weight tensor maps to [groups, K, channels]. Its other axes, the taps, are part of K."""

    shape: tuple[int, ...]
    k_axis: int
    channel_axis: int
    groups: int = 1

    @property
    def _order(self) -> list[int]:
        last = [self.k_axis, self.channel_axis]
        return [axis for axis in range(len(self.shape)) if axis not in last] + last

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]

    def matrix(self, tensor: Array) -> Array:
        flat = tensor.transpose(self._order).reshape(-1, self.groups, self.channels // self.groups)
        return np.ascontiguousarray(flat.swapaxes(0, 1), FLOAT32)

    def tensor(self, matrix: Array) -> Array:
        """The reverse of `matrix`, also for block scales, whose K is shorter."""
        taps = [self.shape[axis] for axis in self._order[:-2]]
        return matrix.swapaxes(0, 1).reshape(*taps, -1, self.channels).transpose(np.argsort(self._order))

    def blocks(self, size: int) -> list[range]:
        """The rows of the matrix that share a scale."""
        rows, k = math.prod(self.shape) // self.channels, self.shape[self.k_axis]
        if not size:
            return [range(rows)]
        starts = [(tap, i) for tap in range(0, rows, k) for i in range(0, k, size)]
        return [range(tap + i, tap + min(i + size, k)) for tap, i in starts]


@dataclass(frozen=True)
class Im2col:
    """How a layer's input and output become rows [groups, count, width]."""

    input_axis: int = -1
    output_axis: int = -1
    op_type: str = ""
    kernel: tuple[int, ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()
    groups: int = 1

    def input_rows(self, x: Array) -> Array:
        x, taps = x.astype(FLOAT32, copy=False), math.prod(self.kernel)
        if not self.kernel:
            x = np.moveaxis(x, self.input_axis, -1) if x.ndim > 1 else x
            return x.reshape(1, -1, x.shape[-1])
        # Convolving each plane with one-hot kernels lays out its windows, whatever the padding and strides.
        picks = np.eye(taps, dtype=FLOAT32).reshape(taps, 1, *self.kernel)
        operands = [x.reshape(-1, 1, *x.shape[2:]), picks if self.op_type == "Conv" else picks.swapaxes(0, 1)]
        windows = find(self.op_type).compute(operands, dict(self.attributes))[0]
        k = x.shape[1] // self.groups
        windows = windows.reshape(len(x), self.groups, k, taps, -1).transpose(1, 0, 4, 3, 2)
        return windows.reshape(self.groups, -1, taps * k)

    def output_rows(self, y: Array) -> Array:
        y = np.moveaxis(y.astype(FLOAT32, copy=False), self.output_axis, -1)
        return y.reshape(-1, self.groups, y.shape[-1] // self.groups).swapaxes(0, 1)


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
        return self.node.op_type == "Gather"

    @property
    def input_slot(self) -> Slot:
        return self.node, 1 - self.slot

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
        array = stored_array(operand((self.node, self.slot)), self.constants)
        assert array is not None
        return array

    @property
    def reads_last_axis(self) -> bool:
        return self.im2col is not None and not self.im2col.kernel and self.im2col.input_axis == -1

    @property
    def reads_matrix(self) -> bool:
        """If so, runtimes make one Gemm of a MatMul and the Add of its bias."""
        return self.input.shape is not None and len(self.input.shape) == 2

    @property
    def is_plain(self) -> bool:
        """Whether the product and the bias enter the output unscaled."""
        return all(self.node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))

    @property
    def bias_slot(self) -> Slot | None:
        """Where a constant is added to each channel, or could be without a new node."""
        if self.slot != 1 or not self.is_plain or self.is_table:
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
        return slot if slot and self.is_plain and slot[0].graph is self.node.graph else None


def _views(node: ir.Node, slot: int, shape: tuple[int, ...]) -> tuple[Layout, Im2col | None]:
    attributes, rank = attributes_of(node), len(shape)
    if (axes := weight_axes(node)) is None:  # a table
        return Layout(shape, 1, 0), None
    if node.op_type in CONVOLUTIONS:
        groups = attributes.pop("group", 1)
        im2col = Im2col(1, 1, node.op_type, shape[2:], tuple(attributes.items()), groups)
        if node.op_type == "Conv":
            return Layout(shape, axes.k_in_w, axes.outputs_in_w, groups), im2col
        # The groups of a ConvTranspose share their scales.
        return Layout(shape, axes.k_in_w, axes.outputs_in_w), im2col if groups == 1 else None
    k_in_x, k_in_w = (axes.k_in_x, axes.k_in_w) if slot == 1 else (axes.k_in_w, axes.k_in_x)
    channel_axis = -1 if k_in_w == -2 else -2
    return Layout(shape, rank + k_in_w, rank + channel_axis), Im2col(k_in_x, slot - 2) if rank == 2 else None


def _weight_slots(node: ir.Node, tables: bool) -> tuple[int, ...]:
    if op_of(node) == "Gather":
        return (0,) if tables and node.attributes.get_int("axis", 0) in (0, -2) else ()
    return (1,) if op_of(node) in CONVOLUTIONS else (1, 0) if op_of(node) in ("MatMul", "Gemm") else ()


def find_layers(model: ir.Model, tables: bool) -> Iterator[WeightedNode]:
    """MatMul, Gemm and convolution nodes with one stored float operand, and optionally embedding tables.

    They come in the order in which they run, subgraphs included.
    """
    constants = Constants(dict(model.opset_imports))
    for node in model.graph.all_nodes():
        for slot in _weight_slots(node, tables):
            root = stored_behind(node.inputs[slot], rearranges_or_casts)
            if root is None or (weight := stored_array(node.inputs[slot], constants)) is None:
                continue
            if node.op_type == "Gather":
                fits = weight.ndim == 2
            else:
                fits = weight.ndim >= 2 and stored_array(node.inputs[1 - slot], constants) is None
            if fits and weight.size and weight.dtype in (FLOAT32, *HALVES):
                yield WeightedNode(node, slot, root, *_views(node, slot, weight.shape), constants)
            break


def share_weights(layers: list[WeightedNode]) -> list[list[WeightedNode]]:
    """Group the layers that multiply by the same matrix, transposed or not: it is stored once."""
    families: dict[ir.Value, list[list[WeightedNode]]] = {}
    for layer in layers:
        groups = families.setdefault(layer.root, [])
        group = next((group for group in groups if _same_matrix(group[0], layer)), None)
        if group is None:
            groups.append([layer])
        else:
            group.append(layer)
    return [group for groups in families.values() for group in groups]


def is_once_a_graph(group: Sequence[WeightedNode]) -> bool:
    """Whether layers that share a weight are each in a graph of their own, as in a merged decoder."""
    return len({layer.graph for layer in group}) == len(group)


def _same_matrix(a: WeightedNode, b: WeightedNode) -> bool:
    alike = a.layout == b.layout or len(a.layout.shape) == len(b.layout.shape) == 2
    if not alike or a.weight.dtype != b.weight.dtype:
        return False
    return np.array_equal(a.layout.matrix(a.weight), b.layout.matrix(b.weight))
