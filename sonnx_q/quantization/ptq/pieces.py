"""One stage of a model on one chunk of the calibration data: the work that an executor is given."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.nodes import tensor_of
from sonnx_q.graph.source import Source
from sonnx_q.passes.seeds import Seeds
from sonnx_q.quantization.ptq.running import Runner
from sonnx_q.runtime.observe import Observer

Columns: TypeAlias = dict[str, list[Any]]
"""For each name, a value for each run of a graph in a chunk."""
Run: TypeAlias = tuple[int, ...]
"""Which feed, and which iteration of each subgraph on the way in."""
_Shapes: TypeAlias = dict[str, list[int | None] | None]


@dataclass
class Result:
    columns: Columns
    visits: dict[str, list[list[list[Any]]]] = field(default_factory=dict)
    """By the attribute that holds a subgraph, by run and by iteration: the subgraph's inputs."""


@dataclass(frozen=True)
class Piece:
    """All that a worker needs to run one stage of one model."""

    model: onnx.ModelProto
    weights: dict[str, Array]
    """The model lists them as inputs. They may be views of a file, which a proto would copy."""
    wanted: list[str]
    kept: list[str]
    _runners: dict[int, tuple[_Shapes, Runner]] = field(default_factory=dict)
    """By thread, the one for the latest chunk."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runners": {}}

    def _loaded(self, shapes: _Shapes) -> ir.Model:
        model = Source(self.model).model()
        for x in model.graph.inputs:
            if x.name in self.weights:
                x.const_value = _unhashed(tensor_of(self.weights[x.name], x.name))
                model.graph.register_initializer(x)
            elif isinstance(x.type, ir.TensorType) and (shape := shapes[str(x.name)]) is not None:
                x.shape = ir.Shape(shape)
        return model

    def run(self, given: Columns, runs: Sequence[Run]) -> Columns:
        shapes, thread = _shapes(given), threading.get_ident()
        if thread not in self._runners or self._runners[thread][0] != shapes:
            self._runners[thread] = shapes, Runner(self._loaded(shapes))
        runner = self._runners[thread][1]
        results = [
            runner({name: column[i] for name, column in given.items()}, run) for i, run in enumerate(runs)
        ]
        return {y.name: [each[i] for each in results] for i, y in enumerate(self.model.graph.output)}

    def enter(self, given: Columns, runs: Sequence[Run]) -> Result:
        """Also watch the subgraphs of its last node."""
        model = self._loaded(_shapes(given))
        entered = model.graph[-1].attributes.values()
        bodies = {each.value: each.name for each in entered if each.type == ir.AttributeType.GRAPH}
        observer = Observer(model)
        result = Result({name: [] for name in (*self.wanted, *self.kept)})
        seeds = Seeds(observer.graph)
        for index, run in enumerate(runs):
            seeds.set(run)
            scope = observer.scope({name: column[index] for name, column in given.items()})
            for part, data in observer.walk(observer.graph, scope, bodies=bodies):
                if isinstance(part, ir.Graph):
                    result.visits.setdefault(bodies[part], []).append(
                        [[s[x] for x in part.inputs] for s in data]
                    )
                elif part.name in result.columns:
                    result.columns[part.name].append(data)
        return result


def _shapes(given: Columns) -> _Shapes:
    """What all runs have in common. The shapes that a file declares for inner values are often stale."""

    def common(values: Sequence[Any]) -> list[int | None] | None:
        shapes = {getattr(x, "shape", None) for x in values}
        if None in shapes or len({len(shape) for shape in shapes if shape is not None}) != 1:
            return None
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]

    return {name: common(values) for name, values in given.items()}


def _unhashed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The compiler knows a lazy tensor by its name, and any other by a digest of all its bytes."""
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name)


def run_chunk(
    measure: Callable[..., Any], pieces: Sequence[Piece], given: Sequence[Columns], runs: Sequence[list[Run]]
) -> tuple[Any, int, list[Columns]]:
    """The measure, its first value's size, and what is kept. Only runs that all the models made count."""
    common = set(runs[0]).intersection(*runs)
    wanted, kept = [], []
    for piece, columns, own in zip(pieces, given, runs, strict=True):
        found = piece.run(columns, own) if own else {x: [] for x in piece.wanted + piece.kept}
        if not all(np.isfinite(x).all() for x in found[piece.wanted[0]]):
            raise InputError(f"calibration makes tensor {piece.wanted[0]!r} NaN or infinite")
        wanted.append(
            [[found[name][i] for i, run in enumerate(own) if run in common] for name in piece.wanted]
        )
        kept.append({name: found[name] for name in piece.kept})
    return measure(*wanted) if common else None, sum(x.size for x in wanted[0][0]), kept
