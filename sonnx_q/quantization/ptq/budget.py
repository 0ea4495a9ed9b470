"""Keep the fewest, most harmful layers wide, so that the outputs stay within an error."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.graph.nodes import nodes_of
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.pipeline import quantize_layers
from sonnx_q.quantization.ptq.recipe import Recipe
from sonnx_q.report.distance import Distance
from sonnx_q.report.progress import Tracker
from sonnx_q.runtime.observe import Observer

_FEEDS_TO_RANK_ON = 4  # ranking runs the model once for each layer and feed
_Values = dict[str, list[Any]]
"""By name, a value for each time that its graph ran."""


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
        self._output_count = len(original.graph.outputs)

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
        quantized, distances = Observer(model.clone()), [Distance()] * self._output_count
        for feed in self._data.feeds():
            distances = _added(distances, _run(self._reference, feed)[0], _run(quantized, feed)[0])
        return Fit(model, kept, _worst(distances))

    def _ranked(self) -> list[str]:
        """The layers, by the error of the outputs when that layer alone is quantized."""
        # Without the steps by which one layer makes up for another, each can be judged alone.
        plain = replace(self._recipe, rounding="rtn", bias=None)
        model = quantize_layers(self._original, self._names, plain, self._data, self._tracker)
        results: dict[str, set[str]] = {name: set() for name in self._names}
        for node in nodes_of(model.graph):
            results.get(str(node.name), set()).add(str(node.outputs[0].name))
        quantized = Observer(model.clone())
        shared = {y.name for node in nodes_of(self._original.graph) for y in node.outputs}
        harm = {name: [Distance()] * self._output_count for name in results}
        for feed in itertools.islice(self._data.feeds(), _FEEDS_TO_RANK_ON):
            expected, truth = _run(self._reference, feed, shared)
            _, spoiled = _run(quantized, feed, set().union(*results.values()), truth)
            for name, own in self._tracker.track(results.items(), "ranking layers", len(results)):
                if forced := {result: spoiled[result] for result in own if result in spoiled}:
                    harm[name] = _added(harm[name], expected, _run(self._reference, feed, (), forced)[0])
                else:  # the feed takes another branch
                    harm[name] = _added(harm[name], expected, expected)
        return sorted(self._names, key=lambda name: -_worst(harm[name]))


def _run(
    observer: Observer, feed: Any, wanted: Collection[Any] = (), forced: _Values | None = None
) -> tuple[list[Any], _Values]:
    """The outputs and the `wanted` values, of a run in which later nodes read what is `forced`."""
    seen: _Values = {}
    waiting = {name: iter(values) for name, values in (forced or {}).items()}

    def swap(name: str, x: Any) -> Any:
        if name in wanted:
            seen.setdefault(name, []).append(x)
        return next(waiting[name], x) if name in waiting else x

    return observer.watch(feed, swap), seen


def _added(distances: Sequence[Distance], expected: Sequence[Any], found: Sequence[Any]) -> list[Distance]:
    return [x + Distance.between(a, b) for x, a, b in zip(distances, expected, found, strict=True)]


def _worst(distances: Sequence[Distance]) -> float:
    return max(distance.relative for distance in distances)
