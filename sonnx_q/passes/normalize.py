"""Bring a loaded model to the one form that the interpreter and the compiler read."""

from collections.abc import Collection, Container, Sequence
from functools import partial
from typing import TypeAlias

import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.graph.builder import Builder
from sonnx_q.graph.copying import CALLS, inline
from sonnx_q.graph.nodes import (
    attributes_of,
    constant_value,
    dtype_of,
    error_context,
    subgraphs_of,
    type_initializers,
)
from sonnx_q.ops.registry import OPERATORS, Operator, find
from sonnx_q.passes import functions, mixed_floats, subgraphs
from sonnx_q.passes.infer import declare_input
from sonnx_q.passes.opsets import stamp
from sonnx_q.passes.sharing import Computed, SharingBuilder

Kept: TypeAlias = Container[tuple[str, str]]
"""Operators, by domain and name."""


def normalize(
    model: ir.Model, overridden: Collection[str] = (), keep: Kept = (), share: bool = True
) -> ir.Graph:
    """In place: every node is a defined operator in its newest form, and every value has its inferred type.

    Values keep their names. An initializer that is listed as an input is a constant unless it is
    `overridden`, and only true inputs stay listed. The composite operators in `keep` stay whole.
    Without `share`, no two decompositions have a node in common.
    """
    graph = model.graph
    stamp(model)
    mixes = mixed_floats.may_mix_floats(model)
    declared = [y.dtype if isinstance(y.type, ir.TensorType) else None for y in graph.outputs]
    graph.inputs[:] = [x for x in graph.inputs if x.const_value is None or x.name in overridden]
    for value in graph.inputs:
        if value.const_value is not None:
            del graph.initializers[str(value.name)]
            value.const_value = None
        declare_input(value)
    _normalize_graph(graph, keep, share, mixes)
    if mixes:
        mixed_floats.cast_outputs(graph, declared)
    model.functions.clear()
    return graph


def _normalize_graph(graph: ir.Graph, keep: Kept, share: bool, mixes: bool) -> None:
    type_initializers(graph)
    computed: Computed | None = {} if share else None
    for node in list(graph):
        with error_context(node, InvalidModelError):
            if mixes:
                mixed_floats.match_operands(node, str, to_half=False)
            normalize_node(node, keep=keep, computed=computed, mixes=mixes)


def normalize_node(
    node: ir.Node,
    opset: int | None = None,
    keep: Kept = (),
    computed: Computed | None = None,
    mixes: bool = False,
) -> Sequence[ir.Value]:
    """Upgrade, expand or inline one node, infer its types, and give the values that stand for its outputs.

    The node is read in the form of `opset`, by default its own `version`, and without either in the newest.
    """
    opset, node.version = opset or node.version, None
    if node.op_type == "Constant" and (stored := _as_initializer(node)) is not None:
        return [stored]
    again = partial(normalize_node, keep=keep, computed=computed, mixes=mixes)
    if (function := _body_of(node, opset)) is not None:
        builder = Builder(node, again)
        return builder.replace_with(inline(builder, function))
    op, attributes = find(node.op_type, node.domain), attributes_of(node)
    upgrade = None if opset is None else op.upgrade_for(opset)
    form = upgrade or op.form
    form.check(attributes)
    is_kept = (op.domain, op.name) in keep and all(x is None or dtype_of(x) is not None for x in node.inputs)
    if upgrade is not None or (op.expands and not is_kept):
        form.check_operands(node.inputs)
        builder = (
            Builder(node, again) if upgrade or computed is None else SharingBuilder(node, again, computed)
        )
        return builder.replace_with(form([builder, *node.inputs], attributes, len(node.outputs)))
    form.check_input_count(len(node.inputs))
    if op.load_check is not None:
        op.load_check(*node.inputs, **form.defaults | attributes)
    for subgraph in subgraphs_of(node):
        subgraphs.type_body_inputs(node, subgraph)
        _normalize_graph(subgraph, keep, computed is not None, mixes)
    infer_node(node, op)
    return node.outputs


def _as_initializer(node: ir.Node) -> ir.Value | None:
    """A short cut for the usual Constant, since half of the nodes of many files are such."""
    attributes, graph = node.attributes.data, node.graph
    if (
        node.domain
        or node.inputs
        or len(node.outputs) != 1
        or attributes.keys() != {"value"}
        or CALLS in node.meta
    ):
        return None
    [y], tensor = node.outputs, attributes["value"].value
    if (
        type(tensor) is not ir.Tensor
        or not isinstance(graph, ir.Graph)
        or not y.name
        or y.name in graph.initializers
    ):
        return None
    stored = constant_value(tensor.numpy(), y.name)
    graph.register_initializer(stored)
    y.replace_all_uses_with(stored, replace_graph_outputs=True)
    graph.remove(node)
    return stored


def infer_node(node: ir.Node, op: Operator) -> None:
    """The types and shapes of its outputs, once its inputs and its subgraphs have theirs."""
    subgraphs.infer_leniently(node, op)
    _doubt_negative_sizes(node)
    if op.shape_rule is not None:
        op.shape_rule(node)
    if subgraphs_of(node):
        subgraphs.type_outputs(node)


def _doubt_negative_sizes(node: ir.Node) -> None:
    """ONNX infers them for a node that cannot run, which is no error in a branch that is never taken."""
    for y in node.outputs:
        if y.shape is not None and any(isinstance(n, int) and n < 0 for n in y.shape.dims):
            y.shape = None


def _body_of(node: ir.Node, opset: int | None) -> ir.Function | None:
    if CALLS in node.meta or (node.domain, node.op_type) in OPERATORS:
        return node.meta.get(CALLS)
    schema = functions.schema_with_body(node.op_type, node.domain, opset)
    return None if schema is None else functions.schema_body(node, schema)
