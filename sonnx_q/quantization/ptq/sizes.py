"""How many bytes a file and its weights take."""

import onnx_ir as ir

from sonnx_q.graph.edit import graphs_of
from sonnx_q.graph.save import to_proto
from sonnx_q.quantization.ptq.layers import WeightedNode
from sonnx_q.quantization.ptq.recipe import Recipe

_SMALLEST_UNREAD = 1 << 18  # bytes
_MOST_IN_ONE_FILE = 2**31 - 2**27
_FOR_A_SECOND_FILE = 4096 + 512  # for each tensor: the padding, and the reference to it


def file_size(model: ir.Model) -> int:
    """A few bytes more than the model's files will take, without reading its large weights."""
    outline, unread, count = model.clone(), 0, 0
    for graph in graphs_of(outline.graph):
        for value in graph.initializers.values():
            tensor, count = value.const_value, count + 1
            if (
                tensor is not None
                and tensor.dtype != ir.DataType.STRING
                and tensor.nbytes >= _SMALLEST_UNREAD
            ):
                shape, unread = ir.Shape(tensor.shape.numpy()), unread + tensor.nbytes
                value.const_value = ir.ExternalTensor(
                    "-", 0, 0, tensor.dtype, shape=shape, name=str(value.name)
                )
    size = to_proto(outline).ByteSize() + unread
    return size if size <= _MOST_IN_ONE_FILE else size + count * _FOR_A_SECOND_FILE


def weight_size(layer: WeightedNode, recipe: Recipe | None) -> int:
    """The bytes of a layer's codes and scales, or with None of its float weight."""
    layout = layer.layout
    if recipe is None:
        return layout.size * layer.dtype.itemsize
    row, scales = recipe.format, len(layout.blocks(recipe.block_size)) * layout.channels
    bits = ir.DataType.from_numpy(row.element).bitwidth
    return layout.size * bits // 8 + scales * (
        recipe.grid(layer.dtype).scale_type.itemsize + row.writes_zero_point
    )
