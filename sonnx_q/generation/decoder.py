"""A model's files as one function, from a state and new tokens to logits and the next state."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.generation import roles
from sonnx_q.generation.companions import Companion, Encoder
from sonnx_q.generation.config import Config
from sonnx_q.generation.files import Files
from sonnx_q.generation.graph import DecoderGraph
from sonnx_q.generation.roles import Key, Piece, is_from_encoder
from sonnx_q.graph.source import Source
from sonnx_q.kernels.machine import KvCache
from sonnx_q.runtime.executable import check_options
from sonnx_q.runtime.profile import Profile

_MOST_ROUNDING_ERROR = 0.02
"""Of logits that are computed in two ways. float16 stays far below it, and a missing causal mask above."""


class State(NamedTuple):
    """What a batch of sequences has seen. A run that fails leaves it as it was."""

    values: Mapping[Key, Any]
    seen: Array


class Decoder:
    """It holds no state, so all contexts and threads share it."""

    def __init__(self, files: Files, config: Config, threads: int | None, precision: str) -> None:
        check_options(threads, precision)

        def read(name: str) -> Source:
            return Source(files.folder / name)

        self.encoder = Encoder(read(files.encoder), threads, precision) if files.encoder else None
        self._embedding = Companion(read(files.embedding), threads, precision) if files.embedding else None
        given = [
            *(self.encoder.given if self.encoder else ()),
            *(self._embedding.keys if self._embedding else ()),
        ]
        self._first = DecoderGraph(read(files.first_decoder or files.decoder), given, threads, precision)
        self.graph = self._first
        if files.first_decoder:
            given += filter(is_from_encoder, self._first.results)
            self.graph = DecoderGraph(read(files.decoder), given, threads, precision)
            if missing := self.graph.carried.keys() - self._first.results.keys():
                name = self.graph.carried[missing.pop()].port.name
                raise UnsupportedError(f"{self._first.label} has no output for the input {name!r}")
        if self.encoder and set(self.encoder.given).isdisjoint(self._first.keys.values()):
            self.encoder = None  # it belongs to another model in the folder

        self._empty = {key: state.empty(config) for key, state in self._first.carried.items()}
        self.caches = {key: state.cache for key, state in self.graph.carried.items() if state.cache}
        self._changing = [key for key in self.graph.carried if not is_from_encoder(key)]
        self.opaque = [key for key in self._changing if key not in self.caches]
        self.pads_left = not any(cache.has_row_starts for cache in self.caches.values())
        masks = [port.size(-1) for name, port in self.graph.ports.items() if name in roles.MASKS]
        limits = [config.context_length, self.graph.most_positions, *masks]
        self.context_length = min(filter(None, limits), default=None)
        self._piece_error: float | None = None

    @property
    def is_stateless(self) -> bool:
        return not self._changing

    def start(self, encoded: Mapping[Key, Any]) -> State:
        values = {key: self.wrapped(key, array) for key, array in self._empty.items()}
        read = {*self._first.keys.values(), *self.graph.keys.values()}
        return State(values | {key: x for key, x in encoded.items() if key in read}, np.zeros(1, np.int64))

    def wrapped(self, key: Key, value: Any) -> Any:
        """A KV cache comes back as an array from a branch that does not append."""
        if key not in self.graph.carried or isinstance(value, KvCache):
            return value
        port, cache, _ = self.graph.carried[key]
        array = value.astype(port.dtype, copy=False)
        return cache.holding(self.graph.weights.engine, array) if cache else array

    def step(self, state: State, ids: Array, rows: int = 1, to_follow: int = 0) -> tuple[Array, State]:
        """Logits of [batch, rows, vocabulary] for the last positions of `ids`, which is [batch, new]."""
        piece = Piece(ids, state.seen, self.pads_left, rows, to_follow)
        graph = self.graph if piece.past else self._first
        logits, outputs = graph.run(piece, self._values(state, piece))
        # Later runs give placeholders for the encoder's keys and values.
        kept = [] if piece.past else [key for key in graph.results if is_from_encoder(key)]
        fresh = {key: self.wrapped(key, outputs[graph.results[key]]) for key in (*self._changing, *kept)}
        return logits, State({**state.values, **fresh}, state.seen + ids.shape[1])

    def profile(self, state: State, ids: Array) -> Profile:
        piece = Piece(ids, state.seen, self.pads_left, 1)
        graph = self.graph if piece.past else self._first
        return graph.program.profile(graph.inputs(piece, self._values(state, piece)))

    def inputs(self, state: State, ids: Array) -> dict[str, Any]:
        """By name, what a step would give its graph for the logits of all positions."""
        piece = Piece(ids, state.seen, self.pads_left, ids.shape[1])
        graph = self.graph if piece.past else self._first
        return dict(zip(graph.ports, graph.inputs(piece, self._values(state, piece)), strict=True))

    def _values(self, state: State, piece: Piece) -> Mapping[Key, Any]:
        return {**state.values, **self._embedding.run(piece)} if self._embedding else state.values

    def cut(self, state: State, length: int) -> State:
        """One sequence's KV caches, as they were at `length`. A run on them overwrites what followed."""
        shorter = {key: state.values[key].prefix(length) for key in self.caches}
        return State({**state.values, **shorter}, np.array([length]))

    def crosses_switch(self, length: int, other: int) -> bool:
        """Whether the keys of a sequence of one length are of no use at the other, as under LongRoPE."""
        switch = self.graph.rotary_switch
        return switch is not None and (length > switch) != (other > switch)

    def takes_prompts(self) -> bool:
        """Whether the first run may have several tokens."""
        return self._first.most_tokens is None

    def takes_pieces(self, encoded: Mapping[Key, Any]) -> bool:
        """Whether a later one may. A graph that was traced with one token has often lost its causal mask."""
        is_one_graph = self.graph is self._first and roles.BRANCH not in self.graph.ports
        is_causal = not self.pads_left and not self.opaque
        if self.graph.most_tokens is None and is_one_graph and (is_causal or self.graph.mixes_rows):
            return True  # where rows share a quantization range, the trial would fail for a causal graph too
        return self._error_of_pieces(encoded) < _MOST_ROUNDING_ERROR

    def may_speculate(self, encoded: Mapping[Key, Any]) -> bool:
        """Whether a piece gives each position the very logits that it gets alone, and can be taken back."""
        is_plain = self.caches and not self.opaque and not self.graph.mixes_rows and self.graph.gives_rows
        return bool(is_plain) and self._error_of_pieces(encoded) == 0

    def _error_of_pieces(self, encoded: Mapping[Key, Any]) -> float:
        if self._piece_error is None:
            self._piece_error = math.inf if self.graph.most_tokens else self._compare_pieces(encoded)
        return self._piece_error

    def _compare_pieces(self, encoded: Mapping[Key, Any]) -> float:
        ids = np.arange(3, 7)[None] % (self.graph.vocabulary_size or 2)
        state = begun = self.step(self.start(encoded), ids[:, :1])[1]
        alone = []
        for i in range(1, ids.shape[1]):
            logits, state = self.step(state, ids[:, i : i + 1])
            alone.append(logits[0, 0])
        try:
            [together], _ = self.step(begun, ids[:, 1:], rows=len(alone))
        except InputError:
            return math.inf
        wanted = np.array(alone[-len(together) :])
        if np.array_equal(together, wanted):
            return 0
        is_usable = np.abs(wanted) < 1e4  # not masked out
        return float(np.linalg.norm((together - wanted)[is_usable]) / np.linalg.norm(wanted[is_usable]))
