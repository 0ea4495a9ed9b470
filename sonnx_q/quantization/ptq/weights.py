"""Round the weights in the order in which they run, each making up for what went wrong before it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import FLOAT32, INT8, Array
from sonnx_q.graph.edit import Slot, graphs_of, owners_of
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.discovery import share_weights
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.fitting import Evidence, Weight, gptq_for
from sonnx_q.quantization.ptq.grid import Grid
from sonnx_q.quantization.ptq.layers import WeightedNode, is_once_a_graph, operand
from sonnx_q.quantization.ptq.moments import Measure
from sonnx_q.quantization.ptq.notes import Notes
from sonnx_q.quantization.ptq.recipe import Plan, Recipe
from sonnx_q.quantization.ptq.rounding import Gptq, Rounded
from sonnx_q.quantization.ptq.selections import after_selections
from sonnx_q.quantization.ptq.stages import Stream, measure_stages, positions
from sonnx_q.quantization.ptq.writing import fused_bias, write_weight

# Where the data has more rows, a sample of so many in all, or of so many for each of K, serves as well.
_ROWS_WANTED, _ROWS_FOR_EACH_INPUT = 1 << 14, 32
_LEAST_ROWS_OF_A_FEED = 256
_INPUTS_FOR_EACH_ROW = 4  # with fewer rows, a convolution's Hessian is damped to nothing, at a cost of K^3


@dataclass(frozen=True)
class Twins:
    """A model being quantized, its float reference, and for each of its layers the reference's."""

    quantized: ir.Model
    reference: ir.Model
    layers: Mapping[WeightedNode, WeightedNode]
    nodes: Mapping[ir.Node, ir.Node]
    """The quantized model's node for each of the reference's."""


class WeightWriter:
    """`input_scales` are those of the layers that runtimes will compute in integers."""

    def __init__(
        self, twins: Twins, recipe: Recipe, plan: Plan, input_scales: Mapping[ir.Node, Array], notes: Notes
    ) -> None:
        self._twins, self._recipe, self._plan = twins, recipe, plan
        self._input_scales, self._notes = input_scales, notes
        self._editor = Editor(twins.quantized)
        self._last_gptq: tuple[object, Gptq | None] = None, None

    def write_blanks(self) -> None:
        """Codes that are all zero, which is enough to learn the file's size."""
        for group in share_weights(self._twins.layers):
            weight = self._weight_of(group)
            self._store(group, weight.grid, weight.blank())

    def write_all(self, data: Calibration | None) -> Iterator[int]:
        """Yield, step by step, how many more layers are done."""
        informed = data is not None and (self._recipe.rounding == "gptq" or self._recipe.bias)
        sharing: dict[WeightedNode, list[WeightedNode]] = {}
        for group in share_weights(self._twins.layers):
            if informed and all(layer.is_calibratable for layer in group):
                sharing |= dict.fromkeys(group, group)
            else:
                self._write(group, {})
                if self._recipe.rounding == "gptq":
                    self._notes.unfitted |= dict.fromkeys(layer.name for layer in group)
                yield len(group)
        if data is None:
            return
        found: dict[WeightedNode, Evidence] = {}  # a shared weight waits for the last layer that reads it
        waiting = set(sharing)
        for layer, evidence in self._measured(sharing, data):
            if evidence is None:
                self._notes.had_no_data([layer])
            else:
                found[layer] = evidence
            waiting.remove(layer)
            if waiting.isdisjoint(group := sharing[layer]):
                self._write(group, {each: found.pop(each) for each in group if each in found})
            yield 1

    def _measured(
        self, sharing: Mapping[WeightedNode, list[WeightedNode]], data: Calibration
    ) -> Iterator[tuple[WeightedNode, Evidence | None]]:
        """Each layer, with None if it gets no data, or only zeros."""
        twins = self._twins
        by_input: dict[object, list[WeightedNode]] = {}
        for layer in (x for x in twins.layers if x in sharing):
            by_input.setdefault((layer.site, layer.im2col), []).append(layer)
        stages = _side_by_side(list(by_input.values()), sharing, owners_of(twins.quantized.graph))
        shortcuts = _early_shortcuts(twins, stages)
        quantized, reference = [], []
        for (first, *_), slots in zip(stages, shortcuts, strict=True):
            added = [operand((twins.nodes[add], i)) for add, i in slots.values()]
            quantized.append((first.graph, [first.input, *added]))
            reference.append(
                (twins.layers[first].graph, [twins.layers[first].input, *map(operand, slots.values())])
            )
        selected = after_selections(twins.reference.graph, {x.node for x in twins.layers.values()})
        measures = (
            self._measure(stage, list(slots), selected.isdisjoint(values), len(data))
            for stage, slots, (_, values) in zip(stages, shortcuts, reference, strict=True)
        )
        streams = [Stream(twins.reference, data, reference), Stream(twins.quantized, data, quantized)]
        results = measure_stages(data, streams, measures)
        for stage, slots in zip(stages, shortcuts, strict=True):
            if (moments := next(results)) is not None:
                if stage[0].layout.shape[2:] and moments.is_short_of(
                    stage[0].layout.rows // _INPUTS_FOR_EACH_ROW
                ):
                    moments.with_products = False
                moments.settle()
            is_silent = moments is None or not (moments.all_sums["rows"].any() or moments.held["rows"].any())
            for layer in stage:
                corrects = bool(self._recipe.bias and is_once_a_graph(sharing[layer]) and layer.bias_slot)
                shortcut = list(slots).index(layer) if layer in slots else None
                yield layer, None if is_silent else Evidence(moments, shortcut, _projects(stage), corrects)
            self._last_gptq, moments = (None, None), None

    def _measure(
        self,
        stage: Sequence[WeightedNode],
        with_shortcuts: Sequence[WeightedNode],
        with_drift: bool,
        feeds: int,
    ) -> Measure:
        first = stage[0]
        assert first.im2col is not None
        rows = max(_ROWS_WANTED, _ROWS_FOR_EACH_INPUT * first.layout.rows)
        return Measure(
            first.im2col,
            widths=[layer.layout.channels for layer in with_shortcuts],
            with_products=self._recipe.rounding == "gptq",
            with_drift=with_drift,
            most_rows=max(rows // feeds, _LEAST_ROWS_OF_A_FEED),
            projection=first.layout.matrix(first.weight) if _projects(stage) else None,
        )

    def _weight_of(self, group: Sequence[WeightedNode]) -> Weight:
        first = group[0]
        view = first.layout.view(first.weight)
        grid = self._plan[first.name].grid(first.dtype).fitted_to(view)
        return Weight(view, grid, first.layout.blocks(grid.block_size), self._least_scales(group))

    def _write(self, group: Sequence[WeightedNode], evidence: Mapping[WeightedNode, Evidence]) -> None:
        weight, found = self._weight_of(group), list(evidence.values())
        tries_gptq = bool(found) and self._recipe.rounding == "gptq"
        fitted = weight.fitted(found, self._gptq(found, weight.blocks) if tries_gptq else None)
        self._store(group, weight.grid, fitted.rounded)
        if tries_gptq:
            self._notes.tried("gptq", group, fitted.by_gptq)
        for layer in group if found else ():
            # The codes count on a corrected bias, also in a branch that no feed reached.
            if (own := evidence.get(layer, found[0])).corrects_bias and (slot := layer.bias_slot) is not None:
                self._notes.tried("bias_correction", [layer], own in fitted.corrections)
                if (correction := fitted.corrections.get(own)) is not None:
                    bias = correction if layer.bias is None else layer.bias.astype(FLOAT32) + correction
                    self._editor.set_constant([slot], bias.astype(layer.dtype), "corrected")

    def _store(self, group: Sequence[WeightedNode], grid: Grid, rounded: Rounded) -> None:
        # A file for no target should still load in ONNX Runtime. That refuses to fuse a weight into a float
        # product from an outer graph's codes, and under `session.x64quantprecision`, int8 codes that two
        # nodes dequantize.
        is_generic, recipe = self._recipe.target_name is None, self._recipe
        unsigned = is_generic and grid.format.element == INT8 and bool(recipe.block_size) and len(group) > 1
        write_weight(self._editor, group, grid, rounded, unsigned, is_generic and not recipe.activations)

    def _gptq(self, evidence: Sequence[Evidence], blocks: Sequence[range]) -> Gptq | None:
        """Layers that read one input, as those of queries, keys and values do, share its factorization."""
        key = [(id(each.moments), each.corrects_bias) for each in evidence], blocks
        if self._last_gptq[0] != key:
            self._last_gptq = key, gptq_for(evidence, blocks)
        return self._last_gptq[1]

    def _least_scales(self, group: Sequence[WeightedNode]) -> Array | None:
        """Below these, the bias of a channel with tiny weights would overflow int32."""
        biases = {layer.node: fused_bias(layer) for layer in group if layer.node in self._input_scales}
        floors = [
            np.abs(b) / (self._input_scales[node] * 2**29) for node, b in biases.items() if b is not None
        ]
        return np.max(floors, 0).reshape(group[0].layout.groups, 1, -1) if floors else None


def _projects(stage: Sequence[WeightedNode]) -> bool:
    """Whether X'(D W) is less work than (X'D) W."""
    layout = stage[0].layout
    return len(stage) == 1 and 2 * layout.channels // layout.groups < layout.rows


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
