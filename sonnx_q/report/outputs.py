"""How far the outputs are apart, in the terms of what they are for."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sonnx_q.formats.dtypes import Array, is_float_tensor
from sonnx_q.generation import roles
from sonnx_q.report.distance import Distance
from sonnx_q.report.findings import OutputFinding

_ROWS_AT_ONCE = 32


def is_cache(name: str, inputs: Sequence[str]) -> bool:
    """Whether an output is there to be fed to the next run."""
    comes_back = roles.key_of(name) in map(roles.key_of, inputs)
    return "present" in name.replace("represent", "") or (
        comes_back and any(x in name for x in ("past", "cache", "state"))
    )


def are_logits(name: str, y: Any) -> bool:
    return "logits" in name.lower() and is_float_tensor(y) and y.size > 0 and y.shape[-1:] > (1,)


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(float) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@dataclass
class _Tokens:
    """Sums over the positions of logits."""

    rows: int = 0
    divergence: float = 0
    agreed: int = 0
    predicted: int = 0
    surprise: tuple[float, float] = (0, 0)

    def add(self, expected: Array, found: Array, counts: Array, following: Array) -> None:
        """For rows of logits: whether each counts, and the token that follows it or -1."""
        for start in range(0, len(rows := np.flatnonzero(counts)), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            with np.errstate(all="ignore"):
                p, q = log_softmax(expected[part]), log_softmax(found[part])
                self.divergence += float(np.sum(np.exp(p) * (p - q), where=np.exp(p) > 0))
            self.rows += len(part)
            self.agreed += int(np.count_nonzero(p.argmax(-1) == q.argmax(-1)))
            at = (known := np.flatnonzero(following[part] >= 0)), following[part][known]
            self.predicted += len(known)
            self.surprise = self.surprise[0] - p[at].sum(), self.surprise[1] - q[at].sum()

    def findings(self) -> dict[str, Any]:
        if not self.rows:
            return {}
        divergence = math.inf if math.isnan(self.divergence) else max(self.divergence / self.rows, 0)
        found: dict[str, Any] = {"kl_divergence": divergence, "top1_agreement": self.agreed / self.rows}
        if self.predicted:
            with np.errstate(over="ignore"):
                found["perplexity"] = tuple(np.exp(np.divide(self.surprise, self.predicted)).tolist())
        return found


class Outputs:
    """Adds up the differences of the outputs, which go by the original's names."""

    def __init__(self, names: Sequence[str], inputs: Sequence[str]) -> None:
        self._distances = {name: Distance() for name in names}
        self._caches = {name for name in names if is_cache(name, inputs)}
        self._tokens: dict[str, _Tokens] = defaultdict(_Tokens)
        self._shapes: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {}
        self.is_decoder = bool(self._caches)

    def add(self, feed: Mapping[str, Any], name: str, expected: Any, found: Any) -> None:
        self._distances[name] += Distance.between(expected, found)
        if not (isinstance(expected, np.ndarray) and isinstance(found, np.ndarray)):
            return
        if expected.shape != found.shape:
            self._shapes.setdefault(name, (expected.shape, found.shape))
        elif are_logits(name, expected):
            counts, following = self._positions(feed, expected.shape)
            p, q = (x.reshape(counts.size, -1) for x in (expected, found))
            self._tokens[name].add(p, q, counts.ravel(), following.ravel())

    def _positions(self, feed: Mapping[str, Any], shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Padding does not count. A decoder's logits predict the next of its input's tokens."""
        counts, following = np.ones(shape[:-1], bool), np.full(shape[:-1], -1)
        ids, mask = (
            next((feed[x] for x in names[::-1] if x in feed), None) for names in (roles.TOKENS, roles.MASKS)
        )
        if ids is None or ids.shape != shape[:-1] or ids.ndim != 2:
            return counts, following
        is_the_encoder_s = roles.TOKENS[1] in feed and roles.MASKS[1] not in feed
        if (
            mask is not None
            and not is_the_encoder_s
            and mask.ndim == 2
            and mask[:, -shape[1] :].shape == ids.shape
        ):
            counts = mask[:, -shape[1] :] != 0
        if self.is_decoder:
            following[:, :-1] = np.where(counts[:, 1:] & (ids[:, 1:] < shape[-1]), ids[:, 1:], -1)
        return counts, following

    def judged(self) -> list[str]:
        """Those that the model is run for."""
        return (
            list(self._tokens) or [x for x in self._distances if x not in self._caches] or list(self._caches)
        )

    def findings(self) -> dict[str, OutputFinding]:
        return {
            name: OutputFinding(
                y.relative,
                y.largest,
                shapes=self._shapes.get(name),
                is_cache=name in self._caches,
                **self._tokens.get(name, _Tokens()).findings(),
            )
            for name, y in self._distances.items()
        }
