"""Which activations to quantize.

A layer's input always is. Other values are only where that lets a runtime stay in integers from one layer
to the next, so residual streams, norms, attention scores and the model's outputs stay wide.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from sonnx_q.graph.edit import Slot, only_use
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.quantization.ptq.layers import CONVOLUTIONS, WeightedNode, op_of
from sonnx_q.quantization.ptq.recipe import Recipe
from sonnx_q.quantization.ptq.targets import Target

# What stands between the layers of a convolutional network, and loses little to 8-bit operands.
_TOLERANT = {
    *("Relu", "Clip", "LeakyRelu", "PRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Add", "Mul"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "Resize", "Pad"),
    *("Concat", "Split", "Slice", "Reshape", "Flatten", "Squeeze", "Identity", "Dropout"),
}


@dataclass
class Pair:
    """A Q/DQ pair: the readers that see a value quantized, and the value whose range it takes."""

    measured: ir.Value
    readers: list[Slot] = field(default_factory=list)


def choose_pairs(graph: ir.Graph, layers: Sequence[WeightedNode], recipe: Recipe) -> dict[ir.Value, Pair]:
    pairs: dict[ir.Value, Pair] = {}
    for layer in layers:
        if not (layer.is_table or layer.constants.is_constant(layer.input)) and _can_quantize(layer, recipe):
            pairs.setdefault(layer.input, Pair(layer.input)).readers.append(layer.input_slot)
    if recipe.is_integer:
        convolutions = {layer.node for layer in layers if layer.node.op_type in CONVOLUTIONS}
        if recipe.target.only_fused_pairs:
            convolutions &= {node for pair in pairs.values() for node, _ in pair.readers}
        if recipe.target.integer_results:
            _add_results(graph, convolutions, pairs, recipe.target)
        else:
            _add_shortcuts(graph, convolutions, pairs)
    return pairs


def reads_pooled(layer: WeightedNode) -> bool:
    """As in squeeze-and-excitation. One position has few values to calibrate on, and no time to save."""
    sizes = sizes_of(layer.input) if layer.node.op_type == "Conv" else None
    return sizes is not None and all(size == 1 for size in sizes[2:])


def _can_quantize(layer: WeightedNode, recipe: Recipe) -> bool:
    k = layer.layout.shape[layer.layout.k_axis]
    if reads_pooled(layer):
        return False
    if recipe.target.only_fused_pairs and recipe.is_integer and not _has_integer_kernel(layer):
        return False
    return not recipe.block_size or (layer.reads_last_axis and k % recipe.block_size == 0)


def _has_integer_kernel(layer: WeightedNode) -> bool:
    """A convolution's gives integers, which a graph's output is not to be rounded to."""
    if layer.node.op_type == "Conv":
        return not past_activation(layer.node.outputs[0]).is_graph_output()
    return len(layer.layout.shape) == 2


def _add_results(
    graph: ir.Graph, convolutions: set[ir.Node], pairs: dict[ir.Value, Pair], target: Target
) -> None:
    leads_to_layer = set(pairs)
    for node in reversed(graph):
        if op_of(node) in _TOLERANT and node.outputs[0] in leads_to_layer:
            leads_to_layer.update(x for x in node.inputs if x is not None)
    integers: set[ir.Value | None] = set()
    for node in graph:
        op, x = op_of(node), node.inputs[0] if node.inputs else None
        is_sum = op == "Add" and not integers.isdisjoint(node.inputs) and all(x in pairs for x in node.inputs)
        is_pool = op == "MaxPool" and x in integers and len(node.outputs) == 1
        if not (is_sum or is_pool or (node in convolutions and x in pairs)):
            continue
        result = node.outputs[0] if is_pool else past_activation(node.outputs[0])
        is_needed = result in leads_to_layer or (target.only_fused_pairs and op == "Conv")
        if not is_needed or result.is_graph_output():
            continue
        integers.add(result)
        pairs[result] = Pair(pairs[x].measured if is_pool and x else result, list(result.uses()))
        for index, operand in enumerate(node.inputs if is_sum else ()):
            if operand is not None and operand not in integers:
                pairs[operand].readers.append((node, index))


def _add_shortcuts(graph: ir.Graph, convolutions: set[ir.Node], pairs: dict[ir.Value, Pair]) -> None:
    """For runtimes that fuse a sum into the convolution before it, if the other operand is quantized."""
    for node in graph:
        use = only_use(node.outputs[0]) if node in convolutions else None
        if use is not None and op_of(use[0]) == "Add" and (other := use[0].inputs[1 - use[1]]) in pairs:
            pairs[other].readers.append((use[0], 1 - use[1]))


def past_activation(value: ir.Value) -> ir.Value:
    use = only_use(value)
    return use[0].outputs[0] if use is not None and op_of(use[0]) in ("Relu", "Clip") else value
