"""A compiled graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.core.replay import constant, replay
from sonnx_q.core.tape import no_record


class Program:
    """Takes over a normalized graph, and maps checked inputs to outputs that belong to the caller."""

    def __init__(self, graph: ir.Graph, threads: int | None, precision: str) -> None:
        self._graph = graph

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        with no_record():
            outputs = replay(self._graph, dict(zip(self._graph.inputs, map(constant, inputs), strict=True)))
        return [y.data.copy() if isinstance(y.data, np.ndarray) else y.data for y in outputs]
