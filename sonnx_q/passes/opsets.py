"""Decide, for every node of a model, which definition it means, and refuse what is not understood."""

import graphlib
from collections import Counter
from functools import cache

import onnx_ir as ir

from sonnx_q.errors import InvalidModelError, UnsupportedError
from sonnx_q.graph.copying import CALLS
from sonnx_q.graph.nodes import describe, nodes_of
from sonnx_q.graph.repair import newest_opset
from sonnx_q.graph.schemas import schema_of
from sonnx_q.ops.registry import OPERATORS
from sonnx_q.passes.functions import schema_with_body

OLDEST_OPSET = 7
MOST_NESTED_CALLS = 64
MOST_INLINED_NODES = 1_000_000


def stamp(model: ir.Model) -> None:
    """Give each node the opset that it was written for, and each call of a model's function that function."""
    unknown: Counter[str] = Counter()
    for graph in _reached_graphs(model):
        for node in nodes_of(graph):
            node.version = opset = graph.opset_imports.get(node.domain) or newest_opset(node.domain)
            if (function := model.functions.get(node.op_identifier())) is not None:
                node.meta[CALLS] = function
            elif (node.domain, node.op_type) not in OPERATORS and not schema_with_body(
                node.op_type, node.domain, opset
            ):
                unknown[f"{node.domain}{'::' if node.domain else ''}{node.op_type}"] += 1
            elif objection := _objection(node.domain, node.op_type, opset):
                raise UnsupportedError(f"{describe(node)}: {objection}")
    if unknown:
        listed = ", ".join(f"{name} ({n} node{'s' * (n > 1)})" for name, n in sorted(unknown.items()))
        raise UnsupportedError(f"unknown operator{'s' * (len(unknown) > 1)}: {listed}")


@cache
def _objection(domain: str, op_type: str, opset: int) -> str | None:
    newest = newest_opset(domain)
    if not 1 <= opset <= newest:
        return f"opset {opset} of domain {domain or 'ai.onnx'!r} is not known; the newest is {newest}"
    if not domain and (oldest := schema_of(op_type, OLDEST_OPSET)) and oldest.since_version > opset:
        return f"opset {opset} is too old; {op_type} is understood from opset {oldest.since_version} on"
    return None


def _reached_graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the functions that it calls, once it is clear that inlining them ends."""
    if not model.functions:
        return [model.graph]
    graphs, callees = [model.graph], dict[ir.Graph, list[ir.Graph]]()
    for graph in graphs:
        if graph not in callees:
            functions = (model.functions.get(node.op_identifier()) for node in nodes_of(graph))
            callees[graph] = [function.graph for function in functions if function is not None]
            graphs += callees[graph]
    size, depth = dict[ir.Graph, int](), dict[ir.Graph, int]()
    try:
        for graph in graphlib.TopologicalSorter(callees).static_order():
            size[graph] = len(nodes_of(graph)) + sum(size[callee] for callee in callees[graph])
            depth[graph] = max((1 + depth[callee] for callee in callees[graph]), default=0)
    except graphlib.CycleError as error:
        names = sorted(f.name for f in model.functions.values() if f.graph in error.args[1])
        raise InvalidModelError(f"functions call themselves in a cycle: {', '.join(names)}") from None
    if depth[model.graph] > MOST_NESTED_CALLS:
        raise UnsupportedError(f"function calls are nested more than {MOST_NESTED_CALLS} deep")
    if size[model.graph] > MOST_INLINED_NODES:
        raise UnsupportedError(f"the functions expand to more than {MOST_INLINED_NODES:,} nodes")
    return list(callees)
