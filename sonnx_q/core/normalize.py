"""Bring a loaded model to the one form that replay and the runtime read."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from sonnx_q.core.builder import Builder
from sonnx_q.core.infer import declare_input, infer
from sonnx_q.core.registry import find
from sonnx_q.core.replay import blaming
from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.nodes import attributes_of, subgraphs_of


def normalize(model: ir.Model, overridden: Collection[str] = ()) -> ir.Graph:
    """In place: every node is a defined operator in its newest form, and every value has its inferred type.

    Values keep their names. An initializer that is listed as an input is a constant unless it is
    `overridden`, and only true inputs stay listed.
    """
    graph = model.graph
    for value in list(graph.inputs):
        if value.const_value is not None and value.name not in overridden:
            graph.inputs.remove(value)
            continue
        if value.const_value is not None:
            del graph.initializers[str(value.name)]
            value.const_value = None
        declare_input(value)
    _normalize_graph(graph, model.opset_imports)
    return graph


def _normalize_graph(graph: ir.Graph, opsets: Mapping[str, int]) -> None:
    for value in graph.initializers.values():
        if value.const_value is not None:
            value.type = ir.TensorType(value.const_value.dtype)
            value.shape = ir.Shape(value.const_value.shape.numpy())
    for node in list(graph):
        with blaming(node, InvalidModelError):
            for subgraph in subgraphs_of(node):
                for value in subgraph.inputs:
                    value.shape = None  # it may change from one iteration to the next
                _normalize_graph(subgraph, opsets)
            settle(node, opsets.get(node.domain, 1))


def settle(node: ir.Node, opset: int | None = None) -> Sequence[ir.Value]:
    """Upgrade or expand one node, infer its types, and give the values that now stand for its outputs."""
    op, attributes = find(node.op_type, node.domain), attributes_of(node)
    upgrade = None if opset is None else op.upgrade_for(opset)
    form = upgrade or op.form
    form.check(attributes)
    if upgrade is None and not op.expands:
        infer(node, op)
        return node.outputs
    builder = Builder(node, settle)
    return builder.replace_with(form([builder, *node.inputs], attributes, len(node.outputs)))
