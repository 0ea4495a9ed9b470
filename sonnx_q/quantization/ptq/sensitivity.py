"""How much each layer's rounding would add to the error of the outputs, from a few backward passes.

For a random direction v of the outputs y, and g the gradient of v'y, independent errors e add
E sum(g^2 e^2) to the squared error of y. For logits, v has the covariance of the softmax, and the sum is
twice the KL divergence.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from sonnx_q.eager.backward import backward
from sonnx_q.eager.record import leads_to_a_parameter
from sonnx_q.eager.tape import differentiating
from sonnx_q.eager.tensor import Tensor, apply, call, constant
from sonnx_q.errors import UnsupportedError
from sonnx_q.formats.dtypes import FLOAT32, Array, is_float_tensor
from sonnx_q.formats.linear import dequantize, quantize
from sonnx_q.graph.edit import Slot
from sonnx_q.graph.nodes import ancestors
from sonnx_q.ops.interpreter import Scope
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.discovery import find_layers
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.gradients import DOMAIN, Differentiable, parameter
from sonnx_q.quantization.ptq.layers import WeightedNode, operand
from sonnx_q.quantization.ptq.outputs import logits_among
from sonnx_q.quantization.ptq.ranges import Coding
from sonnx_q.quantization.ptq.recipe import Recipe
from sonnx_q.report.effects import random_direction
from sonnx_q.report.progress import Tracker

_logger = logging.getLogger("sonnx_q.quantize")
_Watcher = Callable[[Array, Array], None]
"""Is shown a value and its gradient."""

_FEWEST_PASSES = 4
_MOST_PASSES = {"quick": 4, "normal": 8, "thorough": 16}
_ROWS_TOGETHER = 16  # of a weight, whose squared gradients are kept as one sum
_CHANNELS_AT_ONCE = 512


@operator("Watched", domain=DOMAIN)
def watched(x: Array, leaf: Array, *, watcher: _Watcher) -> Array:
    """`x`. Through `leaf`, a parameter, a backward pass comes this way."""
    return x


@watched.gradient
def _(dy: Array, y: Array, x: Array, leaf: Array, *, watcher: _Watcher) -> Gradients:
    watcher(x, dy)
    return [dy, None]


class _Watching(Differentiable):
    def __init__(self, model: ir.Model, watchers: Mapping[str, _Watcher]) -> None:
        super().__init__(model)
        self._watchers, self._leaf = watchers, parameter(np.zeros(1, FLOAT32))

    def step(self, node: ir.Node, scope: Scope) -> None:
        super().step(node, scope)
        if (watcher := self._watchers.get(str((y := node.outputs[0]).name))) is not None:
            [scope[y]] = apply(watched, [scope[y], self._leaf], {"watcher": watcher})


@dataclass
class Harm:
    """The expected squared error of the outputs, by layer name."""

    of_weight: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each format."""
    of_input: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


def estimate_harm(
    reference: ir.Model,
    formats: Mapping[str, Sequence[Recipe]],
    recipe: Recipe,
    data: Calibration | None,
    tracker: Tracker,
    by_kl: bool,
) -> Harm:
    """`formats` names the layers, with the formats that each may take."""
    layers, harm = find_layers(reference, formats), Harm()
    squares = (
        {} if data is None else _squared_gradients(reference, layers, recipe, data, tracker, by_kl, harm)
    )
    errors = {x: [_errors(x, each, squares.get(x)) for each in formats[x.name]] for x in layers}
    # Without a gradient, a layer is taken to pass on its relative error as a typical one does.
    ratios = [absolute / relative for (absolute, relative), *_ in errors.values() if absolute and relative]
    typical = float(np.median(ratios)) if ratios else 1.0
    last = set() if ratios else _last_layers(reference.graph, layers)
    for layer, found in errors.items():
        own = harm.of_weight.setdefault(layer.name, defaultdict(float))
        for each, (absolute, relative) in zip(formats[layer.name], found, strict=True):
            own[each.format.name] += absolute or relative * typical * (len(layers) if layer in last else 1)
    return harm


def _last_layers(graph: ir.Graph, layers: Sequence[WeightedNode]) -> set[WeightedNode]:
    """All of the first output passes through these, where other layers add their part to a stream."""
    nodes = {layer.node for layer in layers}
    near = ancestors(graph.outputs[:1], lambda x: x.producer() in nodes)
    read = {*graph.outputs[:1], *(x for node in near for x in node.inputs)}
    last = {layer for layer in layers if layer.node.outputs[0] in read}
    return last if len(last) == 1 else set()


def _squared_gradients(
    reference: ir.Model,
    layers: Sequence[WeightedNode],
    recipe: Recipe,
    data: Calibration,
    tracker: Tracker,
    by_kl: bool,
    harm: Harm,
) -> dict[WeightedNode, Array]:
    """For each weight that has a gradient: the mean over passes, summed over a few rows each."""
    passes = min(max(len(data), _FEWEST_PASSES), _MOST_PASSES[recipe.effort])
    squares: dict[WeightedNode, Array] = {}

    def of_weight(layer: WeightedNode, weight: Array, gradient: Array) -> None:
        view = layer.layout.view(gradient)
        squares[layer] = squares.get(layer, 0) + np.nan_to_num(_sums_of_squares(view), posinf=0) / passes

    def of_input(layer: WeightedNode, x: Array, gradient: Array) -> None:
        if x.size and np.isfinite(x).all():
            weighted = gradient * (_rounded_input(x.astype(FLOAT32), recipe) - x)
            harm.of_input[layer.name] += float(np.nan_to_num(np.vdot(weighted, weighted), posinf=0)) / passes

    model = reference.clone()
    editor, watchers = Editor(model), {}

    def watch(slot: Slot, watcher: _Watcher) -> None:
        own = editor.before(slot[0], "watched")("Identity", operand(slot))
        editor.connect([slot], own)
        watchers[str(own.name)] = watcher

    for layer, twin in zip(layers, find_layers(model, {x.name for x in layers}), strict=True):
        watch((twin.node, twin.slot), partial(of_weight, layer))
        if recipe.activations and layer.is_product:
            watch(twin.input_slot, partial(of_input, layer))
    interpreter, random = _Watching(model, watchers), np.random.default_rng(0)
    try:
        for index in tracker.track(range(passes), "ranking layers", passes):
            _go_back(interpreter.graph, interpreter.forward(data, index * len(data) // passes), by_kl, random)
    except UnsupportedError as error:
        _logger.warning("layers are ranked by their weights alone, for want of gradients: %s", error)
        return {}
    return squares


def _go_back(graph: ir.Graph, outputs: Sequence[Tensor], by_kl: bool, random: np.random.Generator) -> None:
    logits = logits_among(graph, [y.data for y in outputs]) if by_kl else []
    chosen = [outputs[i] for i in logits] or [y for y in outputs if is_float_tensor(y.data) and y.data.size]
    with differentiating():
        terms = [
            call(
                "ReduceSum",
                y.as_type(FLOAT32)
                * constant(random_direction(y.data.astype(FLOAT32, copy=False), bool(logits), random)),
                keepdims=0,
            )
            for y in chosen
            if leads_to_a_parameter(y)
        ]
        if terms:
            backward(sum(terms[1:], terms[0]))


def _rounded_input(x: Array, recipe: Recipe) -> Array:
    if recipe.block_size:
        return recipe.format.encode(x, -1, recipe.block_size).decode()
    coding = Coding(recipe.activation_type, FLOAT32)
    parameters = coding.parameters(float(x.min(initial=0)), float(x.max(initial=0)))
    return dequantize(quantize(x, *parameters, coding.element), *parameters)


def _sums_of_squares(matrix: Array) -> Array:
    """Of [groups, K, channels], over each `_ROWS_TOGETHER` rows."""
    groups, k, channels = matrix.shape
    whole = matrix[:, : k - k % _ROWS_TOGETHER].reshape(groups, -1, _ROWS_TOGETHER, channels)
    parts = [whole, matrix[:, None, k - k % _ROWS_TOGETHER :]][: 1 + bool(k % _ROWS_TOGETHER)]
    return np.concatenate([np.einsum("gbkn,gbkn->gbn", part, part) for part in parts], 1)


def _errors(layer: WeightedNode, recipe: Recipe, squares: Array | None) -> tuple[float, float]:
    """Of rounding under the plain scales: weighted by `squares`, and relative to the weight."""
    view = layer.layout.view(layer.weight)
    grid = recipe.grid(layer.dtype).fitted_to(view)
    starts = [rows.start for rows in layer.layout.blocks(grid.block_size)]
    lengths = np.diff([*starts, view.shape[1]])
    counts = np.diff([*range(0, view.shape[1], _ROWS_TOGETHER), view.shape[1]])[:, None]
    weighted = error = size = 0.0
    for start in range(0, view.shape[2], _CHANNELS_AT_ONCE):
        piece = np.ascontiguousarray(view[..., start : start + _CHANNELS_AT_ONCE], FLOAT32)
        scales = np.repeat(grid.plain_scales(np.maximum.reduceat(np.abs(piece), starts, 1)), lengths, 1)
        sums = _sums_of_squares(grid.error(piece, scales))
        error, size = error + float(sums.sum()), size + float(np.vdot(piece, piece))
        if squares is not None:
            weighted += float((sums / counts * squares[..., start : start + _CHANNELS_AT_ONCE]).sum())
    return weighted, error / (size or 1)
