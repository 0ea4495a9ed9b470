"""Choose steps for a graph, from its outputs backwards. The largest pattern that ends at a node wins."""

import onnx_ir as ir

from sonnx_q.compiler import bodies
from sonnx_q.compiler.rules import attention, elementwise, moves, norms, products, reductions
from sonnx_q.compiler.step import Step
from sonnx_q.compiler.view import View
from sonnx_q.graph.nodes import reads_of


class _Selector:
    def __init__(self, view: View, fast: bool, compile_body: bodies.Compile) -> None:
        self._view, self._fast, self._compile_body = view, fast, compile_body
        self._fused: dict[ir.Node, Step | None] = {}

    def fused(self, node: ir.Node) -> Step | None:
        if node not in self._fused:
            view = self._view
            self._fused[node] = (
                attention.lower(view, node)
                or norms.lower(view, node)
                or products.lower(view, node, self._fast)
                or moves.lower_requantized(view, node)
            )
        return self._fused[node]

    def steps_for(self, node: ir.Node) -> list[Step]:
        view = self._view
        if not node.domain:
            if step := self.fused(node) or moves.lower(view, node) or reductions.lower(view, node):
                return [step]
            if steps := elementwise.lower(view, node, lambda other: self.fused(other) is not None):
                return steps
            if step := bodies.lower(view, node, self._compile_body):
                return [step]
        return [Step(None, list(dict.fromkeys(reads_of(node))), node.outputs)]


def select(view: View, outputs: list[ir.Value], fast: bool, compile_body: bodies.Compile) -> list[Step]:
    """Nodes that no step needs, because they are dead, folded or inside a pattern, are never lowered."""
    selector, needed = _Selector(view, fast, compile_body), set(outputs)
    chosen: list[Step] = []
    for node in reversed(view.nodes):
        if any(y in needed and not view.is_constant(y) for y in node.outputs):
            for step in reversed(selector.steps_for(node)):
                needed.update(x for x in step.inputs if isinstance(x, ir.Value))
                chosen.append(step)
    return chosen[::-1]
