"""Run models over the calibration data a few nodes at a time, so that they can be edited on the way.

Between stages only the values that later stages read are kept, and those on disk. A subgraph is staged as
a graph of its own, with a feed for each time that it runs: its inputs, and what it reads from outside.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.graph.edit import graphs_of, owners_of
from sonnx_q.graph.nodes import ancestors, captured_by, constant_of, reads_of, subgraphs_of
from sonnx_q.passes.constants import Constants
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.quantization.ptq.layers import Site
from sonnx_q.quantization.ptq.pieces import Columns, Piece, Result, Run, run_chunk
from sonnx_q.report.matching import EQUALIZED, SMOOTHED

Wanted: TypeAlias = tuple[ir.Graph, Sequence[ir.Value]]


@dataclass(frozen=True)
class _Stage:
    """Gives `wanted` to a measure or, where `entered` is a node, gives that node's subgraphs their feeds."""

    graph: ir.Graph
    nodes: list[ir.Node]
    reads: list[ir.Value]
    wanted: Sequence[ir.Value]
    entered: ir.Node | None


def positions(graph: ir.Graph) -> dict[ir.Value, int]:
    """The order in which values come to be, in subgraphs too."""
    values = list(graph.inputs)
    for node in graph.all_nodes():
        values += [*node.outputs, *(x for body in subgraphs_of(node) for x in body.inputs)]
    return {value: index for index, value in enumerate(values)}


class Stream:
    """One model on its way through the stages. `wanted` lists, for each, the varying values to measure.

    The first of a stage's values must be finite and not always empty.
    """

    def __init__(self, model: ir.Model, data: Calibration, wanted: Sequence[Wanted]) -> None:
        self._model, self._data = model, data
        self._is_constant, self._owners = Constants(model.opset_imports).is_constant, owners_of(model.graph)
        self._known = {model.graph: set(model.graph.inputs)}
        self._last_read: dict[Site, int] = {}
        self.stages: list[_Stage] = []
        numbers = itertools.count()
        self._runs: dict[ir.Graph, list[list[Run]]] = {
            model.graph: [[(next(numbers),) for _ in range(n)] for n in data.sizes]
        }
        for graph, values in wanted:
            self._plan(graph, values, None)

    def _plan(self, graph: ir.Graph, values: Sequence[ir.Value], entered: ir.Node | None) -> None:
        if graph not in self._known:
            owner = self._owners[graph]
            assert isinstance(owner.graph, ir.Graph)
            self._plan(owner.graph, [x for x in reads_of(owner) if not self._is_constant(x)], owner)
            self._known |= {body: {*body.inputs, *captured_by(body)} for body in subgraphs_of(owner)}
        known = self._known[graph]
        nodes = ancestors(values, lambda x: x in known or self._is_constant(x))
        read = [*values, *(x for node in nodes for x in reads_of(node))]
        reads = [x for x in dict.fromkeys(read) if x in known and not self._is_constant(x)]
        self._last_read |= {Site(graph, x): len(self.stages) for x in reads}
        self.stages.append(_Stage(graph, nodes, reads, values, entered))
        # An entered node's own outputs are computed later, once the layers inside it have been changed.
        known.update(y for node in nodes for y in node.outputs)

    def piece(self, index: int) -> Piece:
        """The stage as a model of its own, with the weights that it has now."""
        stage = self.stages[index]
        nodes = stage.nodes if stage.entered is None else [*stage.nodes, stage.entered]
        constants = [x for node in nodes for x in reads_of(node) if self._is_constant(x)]
        nodes = ancestors(constants, lambda x: False) + nodes
        proto = onnx.helper.make_model(
            onnx.GraphProto(name="stage", node=map(ir.serde.serialize_node, nodes)),
            opset_imports=[onnx.helper.make_opsetid(*opset) for opset in self._model.opset_imports.items()],
        )
        stored = dict.fromkeys(x for node in nodes for x in reads_of(node) if x.producer() is None)
        weights = {x: array for x in stored if (array := constant_of(x)) is not None}
        proto.graph.input.extend(
            ir.serde.serialize_value(ir.Value(name=x.name, type=x.type)) for x in (*stage.reads, *weights)
        )
        made = (y for node in stage.nodes for y in node.outputs)
        kept = [str(y.name) for y in made if Site(stage.graph, y) in self._last_read]
        wanted = [str(x.name) for x in stage.wanted]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(wanted + kept))
        return Piece(proto, {str(x.name): w for x, w in weights.items()}, wanted, kept)

    def is_main(self, index: int) -> bool:
        return self.stages[index].graph is self._model.graph

    def runs(self, index: int, chunk: int) -> list[Run]:
        return self._runs[self.stages[index].graph][chunk]

    def _key(self, graph: ir.Graph, name: str | None) -> Hashable:
        return name if graph is self._model.graph and name in self._data.input_names else (self, graph, name)

    def load(self, index: int, chunk: int) -> Columns:
        stage = self.stages[index]
        return {str(x.name): self._data.get(self._key(stage.graph, x.name), chunk) for x in stage.reads}

    def store(self, graph: ir.Graph, chunk: int, columns: Mapping[str, list[Any]]) -> None:
        for name, values in columns.items():
            self._data.put(self._key(graph, name), chunk, values)

    def enter(self, index: int) -> None:
        """Run a stage that gives subgraphs their feeds."""
        stage, piece = self.stages[index], self.piece(index)
        assert stage.entered is not None
        tasks = ((piece, self.load(index, i), self.runs(index, i)) for i in range(self._data.chunks))
        for chunk, result in enumerate(self._data.map(Piece.enter, tasks)):
            self.store(stage.graph, chunk, {name: result.columns[name] for name in piece.kept})
            for name, attribute in stage.entered.attributes.items():
                if attribute.type == ir.AttributeType.GRAPH:
                    self._feed(attribute.value, chunk, self.runs(index, chunk), result, name)

    def _feed(self, body: ir.Graph, chunk: int, outer: list[Run], result: Result, attribute: str) -> None:
        by_run = enumerate(result.visits.get(attribute, ()))
        visits = [(run, step, inputs) for run, steps in by_run for step, inputs in enumerate(steps)]
        self._runs.setdefault(body, []).append([(*outer[run], step) for run, step, _ in visits])
        columns = {x: [inputs[i] for _, _, inputs in visits] for i, x in enumerate(body.inputs)}
        for x in captured_by(body):
            if not self._is_constant(x):
                columns[x] = [result.columns[str(x.name)][run] for run, _, _ in visits]
        self.store(
            body,
            chunk,
            {str(x.name): data for x, data in columns.items() if Site(body, x) in self._last_read},
        )

    def finish(self, index: int) -> None:
        stage = self.stages[index]
        for x in stage.reads:
            is_feed = self.is_main(index) and x.is_graph_input()
            if self._last_read[Site(stage.graph, x)] == index and not is_feed:
                self._data.drop(self._key(stage.graph, x.name))


def measure_stages(
    data: Calibration, streams: Sequence[Stream], measures: Iterable[Callable[..., Any]]
) -> Iterator[Any]:
    """For each stage, the sum over all chunks of `measure(wanted of the first stream, of the second, ...)`.

    That is None where no data arrives. A stage is run only when its result is asked for, so it
    sees the edits made since the last one.
    """
    waiting = iter(measures)
    for index, stage in enumerate(streams[0].stages):
        total = None
        if stage.entered is None:
            total = _measure(data, streams, index, next(waiting))
        else:
            for stream in streams:
                stream.enter(index)
        for stream in streams:
            stream.finish(index)
        if stage.entered is None:
            yield total


def _measure(data: Calibration, streams: Sequence[Stream], index: int, measure: Callable[..., Any]) -> Any:
    pieces = [stream.piece(index) for stream in streams]
    tasks = (
        (measure, pieces, [x.load(index, chunk) for x in streams], [x.runs(index, chunk) for x in streams])
        for chunk in range(data.chunks)
    )
    total, elements = None, 0
    for chunk, (part, size, kept) in enumerate(data.map(run_chunk, tasks)):
        if part is not None:
            total, elements = part if total is None else total + part, elements + size
        for stream, columns in zip(streams, kept, strict=True):
            stream.store(stream.stages[index].graph, chunk, columns)
    if not elements and data.is_empty:
        raise InputError(f"tensor {pieces[0].wanted[0]!r} is empty in every calibration feed")
    return total if elements else None


def _of_first(statistic: Any, wanted: Sequence[Sequence[Any]]) -> Any:
    return statistic.of(wanted[0])


def measure_each(
    data: Calibration,
    model: ir.Model,
    sites: Sequence[Site],
    statistic: Any,
    ahead: Sequence[tuple[Site, Any]] = (),
) -> Iterator[Any]:
    """One statistic of each value of a float model. Those in `ahead` are measured on the way, for later.

    What was measured under the same name in another form of the model still holds, until `forget_scaled`.
    """
    order, asked = positions(model.graph), [(site, statistic) for site in sites]
    keys = {each: key_of(model, *each) for each in (*asked, *ahead)}
    new = sorted(
        (x for x, key in keys.items() if key not in data.measured), key=lambda x: order.get(x[0].value, -1)
    )
    stream = Stream(model, data, [(site.graph, [site.value]) for site, _ in new])
    results = zip(
        new, measure_stages(data, [stream], [partial(_of_first, kind) for _, kind in new]), strict=True
    )
    for each in asked:
        while keys[each] not in data.measured:
            done, found = next(results)
            data.measured[keys[done]] = found
        if each is asked[-1]:
            data.measured |= {keys[later]: found for later, found in results}
        yield data.measured[keys[each]]


def forget_scaled(data: Calibration) -> None:
    """Smoothing anew gives the same names to values with other factors."""
    marks = SMOOTHED, EQUALIZED
    data.measured = {key: x for key, x in data.measured.items() if not any(m in str(key[2]) for m in marks)}


def key_of(model: ir.Model, site: Site, statistic: Any) -> tuple[Any, int, str | None]:
    """In `Calibration.measured`. Graphs go by their number, since branches may repeat each other's names."""
    return (
        statistic,
        next(i for i, x in enumerate(graphs_of(model.graph)) if x is site.graph),
        site.value.name,
    )
