"""Fold constant factors into the nodes next to them. The model's outputs do not change."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.edit import Slot, discard, only_use
from sonnx_q.graph.nodes import nodes_of, operands
from sonnx_q.passes.constants import Constants
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.layers import CONVOLUTIONS, WeightedNode, op_of, operand, stored_array
from sonnx_q.quantization.ptq.recipe import Recipe


def remove_identities(graph: ir.Graph) -> None:
    """Paddle writes one behind every other node, which would hide what follows a layer."""
    for node in nodes_of(graph):
        if op_of(node) == "Identity" and not (y := node.outputs[0]).is_graph_output():
            y.replace_all_uses_with(operand((node, 0)))
            discard(y)


def fold_into_layers(editor: Editor, groups: Sequence[Sequence[WeightedNode]], recipe: Recipe) -> None:
    """Integer kernels cannot fuse across the constant factors and terms that follow their layer."""
    for layer, *others in groups if recipe.static_activations else ():
        if layer.im2col and not others and layer.slot == 1 and op_of(layer.node) in ("Gemm", *CONVOLUTIONS):
            _fold_gemm_factors(editor, layer)
            while _fold_next(editor, layer):
                pass


def _fold_gemm_factors(editor: Editor, layer: WeightedNode) -> None:
    """OpenVINO's integer Gemm also computes wrongly with an `alpha`."""
    for name, index in (("alpha", 1), ("beta", 2)):
        factor = layer.node.attributes.get_float(name, 1.0)
        given = operands(layer.node, 3)[index]
        array = layer.weight if index == 1 else stored_array(given, layer.constants)
        if factor != 1 and array is not None:
            editor.set_constant([(layer.node, index)], (array * factor).astype(array.dtype), "folded")
        if array is not None or given is None:
            layer.node.attributes.pop(name, None)


def _fold_next(editor: Editor, layer: WeightedNode) -> bool:
    result, slot = layer.node.outputs[0], layer.bias_slot
    if slot is None or (use := only_use(result)) is None or use[0].graph is not layer.node.graph:
        return False
    if (affine := affine_map(use, layer.layout.channels, len(layer.layout.shape), layer.constants)) is None:
        return False
    (factor, shift), weight, axis = affine, layer.weight, layer.layout.channel_axis
    with np.errstate(all="ignore"):
        scaled = np.moveaxis(np.moveaxis(weight, axis, -1) * factor, -1, axis).astype(weight.dtype)
        bias = ((0 if layer.bias is None else layer.bias.reshape(-1)) * factor + shift).astype(weight.dtype)
    if not (np.isfinite(scaled).all() and np.isfinite(bias).all()):
        return False
    if (factor != 1).any():
        editor.set_constant([(layer.node, layer.slot)], scaled, "folded")
    editor.set_constant([slot], bias, "folded")
    old = use[0].outputs[0]
    result.type, result.shape = old.type, old.shape
    old.replace_all_uses_with(result, replace_graph_outputs=True)
    result.name = old.name
    discard(old)
    return True


def affine_map(use: Slot, channels: int, rank: int, constants: Constants) -> tuple[Array, Array] | None:
    """The factor and the term for each index along axis 1, if that is all that a node does to an input."""
    (node, index), ones = use, np.ones(channels)
    arrays = [stored_array(x, constants) for i, x in enumerate(node.inputs) if i != index]
    known = [x.astype(float) for x in arrays if x is not None]
    if len(known) != len(arrays) or len(node.outputs) != 1:
        return None
    if op_of(node) == "BatchNormalization" and [x.shape for x in known] == [(channels,)] * 4 and not index:
        gain, shift, mean, variance = known
        factor = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return factor, shift - mean * factor
    if op_of(node) not in ("Add", "Sub", "Mul", "Div") or known[0].ndim > rank:
        return None
    shape = (1,) * (rank - known[0].ndim) + known[0].shape
    if known[0].size != shape[1] or shape[1] not in (1, channels):
        return None
    c = known[0].reshape(-1) * ones
    if node.op_type == "Div":
        return None if index or not c.all() else (1 / c, 0 * ones)
    return {"Add": (ones, c), "Sub": (-ones, c) if index else (ones, -c), "Mul": (c, 0 * ones)}[node.op_type]
