"""From a float model and a plan, which gives each layer its format, to a quantized model."""

import copy
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from sonnx_q.quantization.ptq.activations import quantize_activations, ranges_needed
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.comparing import is_worse
from sonnx_q.quantization.ptq.discovery import find_layers, share_weights
from sonnx_q.quantization.ptq.editor import Editor
from sonnx_q.quantization.ptq.equalization import equalize
from sonnx_q.quantization.ptq.folding import fold_into_layers
from sonnx_q.quantization.ptq.layers import WeightedNode
from sonnx_q.quantization.ptq.lowering import lower
from sonnx_q.quantization.ptq.notes import Notes, record_of
from sonnx_q.quantization.ptq.recipe import Plan, Recipe
from sonnx_q.quantization.ptq.sizes import file_size
from sonnx_q.quantization.ptq.smoothing import smooth
from sonnx_q.quantization.ptq.stages import forget_scaled
from sonnx_q.quantization.ptq.tuning import tune
from sonnx_q.quantization.ptq.weights import Twins, WeightWriter
from sonnx_q.quantization.ptq.writing import write_integer_bias
from sonnx_q.report.matching import RECORD
from sonnx_q.report.progress import Tracker


class Reference(NamedTuple):
    """The float model, once it is folded and smoothed."""

    model: ir.Model
    notes: Notes


@dataclass(frozen=True)
class Result:
    model: ir.Model
    recipe: Recipe
    plan: Plan
    notes: Notes

    def recorded(self) -> ir.Model:
        """The model, with what was done in its metadata."""
        self.model.metadata_props[RECORD] = json.dumps(record_of(self.recipe, self.plan, self.notes))
        return self.model

    @property
    def size(self) -> int:
        return file_size(self.recorded())


class Pipeline:
    """`layers` are those of `original` that may be quantized, by name. `left_wide` explains the others."""

    def __init__(
        self,
        original: ir.Model,
        names: Collection[str],
        left_wide: Mapping[str, str],
        recipe: Recipe,
        data: Calibration | None,
        tracker: Tracker,
    ) -> None:
        self.original, self.recipe, self.data, self.tracker = original, recipe, data, tracker
        self.layers: dict[str, list[WeightedNode]] = {}
        for layer in find_layers(original, names):
            self.layers.setdefault(layer.name, []).append(layer)
        self._left_wide = left_wide
        self._references: dict[str | None, tuple[set[str], Reference]] = {}

    def reference(self, names: Collection[str], recipe: Recipe) -> Reference:
        known, reference = self._references.get(recipe.smoothing, (None, None))
        if reference is None or known != set(names):
            if self.data is not None and recipe.smoothing and reference is not None:
                forget_scaled(self.data)
            model, notes = self.original.clone(), Notes(left_wide=dict(self._left_wide))
            groups = share_weights(find_layers(model, names))
            fold_into_layers(Editor(model), groups, recipe)
            if self.data is not None and recipe.smoothing == "smoothquant" and recipe.is_integer:
                products = [layer for group in groups for layer in group if layer.is_product]
                for_plain = ranges_needed(model, products, recipe.plain())
                equalize(model, groups, self.data, self.tracker, notes, for_plain)
            if self.data is not None and recipe.smoothing:
                smooth(model, groups, recipe, self.data, self.tracker, notes)
            reference = Reference(model, notes)
            self._references[recipe.smoothing] = set(names), reference
        return reference

    def size_of(self, plan: Plan) -> int:
        """Of the file, before any bias is corrected. No weight is rounded for this."""
        return self._lowered(self._run(plan, self.recipe, blank=True)).size

    def finished(self, plan: Plan) -> Result:
        """By the recipe, unless plain rounding turns out better."""
        result, plain = self._run(plan, self.recipe), self.recipe.plain()
        if (
            self.data is not None
            and self.recipe.effort != "quick"
            and (steps := result.notes.kept - plain.steps)
        ):
            other = self._run(plan, plain)
            if is_worse(result.model, other.model, self.original, self.data):
                other.notes.dropped = {
                    step: dict.fromkeys(plan) for step in (*result.notes.dropped, *sorted(steps))
                }
                result = other
        return self._lowered(result)

    def _lowered(self, result: Result) -> Result:
        dynamic = lower(result.model, self.recipe)
        if self.recipe.dynamic:
            wide = (name for name in result.plan if name not in dynamic)
            result.notes.float_inputs = [name for name in wide if not self.layers[name][0].is_table]
        return result

    def _run(self, plan: Plan, recipe: Recipe, blank: bool = False) -> Result:
        reference, data = self.reference(plan, recipe), self.data
        model, notes = reference.model.clone(), copy.deepcopy(reference.notes)
        layers = dict(zip(find_layers(model, plan), find_layers(reference.model, plan), strict=True))
        nodes = dict(zip(reference.model.graph.all_nodes(), model.graph.all_nodes(), strict=True))
        readers = [layer for layer in layers if plan[layer.name].activations and layer.is_product]
        scales = quantize_activations(model, readers, recipe, data, self.tracker, notes) if readers else {}
        scales = scales if recipe.is_integer else {}
        if recipe.activations:
            notes.float_inputs = [x.name for x in layers if not (x.is_table or x.reads_codes)]
        writer = WeightWriter(Twins(model, reference.model, layers, nodes), recipe, plan, scales, notes)
        if blank:
            writer.write_blanks()
        else:
            steps = (None for count in writer.write_all(data) for _ in range(count))
            for _ in self.tracker.track(steps, "weights", len(layers)):
                pass
            if data is not None and recipe.effort == "thorough" and layers:
                notes.tried("tuning", (), tune(model, self.original, list(layers), data, self.tracker))
        editor = Editor(model)
        for layer in layers:
            if layer.node in scales and not recipe.target.symmetric:
                write_integer_bias(editor, layer, scales[layer.node])
        return Result(model, recipe, plan, notes)
