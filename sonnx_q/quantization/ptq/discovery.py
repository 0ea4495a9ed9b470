"""Find a model's weights, and say why the other large constants are none."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOATS
from sonnx_q.graph.edit import graphs_of
from sonnx_q.graph.nodes import ancestors, attributes_of, operands, reads_of
from sonnx_q.graph.shapes import rank_of
from sonnx_q.ops.einsum import spelled_out
from sonnx_q.ops.registry import moves, rearranges_or_casts
from sonnx_q.ops.traits import matrix_axes
from sonnx_q.passes.constants import Constants
from sonnx_q.quantization.ptq.layers import CONVOLUTIONS, WeightedNode, op_of
from sonnx_q.quantization.ptq.layouts import Im2col, Layout
from sonnx_q.quantization.ptq.notes import NO_WEIGHT

_Views: TypeAlias = tuple[Layout, Im2col | None]

_MICROSOFT = "com.microsoft"
_RECURRENT = ("LSTM", "GRU", "RNN")
# The inputs that may be weights.
_SLOTS: dict[tuple[str, str], tuple[int, ...]] = {
    **{("", op): (0, 1) for op in ("MatMul", "Gemm", "Einsum")},
    **{("", op): (1,) for op in CONVOLUTIONS},
    **{("", op): (1, 2) for op in _RECURRENT},
    ("", "Gather"): (0,),
    **{(_MICROSOFT, op): (0, 1) for op in ("FusedMatMul", "TransposeMatMul", "FusedGemm")},
    **{(_MICROSOFT, op): (1,) for op in ("FusedConv", "Attention")},
    (_MICROSOFT, "MoE"): (2, 4, 6),
    (_MICROSOFT, "EmbedLayerNormalization"): (2, 3, 4),
}
_WINDOW = ("auto_pad", "dilations", "output_padding", "output_shape", "pads", "strides")
_MOST_GROWTH = 2  # of a computed weight over what it is computed from; beyond, its codes would be no smaller
_SMALLEST_REPORTED = 1024  # elements


def find_layers(model: ir.Model, names: Container[str] | None = None) -> list[WeightedNode]:
    """All, or those with these names. They come in the order in which they run, in subgraphs too."""
    constants = Constants(dict(model.opset_imports))
    nodes = (node for node in model.graph.all_nodes() if names is None or node.name in names)
    found = (_layer(node, slot, constants) for node in nodes for slot in _slots_of(node))
    layers = [layer for layer in found if isinstance(layer, WeightedNode)]
    inside_weights = set(ancestors([layer.root for layer in layers], lambda x: False))  # as in W + A B
    return [layer for layer in layers if layer.node not in inside_weights]


def _slots_of(node: ir.Node) -> tuple[int, ...]:
    return _SLOTS.get((node.domain, node.op_type), ())


def _layer(node: ir.Node, slot: int, constants: Constants) -> WeightedNode | str:
    """Or the reason why that input is no weight."""
    value = operands(node, slot + 1)[slot]
    if not constants.is_constant(value):
        return "it varies"
    if not slot and len(_slots_of(node)) == 2 and constants.is_constant(node.outputs[0]):
        return "it is the input of a constant product"
    computing = ancestors([value], lambda x: False)
    sources = map(
        ir.convenience.get_const_tensor, {value, *(x for each in computing for x in reads_of(each))}
    )
    stored = sum(x.size for x in sources if x is not None and x.dtype.is_floating_point())
    if not stored or any(op_of(each) == "DequantizeLinear" for each in computing):
        return "it is not stored in floats"
    weight = constants.array(value)
    if weight.dtype not in FLOATS:
        return f"it is {weight.dtype}"
    if weight.size > _MOST_GROWTH * stored:
        return "it is computed from much less"
    if weight.ndim < 2 or not weight.size or (views := _views(node, slot, weight.shape)) is None:
        return f"{node.op_type} does not read it as a matrix"
    if views[0].rows == 1 and "Conv" not in node.op_type:
        return "each of its values would need a scale"
    if node.op_type != "Gather" and _makes_angles(node.outputs[0]):
        return "it makes the angles of sines and cosines"
    root = value
    while (producer := root.producer()) is not None and rearranges_or_casts(producer):
        root = producer.inputs[0]
    return WeightedNode(node, slot, root, weight.dtype, *views, constants)


def _readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The first nodes that compute with a value's elements."""
    for node, slot in value.uses():
        if node.op_type in ("Concat", "Split") or (not slot and (moves(node) or node.op_type == "Cast")):
            yield from (use for y in node.outputs for use in _readers(y))
        elif node.op_type not in ("Shape", "Size"):
            yield node, slot


def _makes_angles(value: ir.Value) -> bool:
    """An angle's error grows with the position, and a fraction of a turn spoils it."""
    return {node.op_type for node, _ in _readers(value)} == {"Sin", "Cos"}


def _views(node: ir.Node, slot: int, shape: tuple[int, ...]) -> _Views | None:
    attributes, op, rank = attributes_of(node), node.op_type, len(shape)
    if op in ("Gather", "EmbedLayerNormalization"):
        return (Layout(shape, 1, 0), None) if rank == 2 and attributes.get("axis", 0) in (0, -2) else None
    if op in (*_RECURRENT, "MoE"):  # [directions or experts, outputs, K]
        return Layout(shape, rank - 1, rank - 2), None
    if op == "Einsum":
        return _einsum_views(node, slot, shape, attributes["equation"])
    if op in (*CONVOLUTIONS, "FusedConv"):
        return _convolution_views(op.removeprefix("Fused"), shape, attributes)
    axes = matrix_axes(attributes)
    k_in_x, k_in_w = (axes.k_in_x, axes.k_in_w) if slot else (axes.k_in_w, axes.k_in_x)
    if attributes.get("transBatchB" if slot else "transBatchA"):
        return None
    layout = Layout(shape, rank + k_in_w, rank + (-1 if k_in_w == -2 else -2))
    has_rows = rank == 2 and not attributes.get("transBatchA" if slot else "transBatchB")
    return layout, Im2col(k_in_x, slot - 2) if has_rows else None


def _convolution_views(op_type: str, shape: tuple[int, ...], attributes: Mapping[str, Any]) -> _Views:
    groups = attributes.get("group", 1)
    window = tuple((name, attributes[name]) for name in _WINDOW if name in attributes)
    im2col = Im2col(1, 1, op_type, shape[2:], window, groups)
    if op_type == "Conv":
        return Layout(shape, 1, 0, groups), im2col
    return Layout(shape, 0, 1), im2col if groups == 1 else None  # the groups share their scales


def _einsum_views(node: ir.Node, slot: int, shape: tuple[int, ...], equation: str) -> _Views | None:
    if len(node.inputs) != 2 or ((rank := rank_of(node.inputs[1 - slot])) is None and "..." in equation):
        return None
    rank = len(equation.replace(" ", "").split("->")[0].split(",")[1 - slot]) if rank is None else rank
    terms, result = spelled_out(equation, [rank, len(shape)] if slot else [len(shape), rank])
    own, other = terms[slot], terms[1 - slot]
    summed = [axis for axis, letter in enumerate(own) if letter not in result]
    kept = [axis for axis, letter in enumerate(own) if letter in result]
    if not summed or not kept or len(set(own)) < len(own):
        return None
    layout = Layout(shape, max(summed, key=shape.__getitem__), max(kept, key=shape.__getitem__))
    k, channel = own[layout.k_axis], own[layout.channel_axis]
    has_rows = len(own) == 2 and set(other) - set(result) == {k} and channel not in other
    if not has_rows or len(set(other)) < len(other):
        return layout, None
    return layout, Im2col(other.index(k) - len(other), result.index(channel) - len(result))


def share_weights(layers: Iterable[WeightedNode]) -> list[list[WeightedNode]]:
    """Group the layers that multiply by the same matrix, even if it is transposed or stored twice."""
    families: dict[object, list[list[WeightedNode]]] = {}
    for layer in layers:
        layout = layer.layout
        matrix = layout.view(layer.weight)
        glimpse = matrix[0, :: -(-layout.rows // 4), :: -(-layout.channels // 4)].tobytes()
        key = layer.dtype, matrix.shape, len(layout.shape) == 2 or layout, glimpse
        groups = families.setdefault(key, [])
        if (group := next((x for x in groups if _is_same_matrix(x[0], layer)), None)) is None:
            groups.append([layer])
        else:
            group.append(layer)
    return [group for groups in families.values() for group in groups]


def _is_same_matrix(a: WeightedNode, b: WeightedNode) -> bool:
    first, second = a.layout.view(a.weight), b.layout.view(b.weight)
    pieces = (slice(start, start + 512) for start in range(0, first.shape[2], 512))
    return all(np.array_equal(first[..., piece], second[..., piece]) for piece in pieces)


def other_constants(model: ir.Model, layers: Iterable[WeightedNode]) -> dict[str, str]:
    """By name, the large float matrices that are, or are part of, none of the weights, with the reason."""
    constants, reasons = Constants(dict(model.opset_imports)), {}
    weights = {(layer.node, layer.slot) for layer in layers}
    for graph in graphs_of(model.graph):
        for value in [*graph.initializers.values(), *(x.outputs[0] for x in graph if op_of(x) == "Constant")]:
            if _is_large_matrix(value):
                uses = [use for use in _varying_uses(value, weights, constants) if use not in weights]
                if found := next(filter(None, (_reason(*use, constants) for use in uses)), None):
                    reasons[str(value.name)] = found
    return reasons


def _is_large_matrix(value: ir.Value) -> bool:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or not tensor.dtype.is_floating_point() or tensor.dtype.bitwidth < 16:
        return False
    shape = tensor.shape.numpy()
    return math.prod(shape) >= _SMALLEST_REPORTED and sum(n > 1 for n in shape) > 1


def _varying_uses(
    value: ir.Value, weights: set[tuple[ir.Node, int]], constants: Constants
) -> Iterator[tuple[ir.Node, int]]:
    for node, slot in value.uses():
        if node.op_type == "DequantizeLinear":  # they are scales
            continue
        if (node, slot) not in weights and all(map(constants.is_constant, node.outputs)):
            yield from (use for y in node.outputs for use in _varying_uses(y, weights, constants))
        else:
            yield node, slot


def _reason(node: ir.Node, slot: int, constants: Constants) -> str | None:
    if slot in _slots_of(node):
        return str(_layer(node, slot, constants))
    is_narrow = any(x is not None and x.dtype is not None and x.dtype.bitwidth <= 8 for x in node.inputs[:2])
    if node.op_type in ("Shape", "Size") or (is_narrow and node.domain):
        return None
    if _slots_of(node) or node.op_type in ("RotaryEmbedding", "GroupQueryAttention"):
        return NO_WEIGHT
    return f"{node.op_type} {node.name!r} reads it, and is no product or lookup"
