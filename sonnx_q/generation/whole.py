"""The inputs with which a decoder's own file reads whole sequences, for tools that run it themselves."""

import os

import numpy as np

from sonnx_q.errors import UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.generation import roles
from sonnx_q.generation.config import Config
from sonnx_q.generation.files import find_files
from sonnx_q.generation.graph import DecoderGraph
from sonnx_q.generation.roles import Piece
from sonnx_q.graph.nodes import all_nodes
from sonnx_q.graph.source import Source
from sonnx_q.runtime.feeds import Port


class WholeSequences:
    def __init__(self, source: str | os.PathLike[str], file: str | None = None) -> None:
        self.files = files = find_files(source, file)
        if len(files.names) > 1:
            raise UnsupportedError(
                f"the model is in several files, {' and '.join(files.names)}; expected one"
            )
        self.path, self.config = files.folder / files.decoder, Config(files.folder)
        graph = DecoderGraph(opened := Source(self.path), (), 1, "exact", runs=False)
        if graph.most_tokens or not graph.gives_rows:
            raise UnsupportedError(
                f"{self.path} gives logits for one position only; export it for all of them"
            )
        model = opened.model(inner_types=False)
        self._ports = {str(x.name): Port(x) for x in model.graph.inputs if x.const_value is None}
        self._fillers = {name: filler for name, filler in graph.fillers.items() if name in self._ports}
        self._states = {x.port.name: (x.empty(self.config), x.batch_axis) for x in graph.carried.values()}
        self._windows = {
            past.name: node.attributes.get_int("local_window_size") or 0
            for node in all_nodes(model)
            if node.attributes.get_int("sliding_window_cache")
            for past in node.inputs[3:5]
            if past is not None
        }
        self.logits, self.vocabulary_size = graph.logits_name, graph.vocabulary_size
        self.context_length = min(
            filter(None, [self.config.context_length, graph.most_positions]), default=None
        )
        self.takes_batches = graph.tokens.size(0) is None

    def feed(self, ids: Array) -> dict[str, Array]:
        """For `ids` of [batch, tokens], in the order of the file's inputs."""
        piece = Piece(ids, np.zeros(len(ids), np.int64), pads_left=False, rows=ids.shape[1])
        return {
            name: roles.filled(self._fillers[name], piece, port)
            if name in self._fillers
            else self._empty(port, ids)
            for name, port in self._ports.items()
        }

    def _empty(self, port: Port, ids: Array) -> Array:
        one, batch_axis = self._states[port.name]
        shape = [n * len(ids) if axis == batch_axis else n for axis, n in enumerate(one.shape)]
        if port.name in self._windows:  # a ring buffer is full size from the start
            shape[2] = port.size(2) or self._windows[port.name]
        return np.zeros(shape, port.dtype)
