"""Run models over the calibration data a few nodes at a time, so that they can be edited on the way.

Between stages only the values that later stages read are kept, and those on disk.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.graph.nodes import constant_of, reads_of, tensor_of
from sonnx_q.graph.source import Source
from sonnx_q.quantization.ptq.calibration import Calibration
from sonnx_q.runtime.observe import Observer

Columns = Mapping[str, list[Any]]
"""For each name, a value for each feed of a chunk."""


@dataclass(frozen=True)
class _Stage:
    nodes: list[ir.Node]
    reads: list[ir.Value]
    wanted: Sequence[ir.Value]


@dataclass(frozen=True)
class _Piece:
    """All that a worker needs to run one stage of one model."""

    model: onnx.ModelProto
    wanted: list[str]
    kept: list[str]

    def run(self, given: Columns) -> tuple[list[list[Any]], Columns]:
        model = Source(self.model).model()
        for weight in model.graph.initializers.values():  # or each feed would copy it out of the proto
            weight.const_value = tensor_of(np.asarray(constant_of(weight)), weight.name)
        observer = Observer(model)
        columns: dict[str, list[Any]] = {name: [] for name in (*self.wanted, *self.kept)}
        for values in zip(*given.values(), strict=True):
            for name, x in observer.values(dict(zip(given, values, strict=True))):
                if name == self.wanted[0] and not np.isfinite(x).all():
                    raise InputError(f"calibration makes tensor {name!r} NaN or infinite")
                if name in columns:
                    columns[name].append(x)
        return [columns[name] for name in self.wanted], {name: columns[name] for name in self.kept}


def _run_chunk(
    measure: Callable[..., Any], pieces: Sequence[_Piece], given: Sequence[Columns]
) -> tuple[Any, int, Sequence[Columns]]:
    wanted, kept = zip(*(piece.run(x) for piece, x in zip(pieces, given, strict=True)), strict=True)
    return measure(*wanted), sum(x.size for x in wanted[0][0]), kept


def varying_values(graph: ir.Graph) -> set[ir.Value]:
    """The values that depend on a feed."""
    varying = {x for x in graph.inputs if x.const_value is None}
    for node in graph:
        if not varying.isdisjoint(reads_of(node)):
            varying.update(node.outputs)
    return varying


def positions(graph: ir.Graph) -> dict[ir.Value, int]:
    """The order in which values come to be."""
    values = [*graph.inputs, *(y for node in graph for y in node.outputs)]
    return {value: index for index, value in enumerate(values)}


class Stream:
    """One model on its way through the stages. `wanted` lists, for each, the varying values to measure.

    The first of a stage's values must be finite and not always empty.
    ."""

    def __init__(self, model: ir.Model, wanted: Sequence[Sequence[ir.Value]]) -> None:
        self._model, self._varying = model, varying_values(model.graph)
        self._stages: list[_Stage] = []
        self._last_read: dict[ir.Value, int] = {}
        known = set(model.graph.inputs)
        for index, values in enumerate(wanted):
            nodes = _ancestors(values, lambda x: x in known or x not in self._varying)
            read = [*values, *(x for node in nodes for x in reads_of(node))]
            reads = [x for x in dict.fromkeys(read) if x in known and x in self._varying]
            self._stages.append(_Stage(nodes, reads, values))
            self._last_read |= dict.fromkeys(reads, index)
            known.update(y for node in nodes for y in node.outputs)

    def piece(self, index: int) -> _Piece:
        """The stage as a model of its own, with the weights that it has now."""
        stage = self._stages[index]
        fixed = [x for node in stage.nodes for x in reads_of(node) if x not in self._varying]
        nodes = _ancestors(fixed, lambda x: False) + stage.nodes
        proto = onnx.helper.make_model(
            onnx.GraphProto(name="stage", node=map(ir.serde.serialize_node, nodes)),
            opset_imports=[onnx.helper.make_opsetid(*opset) for opset in self._model.opset_imports.items()],
        )
        for value in dict.fromkeys(x for node in nodes for x in reads_of(node)):
            if value.producer() is None and value.const_value is not None:
                ir.serde.serialize_tensor_into(tensor := proto.graph.initializer.add(), value.const_value)
                tensor.name = str(value.name)
        proto.graph.input.extend(map(_declared, stage.reads))
        kept = [str(y.name) for node in stage.nodes for y in node.outputs if y in self._last_read]
        wanted = [str(x.name) for x in stage.wanted]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(wanted + kept))
        return _Piece(proto, wanted, kept)

    def load(self, index: int, data: Calibration, chunk: int) -> Columns:
        keys = {
            str(x.name): x.name if x.is_graph_input() else (self, x.name) for x in self._stages[index].reads
        }
        return {name: data.get(key, chunk) for name, key in keys.items()}

    def finish(self, index: int, data: Calibration) -> None:
        for value in self._stages[index].reads:
            if self._last_read[value] == index and not value.is_graph_input():
                data.drop((self, value.name))


def _declared(value: ir.Value) -> onnx.ValueInfoProto:
    """Without sizes: those that a file declares for inner values are often stale."""
    shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
    return ir.serde.serialize_value(ir.Value(name=value.name, type=value.type, shape=shape))


def _ancestors(values: Sequence[ir.Value], is_known: Callable[[ir.Value], bool]) -> list[ir.Node]:
    """The nodes that lead from known values to `values`, each after those it reads from."""
    done: dict[ir.Node, None] = {}

    def sources(reads: Sequence[ir.Value]) -> list[ir.Node]:
        nodes = [x.producer() for x in reads if not is_known(x)]
        return [node for node in nodes if node is not None and node not in done]

    stack = sources(values)
    while stack:
        if waiting := sources(reads_of(stack[-1])):
            stack += waiting
        else:
            done[stack.pop()] = None
    return list(done)


def measure_stages(
    data: Calibration, streams: Sequence[Stream], measures: Sequence[Callable[..., Any]]
) -> Iterator[Any]:
    """For each stage, the sum over all chunks of `measure(wanted of the first stream, of the second, ...)`.

    A stage is run only when its result is asked for, so it sees the edits made since the last one.
    """
    for index, measure in enumerate(measures):
        pieces = [stream.piece(index) for stream in streams]
        tasks = (
            (measure, pieces, [stream.load(index, data, chunk) for stream in streams])
            for chunk in range(data.chunks)
        )
        total, elements = None, 0
        for chunk, (part, size, kept) in enumerate(data.map(_run_chunk, tasks)):
            total, elements = part if total is None else total + part, elements + size
            for stream, columns in zip(streams, kept, strict=True):
                for name, values in columns.items():
                    data.put((stream, name), chunk, values)
        if not elements:
            raise InputError(f"tensor {pieces[0].wanted[0]!r} is empty in every calibration feed")
        for stream in streams:
            stream.finish(index, data)
        yield total


def _of_first(statistic: Any, wanted: Sequence[Sequence[Any]]) -> Any:
    return statistic.of(wanted[0])


def measure_each(
    data: Calibration, model: ir.Model, values: Sequence[ir.Value], statistic: Any
) -> Iterator[Any]:
    """One statistic of each value."""
    stream = Stream(model, [[value] for value in values])
    return measure_stages(data, [stream], [partial(_of_first, statistic)] * len(values))
