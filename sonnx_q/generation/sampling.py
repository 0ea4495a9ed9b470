"""From logits to the next token."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array


@dataclass(frozen=True)
class Sampling:
    """The settings apply in the order of the fields, as in Transformers. The defaults change nothing."""

    repetition_penalty: float = 1.0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        for name, kind, holds, expected in (
            ("repetition_penalty", numbers.Real, lambda x: 0 < x < np.inf, "a number above 0"),
            ("temperature", numbers.Real, lambda x: 0 <= x < np.inf, "a number from 0 up"),
            ("top_k", numbers.Integral, lambda x: x >= 0, "an integer from 0 up"),
            ("top_p", numbers.Real, lambda x: 0 < x <= 1, "a number above 0 and at most 1"),
            ("min_p", numbers.Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
        ):
            if not isinstance(value := getattr(self, name), kind) or not holds(value):
                raise InputError(f"{name} is {value!r}; expected {expected}")

    def token(self, logits: Array, earlier: Sequence[int], random: np.random.Generator) -> int:
        if self.repetition_penalty != 1:
            logits, seen = logits.copy(), logits[earlier]
            logits[earlier] = np.where(
                seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty
            )
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise InputError(f"the model's largest logit after {len(earlier)} tokens is {logits[best]}")
        if self.temperature == 0:
            return best
        candidates, weights = self.candidates(logits)
        bounds = weights.cumsum()
        return int(candidates[bounds.searchsorted(random.random() * bounds[-1], "right")])

    def candidates(self, logits: Array) -> tuple[Array, Array]:
        """The tokens that may be drawn, and their weights, of which the largest is 1."""
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        else:
            tokens = np.arange(len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self.temperature)
        if self.top_p < 1:
            # All tokens below this weight cannot add up to 1 - top_p, so only the others need sorting.
            total = weights.sum()
            [likely] = np.nonzero(weights >= (1 - self.top_p) * total / len(weights))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            nucleus = order[: weights[order].cumsum().searchsorted(self.top_p * total) + 1]
            tokens, weights = tokens[nucleus], weights[nucleus]
        is_kept = weights >= self.min_p
        return tokens[is_kept], weights[is_kept]
