"""A model that is ready to run."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx.backend.base
import onnx_ir as ir

from sonnx_q.eager.tensor import Tensor, constant
from sonnx_q.errors import InputError
from sonnx_q.finetune.imported import ImportedGraph
from sonnx_q.graph.source import ModelOrPath, Source
from sonnx_q.passes.normalize import normalize
from sonnx_q.runtime.feeds import Port, by_name
from sonnx_q.runtime.profile import Profile
from sonnx_q.runtime.program import Program
from sonnx_q.sonnx import bridge

_MOST_PROGRAMS = 8


class Outputs(tuple[Any, ...]):
    """A run's results, by position or by name."""

    _names: Sequence[str]

    def __new__(cls, values: Sequence[Any], names: Sequence[str] = ()) -> "Outputs":
        outputs = super().__new__(cls, values)
        outputs._names = names
        return outputs

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self._names:
            raise KeyError(f"no output is named {key!r}; there are {', '.join(self._names)}")
        return super().__getitem__(self._names.index(key) if isinstance(key, str) else key)


class Rep(onnx.backend.base.BackendRep):
    """What `prepare` returns. It may be run from several threads, pickled, and used after `fork`."""

    def __init__(
        self, model: ModelOrPath | Source, threads: int | None = None, precision: str = "exact"
    ) -> None:
        if precision not in ("exact", "fast"):
            raise InputError(f"precision is {precision!r}; expected 'exact' or 'fast'")
        if threads is not None and not (isinstance(threads, int | np.integer) and threads > 0):
            raise InputError(f"threads is {threads!r}; expected a positive integer or None")
        self._source = model if isinstance(model, Source) else Source(model)
        self._threads, self._precision = threads, precision
        loaded = self._source.model(inner_types=False)
        self._ports = {str(value.name): Port(value) for value in loaded.graph.inputs}
        self.input_names = tuple(name for name, port in self._ports.items() if not port.has_default)
        self.output_names = tuple(str(value.name) for value in loaded.graph.outputs)
        self._main = Program(normalize(loaded), threads, precision)
        self._on_tape: ImportedGraph | None = None
        self._others: dict[tuple[tuple[str, ...], tuple[str, ...]], Program] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Rep, (self._source, self._threads, self._precision)

    def run(self, inputs: Any, outputs: Sequence[str] | None = None) -> Outputs:  # type: ignore[override]
        """Run on a list or dict of inputs. `outputs` names the values to return; inner ones are allowed.

        A dict may override initializers that the model lists as inputs. Arrays give arrays. Tensors give
        Tensors, recorded node by node if any of them requires a gradient. Apache SINGA's give Apache SINGA's.
        """
        feed = by_name(inputs, self._ports, self.input_names)
        wanted = (
            self.output_names
            if outputs is None
            else tuple([outputs] if isinstance(outputs, str) else outputs)
        )
        if (foreign := bridge.first_singa_tensor(feed.values())) is not None:
            arrays = self.run({name: bridge.unwrapped(x) for name, x in feed.items()}, wanted)
            return Outputs([bridge.singa_tensor(np.asarray(y), foreign) for y in arrays], wanted)
        tensors = [x for x in feed.values() if isinstance(x, Tensor)]
        if any(x.requires_grad for x in tensors):
            self._on_tape = self._on_tape or ImportedGraph(self._source)
            return Outputs(self._on_tape.run(feed, wanted), wanted)
        program, operands = self._bind(feed, wanted)
        results = program.run(operands)
        return Outputs([constant(y) for y in results] if tensors else results, wanted)

    def profile(self, inputs: Any) -> Profile:
        """Run once, and give each step's nodes, kernel and time, and why a node missed its fast kernel."""
        program, arrays = self._bind(by_name(inputs, self._ports, self.input_names), self.output_names)
        return program.profile(arrays)

    def _bind(self, feed: Mapping[str, Any], wanted: tuple[str, ...]) -> tuple[Program, list[Any]]:
        fed = (
            self.input_names
            if len(feed) == len(self.input_names)
            else tuple(n for n in self._ports if n in feed)
        )
        arrays = [self._ports[n].accept(x.data if isinstance(x := feed[n], Tensor) else x) for n in fed]
        if fed is self.input_names and wanted == self.output_names:
            return self._main, arrays
        # No lock, which a fork could leave held: two threads may at worst both compile.
        if (program := self._others.get((fed, wanted))) is None:
            program = Program(self._graph(fed, wanted), self._threads, self._precision)
            self._others = dict([*self._others.items(), ((fed, wanted), program)][-_MOST_PROGRAMS:])
        return program, arrays

    def _graph(self, fed: Sequence[str], wanted: Sequence[str]) -> ir.Graph:
        graph = normalize(self._source.model(inner_types=False), fed)
        values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
        if unknown := [name for name in wanted if name not in values]:
            raise InputError(f"{os.path.basename(self._source.label)} has no value named {unknown[0]!r}")
        graph.outputs[:] = [values[name] for name in wanted]
        return graph
