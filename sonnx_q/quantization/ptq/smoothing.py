"""Factors that move difficulty between a product's input channels and its weight's rows."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.quantization.ptq.activations import ranges_needed
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.factors import divide_input, scale_weight
from sonnx_q.quantization.ptq.grid import Grid
from sonnx_q.quantization.ptq.layers import Site, WeightedNode, is_once_a_graph, op_of
from sonnx_q.quantization.ptq.layouts import sample_of
from sonnx_q.quantization.ptq.notes import Notes
from sonnx_q.quantization.ptq.recipe import Recipe
from sonnx_q.quantization.ptq.stages import key_of, measure_each
from sonnx_q.quantization.ptq.statistics import Channels, Extremes
from sonnx_q.report.progress import Tracker

_SAMPLED_CHANNELS = 256
_WIDEST_FACTOR = 64
_ROWS_TO_COVER = 4096
_WORTHWHILE = 0.95  # of the error without factors: they may cost a node


def _tamed(factors: Array) -> Array:
    return np.clip(factors / np.median(factors), 1 / _WIDEST_FACTOR, _WIDEST_FACTOR).astype(FLOAT32)


def _sizes(x: Array) -> Array:
    """Magnitudes with a floor, since a channel that was silent in calibration need not stay so."""
    typical = np.median(x[x > 0]) if x.any() else 1
    return np.maximum(x, typical / 8)


def _weight_error(weight: Array, factors: Array, grid: Grid) -> Array:
    """What rounding adds to a weight [K, channels] that is scaled for it, in the weight's own units."""
    scaled = weight * factors[:, None]
    size = grid.block_size or len(scaled)
    blocks = np.pad(scaled, [(0, -len(scaled) % size), (0, 0)]).reshape(-1, size, scaled.shape[1])
    grid = grid.fitted_to(scaled)
    errors = grid.error(blocks, grid.scales(blocks)[0]).reshape(-1, scaled.shape[1])
    return errors[: len(scaled)] / factors[:, None]


def _extremes(channels: Channels, factors: Array) -> Extremes:
    """Of the input once it is divided by `factors`.

    They bring the extremes of all channels to the ends of the range, so new data would soon be clipped.
    Room is left for that: the largest of n normal values grows as sqrt(log n).
    """
    growth = math.sqrt(math.log(_ROWS_TO_COVER) / math.log(channels.count + 2))
    room = max(growth, 1) if (factors != 1).any() else 1
    return Extremes(
        room * float((channels.low / factors).min()), room * float((channels.high / factors).max())
    )


def choose_factors(method: str, weights: Sequence[Array], channels: Channels, grid: Grid) -> Array | None:
    """For weights [K, channels], the strength that predicts the least error; None if it does not help.

    AWQ gives finer steps to the rows that meet large inputs. SmoothQuant evens out the input's absmax.
    """
    width = sum(w.shape[1] for w in weights)
    sample = np.hstack([sample_of(w, -(-_SAMPLED_CHANNELS * w.shape[1] // width))[1] for w in weights])
    if method == "awq":
        squares = sum(np.einsum("kn,kn->k", w, w, dtype=FLOAT32, casting="unsafe") for w in weights)
        inputs, rows = _sizes(np.sqrt(channels.energy)), _sizes(np.sqrt(squares))
        trials = [inputs**a / rows**b for a in (0.125, 0.25, 0.375, 0.5) for b in (a, 0.5)]
    else:
        absmax = np.max([np.maximum(w.max(1), -w.min(1)).astype(FLOAT32) for w in weights], 0)
        inputs, rows = _sizes(np.maximum(channels.high, -channels.low)), _sizes(absmax)
        trials = [inputs**a / rows ** (1 - a) for a in (0.3, 0.4, 0.5, 0.6, 0.7, 0.85)]

    def step(factors: Array) -> float:
        """Between the input's codes."""
        extremes = _extremes(channels, factors)
        return 0 if method == "awq" else (extremes.high - extremes.low) / 255

    def predicted(factors: Array) -> float:
        """The squared error of an output row, if inputs are uncorrelated."""
        of_weight = np.square(_weight_error(sample, factors, grid), dtype=float).sum(1) @ channels.energy
        of_input = step(factors) ** 2 / 12 * (np.square(sample, dtype=float).sum(1) @ np.square(factors))
        return float(of_weight / channels.count + of_input)

    def held_out(factors: Array) -> float:
        x, steps = channels.held, step(factors) * factors
        rounded = np.rint(x / steps) * steps if steps.any() else x
        errors = rounded @ _weight_error(sample, factors, grid) + (rounded - x) @ sample
        return float(np.square(errors, dtype=float).sum())

    best = min(map(_tamed, trials), key=predicted)
    ones = np.ones_like(best)
    return (
        best if predicted(best) < _WORTHWHILE * predicted(ones) and held_out(best) < held_out(ones) else None
    )


def smooth(
    model: ir.Model,
    groups: Sequence[list[WeightedNode]],
    recipe: Recipe,
    data: Calibration,
    tracker: Tracker,
    notes: Notes,
) -> None:
    """A weight that several graphs share gets one set of factors, from the inputs in all of them."""
    ranges = ranges_needed(model, [x for group in groups for x in group if x.is_product], recipe)
    groups = [group for group in groups if _can_smooth(group, recipe)]
    readers: dict[Site, dict[int, WeightedNode]] = {}
    for number, group in enumerate(groups):
        for layer in group:
            readers.setdefault(layer.site, {})[number] = layer
    families: dict[tuple[int, ...], list[Site]] = {}
    for site, layers in readers.items():
        families.setdefault(tuple(layers), []).append(site)
    measured = tracker.track(
        measure_each(data, model, list(readers), Channels, ranges), "smoothing", len(readers)
    )
    statistics, editor, method = (
        dict(zip(readers, measured, strict=True)),
        Editor(model),
        str(recipe.smoothing),
    )
    for site, layers in readers.items():
        if statistics[site] is None or not statistics[site].energy.any():
            statistics[site] = None
            notes.had_no_data(layers.values())
    for numbers, sites in families.items():
        reached = [statistics[site] for site in sites if statistics[site] is not None]
        if not reached or any(len(groups[number]) != len(sites) for number in numbers):
            continue
        firsts = [groups[number][0] for number in numbers]
        weights = [layer.layout.view(layer.weight)[0] for layer in firsts]
        factors = choose_factors(method, weights, sum(reached[1:], reached[0]), recipe.grid(firsts[0].dtype))
        notes.tried(method, firsts, factors is not None)
        if factors is not None:
            for number in numbers:
                scale_weight(editor, groups[number], factors)
            for site in sites:
                first, *_ = divided = list(readers[site].values())
                divide_input(editor, divided, factors)
                if (seen := statistics[site]) is not None:  # which saves a run of the model
                    data.measured[key_of(model, first.site, Extremes)] = _extremes(seen, factors)


def _can_smooth(group: Sequence[WeightedNode], recipe: Recipe) -> bool:
    if not is_once_a_graph(group) or len({layer.layout for layer in group}) > 1:
        return False
    return all(x.reads_last_axis and x.is_calibratable and not _follows_fused_relu(x, recipe) for x in group)


def _follows_fused_relu(layer: WeightedNode, recipe: Recipe) -> bool:
    """A Mul there would break up the integer kernel of the Gemm before it."""
    return recipe.is_integer and layer.reads_matrix and op_of(layer.input.producer()) in ("Relu", "Clip")
