"""If, Loop and Scan: the control flow is their definition's, and each body is a plan of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from sonnx_q.compiler.step import Step
from sonnx_q.compiler.view import View
from sonnx_q.errors import SonnxError
from sonnx_q.graph.nodes import attributes_of, captured_by
from sonnx_q.ops.interpreter import Subgraph
from sonnx_q.ops.registry import find

Run = Callable[[Sequence[Any]], list[Any]]
Compile = Callable[[ir.Graph, list[ir.Value]], Run]
"""Takes a body, and the values from outside that follow its own inputs."""


@dataclass(frozen=True)
class _CompiledSubgraph(Subgraph):
    run: Run
    outside: Sequence[Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            return super().__call__(*inputs)  # which raises
        return self.run([*inputs, *self.outside])


def lower(view: View, node: ir.Node, compile_body: Compile) -> Step | None:
    if node.op_type not in ("If", "Loop", "Scan"):
        return None
    attributes, count = attributes_of(node), len(node.inputs)
    bodies = {name: body for name, body in attributes.items() if isinstance(body, ir.Graph)}
    captured = [x for body in bodies.values() for x in captured_by(body) if not view.is_constant(x)]
    captured = list(dict.fromkeys(captured))
    try:
        runs = {name: compile_body(body, captured) for name, body in bodies.items()}
    except SonnxError:  # a fault in a body counts only if a run reaches it
        return None

    def control(*given: Any) -> tuple[Any, ...]:
        compiled = {
            name: _CompiledSubgraph(bodies[name], {}, view, run, given[count:]) for name, run in runs.items()
        }
        return tuple(find(node.op_type).compute(given[:count], attributes | compiled, len(node.outputs)))

    return Step(None, [*node.inputs, *captured], node.outputs, fallback=(node, control))
