"""Round the weights in the order in which they run, each making up for what went wrong before it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.graph.edit import Slot, graphs_of, owners_of
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.layers import WeightedNode, is_once_a_graph, operand, share_weights
from sonnx_q.quantization.ptq.recipe import Recipe
from sonnx_q.quantization.ptq.rounding import Objective, gptq, round_to_nearest
from sonnx_q.quantization.ptq.stages import Stream, measure_stages, positions
from sonnx_q.quantization.ptq.statistics import Moments
from sonnx_q.quantization.ptq.writing import write_integer_bias, write_weight


@dataclass(frozen=True)
class _Means:
    """Of a layer's rows, and of what its output has lost to quantization upstream."""

    rows: Array
    drift: Array


@dataclass(frozen=True)
class Twins:
    """A model being quantized, its float reference, and for each of its layers the reference's."""

    quantized: ir.Model
    reference: ir.Model
    layers: Mapping[WeightedNode, WeightedNode]
    nodes: Mapping[ir.Node, ir.Node]
    """The quantized model's node for each of the reference's."""


class WeightWriter:
    def __init__(self, twins: Twins, recipe: Recipe, input_scales: Mapping[ir.Node, Array]) -> None:
        self._twins, self._recipe, self._input_scales = twins, recipe, input_scales
        self._editor = Editor(twins.quantized)

    def write_all(self, data: Calibration | None) -> Iterator[int]:
        """Yield, step by step, how many more layers are done."""
        informed = data is not None and (self._recipe.rounding == "gptq" or self._recipe.bias)
        sharing: dict[WeightedNode, list[WeightedNode]] = {}
        for group in share_weights(list(self._twins.layers)):
            if informed and all(layer.is_calibratable for layer in group):
                sharing |= dict.fromkeys(group, group)
            else:
                self._write(group, None, {})
                yield len(group)
        if data is None:
            return
        so_far: dict[WeightedNode, Objective] = {}  # a shared weight waits for the last layer that reads it
        means: dict[WeightedNode, _Means] = {}
        waiting = set(sharing)
        for layer, moments, position in self._measured(sharing, data):
            group = sharing[layer]
            if moments is None:
                data.unreached[layer.place] = None
            else:
                objective, own = self._objective(layer, moments, position, is_once_a_graph(group))
                if objective is not None:
                    so_far[group[0]] = so_far[group[0]] + objective if group[0] in so_far else objective
                if own is not None:
                    means[layer] = own
            waiting.remove(layer)
            if waiting.isdisjoint(group):
                found = {each: means.pop(each) for each in group if each in means}
                self._write(group, so_far.pop(group[0], None), found)
            yield 1

    def _measured(
        self, sharing: Mapping[WeightedNode, list[WeightedNode]], data: Calibration
    ) -> Iterator[tuple[WeightedNode, Moments | None, int | None]]:
        """Each layer, its input's moments if a feed reaches it, and the key of its shortcut among them."""
        twins = self._twins
        by_input: dict[object, list[WeightedNode]] = {}
        for layer in (x for x in twins.layers if x in sharing):
            by_input.setdefault((layer.site, layer.im2col), []).append(layer)
        stages = _side_by_side(list(by_input.values()), sharing, owners_of(twins.quantized.graph))
        shortcuts = _early_shortcuts(twins, stages)
        quantized, reference, measures = [], [], []
        for (first, *_), slots in zip(stages, shortcuts, strict=True):
            assert first.im2col is not None
            added = [operand((twins.nodes[add], i)) for add, i in slots.values()]
            quantized.append((first.graph, [first.input, *added]))
            reference.append(
                (twins.layers[first].graph, [twins.layers[first].input, *map(operand, slots.values())])
            )
            widths = [layer.layout.channels for layer in slots]
            measures.append(partial(Moments.of, first.im2col, widths, self._recipe.rounding == "gptq"))
        streams = [Stream(twins.reference, data, reference), Stream(twins.quantized, data, quantized)]
        for stage, slots, moments in zip(
            stages, shortcuts, measure_stages(data, streams, measures), strict=True
        ):
            for layer in stage:
                yield layer, moments, list(slots).index(layer) if layer in slots else None

    def _objective(
        self, layer: WeightedNode, moments: Moments, shortcut: int | None, owns_bias: bool
    ) -> tuple[Objective | None, _Means | None]:
        weight = layer.layout.matrix(layer.weight)

        def drift(terms: Mapping[str | int, Array]) -> Array:
            of_input = terms["input"] @ weight
            return of_input + terms[shortcut] if shortcut is not None and shortcut in terms else of_input

        means = None
        if self._recipe.bias and owns_bias and layer.bias_slot is not None:
            # The 1 shrinks a correction that rests on few rows.
            means = _Means(*(x / (moments.count + 1) for x in (moments.sums["rows"], drift(moments.sums))))
        if not moments.products:
            return None, means
        hessian, cross_term = moments.products["rows"], drift(moments.products)
        if means is not None:  # the bias will take up the mean error, so the codes need not
            total = moments.sums["rows"].swapaxes(1, 2)
            hessian, cross_term = hessian - total @ means.rows, cross_term - total @ means.drift
        return Objective(moments.count, hessian, cross_term), means

    def _write(
        self, group: Sequence[WeightedNode], objective: Objective | None, means: Mapping[WeightedNode, _Means]
    ) -> None:
        first = group[0]
        weight, dtype = first.layout.matrix(first.weight), first.weight.dtype
        grid = self._recipe.grid(dtype).fitted_to(weight)
        blocks, floor = first.layout.blocks(grid.block_size), self._least_scales(group, weight)
        if objective is None:
            rounded = round_to_nearest(weight, grid, blocks, floor)
        else:
            rounded = gptq(weight, grid, blocks, floor, objective)
        write_weight(self._editor, group, grid, rounded)
        if means:
            error = weight - rounded.codes * np.repeat(rounded.scales, [len(rows) for rows in blocks], 1)
            # The codes count on a corrected bias, also in a branch that no feed reached.
            for layer in group:
                self._correct_bias(layer, means.get(layer) or next(iter(means.values())), error)
        for layer in group:
            if (bias := self._fused_bias(layer)) is not None and not self._recipe.target.symmetric:
                scale = self._input_scales[layer.node] * rounded.scales.reshape(-1)
                write_integer_bias(self._editor, layer, bias, scale)

    def _correct_bias(self, layer: WeightedNode, means: _Means, error: Array) -> None:
        if (slot := layer.bias_slot) is not None:
            correction = (means.drift + means.rows @ error).reshape(-1)
            bias = correction if layer.bias is None else layer.bias.astype(FLOAT32) + correction
            self._editor.set_constant(
                [slot], bias.astype(self._twins.layers[layer].weight.dtype), "corrected"
            )

    def _fused_bias(self, layer: WeightedNode) -> Array | None:
        """The bias that an integer kernel will add to its int32 sums."""
        if not self._recipe.is_integer or layer.node not in self._input_scales:
            return None
        bias = layer.bias if layer.reads_matrix or layer.bias_slot == (layer.node, 2) else None
        return bias if bias is not None and bias.ndim == 1 and bias.dtype == FLOAT32 else None

    def _least_scales(self, group: Sequence[WeightedNode], weight: Array) -> Array | None:
        """Below these, the bias of a channel with tiny weights would overflow int32."""
        biases = {layer.node: bias for layer in group if (bias := self._fused_bias(layer)) is not None}
        floors = [np.abs(bias) / (self._input_scales[node] * 2**29) for node, bias in biases.items()]
        return np.max(floors, 0).reshape(len(weight), 1, -1) if floors else None


def _side_by_side(
    stages: Sequence[list[WeightedNode]],
    sharing: Mapping[WeightedNode, list[WeightedNode]],
    owners: Mapping[ir.Graph, ir.Node],
) -> list[list[WeightedNode]]:
    """Let an If's branches advance together, so that a weight that they share is rounded without delay."""
    position = {layer: index for index, stage in enumerate(stages) for layer in stage}
    order: dict[int, None] = {}
    for index, stage in enumerate(stages):
        order[index], graph = None, stage[0].graph
        for other in (other for layer in stage for other in sharing[layer]):
            if other.graph is not graph and graph in owners and owners[graph] is owners.get(other.graph):
                branch = set(graphs_of(other.graph))
                order |= {i: None for i in range(index, position[other] + 1) if stages[i][0].graph in branch}
    return [stages[index] for index in order]


def _early_shortcuts(
    twins: Twins, stages: Sequence[Sequence[WeightedNode]]
) -> list[dict[WeightedNode, Slot]]:
    """For each stage, where a value that is known before it is added to a layer's reference output."""
    order = positions(twins.reference.graph)

    def early(stage: Sequence[WeightedNode]) -> Iterator[tuple[WeightedNode, Slot]]:
        start = order[twins.layers[stage[0]].node.outputs[0]]
        for layer in stage:
            slot = twins.layers[layer].shortcut_slot
            if (
                slot
                and not layer.constants.is_constant(operand(slot))
                and order.get(operand(slot), start) < start
            ):
                yield layer, slot

    return [dict(early(stage)) for stage in stages]
