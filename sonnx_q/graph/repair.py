"""Mend the flaws of real files that leave their meaning plain, and refuse the rest."""

import graphlib
import itertools
import logging
from collections.abc import Sequence
from functools import cache

import onnx
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.nodes import describe, reads_of, subgraphs_of

log = logging.getLogger("sonnx_q.repair")
"""A repair of something that ONNX forbids is a warning; the rest is information."""

_ALIAS = "ai.onnx"


@cache
def newest_opset(domain: str) -> int:
    return {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}.get(
        domain, 1
    )


def repair(model: ir.Model) -> None:
    """In place. Afterwards nodes are sorted and uniquely named, and each one's domain is imported."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        nodes, moved = sort(graph)
        if moved:
            log.warning("sorted the nodes of graph %r, which were out of order", graph.name)
        _name_nodes(nodes)
        _import_domains(nodes, graph.opset_imports, model)


def sort(graph: ir.Graph) -> tuple[list[ir.Node], bool]:
    """Put the nodes in an order in which they can run. Gives them all, nested too, and whether any moved."""
    nodes: list[ir.Node] = []
    if _in_order(graph, set(), nodes):
        return nodes, False
    try:
        graph.sort()
    except ValueError as error:
        raise InvalidModelError(f"the graph has a cycle: {_cycle(nodes)}") from error
    return nodes, True


def _in_order(graph: ir.Graph, defined: set[ir.Value], nodes: list[ir.Node]) -> bool:
    ordered = True
    defined.update(graph.inputs, graph.initializers.values())
    for node in graph:
        nodes.append(node)
        for x in node.inputs:
            if x is not None and x not in defined:
                if x.producer() is None:
                    raise InvalidModelError(f"{describe(node)} reads {x.name!r}, which nothing defines")
                ordered = False
        for subgraph in subgraphs_of(node):
            ordered &= _in_order(subgraph, defined, nodes)
        defined.update(node.outputs)
    for y in graph.outputs:
        if y not in defined:
            raise InvalidModelError(f"nothing defines the output {y.name!r} of graph {graph.name!r}")
    return ordered


def _cycle(nodes: Sequence[ir.Node]) -> str:
    producers = {node: [x.producer() for x in reads_of(node)] for node in nodes}
    try:
        graphlib.TopologicalSorter(producers).prepare()
    except graphlib.CycleError as error:
        return " -> ".join(map(describe, error.args[1][:10]))
    return "its nodes cannot be ordered"


def _name_nodes(nodes: Sequence[ir.Node]) -> None:
    taken, numbers = {node.name for node in nodes}, itertools.count()
    seen: set[tuple[int, str]] = set()
    unnamed = repeated = 0
    for node in nodes:
        if node.name and (key := (id(node.graph), node.name)) not in seen:
            seen.add(key)
            continue
        unnamed, repeated = unnamed + (not node.name), repeated + bool(node.name)
        node.meta["origin"] = describe(node)  # messages keep to what the user's file says
        names = (f"{node.name or node.op_type}_{number}" for number in numbers)
        node.name = next(name for name in names if name not in taken)
    if unnamed:
        log.info("named %d unnamed nodes", unnamed)
    if repeated:
        log.warning("renamed %d nodes that had the name of another", repeated)


def _import_domains(nodes: Sequence[ir.Node], opsets: dict[str, int], model: ir.Model) -> None:
    if _ALIAS in opsets:
        opsets.setdefault("", opsets.pop(_ALIAS))
        log.info("read the domain %r as the default domain", _ALIAS)
    for node in nodes:
        if bytes in (type(node.op_type), type(node.domain)):  # which is how protobuf hands over bad UTF-8
            raise InvalidModelError(f"{describe(node)} has a damaged operator name")
        if not node.domain and node.op_type.startswith("TRT_"):
            node.domain = "trt"
            log.info("moved %s to the domain 'trt'", describe(node))
        if node.domain not in opsets:
            before_opsets = 0 < model.ir_version < 3
            assumed = 1 if before_opsets else newest_opset(node.domain)
            opsets[node.domain] = model.opset_imports.get(node.domain, assumed)
            log.warning("domain %r is not imported; assumed opset %d", node.domain, opsets[node.domain])
