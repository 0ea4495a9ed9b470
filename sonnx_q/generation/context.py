"""One sequence of tokens, and the model's state after them."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.generation.decoder import Decoder, State
from sonnx_q.generation.roles import Key
from sonnx_q.runtime.profile import Profile

_CHUNK = 256
"""Tokens in one run: enough for the GEMMs to reach their speed, and few for the activations to stay small."""
_MOST_CHECKPOINTS = 4


def token_ids(given: Iterable[int], vocabulary_size: int | None) -> list[int]:
    try:
        ids = list(given)
    except TypeError:
        raise InputError(f"expected a list of token ids, not {type(given).__name__}") from None
    if not ids:
        raise InputError("expected at least one token id")
    for token in ids:
        if not isinstance(token, int | np.integer) or isinstance(token, bool):
            raise InputError(f"expected a list of token ids, but it holds a {type(token).__name__}")
        if not 0 <= token < (vocabulary_size or 2**31):
            known = f"from 0 to {vocabulary_size - 1}" if vocabulary_size else "from 0 up"
            raise InputError(f"there is no token {token}; the ids run {known}")
    return [int(token) for token in ids]


class Context:
    """One sequence, from `LanguageModel.context`. A call that fails or is interrupted leaves it as it was.

    Example:
        >>> context = sonnx_q.LanguageModel("lm").context()
        >>> likeliest = context.feed([5, 6, 7]).argmax()
        >>> context.rewind(2)
        >>> context.tokens
        [5, 6]
    """

    def __init__(self, decoder: Decoder, encoded: Mapping[Key, Any]) -> None:
        self._decoder, self._encoded = decoder, encoded
        self._lock = threading.RLock()
        self._ids: list[int] = []
        self._state = decoder.start(encoded)
        """After some of the ids. The rest are fed again with the next ones."""
        self._checkpoints: dict[int, Mapping[Key, Any]] = {}
        """The states that cannot be cut, at the ends of the last prompts."""

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Context cannot be copied or pickled; feed its `tokens` to a new one")

    def __len__(self) -> int:
        """The number of tokens."""
        return len(self._ids)

    @property
    def tokens(self) -> list[int]:
        """A copy of the ids that it holds."""
        return list(self._ids)

    def feed(self, ids: Sequence[int]) -> Array:
        """Add the tokens `ids`, and give the float32 logits of the next one.

        Raises:
            InputError: If an id is no token, or they would pass the model's context length.
        """
        return self._feed(ids, all_rows=False)[0]

    def feed_all(self, ids: Sequence[int]) -> Array:
        """As `feed(ids)`, but with a row of logits for what follows each of them."""
        return self._feed(ids, all_rows=True)

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        with self._lock:
            if not isinstance(length, int | np.integer) or not 0 <= length <= len(self):
                raise InputError(f"cannot rewind to {length!r}; the context has {len(self)} tokens")
            self._checkpoints = {n: values for n, values in self._checkpoints.items() if n <= length}
            if length < self._state.seen[0]:
                kept = max(self._checkpoints, default=0) if self._decoder.opaque else int(length)
                earlier = {**self._state.values, **self._checkpoints.get(kept, {})}
                self._state = (
                    self._decoder.cut(self._state._replace(values=earlier), kept)
                    if kept and not self._decoder.crosses_switch(kept, self._state.seen[0])
                    else self._decoder.start(self._encoded)
                )
            del self._ids[length:]

    def profile(self, ids: Sequence[int]) -> Profile:
        """The steps that `feed(ids)` would take in one run, as `rep.profile` gives them. Nothing is added."""
        with self._lock:
            new = self._ids[self._state.seen[0] :] + token_ids(ids, self._decoder.graph.vocabulary_size)
            return self._decoder.profile(self._state, np.array([new]))

    def _feed(self, ids: Sequence[int], all_rows: bool) -> Array:
        new = token_ids(ids, self._decoder.graph.vocabulary_size)
        with self._lock:
            decoder, state, total = self._decoder, self._state, len(self) + len(new)
            if decoder.context_length is not None and total > decoder.context_length:
                raise InputError(
                    f"{len(new)} more after {len(self)} tokens is past the model's context length of "
                    f"{decoder.context_length}; rewind, or start a new context"
                )
            checkpoints = self._checkpoints
            if decoder.crosses_switch(state.seen[0], total):
                state, checkpoints = decoder.start(self._encoded), {}
            pending, wanted = self._ids[state.seen[0] :] + new, len(new) if all_rows else 1
            by_token, found = wanted > 1 and not decoder.graph.gives_rows, []
            if by_token and decoder.is_stateless:
                raise UnsupportedError("the graph has no state and gives only the last logits; use feed")
            while pending:
                size = 1 if by_token else self._piece_size(state, len(pending))
                piece, pending = pending[:size], pending[size:]
                rows = min(size, wanted - len(pending))
                logits, state = decoder.step(state, np.array([piece]), max(rows, 1), len(pending))
                found += [logits[0]] * (rows > 0)
            if decoder.opaque and len(new) > 1:
                checkpoints = checkpoints | {total: {key: state.values[key] for key in decoder.opaque}}
            self._checkpoints = dict([*checkpoints.items()][-_MOST_CHECKPOINTS:])
            self._ids += new
            if not decoder.is_stateless:
                self._state = state
            return np.concatenate(found)

    def _piece_size(self, state: State, left: int) -> int:
        decoder, is_first = self._decoder, not state.seen[0]
        if left == 1 or decoder.is_stateless:
            return left
        if is_first and not decoder.takes_prompts():
            return 1
        if is_first and left <= _CHUNK:
            return left
        if not decoder.takes_pieces(self._encoded):
            return left if is_first else 1
        return min(left, _CHUNK)


def state_of(context: Context) -> State:
    """Just after a feed, it stands for all the context's tokens."""
    return context._state


def may_speculate(context: Context, count: int) -> bool:
    """Whether the next token and `count` guesses may be fed as one piece."""
    decoder, length = context._decoder, len(context) + 1
    return not decoder.crosses_switch(length, length + count) and decoder.may_speculate(context._encoded)


def belongs_to(context: object, decoder: Decoder) -> bool:
    return isinstance(context, Context) and context._decoder is decoder
