"""Bring a loaded model to where its nodes can be sorted into high and low precision."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.graph.edit import DERIVED_FROM
from sonnx_q.graph.nodes import describe, nodes_of, subgraphs_of
from sonnx_q.graph.schemas import schema_of
from sonnx_q.ops.registry import OPERATORS
from sonnx_q.passes.annotate import annotate
from sonnx_q.passes.inline import inline_functions
from sonnx_q.passes.raise_opset import raise_opset

_PLUGIN_DOMAIN = "trt.plugins"
_OPSET_OF_HALF_SCALES = 19

Lineage = list[tuple[str, str]]


def prepare(model: ir.Model, min_opset: int, custom_ops: Collection[str], has_plugins: bool) -> None:
    """In place: functions are inlined, values have their types, and the opset is high enough."""
    inline_functions(model)
    graph, nodes = model.graph, nodes_of(model.graph)
    if model.ir_version < 4:  # each initializer had to be an input, so none was meant as one
        graph.inputs[:] = [x for x in graph.inputs if not x.is_initializer()]
    for node in nodes:
        if not node.domain and is_unknown(node, model.opset_imports):
            if not (has_plugins or node.op_type in custom_ops):
                raise UnsupportedError(f"{describe(node)} is no ONNX operator; name it in custom_ops")
            node.domain = _PLUGIN_DOMAIN
            model.opset_imports.setdefault(_PLUGIN_DOMAIN, 1)
    annotate(model)
    if any(not node.domain and node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in nodes):
        min_opset = max(min_opset, _OPSET_OF_HALF_SCALES)
    if model.opset_imports.get("", 0) < min_opset:
        raise_opset(model, min_opset)
        annotate(model)


def is_unknown(node: ir.Node, opsets: dict[str, int]) -> bool:
    schema = schema_of(node.op_type, opsets[node.domain], node.domain)
    return schema is None and (node.domain, node.op_type) not in OPERATORS


def lineages(graph: ir.Graph, outer: Lineage | None = None) -> Iterator[tuple[ir.Node, Lineage]]:
    """Each node with the names and types that it answers to: its own, then of the calls and nodes around."""
    for node in graph:
        lineage = [(str(node.name), node.op_type), *reversed(node.meta.get(DERIVED_FROM, ())), *(outer or [])]
        yield node, lineage
        for subgraph in subgraphs_of(node):
            yield from lineages(subgraph, lineage)


def names_in(given: Collection[str] | None, label: str) -> list[str]:
    """A copy of a caller's list. A bare string would be read letter by letter."""
    try:
        names = [] if given is None else list(given)
    except TypeError:
        names = None
    if isinstance(given, str) or names is None or not all(isinstance(name, str) for name in names):
        raise InputError(f"{label} is {given!r}; expected a list of strings")
    return names
