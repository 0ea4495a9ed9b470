"""Several sequences that take their next tokens in one run."""

from collections.abc import Hashable, Sequence

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.generation import roles
from sonnx_q.generation.decoder import Decoder, State
from sonnx_q.generation.roles import Key
from sonnx_q.runtime.caches import contents_of


def obstacle(decoder: Decoder) -> str | None:
    """Why no sequences at all can share a run."""
    graph = decoder.graph
    if decoder.is_stateless:
        return "it keeps no state"
    if graph.tokens.size(0) or len(graph.tokens.shape or "..") < 2:
        return f"its input {graph.tokens.name!r} has the shape {graph.tokens.shape}"
    fixed = (state.port for state in graph.carried.values() if state.batch_axis is None)
    return next((f"its input {port.name!r} has the shape {port.shape}" for port in fixed), None)


def kind_of(decoder: Decoder, state: State) -> Hashable:
    """Equal for sequences that can share a run: whatever differs in size can be padded and masked."""
    names = decoder.graph.ports.keys()
    # Caches that are padded on the left no longer tell the position by their length.
    has_positions = not decoder.pads_left or not names.isdisjoint(roles.POSITIONS)
    may_pad = has_positions and not names.isdisjoint(roles.MASKS)
    shapes = [
        x.shape
        for key, x in state.values.items()
        if key not in decoder.caches and not (roles.is_from_encoder(key) and roles.ENCODER_MASK in names)
    ]
    return None if may_pad else int(state.seen[0]), tuple(shapes), decoder.crosses_switch(0, state.seen[0])


class Batch:
    def __init__(self, decoder: Decoder, states: Sequence[State]) -> None:
        """The states are of one kind. Their contents are copied."""
        self._decoder = decoder
        values = {
            key: decoder.wrapped(key, self._joined(key, [contents_of(state.values[key]) for state in states]))
            for key in states[0].values
        }
        self._state = State(values, np.concatenate([state.seen for state in states]))

    def feed(self, ids: Sequence[int]) -> Array:
        """One token for each sequence gives a row of logits for each."""
        logits, self._state = self._decoder.step(self._state, np.array(ids)[:, None])
        return logits[:, 0]

    def keep(self, rows: Sequence[int]) -> None:
        """Drop the other sequences, and the padding that only they needed."""
        decoder, (values, seen) = self._decoder, self._state
        width, kept = int(seen[rows].max()), {}
        for key, value in values.items():
            axis = self._batch_axis(key)
            parts = np.split(contents_of(value), len(seen), axis)
            array = np.concatenate([parts[row] for row in rows], axis)
            if cache := decoder.caches.get(key):
                used = slice(-width, None) if decoder.pads_left else slice(width)
                array = array[(slice(None),) * cache.axis + (used,)]
            kept[key] = decoder.wrapped(key, array)
        self._state = State(kept, seen[rows])

    def _batch_axis(self, key: Key) -> int:
        carried = self._decoder.graph.carried.get(key)
        return (carried and carried.batch_axis) or 0

    def _joined(self, key: Key, arrays: Sequence[Array]) -> Array:
        largest = np.max([x.shape for x in arrays], 0)
        order = -1 if self._decoder.pads_left and key in self._decoder.caches else 1
        padded = [np.pad(x, [(0, n)[::order] for n in largest - x.shape]) for x in arrays]
        return np.concatenate(padded, self._batch_axis(key))
