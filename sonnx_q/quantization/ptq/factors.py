"""Move factors from a product's input to its weight. The model's outputs do not change."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.graph.edit import Slot, only_use
from sonnx_q.graph.nodes import operands
from sonnx_q.passes.constants import Constants
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.layers import WeightedNode, op_of, operand, stored_array
from sonnx_q.report.matching import SMOOTHED

# The inputs that hold a norm's gain and its shift.
_NORMS = {
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2,),
}


def _factor_slots(value: ir.Value, constants: Constants) -> list[Slot] | None:
    """The constants to scale in order to scale a value's last axis, if it is made in a way that allows it."""
    node, op = value.producer(), op_of(value.producer())
    if node is None or value is not node.outputs[0]:
        return None
    fixed = [(node, index) for index, x in enumerate(node.inputs) if stored_array(x, constants) is not None]
    if node.op_type in _NORMS:
        slots = [(node, index) for index in _NORMS[node.op_type] if operands(node, 4)[index] is not None]
        return slots if {*slots} <= {*fixed} else None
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
    dtype, constants = layers[0].dtype, layers[0].constants
    slots = None if x.is_graph_output() or set(x.uses()) != set(readers) else _factor_slots(x, constants)
    if slots is None:
        g = editor.after(x, layers[0].graph)
        inverse = g.constant((1 / factors).astype(dtype), f"{x.name}_smoothing")
        editor.connect(readers, g("Mul", x, inverse, name=f"{x.name}{SMOOTHED}"))
        return
    for slot in slots:
        scaled = np.asarray(stored_array(operand(slot), constants), FLOAT32) / factors
        editor.set_constant([slot], scaled.astype(dtype), "smoothed")
    for node in dict.fromkeys(node for node, _ in slots):  # a name must not come to mean other numbers
        node.outputs[0].name = editor.names.value(f"{node.outputs[0].name}{SMOOTHED}")
        node.outputs[0].shape = node.outputs[0].shape if node.outputs[0] is x else None
