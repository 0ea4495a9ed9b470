"""Keep the fewest, most harmful layers wide, so that the outputs stay within an error."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.pipeline import quantize_layers
from sonnx_q.quantization.ptq.recipe import Recipe
from sonnx_q.report.distance import Distance
from sonnx_q.report.progress import Tracker
from sonnx_q.runtime.observe import Observer

_FEEDS_TO_RANK_ON = 4  # ranking runs the model once for each layer and feed


@dataclass(frozen=True)
class Fit:
    model: ir.Model
    kept: Sequence[str]
    error: float


class Budget:
    def __init__(
        self, original: ir.Model, names: Sequence[str], recipe: Recipe, data: Calibration, tracker: Tracker
    ) -> None:
        self._original, self._names, self._recipe = original, names, recipe
        self._data, self._tracker = data, tracker
        self._reference = Observer(original.clone())
        self._outputs = [str(y.name) for y in original.graph.outputs]

    def meet(self, max_error: float) -> Fit:
        best = self._fit(())
        if best.error <= max_error:
            return best
        ranked = self._ranked()
        # Double the number kept until it is enough, then bisect.
        too_few, count = 0, 1
        while not (best := self._fit(ranked[:count])).error <= max_error:
            if count == len(ranked):
                raise InputError(
                    f"max_error {max_error} is out of reach: two runs of the model differ by more"
                )
            too_few, count = count, min(2 * count, len(ranked))
        while len(best.kept) - too_few > 1:
            trial = self._fit(ranked[: (too_few + len(best.kept)) // 2])
            best, too_few = (trial, too_few) if trial.error <= max_error else (best, len(trial.kept))
        return best

    def _fit(self, kept: Sequence[str]) -> Fit:
        names = {*self._names} - {*kept}
        model = quantize_layers(self._original, names, self._recipe, self._data, self._tracker)
        quantized, distances = Observer(model.clone()), dict.fromkeys(self._outputs, Distance())
        for feed in self._data.feeds():
            _add(
                distances,
                self._run(self._reference, feed, self._outputs),
                self._run(quantized, feed, self._outputs),
            )
        return Fit(model, kept, _worst(distances))

    def _ranked(self) -> list[str]:
        """The layers, by the error of the outputs when that layer alone is quantized."""
        # Without the steps by which one layer makes up for another, each can be judged alone.
        plain = replace(self._recipe, rounding="rtn", bias=None)
        model = quantize_layers(self._original, self._names, plain, self._data, self._tracker)
        results = {str(n.name): str(n.outputs[0].name) for n in model.graph if n.name in self._names}
        quantized = Observer(model.clone())
        shared = {y.name for node in self._original.graph for y in node.outputs}
        harm = {name: dict.fromkeys(self._outputs, Distance()) for name in results}
        for feed in itertools.islice(self._data.feeds(), _FEEDS_TO_RANK_ON):
            truth = self._run(self._reference, feed, shared | {*self._outputs})
            spoiled = self._run(quantized, feed, {*results.values()}, truth)
            for name, result in self._tracker.track(results.items(), "ranking layers", len(results)):
                one = {result: spoiled[result]}
                _add(harm[name], truth, self._run(self._reference, feed, self._outputs, one) | one)
        return sorted(self._names, key=lambda name: -_worst(harm[name]) if name in harm else 0)

    @staticmethod
    def _run(
        observer: Observer, feed: Any, wanted: Collection[Any], forced: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        return {name: x for name, x in observer.values(feed, (forced or {}).get) if name in wanted}


def _add(distances: dict[str, Distance], expected: dict[str, Any], found: dict[str, Any]) -> None:
    for name in distances:
        distances[name] += Distance.between(expected[name], found[name])


def _worst(distances: dict[str, Distance]) -> float:
    return max(distance.relative for distance in distances.values())
