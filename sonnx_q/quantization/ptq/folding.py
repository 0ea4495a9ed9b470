"""Fold constant factors into the nodes next to them. The model's outputs do not change."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.graph.edit import Slot, discard, only_use
from sonnx_q.passes.constants import Constants
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.layers import WeightedNode, op_of, operand, stored_array


def fold_batch_norm(editor: Editor, layer: WeightedNode) -> None:
    """Integer kernels cannot fuse across a BatchNormalization that follows their layer."""
    use = only_use(layer.node.outputs[0])
    if use is None or op_of(norm := use[0]) != "BatchNormalization" or len(norm.outputs) != 1:
        return
    arrays = [stored_array(x, layer.constants) for x in norm.inputs[1:]]
    operands = [x.astype(float) for x in arrays if x is not None]
    slot, weight, layout = layer.bias_slot, layer.weight, layer.layout
    if slot != (layer.node, 2) or [x.shape for x in operands] != [(layout.channels,)] * 4:
        return
    gain, shift, mean, variance = operands
    factor = gain / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    bias = ((0 if layer.bias is None else layer.bias.astype(float)) - mean) * factor + shift
    scaled = np.moveaxis(np.moveaxis(weight, layout.channel_axis, -1) * factor, -1, layout.channel_axis)
    editor.set_constant([(layer.node, layer.slot)], scaled.astype(weight.dtype), "folded")
    editor.set_constant([slot], bias.astype(weight.dtype), "folded")
    old, new = norm.outputs[0], layer.node.outputs[0]
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    new.name = old.name
    discard(old)


def _factor_slots(value: ir.Value, constants: Constants) -> list[Slot] | None:
    """The constants to scale in order to scale a value's last axis, if it is made in a way that allows it."""
    node, op = value.producer(), op_of(value.producer())
    if node is None or value is not node.outputs[0]:
        return None
    fixed = [(node, index) for index, x in enumerate(node.inputs) if stored_array(x, constants) is not None]
    if op in ("LayerNormalization", "RMSNormalization"):
        return fixed if [index for _, index in fixed] == list(range(1, len(node.inputs))) else None
    if op not in ("Mul", "Add") or len(fixed) != 1:
        return None
    if op == "Mul":
        return fixed
    other = operand((node, 1 - fixed[0][1]))
    further = _factor_slots(other, constants) if only_use(other) else None
    return None if further is None else fixed + further


def scale_weight(editor: Editor, sharing: Sequence[WeightedNode], factors: Array) -> None:
    """Multiply the weight that some layers share by `factors`, along K."""
    weight = sharing[0].weight
    scaled = weight * (factors if sharing[0].layout.k_axis else factors[:, None])
    editor.set_constant(
        [(x.node, x.slot) for x in sharing], scaled.astype(weight.dtype, copy=False), "smoothed"
    )


def divide_input(editor: Editor, layers: Sequence[WeightedNode], factors: Array) -> None:
    """Divide the last axis of the layers' common input by `factors`."""
    x, readers = layers[0].input, [layer.input_slot for layer in layers]
    dtype, constants = layers[0].weight.dtype, layers[0].constants
    slots = None if x.is_graph_output() or set(x.uses()) != set(readers) else _factor_slots(x, constants)
    if slots is None:
        g = editor.after(x, layers[0].graph)
        inverse = g.constant((1 / factors).astype(dtype), f"{x.name}_smoothing")
        editor.connect(readers, g("Mul", x, inverse, name=f"{x.name}_smoothed"))
        return
    for slot in slots:
        scaled = np.asarray(stored_array(operand(slot), constants), FLOAT32) / factors
        editor.set_constant([slot], scaled.astype(dtype), "smoothed")
    for node in dict.fromkeys(node for node, _ in slots):  # a name must not come to mean other numbers
        node.outputs[0].name = editor.names.value(f"{node.outputs[0].name}_smoothed")
        node.outputs[0].shape = node.outputs[0].shape if node.outputs[0] is x else None
