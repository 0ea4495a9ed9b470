"""The Q/DQ pairs of activations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import E2M1, E4M3, FLOAT32, Array, onnx_type
from sonnx_q.graph.builder import NodeBuilder
from sonnx_q.graph.dynamic_blocks import block_absmax, block_codes, block_scales
from sonnx_q.graph.edit import graphs_of
from sonnx_q.graph.nodes import dtype_of, nodes_of
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.grid import as_scale
from sonnx_q.quantization.ptq.layers import (
    Site,
    WeightedNode,
)
from sonnx_q.quantization.ptq.notes import Notes
from sonnx_q.quantization.ptq.placement import Pair, choose_pairs, past_activation
from sonnx_q.quantization.ptq.ranges import Coding, choose_parameters, statistic_for
from sonnx_q.quantization.ptq.recipe import Recipe
from sonnx_q.quantization.ptq.stages import measure_each
from sonnx_q.quantization.ptq.statistics import Extremes, Histogram
from sonnx_q.report.progress import Tracker

_LEAST_SIGNAL_TO_NOISE = 1000  # 30 dB


def _pairs(model: ir.Model, layers: Sequence[WeightedNode], recipe: Recipe) -> dict[Site, Pair]:
    return {
        Site(graph, x): pair
        for graph in graphs_of(model.graph)
        for x, pair in choose_pairs(graph, [x for x in layers if x.graph is graph], recipe).items()
    }


def ranges_needed(model: ir.Model, layers: Sequence[WeightedNode], recipe: Recipe) -> list[tuple[Site, Any]]:
    """The values that `quantize_activations` will measure, each with the statistic."""
    if not (recipe.static_activations or (recipe.activations and recipe.format.two_level)):
        return []
    sites = dict.fromkeys(Site(at.graph, x.measured) for at, x in _pairs(model, layers, recipe).items())
    return [(site, statistic_for(recipe.ranges)) for site in sites]


def _too_noisy(
    layers: Sequence[WeightedNode],
    pairs: Mapping[Site, Pair],
    seen_at: Mapping[Site, Extremes | Histogram | None],
) -> set[WeightedNode]:
    """1-D convolutions whose integer result would only be widened again, and adds audible noise.

    A range that is set by loud passages buries the quiet ones in quantization noise.
    """
    products, noisy = {layer.node for layer in layers}, set()
    for layer in layers:
        if layer.node.op_type != "Conv" or len(layer.layout.shape) != 3:
            continue
        result = Site(layer.graph, past_activation(layer.node.outputs[0]))
        if result in pairs and products.isdisjoint(result.value.consumers()) and (seen := seen_at[result]):
            noise = ((seen.high - seen.low) / 255) ** 2 / 12
            is_the_sound = layer.layout.channels == 1
            if is_the_sound or seen.power < _LEAST_SIGNAL_TO_NOISE * noise:
                noisy.add(layer)
    return noisy


def quantize_activations(
    model: ir.Model,
    layers: Sequence[WeightedNode],
    recipe: Recipe,
    data: Calibration | None,
    tracker: Tracker,
    notes: Notes,
) -> dict[ir.Node, Array]:
    """Insert the pairs, and give the scale of each layer's input where that is fixed."""
    pairs = _pairs(model, layers, recipe)
    seen_at: dict[Site, Extremes | Histogram | None] = {}
    if data is not None and (needed := ranges_needed(model, layers, recipe)):
        sites = [site for site, _ in needed]
        measured = measure_each(data, model, sites, statistic_for(recipe.ranges))
        seen_at = dict(zip(sites, tracker.track(measured, "ranges", len(sites)), strict=True))
    if recipe.is_integer and (noisy := _too_noisy(layers, pairs, seen_at)):
        layers = [layer for layer in layers if layer not in noisy]
        pairs = _pairs(model, layers, recipe)
    editor, by_slot = Editor(model), {layer.input_slot: layer for layer in layers if not layer.is_table}
    scales: dict[ir.Node, Array] = {}
    for (graph, x), pair in pairs.items():
        seen, g = seen_at.get(Site(graph, pair.measured)), editor.after(x, graph)
        readers = [by_slot[slot] for slot in pair.readers if slot in by_slot]
        if data is not None and seen_at and (seen is None or seen.low == seen.high):  # zeros have no range
            notes.had_no_data(readers)
        elif seen is not None and recipe.static_activations:
            coding = Coding(recipe.activation_type, FLOAT32 if (dtype := dtype_of(x)) is None else dtype)
            scale, zero_point = choose_parameters(seen, str(recipe.ranges), coding)
            notes.kept.add(str(recipe.ranges))
            scales |= {layer.node: scale for layer in readers}
            editor.connect(pair.readers, write_static_pair(g, x, scale, zero_point, recipe))
        else:
            k = readers[0].layout.shape[readers[0].layout.k_axis]
            absmax = 0 if seen is None else max(seen.high, -seen.low)
            editor.connect(pair.readers, write_dynamic_pair(g, x, k, absmax, recipe))
    if any(node.domain == "trt" for node in nodes_of(model.graph)):
        model.opset_imports.setdefault("trt", 1)
    return scales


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
