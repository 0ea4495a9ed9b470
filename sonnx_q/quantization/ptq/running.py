"""Run a model, or a piece of one, on calibration feeds."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from sonnx_q.compiler.pipeline import optimized
from sonnx_q.compiler.registry import Lowering
from sonnx_q.graph.edit import graphs_of
from sonnx_q.kernels.machine import eager_threads
from sonnx_q.ops.interpreter import Interpreter
from sonnx_q.passes.normalize import normalize
from sonnx_q.passes.seeds import Seeds
from sonnx_q.runtime.feeds import Port
from sonnx_q.runtime.program import Program
from sonnx_q.runtime.weights import SharedWeights

_MOST_COMPILED = 10**9  # bytes of weights, all of which a plan holds at once


class Runner:
    """Takes over the model. It is interpreted if it is large, or has random nodes to seed for each run."""

    def __init__(self, model: ir.Model) -> None:
        self._ports = {str(x.name): Port(x) for x in model.graph.inputs if x.const_value is None}
        stored = (x.const_value for graph in graphs_of(model.graph) for x in graph.initializers.values())
        size = sum(x.nbytes for x in stored if x is not None and x.dtype != ir.DataType.STRING)
        self._program = None
        if size > _MOST_COMPILED or Seeds(model.graph):
            self._graph = normalize(model)
            self._seeds = Seeds(self._graph)
        else:
            self._program = Program(Lowering(optimized(model), False), SharedWeights(eager_threads()))

    def __call__(self, feed: Mapping[str, Any], run: object) -> list[Any]:
        inputs = [port.accept(feed[name]) for name, port in self._ports.items()]
        if self._program is not None:
            return self._program.run(inputs)
        self._seeds.set(run)
        return Interpreter().run(self._graph, dict(zip(self._graph.inputs, inputs, strict=True)))
