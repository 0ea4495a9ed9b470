"""Even out the ranges of a convolutional network's channels, which share one scale for each tensor.

It is SmoothQuant for convolutions, and cross-layer equalization where those are depthwise: their weights
have a scale for each channel, and take any factor for nothing.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.graph.edit import graphs_of
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.channel_groups import ChannelGroup, channel_groups
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.layers import CONVOLUTIONS, Site, WeightedNode, op_of
from sonnx_q.quantization.ptq.notes import Notes
from sonnx_q.quantization.ptq.placement import past_activation, reads_pooled
from sonnx_q.quantization.ptq.stages import measure_each, positions
from sonnx_q.report.matching import EQUALIZED, FACTORS, SMOOTHED, STEPS_AN_OCTAVE
from sonnx_q.report.progress import Tracker

# A channel is multiplied by weight^b / range^a. With a < 1, it has room for values that calibration lacks.
_TRIALS = ((0.5, 0.5), (0.5, 0), (0.75, 0.25), (0.75, 0), (0.9, 0))
_WORTHWHILE, _WORTH_A_NODE = 0.95, 0.4  # of the squared error without factors
_IN_INTEGERS = ("Conv", "Relu", "Clip", "Add", "MaxPool", "Concat")  # a Mul would part them from the layer


@dataclass(frozen=True)
class _Ranges:
    """Of each index along axis 1."""

    count: int
    energy: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, tensors: Sequence[Array]) -> "_Ranges":
        energy, low, high = np.zeros((3, tensors[0].shape[1]))
        for x in (np.asarray(x, FLOAT32).reshape(*x.shape[:2], -1) for x in tensors if x.size):
            energy += np.einsum("nck,nck->c", x, x)
            low, high = np.minimum(low, x.min((0, 2))), np.maximum(high, x.max((0, 2)))
        return cls(sum(x.size for x in tensors) // len(energy), energy, low, high)

    def __add__(self, other: "_Ranges") -> "_Ranges":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return _Ranges(self.count + other.count, self.energy + other.energy, low, high)


def equalize(
    model: ir.Model,
    sharing: Sequence[Sequence[WeightedNode]],
    data: Calibration,
    tracker: Tracker,
    notes: Notes,
    ahead: Sequence[tuple[Site, Any]],
) -> None:
    """`ahead` is measured in the same pass, before any value changes."""
    layers = {
        x.node: x
        for x, *others in sharing
        if not others and x.node.op_type in CONVOLUTIONS and x.is_product and x.is_calibratable
    }
    if not layers:
        return
    constants = next(iter(layers.values())).constants
    groups = [
        x for graph in graphs_of(model.graph) for x in channel_groups(graph, layers, constants) if x.sinks
    ]
    groups += _behind_float_nodes(
        [x for x in layers.values() if not any(x in group.sinks for group in groups)]
    )
    groups, order = [x for x in groups if not all(map(reads_pooled, x.sinks))], positions(model.graph)
    sites = sorted({site for group in groups for site in _sites(group)}, key=lambda site: order[site.value])
    seen = dict(
        zip(
            sites,
            tracker.track(measure_each(data, model, sites, _Ranges, ahead), "equalizing", len(sites)),
            strict=True,
        )
    )
    editor, record = Editor(model), list[tuple[list[str], str]]()
    for group, own in [(group, {site.value: seen[site] for site in _sites(group)}) for group in groups]:
        steps = None if any(x is None or not x.energy.any() for x in own.values()) else _choose(group, own)
        if steps is not None:
            notes.kept.add("smoothquant")
            record += _apply(editor, group, steps)
    if record:
        model.metadata_props[FACTORS] = json.dumps(record, separators=(",", ":"))


def _behind_float_nodes(layers: Sequence[WeightedNode]) -> list[ChannelGroup]:
    """Inputs that no convolution can scale. They have no source, and cost a Mul."""
    groups: dict[Site, ChannelGroup] = {}
    for layer in layers:
        if op_of(layer.input.producer()) not in _IN_INTEGERS:
            group = groups.setdefault(
                layer.site, ChannelGroup({layer.input: np.arange(_taps(layer).shape[0])})
            )
            group.sinks.append(layer)
    return list(groups.values())


def _sites(group: ChannelGroup) -> list[Site]:
    """The values that may be quantized, or that limit the factors."""
    results = (past_activation(layer.node.outputs[0]) for layer in group.sources)
    values = [*results, *(layer.input for layer in group.sinks), *group.ceilings]
    return [Site(group.sinks[0].graph, x) for x in dict.fromkeys(values)]


def _taps(layer: WeightedNode) -> Array:
    """The weight as [input channels, output channels of their group, taps]."""
    weight = layer.weight
    if layer.node.op_type == "ConvTranspose":
        return weight.reshape(*weight.shape[:2], -1)
    grouped = weight.reshape(layer.layout.groups, -1, weight.shape[1], weight[0, 0].size)
    return grouped.swapaxes(1, 2).reshape(-1, grouped.shape[1], grouped.shape[3])


class _Sink:
    """Predicts a layer's squared error, as a share of its output's, if its inputs are uncorrelated."""

    def __init__(self, layer: WeightedNode, channels: Array, ranges: _Ranges) -> None:
        taps = _taps(layer).astype(FLOAT32)
        self.channels, self._ranges, self._groups, self._count = (
            channels,
            ranges,
            layer.layout.groups,
            taps.shape[2],
        )
        self._absmax, self._energy = np.abs(taps).max(2), ranges.energy / ranges.count
        squares = np.square(taps).sum((1, 2), dtype=float)
        self._total = float(squares @ self._energy) or 1
        self.squares = squares / self._total

    def error(self, factors: Array) -> float:
        f = factors[self.channels]
        step = ((self._ranges.high * f).max() - (self._ranges.low * f).min()) / 255
        weight_steps = (self._absmax / f[:, None]).reshape(self._groups, -1, self._absmax.shape[1]).max(
            1
        ) / 127
        energy = (self._energy * f**2).reshape(self._groups, -1).sum(1) * self._count
        of_weights = np.square(weight_steps).sum(1) @ energy / self._total
        return float(step**2 * (self.squares @ f**-2) + of_weights) / 12


def _choose(group: ChannelGroup, seen: Mapping[ir.Value, _Ranges]) -> Array | None:
    """Each factor's steps above 1, if they are predicted to help."""
    sinks = [_Sink(x, group.channels[x.input], seen[x.input]) for x in group.sinks if not reads_pooled(x)]
    absmax, squares = np.zeros((2, group.size))
    most = np.full(group.size, np.inf)
    for value, ranges in seen.items():
        np.maximum.at(absmax, group.channels[value], np.maximum(ranges.high, -ranges.low))
        if value in group.ceilings:
            np.minimum.at(most, group.channels[value], group.ceilings[value] / np.maximum(ranges.high, 1e-30))
    for sink in sinks:
        np.add.at(squares, sink.channels, sink.squares)

    def steps_of(a: float, b: float) -> Array:
        factors = _floored(np.sqrt(squares)) ** b / _floored(absmax) ** a
        octaves = np.log2(np.minimum(factors / factors.min(), most))
        return np.clip(np.floor(octaves * STEPS_AN_OCTAVE), 0, 8 * STEPS_AN_OCTAVE).astype(np.uint8)

    def error(steps: Array) -> float:
        return sum(sink.error(np.exp2(steps / STEPS_AN_OCTAVE)) for sink in sinks)

    best = min((steps_of(a, b) for a, b in _TRIALS), key=error)
    return best if error(best) < (_WORTHWHILE if group.sources else _WORTH_A_NODE) * error(0 * best) else None


def _floored(sizes: Array) -> Array:
    """A channel that was silent in calibration need not stay so."""
    return np.maximum(sizes, np.median(sizes[sizes > 0]) / 4 if sizes.any() else 1)


def _apply(editor: Editor, group: ChannelGroup, steps: Array) -> list[tuple[list[str], str]]:
    """Gives the names of the values that are now scaled, with their steps."""
    factors = np.exp2(steps / STEPS_AN_OCTAVE)

    def scale(layer: WeightedNode, by: Array, shape: Sequence[int]) -> None:
        weight = layer.weight
        scaled = weight.reshape(*shape, *weight.shape[1:]) * by
        editor.set_constant([(layer.node, 1)], scaled.reshape(weight.shape).astype(weight.dtype), "equalized")

    for layer in group.sinks:
        by, taps = 1 / factors[group.channels[layer.input]], [1] * (len(layer.layout.shape) - 2)
        if layer.node.op_type == "Conv":
            scale(layer, by.reshape(layer.layout.groups, 1, -1, *taps), (layer.layout.groups, -1))
        else:
            scale(layer, by.reshape(-1, 1, *taps), (-1,))
    for layer in group.sources:
        by, taps = factors[group.channels[layer.node.outputs[0]]], [1] * (len(layer.layout.shape) - 2)
        scale(layer, by.reshape(-1, *[1] * (layer.node.op_type == "Conv"), *taps), (-1,))
        if (bias := layer.bias) is not None:
            editor.set_constant([(layer.node, 2)], (bias * by).astype(bias.dtype), "equalized")
    if not group.sources:
        first = group.sinks[0]
        by = factors.reshape(-1, *[1] * (len(first.layout.shape) - 2)).astype(first.dtype)
        scaled = editor.after(first.input, first.graph)(
            "Mul", first.input, by, name=f"{first.input.name}{SMOOTHED}"
        )
        editor.connect([layer.input_slot for layer in group.sinks], scaled)
        return []
    names: dict[str, list[str]] = {}
    for value, channels in group.channels.items():  # a name must not come to mean other numbers
        value.name = editor.names.value(f"{value.name}{EQUALIZED}")
        names.setdefault(steps[channels].tobytes().hex(), []).append(value.name)
    return [(same, text) for text, same in names.items()]
