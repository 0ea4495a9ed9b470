"""The files that run in front of a decoder: an encoder, or a table of embeddings that was exported apart."""

from collections.abc import Collection
from typing import Any

import numpy as np

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.generation import roles
from sonnx_q.generation.roles import Key, Piece, key_of
from sonnx_q.graph.source import Source
from sonnx_q.runtime.executable import Executable
from sonnx_q.runtime.feeds import Port


class Companion:
    """Its outputs are the decoder's inputs of the same names."""

    def __init__(self, source: Source, threads: int | None, precision: str) -> None:
        self._executable = Executable(source, threads, precision)
        ports = [self._executable.ports[name] for name in self._executable.input_names]
        self.keys = [key_of(name) for name in self._executable.output_names]
        self.features = features_of(ports)
        self._filled = [x for x in ports if x is not self.features]
        if unknown := [x for x in self._filled if x.name not in roles.FILLERS and not _may_be_empty(x)]:
            raise UnsupportedError(f"{source.label}: cannot fill in the input {unknown[0].name!r}")

    def run(self, piece: Piece, **features: Array) -> dict[Key, Any]:
        outputs = self._executable.run(feed_of(self._filled, piece) | features, self._executable.output_names)
        return dict(zip(self.keys, outputs, strict=True))


def features_of(ports: Collection[Port]) -> Port | None:
    """The input that takes the place of tokens, as Whisper's does."""
    if any(port.name in roles.TOKENS for port in ports):
        return None
    return next((port for port in ports if port.name not in roles.FILLERS), None)


def feed_of(ports: Collection[Port], piece: Piece) -> dict[str, Array]:
    """For inputs that are not the features."""
    return {
        x.name: roles.filled(roles.FILLERS[x.name], piece, x) if x.name in roles.FILLERS else _nothing(x)
        for x in ports
    }


def _may_be_empty(port: Port) -> bool:
    """The embeddings of a multimodal model take the features of any number of images or sounds."""
    return port.name.endswith("_features") and bool(port.shape) and port.size(0) is None


def _nothing(port: Port) -> Array:
    return np.zeros([port.size(axis) or 0 for axis in range(len(port.shape or ()))], port.dtype)


class Encoder(Companion):
    @property
    def given(self) -> list[Key]:
        return [*self.keys, *map(key_of, (roles.ENCODER_MASK, *roles.ENCODER_STATES))]

    def encoded(self, source: Array) -> dict[Key, Any]:
        """From the token ids or the features of one sequence."""
        if self.features is None:
            values = self.run(Piece(source[None], np.zeros(1, np.int64), pads_left=False, rows=0))
        else:
            batch = source[None] if source.ndim + 1 == len(self.features.shape or ()) else source
            if batch.ndim == 0 or len(batch) != 1:
                raise InputError(f"the features have shape {source.shape}; expected those of one sequence")
            piece = Piece(np.zeros(batch.shape[:2], np.int64), np.zeros(1, np.int64), pads_left=False, rows=0)
            values = self.run(piece, **{self.features.name: batch.astype(self.features.dtype)})
        states = values[self.keys[0]]
        values |= dict.fromkeys(map(key_of, roles.ENCODER_STATES), states)
        return values | {key_of(roles.ENCODER_MASK): np.ones(states.shape[:2], np.int64)}
