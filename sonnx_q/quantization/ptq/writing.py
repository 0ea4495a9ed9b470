"""The DequantizeLinear nodes that stand for quantized weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sonnx_q.formats.dtypes import E2M1, FLOAT32, UINT8, Array
from sonnx_q.formats.linear import quantize
from sonnx_q.formats.table import Encoded
from sonnx_q.graph.nodes import constant_of
from sonnx_q.graph.quantized import QuantizedTensor, StoredTensor, Suffixes
from sonnx_q.ops.registry import rearranges_or_casts
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.grid import Grid
from sonnx_q.quantization.ptq.layers import WeightedNode, operand
from sonnx_q.quantization.ptq.layouts import Layout
from sonnx_q.quantization.ptq.rounding import Rounded


def write_weight(
    editor: Editor, layers: Sequence[WeightedNode], grid: Grid, rounded: Rounded, unsigned: bool, hoists: bool
) -> None:
    """Store one weight, and give each layer that shares it nodes of its own: runtimes fuse only those.

    With `unsigned`, int8 codes are stored as uint8 around 128. With `hoists`, layers in different graphs
    share one DequantizeLinear in the main graph.
    """
    name, layout, row = str(layers[0].root.name), layers[0].layout, grid.format
    if row.element == E2M1 and len(layout.shape) == 2 and layout.k_axis == 0:
        layout = Layout(layout.shape[::-1], 1, 0)  # FP4 kernels want a block's codes side by side
    scales = grid.stored(rounded.scales)
    encoded = Encoded(
        codes=layout.tensor(rounded.codes),
        scale=layout.tensor(scales) if grid.block_size else scales.reshape(-1),
        tensor_scale=None if grid.tensor_scale is None else np.asarray(grid.tensor_scale),
        axis=layout.k_axis if grid.block_size else layout.channel_axis,
        block_size=grid.block_size,
        zero_point=np.zeros(layout.channels, row.element) if row.writes_zero_point else None,
    )
    if unsigned:
        zero_point = np.full(layout.channels, 128, UINT8)
        encoded = replace(encoded, codes=encoded.codes.view(UINT8) ^ np.uint8(128), zero_point=zero_point)
    stored = StoredTensor(editor.shared_by([layer.node for layer in layers]), encoded, name)
    hoisted = None
    if hoists and len({layer.node.graph for layer in layers}) > 1:
        hoisted = stored.to_graph(editor.before(editor.graph[0], name), grid.dtype, grid.halves_scales)
    for layer in layers:
        g = editor.before(layer.node, name)
        weight = hoisted or stored.to_graph(g, grid.dtype, grid.halves_scales)
        if layer.layout.k_axis != layout.k_axis:
            weight = g("Transpose", weight, name=f"{name}_transposed", perm=(1, 0))
        editor.connect([(layer.node, layer.slot)], weight)


def fused_bias(layer: WeightedNode) -> Array | None:
    """The bias that an integer kernel would add to its int32 sums."""
    bias = layer.bias if layer.reads_matrix or layer.bias_slot == (layer.node, 2) else None
    return bias if bias is not None and bias.ndim == 1 and bias.dtype == FLOAT32 else None


def write_integer_bias(editor: Editor, layer: WeightedNode, input_scale: Array) -> None:
    """A bias in the units of the integer product, so that runtimes add it before they rescale."""
    if (bias := fused_bias(layer)) is None:
        return
    weight = QuantizedTensor.from_graph(operand((layer.node, layer.slot)), rearranges_or_casts)
    assert weight is not None
    scale = input_scale * np.asarray(constant_of(weight.scale))
    codes = quantize(bias, scale, None, np.dtype(np.int32), axis=0, precision=np.dtype(np.float64))
    g = editor.before(layer.node, layer.name)
    stored = StoredTensor(g, Encoded(codes, scale, None, 0, 0), f"{layer.name}_bias", Suffixes(codes=""))
    assert layer.bias_slot is not None
    editor.connect([layer.bias_slot], stored.to_graph(g))
