"""One decoder file, compiled for generation."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.compiler.pipeline import optimized
from sonnx_q.compiler.registry import Lowering
from sonnx_q.errors import UnsupportedError
from sonnx_q.formats.dtypes import FLOATS, Array
from sonnx_q.generation import adapt, roles
from sonnx_q.generation.limits import most_positions
from sonnx_q.generation.roles import Key, Piece, key_of
from sonnx_q.generation.states import Carried, batch_axis_of, paired
from sonnx_q.graph.nodes import all_nodes, dtype_of
from sonnx_q.graph.shapes import rank_of, sizes_of
from sonnx_q.graph.source import Source
from sonnx_q.kernels.machine import in_default_float_mode
from sonnx_q.passes.last_rows import keep_last_rows
from sonnx_q.runtime.caches import kv_caches
from sonnx_q.runtime.executable import without_garbage_collection
from sonnx_q.runtime.feeds import Port
from sonnx_q.runtime.program import Program
from sonnx_q.runtime.weights import SharedWeights

_FIRST_ROW, _FINAL_LENGTH = "first row~", "final length~"
_QUANTIZING_ALL_ROWS_AT_ONCE = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}


class DecoderGraph:
    """Each input is filled in from the tokens, carried from run to run, or `given` by another file."""

    @without_garbage_collection()
    @in_default_float_mode
    def __init__(
        self, source: Source, given: Collection[Key], threads: int | None, precision: str, runs: bool = True
    ) -> None:
        """Unless it `runs`, it only describes the file, and reads no weight."""
        self.label, model = source.label, source.model(inner_types=False)
        self.ports = {str(x.name): Port(x) for x in model.graph.inputs if x.const_value is None}
        self.mixes_rows = any(node.op_type in _QUANTIZING_ALL_ROWS_AT_ONCE for node in all_nodes(model))
        declared_outputs = [Port(y) for y in model.graph.outputs]
        graph = self._adapted(model)
        self._find_states(graph, given, precision == "fast")
        self._find_tokens()
        self._logits = self._find_logits(graph, declared_outputs)
        self.most_positions = most_positions(graph, [x for x in graph.inputs if x.name in roles.POSITIONS])

        logits, declared = graph.outputs[self._logits], declared_outputs[self._logits]
        self.logits_name = declared.name
        sizes = sizes_of(logits) or tuple(
            declared.size(axis) or "" for axis in range(len(declared.shape or ()))
        )
        self.vocabulary_size = sizes[-1] if sizes and isinstance(sizes[-1], int) else declared.size(-1)
        has_rows = len(sizes) == 3 or len(self.tokens.shape or ()) == 1
        self.gives_rows = has_rows and sizes[-2:-1] != (1,) and declared.size(-2) != 1
        if has_rows and self.ports.keys().isdisjoint(roles.ROWS_TO_KEEP):
            graph.inputs.append(start := ir.val(_FIRST_ROW, ir.DataType.INT64, [1]))
            self.ports[_FIRST_ROW], self.fillers[_FIRST_ROW] = Port(start), lambda piece, port: -piece.rows
            keep_last_rows(graph, self._logits, start)
        self.keys = {name: key_of(name) for name in self.ports}
        if runs:
            self.weights = SharedWeights(threads)
            self.program = Program(Lowering(graph, precision == "fast"), self.weights)

    def _adapted(self, model: ir.Model) -> ir.Graph:
        names = [str(y.name) for y in model.graph.outputs]
        adapt.keep_whole_windows(model)
        graph = optimized(model)
        adapt.drop_state_casts(graph, names)
        for y, name in zip(graph.outputs, names, strict=True):
            y.name = name
        for x in graph.inputs:
            self.ports[str(x.name)].dtype = dtype_of(x)
        self.fillers = {name: roles.FILLERS[name] for name in self.ports if name in roles.FILLERS}
        self.rotary_switch = adapt.rotary_switch(graph, final := ir.Value(name=_FINAL_LENGTH))
        if self.rotary_switch:
            self.ports[_FINAL_LENGTH] = Port(final)
            self.fillers[_FINAL_LENGTH] = lambda piece, port: piece.total + piece.to_follow
        return graph

    def _find_states(self, graph: ir.Graph, given: Collection[Key], fast: bool) -> None:
        caches = {
            cache.past: cache for cache in kv_caches(graph, fast) if cache.past.name not in self.fillers
        }
        pairs = {past: cache.present for past, cache in caches.items()}
        inputs = [x for x in graph.inputs if x not in pairs and x.name not in self.fillers]
        outputs = [y for y in graph.outputs if y not in pairs.values()]
        logits = [y for y in outputs if y.name == "logits"] or outputs[:1]
        pairs |= paired(
            [x for x in inputs if key_of(x.name) not in given and x is not _only_matrix_of_integers(inputs)],
            [y for y in outputs if y not in logits],
        )
        self.carried: dict[Key, Carried] = {}
        # An output without an input may be the past of another file.
        self.results = {key_of(y.name): i for i, y in enumerate(graph.outputs) if y not in pairs.values()}
        for past, present in pairs.items():
            port, key = self.ports[str(past.name)], key_of(past.name)
            if key in self.carried:
                other = self.carried[key].port.name
                raise UnsupportedError(
                    f"{self.label}: the states {other!r} and {port.name!r} are named alike"
                )
            self.carried[key] = Carried(port, caches.get(past), batch_axis_of(port, caches.get(past)))
            self.results[key] = list(graph.outputs).index(present)
        self._unknown = [x for x in inputs if x not in pairs and key_of(x.name) not in given]

    def _find_tokens(self) -> None:
        names = [name for name in (*roles.TOKENS, "inputs_embeds") if name in self.ports]
        if not names and (tokens := _only_matrix_of_integers(self._unknown)) is not None:
            self._unknown.remove(tokens)
            names = [str(tokens.name)]
            self.fillers[names[0]] = roles.FILLERS["input_ids"]
        if self._unknown:
            port = self.ports[str(self._unknown[0].name)]
            hint = "; no encoder was found beside it" * roles.is_from_encoder(key_of(port.name))
            raise UnsupportedError(
                f"{self.label}: cannot fill in the input {port.name!r} ({port.dtype}, {port.shape}), "
                f"which is not the tokens, a mask, positions, or a state with an output to match{hint}"
            )
        if not names:
            raise UnsupportedError(f"{self.label} has no input 'input_ids', so it is no decoder")
        self.tokens = self.ports[names[0]]
        self.most_tokens = self.tokens.size(1 if len(self.tokens.shape or ()) > 1 else 0)
        if self.most_tokens not in (None, 1):
            raise UnsupportedError(
                f"{self.label}: the input {self.tokens.name!r} takes exactly {self.most_tokens} tokens; "
                "export it with an open number of them"
            )

    def _find_logits(self, graph: ir.Graph, declared: list[Port]) -> int:
        """Without a state, only its name and its rank tell a decoder from an encoder."""
        states = {self.results[key] for key in self.carried}
        free = {str(y.name): i for i, y in enumerate(graph.outputs) if i not in states}
        name = "logits" if "logits" in free or not states else next(iter(free), "")
        if name in free and "hidden" not in name:
            y, port = graph.outputs[free[name]], declared[free[name]]
            if dtype_of(y) in FLOATS and (states or (rank_of(y) or len(port.shape or ())) == 3):
                return free[name]
        raise UnsupportedError(
            f"{self.label} has no output 'logits' for each position; it has {', '.join(map(repr, free))}"
        )

    def inputs(self, piece: Piece, values: Mapping[Key, Any]) -> list[Any]:
        return [
            roles.filled(self.fillers[name], piece, port) if name in self.fillers else values[self.keys[name]]
            for name, port in self.ports.items()
        ]

    def run(self, piece: Piece, values: Mapping[Key, Any]) -> tuple[Array, list[Any]]:
        """Logits of [batch, rows, vocabulary], and all outputs. Some files give one row only."""
        outputs = self.program.run(self.inputs(piece, values))
        logits = outputs[self._logits]
        rows = logits.reshape(len(piece.ids), -1, logits.shape[-1])[:, -piece.rows :]
        return rows.astype(np.float32, copy=False), outputs


def _only_matrix_of_integers(values: Collection[ir.Value]) -> ir.Value | None:
    found = [x for x in values if x.dtype in (ir.DataType.INT64, ir.DataType.INT32) and rank_of(x) in (1, 2)]
    return found[0] if len(found) == 1 else None
