"""Inferred types and shapes on a graph as its author wrote it, for tools that write it out again."""

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from sonnx_q.errors import InvalidModelError, UnsupportedError
from sonnx_q.graph.nodes import error_context, subgraphs_of
from sonnx_q.graph.schemas import parameter_at, schema_of
from sonnx_q.passes.normalize import normalize_node
from sonnx_q.passes.subgraphs import type_body_inputs

Mend = Callable[[ir.Node], None]

_MOST_SHOWN = 4096  # a constant with more entries is a weight, on which no type or shape depends


def annotate(model: ir.Model, mend: Mend | None = None) -> None:
    """In place. What the file declares stays only where nothing can be inferred, as for a custom operator.

    `mend` is shown each node once its inputs have their types, and may give it other inputs.
    """
    _annotate_graph(model.graph, model.opset_imports, mend)


def _annotate_graph(graph: ir.Graph, opsets: Mapping[str, int], mend: Mend | None) -> None:
    for value in graph.initializers.values():
        if value.const_value is not None and not (value.is_graph_input() and value.type and value.shape):
            value.type = ir.TensorType(value.const_value.dtype)
            value.shape = ir.Shape(value.const_value.shape.numpy())
    for node in list(graph):
        if mend is not None:
            mend(node)
        if subgraphs_of(node):
            _annotate_bodies(node, opsets, mend)
            continue
        for output, found in zip(node.outputs, infer_outputs(node, opsets), strict=False):
            if found.type is not None:
                output.type = found.type
            if found.shape is not None and not _agree(output.shape, found.shape):
                output.shape = ir.Shape([n if isinstance(n, int) else None for n in found.shape])
        for output in node.outputs:
            if output.type is None and output.name:
                output.type = _type_its_readers_imply(output, opsets)


def _type_its_readers_imply(value: ir.Value, opsets: Mapping[str, int]) -> ir.TypeProtocol | None:
    """For the result of a custom operator: look for a typed value that a schema gives the same type."""
    pending, seen = [value], {value}
    while pending:
        for node, position in pending.pop().uses():
            schema = schema_of(node.op_type, opsets.get(node.domain, 1), node.domain)
            if schema is None or not (own := parameter_at(schema.inputs, position)).is_homogeneous:
                continue
            for values, parameters in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
                for i, peer in enumerate(values):
                    if peer is None or peer in seen or parameter_at(parameters, i).type_str != own.type_str:
                        continue
                    if peer.type is not None:
                        return peer.type
                    seen.add(peer)
                    pending.append(peer)
    return None


def _agree(declared: ir.Shape | None, found: ir.Shape) -> bool:
    if declared is None or len(declared) != len(found):
        return False
    return all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(declared, found, strict=True)
    )


def _annotate_bodies(node: ir.Node, opsets: Mapping[str, int], mend: Mend | None) -> None:
    for body in subgraphs_of(node):
        declared = [x.shape for x in body.inputs]
        type_body_inputs(node, body)
        for x, shape in zip(body.inputs, declared, strict=True):
            x.shape = shape
        _annotate_graph(body, opsets, mend)
        if not node.domain and node.op_type in ("If", "Loop", "Scan"):
            for output, result in zip(reversed(node.outputs), reversed(body.outputs), strict=False):
                output.type = result.type or output.type


def infer_outputs(
    node: ir.Node, opsets: Mapping[str, int], dtypes: Mapping[int, ir.DataType] | None = None
) -> Sequence[ir.Value]:
    """Stand-ins for a node's outputs, typed as they would be if the inputs at some positions had `dtypes`.

    There are none if the operator or the type of an input is not known.
    """
    if any(x is not None and x.type is None for x in node.inputs):
        return ()
    inputs = [x and _stand_in(x, i, (dtypes or {}).get(i)) for i, x in enumerate(node.inputs)]
    outputs = [ir.Value(name=y.name) for y in node.outputs]
    copy = ir.Node(
        node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, name=node.name
    )
    ir.Graph([x for x in inputs if x is not None], [], nodes=[copy], opset_imports=dict(opsets))
    try:
        with error_context(node, InvalidModelError):
            return normalize_node(copy, opsets.get(node.domain, 1))
    except UnsupportedError:
        return ()


def _stand_in(value: ir.Value, position: int, dtype: ir.DataType | None) -> ir.Value:
    copy = ir.Value(name=f"input {position}", type=value.type, shape=value.shape)
    if dtype is not None and dtype != value.dtype:
        copy.type = ir.TensorType(dtype)
    elif (tensor := ir.convenience.get_const_tensor(value)) is not None and tensor.size <= _MOST_SHOWN:
        copy.const_value = tensor
    return copy
