"""The QuantizeLinear and DequantizeLinear nodes that stand for quantized weights and activations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import E2M1, E4M3, FLOAT32, Array, onnx_type
from sonnx_q.formats.linear import quantize
from sonnx_q.formats.table import Encoded
from sonnx_q.graph.builder import NodeBuilder
from sonnx_q.graph.dynamic_blocks import block_absmax, block_codes, block_scales
from sonnx_q.graph.quantized import StoredTensor, Suffixes
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.grid import Grid, as_scale
from sonnx_q.quantization.ptq.layers import Layout, WeightedNode
from sonnx_q.quantization.ptq.recipe import Recipe
from sonnx_q.quantization.ptq.rounding import Rounded


def write_weight(editor: Editor, layers: Sequence[WeightedNode], grid: Grid, rounded: Rounded) -> None:
    """Store one weight, and give each layer that shares it nodes of its own: runtimes fuse only those."""
    name, layout, row = str(layers[0].root.name), layers[0].layout, grid.format
    if row.element == E2M1 and len(layout.shape) == 2 and layout.k_axis == 0:
        layout = Layout(layout.shape[::-1], 1, 0)  # FP4 kernels want a block's codes side by side
    scales = grid.stored(rounded.scales)
    encoded = Encoded(
        codes=layout.tensor(rounded.codes.astype(row.element)),
        scale=layout.tensor(scales) if grid.block_size else scales.reshape(-1),
        tensor_scale=None if grid.tensor_scale is None else np.asarray(grid.tensor_scale),
        axis=layout.k_axis if grid.block_size else layout.channel_axis,
        block_size=grid.block_size,
        zero_point=np.zeros(layout.channels, row.element) if row.writes_zero_point else None,
    )
    stored = StoredTensor(editor.shared_by([layer.node for layer in layers]), encoded, name)
    for layer in layers:
        g = editor.before(layer.node, name)
        weight = stored.to_graph(g, grid.dtype)
        if layer.layout.k_axis != layout.k_axis:
            weight = g("Transpose", weight, name=f"{name}_transposed", perm=(1, 0))
        editor.connect([(layer.node, layer.slot)], weight)


def write_integer_bias(editor: Editor, layer: WeightedNode, bias: Array, scale: Array) -> None:
    """A bias in the units of the integer product, so that runtimes add it before they rescale."""
    codes = quantize(bias, scale, None, np.dtype(np.int32), axis=0, precision=np.dtype(np.float64))
    g = editor.before(layer.node, layer.name)
    stored = StoredTensor(g, Encoded(codes, scale, None, 0, 0), f"{layer.name}_bias", Suffixes(codes=""))
    assert layer.bias_slot is not None
    editor.connect([layer.bias_slot], stored.to_graph(g))


def write_static_pair(
    g: NodeBuilder, x: ir.Value, scale: Array, zero_point: Array, recipe: Recipe
) -> ir.Value:
    parameters = [g.constant(scale, f"{x.name}_scale")]
    options: dict[str, Any] = {}
    if zero_point.dtype == E4M3 and recipe.target_name != "tensorrt":
        # Given an FP8 zero point, ONNX Runtime wrongly drops a Relu in front of the node.
        options = {"output_dtype": int(onnx_type(E4M3))}
    else:
        parameters.append(g.constant(zero_point, f"{x.name}_zero_point"))
    codes = g("QuantizeLinear", x, *parameters, name=f"{x.name}_quantized", **options)
    return g("DequantizeLinear", codes, *parameters, name=f"{x.name}_dequantized")


def write_dynamic_pair(g: NodeBuilder, x: ir.Value, k: int, absmax: float, recipe: Recipe) -> ir.Value:
    """Quantize along the last axis, with block scales from each run's own values."""
    name, dtype = x.name, x.dtype or ir.DataType.FLOAT
    size, row = recipe.block_size, recipe.format
    if is_half := dtype != ir.DataType.FLOAT:
        x = g("Cast", x, name=f"{name}_float32", to=int(ir.DataType.FLOAT))
    tensor_scale = as_scale(np.array(absmax / (row.top * 448), FLOAT32), FLOAT32)
    if recipe.target_name == "tensorrt":
        options: dict[str, Any] = {"axis": -1, "block_size": size, "scale_type": int(onnx_type(E4M3))}
        codes, stored = g.many(
            2, "TRT_FP4DynamicQuantize", x, tensor_scale, domain="trt", name=f"{name}_quantized", **options
        )
        codes.type, stored.type = ir.TensorType(onnx_type(E2M1)), ir.TensorType(onnx_type(E4M3))
        scales = g("DequantizeLinear", stored, tensor_scale, name=f"{name}_scale")
    else:
        _, scales = block_scales(g, row, block_absmax(g, x, -1, size, k), tensor_scale)
        codes = block_codes(g, row, x, scales, -1, size)
    y = g("DequantizeLinear", codes, scales, name=f"{name}_dequantized", axis=-1, block_size=size)
    return g("Cast", y, name=f"{name}_rounded", to=int(dtype)) if is_half else y
