"""One stage of a model on one chunk of the calibration data: the work that an executor is given."""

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
from sonnx_q.runtime.observe import Observer

Columns: TypeAlias = dict[str, list[Any]]
"""For each name, a value for each run of a graph in a chunk."""
Run: TypeAlias = tuple[int, ...]
"""Which feed, and which iteration of each subgraph on the way in."""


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
    enters: bool
    """Whether the runs of its last node's subgraphs are wanted."""

    def run(self, given: Columns, runs: Sequence[Run]) -> Result:
        model = Source(self.model).model()
        for x in model.graph.inputs:
            if x.name in self.weights:
                x.const_value = tensor_of(self.weights[x.name], x.name)
                model.graph.register_initializer(x)
                continue
            # The shapes that a file declares for inner values are often stale.
            ranks = {getattr(data, "ndim", None) for data in given[str(x.name)]}
            if isinstance(x.type, ir.TensorType) and len(ranks) == 1:
                x.shape = ir.Shape([None] * int(ranks.pop() or 0))
        entered = model.graph[-1].attributes.values() if self.enters else ()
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


def run_chunk(
    measure: Callable[..., Any], pieces: Sequence[Piece], given: Sequence[Columns], runs: Sequence[list[Run]]
) -> tuple[Any, int, list[Columns]]:
    """The measure, its first value's size, and what is kept. Only runs that all the models made count."""
    common = set(runs[0]).intersection(*runs)
    wanted, kept = [], []
    for piece, columns, own in zip(pieces, given, runs, strict=True):
        found = piece.run(columns, own).columns if own else {x: [] for x in piece.wanted + piece.kept}
        if not all(np.isfinite(x).all() for x in found[piece.wanted[0]]):
            raise InputError(f"calibration makes tensor {piece.wanted[0]!r} NaN or infinite")
        wanted.append(
            [[found[name][i] for i, run in enumerate(own) if run in common] for name in piece.wanted]
        )
        kept.append({name: found[name] for name in piece.kept})
    return measure(*wanted) if common else None, sum(x.size for x in wanted[0][0]), kept
