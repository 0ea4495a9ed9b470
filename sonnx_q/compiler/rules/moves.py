"""Nodes that move or pick elements without changing them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.fingerprint import fingerprint
from sonnx_q.compiler.registry import Lowering, Order, lowering
from sonnx_q.compiler.rules.quantized import dequantized, quantized
from sonnx_q.compiler.rules.types import INT32, INT64, MOVABLE, NIBBLES
from sonnx_q.compiler.step import Derived, Operand, Step
from sonnx_q.formats.dtypes import E8M0, FLOAT32, Array
from sonnx_q.graph.nodes import dtype_of, operands
from sonnx_q.graph.shapes import entries_of, sizes_of
from sonnx_q.graph.weights import bytes_of
from sonnx_q.kernels import moves
from sonnx_q.kernels.kernel import Kernel
from sonnx_q.ops.registry import INTERNAL, attributes, find
from sonnx_q.ops.registry import moves as only_moves
from sonnx_q.passes.simplify import passed_on

# From a node's attributes to the kernel that takes the node's inputs.
_KERNELS: dict[str, Callable[[dict[str, Any]], Kernel]] = {
    "Compress": lambda attrs: moves.compress(attrs["axis"]),
    "Concat": lambda attrs: moves.concat(attrs["axis"]),
    "Expand": lambda attrs: moves.EXPAND,
    "Flatten": lambda attrs: moves.flatten(attrs["axis"]),
    "Gather": lambda attrs: moves.gather(attrs["axis"]),
    "GatherElements": lambda attrs: moves.gather_elements(attrs["axis"]),
    "GatherND": lambda attrs: moves.gather_nd(attrs["batch_dims"]),
    "Reshape": lambda attrs: moves.reshape(attrs["allowzero"]),
    "ScatterElements": lambda attrs: moves.scatter_elements(attrs["axis"], attrs["reduction"]),
    "ScatterND": lambda attrs: moves.scatter_nd(attrs["reduction"]),
    "Shape": lambda attrs: moves.shape(attrs["start"], attrs["end"]),
    "Size": lambda attrs: moves.SIZE,
    "Slice": lambda attrs: moves.SLICE,
    "Split": lambda attrs: moves.split(attrs["axis"]),
    "Squeeze": lambda attrs: moves.SQUEEZE,
    "TensorScatter": lambda attrs: moves.tensor_scatter(attrs["axis"], attrs["mode"] == "circular"),
    "Tile": lambda attrs: moves.TILE,
    "Transpose": lambda attrs: moves.transpose(attrs["perm"]),
    "Trilu": lambda attrs: moves.trilu(attrs["upper"]),
    "Unsqueeze": lambda attrs: moves.UNSQUEEZE,
}


def _gather_or_zeros(table: Array, indices: Array, axis: int = 0) -> Array:
    """For the indices that the kernel does not take. A composition could not gather the narrowest types."""
    is_inside = (-table.shape[axis] <= indices) & (indices < table.shape[axis])
    rows = np.array(np.take(table, np.where(is_inside, indices, 0), axis))
    rows[(*[slice(None)] * (axis % table.ndim), ~is_inside)] = 0
    return rows


@lowering("Gather")
@lowering("Gather", domain=INTERNAL)
def _gather_nibbles(analysis: Lowering, node: ir.Node) -> Step | None:
    """A table of 4-bit codes stays as the file has it, two to a byte."""
    table, indices = operands(node, 2)
    dtype, sizes, stored = dtype_of(table), sizes_of(table) or (), table.const_value
    if stored is None or dtype is None or dtype not in NIBBLES or attributes(node)["axis"] != 0:
        return None
    if len(sizes) != 2 or int(sizes[1]) % 2 or 0 in sizes:
        return None

    def packed() -> Array:
        return bytes_of(stored).reshape(int(sizes[0]), -1)

    def fallback(octets: Array, rows: Array) -> Array:
        picked = (_gather_or_zeros if node.domain else find("Gather"))(octets, rows)
        return ir.PackedTensor(picked.reshape(-1), stored.dtype, shape=(*rows.shape, int(sizes[1]))).numpy()

    operand = Derived((fingerprint(analysis, table), "nibbles"), packed)
    return Step(moves.gather_nibbles(dtype), [operand, indices], node.outputs, (node, fallback))


@lowering("Gather", domain=INTERNAL)
def _gather_any_index(analysis: Lowering, node: ir.Node) -> Step:
    axis = attributes(node)["axis"]
    kernel = moves.gather(axis) if dtype_of(node.inputs[0]) in MOVABLE else None
    return Step(kernel, node.inputs, node.outputs, (node, partial(_gather_or_zeros, axis=axis)))


@lowering("Reshape")
def _reshape_to_own_sizes(analysis: Lowering, node: ir.Node) -> Step | None:
    """A target that is computed from the input's own sizes is a constant, and its computation is dead."""
    x, shape = operands(node, 2)
    entries, sizes = entries_of(shape), sizes_of(x)
    if analysis.is_constant(shape) or entries is None or entries.ndim != 1 or sizes is None:
        return None
    kept = [axis < len(sizes) and entry == sizes[axis] for axis, entry in enumerate(entries)]
    if not all(same or (isinstance(entry, int) and entry) for same, entry in zip(kept, entries, strict=True)):
        return None

    target = np.where(kept, 0, entries).astype(np.int64)
    return Step(moves.reshape(), [x, target], node.outputs, fallback=(node, find("Reshape")))


@lowering(*_KERNELS)
def _move(analysis: Lowering, node: ir.Node) -> Step | None:
    attrs, dtype = attributes(node), dtype_of(operands(node, 1)[0])
    is_usual = (
        attrs.get("num_outputs") in (None, len(node.outputs))
        and attrs.get("perm") != ()  # which the step would take for the default
        and attrs.get("mode", "linear") in ("linear", "circular")
        and (node.op_type != "Trilu" or dtype != E8M0)  # which has no zero
    )
    return (
        Step(_KERNELS[node.op_type](attrs), node.inputs, node.outputs)
        if is_usual and dtype in MOVABLE
        else None
    )


@lowering("Identity", "Cast", "Dropout")
def _identity(analysis: Lowering, node: ir.Node) -> Step | None:
    """These are left where they make an output."""
    x = passed_on(node)
    return None if x is None else Step(moves.IDENTITY, node.inputs, node.outputs[:1])


@lowering("Require", domain=INTERNAL)
def _require(analysis: Lowering, node: ir.Node) -> Step:
    return Step(moves.gather(0), node.inputs, node.outputs)


@lowering("Range")
def _range(analysis: Lowering, node: ir.Node) -> Step | None:
    fits = dtype_of(node.inputs[0]) in {INT32, INT64, FLOAT32}
    return Step(moves.RANGE, node.inputs, node.outputs) if fits else None


@lowering("Pad")
def _pad(analysis: Lowering, node: ir.Node) -> Step | None:
    x, pads, value, axes = operands(node, 4)
    if dtype_of(x) not in MOVABLE:
        return None
    fill = value if value is not None and 0 not in (sizes_of(value) or ()) else np.zeros((), dtype_of(x))
    return Step(moves.pad(attributes(node)["mode"]), [x, pads, fill, axes], node.outputs)


@lowering("OneHot")
def _one_hot(analysis: Lowering, node: ir.Node) -> Step | None:
    indices, depth, values = operands(node, 3)
    if dtype_of(indices) not in {INT32, INT64} or dtype_of(values) not in MOVABLE:
        return None
    classes = analysis.scalar(depth)  # it may be a float
    count: Operand = np.array(int(classes)) if classes is not None and 0 < classes < 2**48 else depth
    return Step(moves.one_hot(attributes(node)["axis"]), [indices, count, values], node.outputs)


@lowering("ReverseSequence")
def _reverse_sequence(analysis: Lowering, node: ir.Node) -> Step | None:
    attrs = attributes(node)
    if {attrs["time_axis"], attrs["batch_axis"]} != {0, 1} or dtype_of(node.inputs[0]) not in MOVABLE:
        return None
    return Step(moves.reverse_sequence(attrs["time_axis"] == 0), node.inputs, node.outputs)


@lowering("DepthToSpace", "SpaceToDepth")
def _shuffle_pixels(analysis: Lowering, node: ir.Node) -> Step | None:
    attrs = attributes(node)
    if attrs["mode"] not in ("DCR", "CRD") or dtype_of(node.inputs[0]) not in MOVABLE:
        return None
    kernel = moves.shuffle_pixels(attrs["blocksize"], node.op_type == "SpaceToDepth", attrs["mode"] == "DCR")
    return Step(kernel, node.inputs, node.outputs)


def _keeps_values(analysis: Lowering, node: ir.Node) -> bool:
    """Whether each element of its result is one of its first input's or, for a Pad, zero."""
    if node.op_type == "Pad":
        value = operands(node, 3)[2]
        return attributes(node)["mode"] != "constant" or value is None or analysis.scalar(value) == 0
    if node.op_type == "Resize":
        return bool(attributes(node)["mode"] == "nearest")
    return bool(only_moves(node)) or node.op_type in ("MaxPool", "DepthToSpace", "SpaceToDepth")


@lowering("QuantizeLinear", order=Order.FUSION)
def _requantized(analysis: Lowering, node: ir.Node) -> Step | None:
    """Dequantize, move, and quantize with the same parameters: the bytes can be moved instead."""
    if (outer := quantized(analysis, node.outputs[0])) is None:
        return None
    mover = analysis.node_of(outer[0])
    if mover is not None and not _keeps_values(analysis, mover):
        mover = None
    inner = dequantized(analysis, outer[0] if mover is None else mover.inputs[0])
    if inner is None or inner[1] != outer[1]:
        return None
    if mover is None:
        return Step(moves.IDENTITY, [inner[0]], node.outputs)
    [step] = analysis.steps_for(mover)
    if step.kernel is None or step.inputs[0] is not mover.inputs[0]:  # a tied table is not among the inputs
        return None
    inputs: list[Operand] = [inner[0], *step.inputs[1:]]
    if mover.op_type == "Pad":
        inputs[2] = np.array(inner[1].zero, inner[1].dtype)
    return replace(step, inputs=inputs, outputs=node.outputs)
