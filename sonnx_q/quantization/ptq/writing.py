"""The QuantizeLinear and DequantizeLinear nodes that stand for narrow weights and activations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import E2M1, E4M3, E8M0, FLOAT32, Array, onnx_type
from sonnx_q.formats.linear import quantize
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.grid import Grid, as_scale
from sonnx_q.quantization.ptq.layers import Layout, WeightedNode
from sonnx_q.quantization.ptq.recipe import Recipe
from sonnx_q.quantization.ptq.rounding import Rounded

_SMALLEST_SCALE = np.float32(2.0**-100)


def write_weight(editor: Editor, layers: Sequence[WeightedNode], grid: Grid, rounded: Rounded) -> None:
    """Store one weight, and give each layer that shares it nodes of its own: runtimes fuse only those."""
    name, layout = layers[0].root.name, layers[0].layout
    if grid.format.element == E2M1 and len(layout.shape) == 2 and layout.k_axis == 0:
        layout = Layout(layout.shape[::-1], 1, 0)  # FP4 kernels want a block's codes side by side
    scales = grid.stored(rounded.scales)
    codes = editor.constant(f"{name}_quantized", layout.tensor(rounded.codes.astype(grid.format.element)))
    scale = editor.constant(f"{name}_scale", layout.tensor(scales) if grid.block_size else scales.reshape(-1))
    outer = [] if grid.tensor_scale is None else [editor.constant(f"{name}_tensor_scale", grid.tensor_scale)]
    zeros = np.zeros(layout.channels, grid.format.element)
    zero_point = [editor.constant(f"{name}_zero_point", zeros)] if grid.format.name == "int8" else []
    names_type = scales.dtype == E8M0 or (outer and grid.dtype != FLOAT32)
    for layer in layers:
        at = layer.node
        weight = editor.node(
            at,
            f"{name}_dequantized",
            "DequantizeLinear",
            codes,
            editor.node(at, f"{name}_block_scale", "DequantizeLinear", scale, *outer) if outer else scale,
            *zero_point,
            axis=layout.k_axis if grid.block_size else layout.channel_axis,
            block_size=grid.block_size or None,
            output_dtype=int(onnx_type(grid.dtype)) if names_type else None,
        )
        if layer.layout.k_axis != layout.k_axis:
            weight = editor.node(at, f"{name}_transposed", "Transpose", weight, perm=(1, 0))
        editor.connect([(at, layer.slot)], weight)


def write_integer_bias(editor: Editor, layer: WeightedNode, bias: Array, scale: Array) -> None:
    """A bias in the units of the integer product, so that runtimes add it before they rescale."""
    codes = quantize(bias, scale, None, np.dtype(np.int32), axis=0, precision=np.dtype(np.float64))
    operands = (
        editor.constant(f"{layer.name}_bias", codes),
        editor.constant(f"{layer.name}_bias_scale", scale),
    )
    wide = editor.node(layer.node, f"{layer.name}_bias_dequantized", "DequantizeLinear", *operands, axis=0)
    assert layer.bias_slot is not None
    editor.connect([layer.bias_slot], wide)


def write_static_pair(
    editor: Editor, x: ir.Value, scale: Array, zero_point: Array, recipe: Recipe
) -> ir.Value:
    at, parameters = editor.first_reader(x), [editor.constant(f"{x.name}_scale", scale)]
    options: dict[str, Any] = {}
    if zero_point.dtype == E4M3 and recipe.target_name != "tensorrt":
        # Given an FP8 zero point, ONNX Runtime wrongly drops a Relu in front of the node.
        options = {"output_dtype": int(onnx_type(E4M3))}
    else:
        parameters.append(editor.constant(f"{x.name}_zero_point", zero_point))
    codes = editor.node(at, f"{x.name}_quantized", "QuantizeLinear", x, *parameters, **options)
    return editor.node(at, f"{x.name}_dequantized", "DequantizeLinear", codes, *parameters)


def write_dynamic_pair(editor: Editor, x: ir.Value, k: int, absmax: float, recipe: Recipe) -> ir.Value:
    """Quantize along the last axis, with block scales from each run's own values."""
    at, name, dtype = editor.first_reader(x), x.name, x.dtype or ir.DataType.FLOAT
    size, row = recipe.block_size, recipe.format

    def node(role: str, op_type: str, *inputs: ir.Value | Array | np.generic, **more: Any) -> ir.Value:
        return editor.node(at, f"{name}_{role}", op_type, *inputs, **more)

    if is_half := dtype != ir.DataType.FLOAT:
        x = node("wide", "Cast", x, to=int(ir.DataType.FLOAT))
    tensor_scale = as_scale(np.array(absmax / (row.top * 448), FLOAT32), FLOAT32)
    if recipe.target_name == "tensorrt":
        options = {"domain": "trt", "output_count": 2, "scale_type": int(onnx_type(E4M3))}
        codes = node(
            "quantized", "TRT_FP4DynamicQuantize", x, tensor_scale, axis=-1, block_size=size, **options
        )
        narrow_scale = codes.producer().outputs[1]  # type: ignore[union-attr]
        codes.type, narrow_scale.type = ir.TensorType(onnx_type(E2M1)), ir.TensorType(onnx_type(E4M3))
        scale = node("scale", "DequantizeLinear", narrow_scale, tensor_scale)
    else:
        shape = node("shape", "Concat", node("rows", "Shape", x, end=-1), np.array([k // size, size]), axis=0)
        blocks = node("magnitudes", "Abs", node("blocks", "Reshape", x, shape, allowzero=1))
        scale = node("steps", "Div", node("absmax", "ReduceMax", blocks, np.array([-1]), keepdims=0), row.top)
        scale = node("scale", "Max", scale, tensor_scale * 2**-9 if row.name == "nvfp4" else _SMALLEST_SCALE)
        if row.name == "nvfp4":
            scale = node("scale", "QuantizeLinear", scale, tensor_scale, output_dtype=int(onnx_type(E4M3)))
            scale = node("scale", "DequantizeLinear", scale, tensor_scale)
        elif row.name == "mxfp4":
            scale = node("scale", "Cast", scale, to=int(onnx_type(E8M0)), round_mode="up")
            scale = node("scale", "Cast", scale, to=int(ir.DataType.FLOAT))
        element = int(onnx_type(row.element))
        codes = node("quantized", "QuantizeLinear", x, scale, axis=-1, block_size=size, output_dtype=element)
    y = node("dequantized", "DequantizeLinear", codes, scale, axis=-1, block_size=size)
    return node("narrow", "Cast", y, to=int(dtype)) if is_half else y
