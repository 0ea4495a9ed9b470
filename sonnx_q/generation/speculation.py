"""Prompt lookup: guess that the text goes on as it did after the same tokens before."""

from collections.abc import Sequence

_MATCHED, _GUESSED = 3, 4
_MOST_LOST = 0.02
"""The share of the time that wrong guesses may cost."""
_MOST_SAVED = 8
"""Steps' worth of time gained that later guesses may spend."""


class PromptLookup:
    """Whether guessing pays depends on the text, the model and the machine, so it keeps account."""

    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}
        self._indexed = _MATCHED
        self._step_seconds = self._credit = 0.0

    def guess(self, ids: Sequence[int]) -> list[int]:
        """`ids` only ever grows."""
        for position in range(self._indexed, len(ids)):
            self._follower[tuple(ids[position - _MATCHED : position])] = position
        self._indexed = max(self._indexed, len(ids))
        start = self._follower.get(tuple(ids[-_MATCHED:]))
        return [] if start is None or self._credit <= 0 else list(ids[start : start + _GUESSED])

    def record(self, guessed: bool, tokens: int, seconds: float) -> None:
        if guessed:
            self._credit += tokens * self._step_seconds - seconds
        else:
            self._step_seconds = 0.75 * (self._step_seconds or seconds) + 0.25 * seconds
            self._credit += _MOST_LOST * seconds
        self._credit = min(self._credit, _MOST_SAVED * self._step_seconds)
