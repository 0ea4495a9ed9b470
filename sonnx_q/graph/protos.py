"""The parts of a ModelProto that onnx-ir cannot hold: sparse tensors and map types."""

import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from sonnx_q.errors import InvalidModelError, UnsupportedError

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto

MOST_NESTED = 30
DENOTATIONS = "denotations"
"""In a graph's `meta`: what its inputs and outputs stand for, by name. A new type would lose that."""
_HIDDEN_TYPE = "sonnx_q.type"
_GRAPH, _SPARSE = onnx.AttributeProto.GRAPH, onnx.AttributeProto.SPARSE_TENSOR


def _parts(model: onnx.ModelProto) -> tuple[list[Body], list[onnx.AttributeProto]]:
    """Every graph and function, and every attribute that is a sparse tensor."""
    bodies: list[Body] = []
    sparse: list[onnx.AttributeProto] = []
    level: list[Body] = [model.graph, *model.functions]
    for _ in range(MOST_NESTED + 1):
        bodies += level
        attributes = [a for body in level for node in body.node for a in node.attribute]
        sparse += [a for a in attributes if a.type == _SPARSE and not a.ref_attr_name]
        level = [a.g for a in attributes if a.type == _GRAPH]
    if level:
        raise UnsupportedError(f"subgraphs are nested more than {MOST_NESTED} deep")
    return bodies, sparse


def _declarations(bodies: list[Body]) -> Iterator[onnx.ValueInfoProto]:
    for body in bodies:
        yield from body.value_info
        if isinstance(body, onnx.GraphProto):
            yield from (*body.input, *body.output)


def _holds_a_map(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _holds_a_map(getattr(kind, which).elem_type)
    return which == "map_type"


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    try:
        onnx.checker.check_sparse_tensor(sparse)
        values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        dense = np.full(math.prod(shape), "" if values.dtype == object else 0, values.dtype)
        dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
    except (onnx.checker.ValidationError, ValueError, LookupError, TypeError, MemoryError) as error:
        raise InvalidModelError(f"sparse tensor {name!r} of shape {shape} cannot be read: {error}") from error
    return numpy_helper.from_array(dense.reshape(shape), name)


def readable(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model`, or a copy in which sparse tensors are dense and map types are hidden in metadata."""
    bodies, sparse = _parts(model)
    if not (
        sparse
        or any(isinstance(body, onnx.GraphProto) and body.sparse_initializer for body in bodies)
        or any(_holds_a_map(value.type) for value in _declarations(bodies))
    ):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    bodies, sparse = _parts(copy)
    for attribute in sparse:
        name = "value" if attribute.name == "sparse_value" else attribute.name
        attribute.CopyFrom(onnx.helper.make_attribute(name, _dense(attribute.sparse_tensor)))
    for body in bodies:
        if isinstance(body, onnx.GraphProto):
            body.initializer.extend(map(_dense, body.sparse_initializer))
            body.ClearField("sparse_initializer")
    for value in _declarations(bodies):
        if _holds_a_map(value.type):
            value.metadata_props.add(key=_HIDDEN_TYPE, value=value.type.SerializeToString().hex())
            value.ClearField("type")
    return copy


def declared_type(value: onnx.ValueInfoProto) -> onnx.TypeProto:
    hidden = (entry.value for entry in value.metadata_props if entry.key == _HIDDEN_TYPE)
    return next((onnx.TypeProto.FromString(bytes.fromhex(text)) for text in hidden), value.type)


def restore_map_types(model: onnx.ModelProto) -> None:
    for value in _declarations(_parts(model)[0]):
        for entry in [entry for entry in value.metadata_props if entry.key == _HIDDEN_TYPE]:
            value.type.CopyFrom(declared_type(value))
            value.metadata_props.remove(entry)


def stored_tensors(graph: Body) -> Iterator[onnx.TensorProto]:
    if isinstance(graph, onnx.GraphProto):
        yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from stored_tensors(attribute.g)
