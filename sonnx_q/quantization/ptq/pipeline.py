"""One pass from a float model to a quantized one."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.graph.nodes import dtype_of, nodes_of
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.folding import fold_batch_norm, move_factors
from sonnx_q.quantization.ptq.layers import WeightedNode, find_layers, op_of, share_weights
from sonnx_q.quantization.ptq.placement import choose_sites
from sonnx_q.quantization.ptq.ranges import Coding, choose_parameters
from sonnx_q.quantization.ptq.recipe import Recipe
from sonnx_q.quantization.ptq.smoothing import choose_factors
from sonnx_q.quantization.ptq.stages import measure_each, positions, varying_values
from sonnx_q.quantization.ptq.statistics import Channels, Histogram
from sonnx_q.quantization.ptq.weights import Twins, WeightWriter
from sonnx_q.quantization.ptq.writing import write_dynamic_pair, write_static_pair
from sonnx_q.report.progress import Tracker


def _layers_named(model: ir.Model, names: Collection[str]) -> list[WeightedNode]:
    return [layer for layer in find_layers(model.graph, tables=True) if layer.name in names]


def quantize_layers(
    original: ir.Model, names: Collection[str], recipe: Recipe, data: Calibration | None, tracker: Tracker
) -> ir.Model:
    """A copy of `original` in which the named layers are quantized."""
    reference = original.clone()
    editor, layers = Editor(reference), _layers_named(reference, names)
    alone = [group[0] for group in share_weights(layers) if len(group) == 1 and group[0].im2col]
    if recipe.static_activations:
        for layer in alone:
            fold_batch_norm(editor, layer)
    if data is not None and recipe.smoothing:
        _smooth(reference, editor, alone, recipe, data, tracker)
    quantized = reference.clone()
    pairs = dict(zip(_layers_named(quantized, names), layers, strict=True))
    input_scales = (
        _quantize_activations(quantized, list(pairs), recipe, data, tracker) if recipe.activations else {}
    )
    steps = WeightWriter(Twins(quantized, reference, pairs), recipe, input_scales).write_all(data)
    for _ in tracker.track((None for count in steps for _ in range(count)), "weights", len(pairs)):
        pass
    return quantized


def _smooth(
    model: ir.Model,
    editor: Editor,
    layers: Sequence[WeightedNode],
    recipe: Recipe,
    data: Calibration,
    tracker: Tracker,
) -> None:
    varying = varying_values(model.graph)
    readers: dict[ir.Value, list[WeightedNode]] = {}
    for layer in layers:
        if layer.reads_last_axis and layer.input in varying and not _follows_fused_relu(layer, recipe):
            readers.setdefault(layer.input, []).append(layer)
    measured = list(
        tracker.track(measure_each(data, model, list(readers), Channels), "smoothing", len(readers))
    )
    for group, channels in zip(readers.values(), measured, strict=True):
        weight = np.concatenate([layer.layout.matrix(layer.weight)[0] for layer in group], 1)
        factors = choose_factors(str(recipe.smoothing), weight, channels, recipe.grid(group[0].weight.dtype))
        if factors is not None:
            move_factors(editor, group, factors)


def _follows_fused_relu(layer: WeightedNode, recipe: Recipe) -> bool:
    """A Mul there would break up the integer kernel of the Gemm before it."""
    return recipe.is_integer and layer.reads_matrix and op_of(layer.input.producer()) in ("Relu", "Clip")


def _quantize_activations(
    model: ir.Model,
    layers: Sequence[WeightedNode],
    recipe: Recipe,
    data: Calibration | None,
    tracker: Tracker,
) -> dict[ir.Node, Array]:
    """Insert the pairs, and give the scale of each layer's input where that is fixed."""
    sites = choose_sites(model.graph, layers, recipe)
    values = sorted({site.measured for site in sites.values()}, key=positions(model.graph).__getitem__)
    histograms: dict[ir.Value, Histogram] = {}
    if data is not None and (recipe.static_activations or recipe.format.two_level):
        measured = tracker.track(measure_each(data, model, values, Histogram), "ranges", len(values))
        histograms = dict(zip(values, measured, strict=True))
    editor, by_slot = Editor(model), {layer.input_slot: layer for layer in layers if not layer.is_table}
    scales: dict[ir.Node, Array] = {}
    for x, site in sites.items():
        histogram = histograms.get(site.measured)
        if histogram is not None and recipe.static_activations:
            coding = Coding(recipe.activation_type, FLOAT32 if (dtype := dtype_of(x)) is None else dtype)
            scale, zero_point = choose_parameters(histogram, str(recipe.ranges), coding)
            scales |= {slot[0]: scale for slot in site.readers if slot in by_slot}
            editor.connect(
                site.readers, write_static_pair(editor.after(x, model.graph), x, scale, zero_point, recipe)
            )
        else:
            layout = by_slot[site.readers[0]].layout
            absmax = 0 if histogram is None else max(histogram.high, -histogram.low)
            editor.connect(
                site.readers,
                write_dynamic_pair(
                    editor.after(x, model.graph), x, layout.shape[layout.k_axis], absmax, recipe
                ),
            )
    if any(node.domain == "trt" for node in nodes_of(model.graph)):
        model.opset_imports.setdefault("trt", 1)
    return scales
