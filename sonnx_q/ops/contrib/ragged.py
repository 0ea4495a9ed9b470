"""Sequences of different lengths that lie end to end, as a batch that is padded behind."""

import numpy as np

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.graph.shapes import rank_of
from sonnx_q.ops.composing import ints, number_like, positions, size_of
from sonnx_q.ops.sizes import reshaped, sliced

_INT64 = 7


class Ragged:
    """`offsets` has the start of each sequence, and then the number of all tokens."""

    def __init__(self, g: Builder, offsets: Value) -> None:
        self._g, offsets = g, g("Cast", offsets, to=_INT64)
        starts, ends = sliced(g, offsets, 0, 0, -1), sliced(g, offsets, 0, 1)
        self.lengths = g("Sub", ends, starts)
        steps = positions(g, g("ReduceMax", self.lengths))
        self._is_token = g("Less", steps, g("Unsqueeze", self.lengths, ints(1)))
        self._rows = g("Where", self._is_token, g("Add", g("Unsqueeze", starts, ints(1)), steps), np.int64(0))

    def padded(self, x: Value) -> Value:
        """[tokens, ...] as [batch, longest, ...], with zeros."""
        return kept_where(self._g, self._is_token, self._g("Gather", x, self._rows))

    def packed(self, y: Value, like: Value) -> Value:
        """The reverse. Offsets that leave out tokens of `like` fail here."""
        g = self._g
        tokens = g("GatherND", y, g("Transpose", g("NonZero", self._is_token), perm=(1, 0)))
        return reshaped(g, tokens, size_of(g, like, 0), g("Shape", y, start=2))


def kept_where(g: Builder, keep: Value, x: Value) -> Value:
    """Zeros in place of the other tokens of [batch, tokens, ...]."""
    if (rank := rank_of(x)) is None:
        raise InvalidModelError("the ranks of the inputs must be known before the run")
    return g("Where", g("Unsqueeze", keep, ints(*range(2, rank))), x, number_like(g, 0, x))


def is_captured(g: Builder, counts: Value | None, capacity: int, lengths: Value) -> Value:
    """[batch, capacity]: the first tokens of each sequence, of which a record is wanted."""
    assert counts is not None
    counts = g("Min", g("Cast", counts, to=_INT64), lengths)
    return g("Less", np.arange(capacity), g("Unsqueeze", counts, ints(1)))


def check_capacity(name: str, capacity: int) -> None:
    if not 0 <= capacity <= 8:
        raise InvalidModelError(f"{name} is {capacity}; expected 0 to 8")


def check_capture(counts: Value | None, capacity: int) -> None:
    check_capacity("state_update_capacity", capacity)
    if (counts is None) == bool(capacity):
        raise InvalidModelError("capture_count and a positive state_update_capacity need each other")
