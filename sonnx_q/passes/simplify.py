"""Remove what stands between the nodes of a pattern: identities, common subexpressions and dead nodes.

onnx-ir's passes for these leave out subgraphs or equal constants, and one walk here does all of them.
"""

from collections import ChainMap
from collections.abc import Hashable, MutableMapping

import onnx_ir as ir

from sonnx_q.formats.dtypes import E5M2
from sonnx_q.graph.edit import is_read
from sonnx_q.graph.nodes import constant_value, dtype_of, operands, subgraphs_of
from sonnx_q.graph.shapes import entries_of, known_entries, sizes_of
from sonnx_q.ops.registry import attributes, find

_OPAQUE = (ir.AttributeType.TENSOR, ir.AttributeType.TYPE_PROTO)
_MOST_COMPARED = 64  # entries of a constant; larger ones are equal only to themselves


def simplify(graph: ir.Graph) -> None:
    """In place, on a normalized graph. Inner values may lose their names."""
    remove_dead_nodes(graph)
    _merge(graph, ChainMap(), {})
    remove_dead_nodes(graph)


def remove_dead_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if any(map(is_read, node.outputs)):
            for body in subgraphs_of(node):
                remove_dead_nodes(body)
            continue
        for body in subgraphs_of(node):  # or its nodes would go on counting as readers
            body.outputs.clear()
            remove_dead_nodes(body)
        graph.remove(node, safe=True)


def _merge(
    graph: ir.Graph, seen: ChainMap[Hashable, ir.Node], keys: MutableMapping[ir.Value | None, Hashable]
) -> None:
    """A node that makes a graph's output stays, since an output must belong to its graph."""
    for node in graph:
        if bodies := subgraphs_of(node):
            for body in bodies:
                _merge(body, seen.new_child(), keys)
        elif not node.outputs or any(y.is_graph_output() for y in node.outputs):
            continue
        elif (same := passed_on(node) or _as_constant(node.outputs[0], graph)) is not None:
            node.outputs[0].replace_all_uses_with(same)
        elif (key := _key(node, keys)) is not None and (twin := seen.setdefault(key, node)) is not node:
            for own, other in zip(node.outputs, twin.outputs, strict=True):
                own.replace_all_uses_with(other)


def passed_on(node: ir.Node) -> ir.Value | None:
    """The input, if the node gives it back as it is."""
    if node.domain:
        return None
    x, _, training = operands(node, 3)
    match node.op_type:
        case "Identity":
            return x
        case "Cast" if x.type is not None and x.type == node.outputs[0].type and dtype_of(x) != E5M2:
            return x  # a saturating Cast changes the infinities of E5M2
        case "Dropout" if training is None and not any(map(is_read, node.outputs[1:])):
            return x
        case "Transpose" if (sizes := sizes_of(x)) is not None and attributes(node)["perm"] == tuple(
            range(len(sizes))
        ):
            return x
    return None


def _as_constant(value: ir.Value, graph: ir.Graph) -> ir.Value | None:
    """Sizes that inference knows need no Shape node, which would count as a reader."""
    if (entries := known_entries(value)) is None:
        return None
    constant = constant_value(entries, value.name)
    graph.register_initializer(constant)
    return constant


def _key(node: ir.Node, keys: MutableMapping[ir.Value | None, Hashable]) -> Hashable | None:
    """Equal for two nodes that compute the same."""
    entries = entries_of(node.outputs[0])
    if entries is not None and len(node.outputs) == 1 and None not in entries.flat:
        # The same sizes, whichever tensor they are read from.
        return node.outputs[0].dtype, entries.shape, tuple(entries.flat)
    settings = node.attributes.data.values()
    if find(node.op_type, node.domain).random or any(a.type in _OPAQUE for a in settings):
        return None
    for x in node.inputs:
        if x not in keys:
            tensor = None if x is None else x.const_value
            is_small = (
                tensor is not None and tensor.size <= _MOST_COMPARED and tensor.dtype != ir.DataType.STRING
            )
            keys[x] = (
                (tensor.dtype, tensor.shape.numpy(), tensor.tobytes())
                if tensor is not None and is_small
                else x
            )
    options = sorted((a.name, repr(a.value)) for a in settings)  # repr tells 0.0 from -0.0
    asked = tuple(bool(y.name) for y in node.outputs)
    return node.domain, node.op_type, tuple(keys[x] for x in node.inputs), tuple(options), asked
