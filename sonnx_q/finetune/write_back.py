"""An imported file again, node for node, with the weights that training has made of its own."""

from collections.abc import Mapping

import onnx_ir as ir

from sonnx_q.export.fused import repacked
from sonnx_q.finetune.stored import stored_values
from sonnx_q.finetune.structure import Structure
from sonnx_q.graph.builder import Inserter
from sonnx_q.graph.edit import Names, discard, set_constant
from sonnx_q.graph.nodes import nodes_of, tensor_of
from sonnx_q.graph.weights import VIEW_OF, array_of


def written_back(structure: Structure, present: Mapping[ir.Value, ir.TensorProtocol]) -> ir.Model | None:
    """From what each constant holds now. None if one has changed that the file has no place for."""
    model = structure.edited()
    nodes, names = nodes_of(model.graph), Names(model.graph)
    places = {
        own: value for own, value in zip(structure.stored, stored_values(model.graph), strict=True) if own
    }
    for own, tensor in present.items():
        before = own.const_value
        assert before is not None
        if (tensor.dtype, tensor.shape) != (before.dtype, before.shape):
            return None
        if own in places:
            set_constant(places[own], _named_like(places[own], tensor))
        elif tensor is not before and own not in structure.packed_in and tensor.tobytes() != before.tobytes():
            return None
    for codes, (index, position) in structure.packed_in.items():
        if present[codes] is codes.const_value:
            continue
        node, octets = nodes[index], array_of(present[codes.meta[VIEW_OF]])
        if (array := repacked(octets, array_of(present[codes]))) is None:
            continue
        old = node.inputs[position]
        assert old is not None
        if len(old.uses()) == 1:
            set_constant(old, _named_like(old, tensor_of(array)))
        else:  # a tied table keeps the file's codes, as it did in training
            node.replace_input_with(
                position, Inserter(node, names, str(old.name), model.graph).constant(array)
            )
            discard(old)
    return model


def _named_like(value: ir.Value, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A tensor of its own, since writing a model names its tensors."""
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()), name=value.name)
