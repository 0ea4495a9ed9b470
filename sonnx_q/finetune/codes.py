"""What the stored codes of an imported graph stand for, as the nodes that read them tell."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from sonnx_q.eager.tensor import Tensor, constant
from sonnx_q.graph.nodes import operands
from sonnx_q.graph.quantized import QuantizedTensor
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.registry import moves, weight_axes
from sonnx_q.passes.constants import Constants

_INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")


def parameters_of(
    tensor: QuantizedTensor, computed: Mapping[ir.Value, Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The scale and the zero point, as DequantizeLinear takes them."""
    zero_point = None if tensor.zero_point is None else computed[tensor.zero_point]
    is_flat = all(computed[x].ndim() < 2 for x in tensor.parameters)
    if tensor.block_size or (tensor.input_scale is None and is_flat):
        return computed[tensor.scale], zero_point
    scale = computed[tensor.scale].data.reshape(-1)
    if tensor.input_scale is not None:
        scale = computed[tensor.input_scale].data.reshape(-1) * scale
    return constant(scale), None if zero_point is None else constant(zero_point.data.reshape(-1))


def _fits(parameter: ir.Value, codes: ir.Value | None, axis: int) -> bool:
    """Whether it has one entry for all the codes, or one for each position along their axis."""
    sizes, along = sizes_of(parameter), sizes_of(codes) or ()
    if sizes is None:
        return False
    varying = [size for size in sizes if size != 1]
    return not varying or (len(along) > 1 and varying == [along[axis]])


def scales_of_sums(node: ir.Node, constants: Constants) -> list[ir.Value]:
    """An integer product has no scales of its own: they are the first two factors that its sums meet.

    This gives those that are constant.
    """
    factors: list[ir.Value | None] = []
    sums, is_float = node.outputs[0], False
    while node.op_type in _INTEGER_PRODUCTS and len(factors) < 2:
        uses = [use for use in sums.uses() if (use.node.op_type, use.idx) != ("CastLike", 1)]
        if len(uses) != 1:
            break
        [(reader, position)] = uses
        if reader.op_type == "Mul" and (factor := reader.inputs[1 - position]) is not None:
            producer = factor.producer()
            factors += producer.inputs if producer is not None and producer.op_type == "Mul" else [factor]
        elif reader.op_type != "Cast" and (reader.op_type != "Add" or is_float):
            break
        sums, is_float = reader.outputs[0], is_float or reader.op_type == "Cast"
    return [x for x in map(_before_cast_like, factors) if x is not None and constants.is_constant(x)]


def _before_cast_like(x: ir.Value | None) -> ir.Value | None:
    producer = None if x is None else x.producer()
    return producer.inputs[0] if producer is not None and producer.op_type == "CastLike" else x


def _scale_of_weights(node: ir.Node, constants: Constants) -> ir.Value | None:
    """The factor that varies by output channel or, failing that, the last that does not vary."""
    after_channels = len(sizes_of(node.inputs[1]) or ()) - 2 if "Conv" in node.op_type else 0
    found = None
    for scale in scales_of_sums(node, constants):
        sizes = sizes_of(scale)
        varying = [i for i, size in enumerate(reversed(sizes or ())) if size != 1]
        if varying == [after_channels]:
            return scale
        found = scale if sizes is not None and not varying else found
    return found


def _as_read(node: ir.Node, position: int, constants: Constants) -> QuantizedTensor | None:
    tensor = QuantizedTensor.read_by(node, position)
    if node.op_type in _INTEGER_PRODUCTS and position == 1 and (scale := _scale_of_weights(node, constants)):
        _, codes, _, zero_point = operands(node, 4)
        axes = weight_axes(node)
        assert axes is not None
        tensor = QuantizedTensor(node, codes, scale, zero_point, axes.outputs_in_w)
    if tensor is None or node.op_type == "DequantizeLinear":
        return tensor
    weights = node.inputs[position if tensor.input_scale is None else 3]  # a bias has the filters' channels
    return tensor if all(_fits(x, weights, tensor.axis) for x in tensor.parameters) else None


def _readings(codes: ir.Value, constants: Constants) -> Iterator[QuantizedTensor | None]:
    """For each reader. Codes that are moved before they are read must have one scale for all."""
    waiting = [codes]
    while waiting:
        value = waiting.pop()
        if value.is_graph_output():
            yield None
        for node, position in value.uses():
            if moves(node) and position == 0:
                waiting.append(node.outputs[0])
            elif node.op_type not in ("Shape", "Size"):
                tensor = _as_read(node, position, constants)
                is_uniform = tensor is not None and all(sizes_of(x) in ((), (1,)) for x in tensor.parameters)
                yield tensor if value is codes or is_uniform else None


def quantized_weight(codes: ir.Value, constants: Constants) -> QuantizedTensor | None:
    """As the first reader has it, if every reader has constant scales for it."""
    readings = list(_readings(codes, constants))
    are_constant = all(x is not None and all(map(constants.is_constant, x.parameters)) for x in readings)
    return readings[0] if readings and are_constant else None
