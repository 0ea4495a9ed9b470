"""The rules that turn nodes into steps, by operator."""

from collections import defaultdict
from collections.abc import Callable, Collection
from enum import IntEnum
from typing import TypeAlias

import onnx_ir as ir

from sonnx_q.compiler.step import Step
from sonnx_q.graph.nodes import dtype_of, reads_of
from sonnx_q.passes.analysis import Analysis


class NoKernel(Exception):
    """A rule raises it to say why its kernel cannot take a node. The profile shows the reason."""


class Order(IntEnum):
    """In which the rules of an operator are tried."""

    FUSION = 0
    """The step also stands for nodes before this one, so no chain may take those."""
    SINGLE = 1
    CHAIN = 2


class Lowering(Analysis):
    """What a rule is given beside its node."""

    def __init__(self, graph: ir.Graph, fast: bool) -> None:
        super().__init__(graph)
        self.main, self.fast = graph, fast
        self.fingerprints: dict[ir.Value, bytes] = {}
        self._fused: dict[ir.Node, list[Step]] = {}
        self._reasons: dict[ir.Node, str] = {}

    def fused_steps(self, node: ir.Node) -> list[Step]:
        if node not in self._fused:
            self._fused[node] = self._first_steps(node, Order.FUSION)
        return self._fused[node]

    def steps_for(self, node: ir.Node) -> list[Step]:
        steps = (
            self.fused_steps(node)
            or self._first_steps(node, Order.SINGLE)
            or self._first_steps(node, Order.CHAIN)
        )
        return steps or [
            Step(None, list(dict.fromkeys(reads_of(node))), node.outputs, note=self._reason(node))
        ]

    def _first_steps(self, node: ir.Node, order: Order) -> list[Step]:
        for rule in _RULES.get((node.domain, node.op_type), {}).get(order, ()):
            try:
                if found := rule(self, node):
                    return [found] if isinstance(found, Step) else found
            except NoKernel as reason:
                self._reasons.setdefault(node, str(reason))
        return []

    def _reason(self, node: ir.Node) -> str:
        if node in self._reasons:
            return self._reasons[node]
        if (node.domain, node.op_type) not in _RULES:
            return f"{node.op_type} has no kernel"
        types = ", ".join(
            str(dtype_of(x) or x.type or "an unknown type") for x in node.inputs if x is not None
        )
        return f"no kernel of {node.op_type} takes ({types}) with these attributes"


Rule: TypeAlias = Callable[[Lowering, ir.Node], Step | list[Step] | None]
_RULES: dict[tuple[str, str], dict[Order, list[Rule]]] = {}


def lowering(*op_types: str, domain: str = "", order: Order = Order.SINGLE) -> Callable[[Rule], Rule]:
    """Register a rule. It gives the steps that end in the node's outputs, or None to pass."""

    def register(rule: Rule) -> Rule:
        for op_type in op_types:
            _RULES.setdefault((domain, op_type), defaultdict(list))[order].append(rule)
        return rule

    return register


def lowered_operators() -> Collection[tuple[str, str]]:
    """By domain and name. A composite among them is not decomposed."""
    return _RULES.keys()
