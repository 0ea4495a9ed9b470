"""One pass from a float model to a quantized one."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from sonnx_q.quantization.ptq.activations import quantize_activations
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.folding import divide_input, fold_into_layers, scale_weight
from sonnx_q.quantization.ptq.layers import (
    Site,
    WeightedNode,
    find_layers,
    is_once_a_graph,
    op_of,
    share_weights,
)
from sonnx_q.quantization.ptq.recipe import Recipe
from sonnx_q.quantization.ptq.smoothing import choose_factors
from sonnx_q.quantization.ptq.stages import measure_each
from sonnx_q.quantization.ptq.statistics import Channels
from sonnx_q.quantization.ptq.weights import Twins, WeightWriter
from sonnx_q.report.progress import Tracker


def _layers_named(model: ir.Model, names: Collection[str]) -> list[WeightedNode]:
    return [layer for layer in find_layers(model, tables=True) if layer.name in names]


def quantize_layers(
    original: ir.Model, names: Collection[str], recipe: Recipe, data: Calibration | None, tracker: Tracker
) -> ir.Model:
    """A copy of `original` in which the named layers are quantized."""
    reference = original.clone()
    editor, layers = Editor(reference), _layers_named(reference, names)
    groups = share_weights(layers)
    fold_into_layers(editor, groups, recipe)
    if data is not None and recipe.smoothing:
        _smooth(reference, editor, groups, recipe, data, tracker)
    quantized = reference.clone()
    nodes = dict(zip(reference.graph.all_nodes(), quantized.graph.all_nodes(), strict=True))
    twins = Twins(
        quantized, reference, dict(zip(_layers_named(quantized, names), layers, strict=True)), nodes
    )
    input_scales = {}
    if recipe.activations:
        input_scales = quantize_activations(quantized, list(twins.layers), recipe, data, tracker)
    steps = WeightWriter(twins, recipe, input_scales).write_all(data)
    for _ in tracker.track((None for count in steps for _ in range(count)), "weights", len(layers)):
        pass
    return quantized


def _smooth(
    model: ir.Model,
    editor: Editor,
    groups: Sequence[list[WeightedNode]],
    recipe: Recipe,
    data: Calibration,
    tracker: Tracker,
) -> None:
    """A weight that several graphs share gets one set of factors, from the inputs in all of them."""
    groups = [group for group in groups if _can_smooth(group, recipe)]
    readers: dict[Site, dict[int, WeightedNode]] = {}
    for number, group in enumerate(groups):
        for layer in group:
            readers.setdefault(layer.site, {})[number] = layer
    families: dict[tuple[int, ...], list[Site]] = {}
    for site, layers in readers.items():
        families.setdefault(tuple(layers), []).append(site)
    measured = tracker.track(measure_each(data, model, list(readers), Channels), "smoothing", len(readers))
    statistics = dict(zip(readers, measured, strict=True))
    for numbers, sites in families.items():
        reached = [statistics[site] for site in sites if statistics[site] is not None]
        if not reached or any(len(groups[number]) != len(sites) for number in numbers):
            continue
        firsts = [groups[number][0] for number in numbers]
        weight = np.concatenate([layer.layout.matrix(layer.weight)[0] for layer in firsts], 1)
        grid = recipe.grid(firsts[0].weight.dtype)
        factors = choose_factors(str(recipe.smoothing), weight, sum(reached[1:], reached[0]), grid)
        if factors is None:
            continue
        for number in numbers:
            scale_weight(editor, groups[number], factors)
        for site in sites:
            divide_input(editor, list(readers[site].values()), factors)
    for site, layers in readers.items():
        if statistics[site] is None:
            data.unreached |= dict.fromkeys(layer.place for layer in layers.values())


def _can_smooth(group: Sequence[WeightedNode], recipe: Recipe) -> bool:
    if not is_once_a_graph(group) or len({layer.layout for layer in group}) > 1:
        return False
    return all(x.reads_last_axis and x.is_calibratable and not _follows_fused_relu(x, recipe) for x in group)


def _follows_fused_relu(layer: WeightedNode, recipe: Recipe) -> bool:
    """A Mul there would break up the integer kernel of the Gemm before it."""
    return recipe.is_integer and layer.reads_matrix and op_of(layer.input.producer()) in ("Relu", "Clip")
