"""What a pass did, layer by layer, and the record in the metadata that is made from it."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from sonnx_q.quantization.ptq.layers import WeightedNode
from sonnx_q.quantization.ptq.recipe import STEPS, Plan, Recipe

EXCLUDED = "it is excluded"
A_TABLE = "it is a table, and `embeddings` is off"
NO_WEIGHT = "it is a bias, a state or a table of angles"

_logger = logging.getLogger("sonnx_q.quantize")
_MOST_NAMED = 12  # in a warning; the record has all


@dataclass
class Notes:
    left_wide: dict[str, str] = field(default_factory=dict)
    """The reason, for each layer or other large constant."""
    kept: set[str] = field(default_factory=set)
    """The steps that have left a mark on the model."""
    dropped: dict[str, dict[str, None]] = field(default_factory=dict)
    """For each step, the layers for which it was tried and did not help."""
    uncalibrated: dict[str, None] = field(default_factory=dict)
    """The layers that were to be measured, but that got no data, or only zeros."""
    unfitted: dict[str, None] = field(default_factory=dict)
    """The layers of a kind that is always rounded to nearest, under a recipe with GPTQ."""
    float_inputs: list[str] = field(default_factory=list)
    """Under a recipe that quantizes activations."""
    kept_wide: list[str] = field(default_factory=list)
    error: float | None = None

    def tried(self, step: str, layers: Iterable[WeightedNode], helped: bool) -> None:
        if helped:
            self.kept.add(step)
        else:
            self.dropped.setdefault(step, {}).update(dict.fromkeys(layer.name for layer in layers))

    def had_no_data(self, layers: Iterable[WeightedNode]) -> None:
        self.uncalibrated |= dict.fromkeys(layer.place for layer in layers)


def record_of(recipe: Recipe, plan: Plan, notes: Notes) -> dict[str, Any]:
    kept = notes.kept | ({"rtn"} if "gptq" not in notes.kept else set())
    other_formats: dict[str, list[str]] = {}
    for name, own in plan.items():
        if own.format is not recipe.format:
            other_formats.setdefault(own.format.name, []).append(name)
    optional = {
        "other_formats": other_formats,
        "left_wide": notes.left_wide | dict.fromkeys(notes.kept_wide, "`max_error` needs it"),
        "float_inputs": list(dict.fromkeys(notes.float_inputs)),
        "dropped": {step: list(names) for step, names in notes.dropped.items()},
        "rounded_to_nearest": list(notes.unfitted),
        "uncalibrated": list(notes.uncalibrated),
    }
    return {
        "scheme": recipe.format.name,
        "algorithm": "+".join(step for step in (*STEPS, "tuning") if step in kept),
        "formats": Counter(own.format.name for own in plan.values()),
        **{key: found for key, found in optional.items() if found},
        **({} if notes.error is None else {"kept_wide": notes.kept_wide, "error": notes.error}),
    }


def warn_of(notes: Notes) -> None:
    """Of what the caller did not ask for."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in notes.left_wide.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        is_expected = reason in (EXCLUDED, A_TABLE, NO_WEIGHT)
        level = logging.INFO if is_expected else logging.WARNING
        _logger.log(level, "left wide, because %s: %s", reason, _listed(names))
    if notes.kept_wide:
        _logger.warning(
            "error %.3g with %d layers kept wide: %s",
            notes.error,
            len(notes.kept_wide),
            _listed(notes.kept_wide),
        )
    if notes.uncalibrated:
        _logger.warning(
            "no calibration feed reaches these layers with anything but zeros, so nothing was measured: %s",
            _listed(notes.uncalibrated),
        )


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(list(names)[:_MOST_NAMED]) + more
