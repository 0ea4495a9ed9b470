"""Recognise one constant in several graphs that were loaded from one model, without reading its weights."""

import hashlib

import onnx_ir as ir

from sonnx_q.compiler.registry import Lowering
from sonnx_q.graph.nodes import ancestors, serialized_attributes
from sonnx_q.graph.shapes import known_entries, sizes_of
from sonnx_q.graph.weights import VIEW_OF

_SCOPE = "scope"


def name_scopes(graph: ir.Graph, path: str = "") -> None:
    """Two subgraphs may each have a weight of one name. The nodes that hold them tell them apart."""
    for value in graph.initializers.values():
        value.meta[_SCOPE] = path
    for node in graph:
        for name, attribute in node.attributes.data.items():
            if isinstance(attribute.value, ir.Graph):
                name_scopes(attribute.value, f"{path}/{node.name!r}.{name}")


def fingerprint(lowering: Lowering, value: ir.Value | None) -> bytes:
    """Two constants with one fingerprint are equal."""
    if value is None:
        return b""
    known = lowering.fingerprints

    def of(x: ir.Value | None) -> bytes:
        if x is not None and x not in known:
            known[x] = _of_leaf(lowering, x)
        return b"" if x is None else known[x]

    def is_leaf(x: ir.Value) -> bool:
        return x in known or known_entries(x) is not None

    for node in ancestors([value], is_leaf):
        settings = serialized_attributes(node)
        parts = node.domain, node.op_type, settings, len(node.outputs), [of(x) for x in node.inputs]
        known.update({y: _digest(parts, position) for position, y in enumerate(node.outputs)})
    return of(value)


def _of_leaf(lowering: Lowering, value: ir.Value) -> bytes:
    kind = str(value.type), sizes_of(value)
    if VIEW_OF in value.meta:
        return _digest(kind, fingerprint(lowering, value.meta[VIEW_OF]))
    if isinstance(value.const_value, ir.LazyTensor):  # still in the model's file or proto
        return _digest(kind, value.meta[_SCOPE], value.name)
    array = lowering.array(value)
    distinct = array[..., *(slice(None if stride else 1) for stride in array.strides)]  # it may be broadcast
    contents = distinct.tolist() if array.dtype == object else hashlib.sha256(distinct.tobytes()).digest()
    return _digest(kind, distinct.shape, contents)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
