"""Reading and making nodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError, SonnxError
from sonnx_q.formats.dtypes import Array, DType, numpy_type, onnx_type
from sonnx_q.graph.weights import array_of

_GRAPH, _TENSOR, _INTS = ir.AttributeType.GRAPH, ir.AttributeType.TENSOR, ir.AttributeType.INTS
_REPEATED_OFTEN = {ir.AttributeType.INT, _INTS, ir.AttributeType.STRING}


def describe(node: ir.Node) -> str:
    """The node as the user's file has it, for messages. A node made by a rewrite speaks for its origin."""
    if origin := node.meta.get("origin"):
        return str(origin)
    where = repr(node.name) if node.name else f"with output {node.outputs[0].name!r}" if node.outputs else ""
    return f"{node.op_type} node {where}"


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """Attributes as Python values: numbers, `str`, tuples, arrays and `ir.Graph`."""
    attributes: dict[str, Any] = {}
    for name, attribute in node.attributes.data.items():
        value = attribute.value
        if attribute.type is _TENSOR:
            value = array_of(value)
        attributes[name] = tuple(value) if isinstance(value, list) else value
    return attributes


def serialized_attributes(node: ir.Node) -> tuple[bytes, ...]:
    return tuple(
        _serialized(a.name, a.type, tuple(a.value) if a.type is _INTS else a.value)
        if a.type in _REPEATED_OFTEN and not a.is_ref()
        else ir.serde.serialize_attribute(a).SerializeToString()
        for a in node.attributes.data.values()
    )


@lru_cache(maxsize=1024)
def _serialized(name: str, kind: ir.AttributeType, value: Any) -> bytes:
    return ir.serde.serialize_attribute(ir.Attr(name, kind, value)).SerializeToString()


def make_attributes(attributes: Mapping[str, Any]) -> list[ir.Attr]:
    """The reverse of `attributes_of`. None stands for an attribute left out."""
    return [_attribute(name, value) for name, value in attributes.items() if value is not None]


def _attribute(name: str, value: Any) -> ir.Attr:
    """The common types come first, since onnx-ir is slow to infer them."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int):
        return ir.AttrInt64(name, int(value))
    if isinstance(value, float):
        return ir.AttrFloat32(name, value)
    if isinstance(value, tuple | list) and all(isinstance(n, int) for n in value):
        return ir.AttrInt64s(name, value)
    if isinstance(value, np.ndarray):
        return ir.AttrTensor(name, tensor_of(value))
    if isinstance(value, ir.TypeAndShape):
        return ir.AttrTypeProto(name, value)
    if callable(value):  # of an operator that no file holds
        return ir.Attr(name, ir.AttributeType.UNDEFINED, value)
    return ir.convenience.convert_attribute(name, value)


def tensor_of(array: Array, name: str | None = None) -> ir.TensorProtocol:
    if (dtype := onnx_type(array.dtype)) == ir.DataType.STRING:
        texts = [x.encode() if isinstance(x, str) else x for x in array.reshape(-1).tolist()]
        return ir.StringTensor(texts, shape=ir.Shape(array.shape), name=name)
    return ir.Tensor(array, dtype, name=name)


def constant_value(array: Array, name: str | None = None) -> ir.Value:
    tensor = tensor_of(array, name)
    return ir.Value(
        name=name, shape=ir.Shape(array.shape), type=ir.TensorType(tensor.dtype), const_value=tensor
    )


def type_initializers(graph: ir.Graph) -> None:
    """An initializer that cannot be overridden has the type and shape of its data."""
    for value in graph.initializers.values():
        if value.const_value is not None and not value.is_graph_input():
            value.type = ir.TensorType(value.const_value.dtype)
            value.shape = ir.Shape(value.const_value.shape.numpy())


def constant_of(value: ir.Value | None) -> Array | None:
    """The array behind a value that is known before the run."""
    return None if value is None or value.const_value is None else array_of(value.const_value)


def dtype_of(value: ir.Value | None) -> DType | None:
    """The element type of a value that is known to be a tensor."""
    kind = None if value is None else value.type
    return numpy_type(code) if isinstance(kind, ir.TensorType) and (code := kind.dtype) else None


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    if not (attributes := node.attributes.data):
        return []
    return [each.value for each in attributes.values() if each.type is _GRAPH and each.value is not None]


def nodes_of(graph: ir.Graph) -> list[ir.Node]:
    """A graph's nodes, and after them those of its subgraphs."""
    nodes = list(graph)
    for node in nodes:
        for subgraph in subgraphs_of(node):
            nodes.extend(subgraph)
    return nodes


def all_nodes(model: ir.Model) -> list[ir.Node]:
    """Those of the model's functions too."""
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return [node for graph in graphs for node in nodes_of(graph)]


def captured_by(graph: ir.Graph) -> list[ir.Value]:
    """The values of enclosing graphs that a subgraph reads, at any depth."""
    own = {*graph.inputs, *graph.initializers.values(), *(y for node in graph for y in node.outputs)}
    read = [x for node in graph for x in reads_of(node)] + list(graph.outputs)
    return list(dict.fromkeys(x for x in read if x not in own))


def reads_of(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and what its subgraphs capture."""
    captured = [x for graph in subgraphs_of(node) for x in captured_by(graph)]
    return [x for x in node.inputs if x is not None] + captured


def operands(node: ir.Node, count: int) -> list[Any]:
    """The first `count` inputs, with None for those left out."""
    return [*node.inputs, *[None] * count][:count]


def both_ways(node: ir.Node | None) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The operands of a commutative node, in each order."""
    if node is not None:
        a, b = operands(node, 2)
        yield from ((a, b), (b, a))


@contextmanager
def error_context(node: ir.Node, kind: type[SonnxError] = InputError) -> Iterator[None]:
    """Put the node's name on errors, and raise those that a malformed node provokes as `kind`."""
    try:
        yield
    except SonnxError as error:
        if str(error).startswith(f"{describe(node)}: "):  # by a node of its decomposition
            raise
        raise type(error)(f"{describe(node)}: {error}") from error.__cause__
    except (
        ValueError,
        LookupError,
        TypeError,
        ArithmeticError,
        AttributeError,
        MemoryError,
        ir.serde.SerdeError,
    ) as error:
        raise kind(f"{describe(node)}: {error}") from error


def ancestors(values: Iterable[ir.Value], is_known: Callable[[ir.Value], bool]) -> list[ir.Node]:
    """The nodes that lead from known values to `values`, each after those that it reads from."""
    done: dict[ir.Node, None] = {}
    entered: set[ir.Node] = set()

    def producers(reads: Iterable[ir.Value]) -> list[ir.Node]:
        nodes = (x.producer() for x in reads if not is_known(x))
        return [node for node in nodes if node is not None][::-1]

    stack = producers(values)
    while stack:
        if (node := stack[-1]) in entered:
            done.setdefault(stack.pop())
        else:
            entered.add(node)
            stack += producers(reads_of(node))
    return list(done)
