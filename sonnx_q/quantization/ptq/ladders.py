"""The forms that layers may take, from the narrowest up, with what each costs in bytes and in error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sonnx_q.quantization.ptq.discovery import share_weights
from sonnx_q.quantization.ptq.layers import WeightedNode
from sonnx_q.quantization.ptq.pipeline import Pipeline
from sonnx_q.quantization.ptq.recipe import Plan, Recipe
from sonnx_q.quantization.ptq.sensitivity import estimate_harm
from sonnx_q.quantization.ptq.sizes import weight_size


@dataclass(frozen=True)
class Ladder:
    """Of layers that share a weight or a name, and so move together. The step None is float."""

    names: Sequence[str]
    steps: Sequence[Recipe | None]
    sizes: Sequence[int]
    errors: Sequence[float]
    elements: int


def ladders_of(
    pipeline: Pipeline, options: Mapping[str, Sequence[Recipe | None]], by_kl: bool
) -> list[Ladder]:
    formats = {name: list({x.format.name: x for x in steps if x}.values()) for name, steps in options.items()}
    reference = pipeline.reference(options, pipeline.recipe).model
    harm = estimate_harm(reference, formats, pipeline.recipe, pipeline.data, pipeline.tracker, by_kl)

    def error(name: str, step: Recipe | None) -> float:
        return harm.of_weight[name][step.format.name] + harm.of_input[name] * step.activations if step else 0

    ladders = []
    for names, weights in _moving_together([x for name in options for x in pipeline.layers[name]]):
        steps = min((options[name] for name in names), key=len)
        sizes = [sum(weight_size(layer, step) for layer in weights) for step in steps]
        errors = [sum(error(name, step) for name in names) for step in steps]
        ladders.append(Ladder(names, steps, sizes, errors, sum(layer.layout.size for layer in weights)))
    return ladders


def plan_of(ladders: Sequence[Ladder], steps: Sequence[int]) -> Plan:
    chosen = {name: x.steps[step] for x, step in zip(ladders, steps, strict=True) for name in x.names}
    return {name: recipe for name, recipe in chosen.items() if recipe is not None}


def _moving_together(layers: Sequence[WeightedNode]) -> list[tuple[list[str], list[WeightedNode]]]:
    """Names, with one layer for each of their weights."""
    sets: list[tuple[list[str], list[WeightedNode]]] = []
    for group in share_weights(layers):
        names = dict.fromkeys(layer.name for layer in group)
        met = [each for each in sets if not names.keys().isdisjoint(each[0])]
        sets = [each for each in sets if names.keys().isdisjoint(each[0])]
        names |= dict.fromkeys(name for each in met for name in each[0])
        sets.append((list(names), [group[0], *(layer for each in met for layer in each[1])]))
    return sets
