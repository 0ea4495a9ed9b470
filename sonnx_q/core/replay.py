"""Run a normalized graph node by node through `apply`."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from sonnx_q.core.apply import apply
from sonnx_q.core.registry import Operator, find
from sonnx_q.core.tape import no_record
from sonnx_q.core.tensor import Tensor, constant
from sonnx_q.errors import InputError, InvalidModelError, SonnxError
from sonnx_q.graph.nodes import attributes_of, captured_by, constant_of, describe, subgraphs_of


@contextmanager
def blaming(node: ir.Node, kind: type[SonnxError] = InputError) -> Iterator[None]:
    """Put the node's name on errors, and raise those that a malformed node provokes as `kind`."""
    try:
        yield
    except SonnxError as error:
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


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute as a definition receives it: a function from arrays to a list of arrays."""

    graph: ir.Graph
    captured: Mapping[ir.Value, Tensor]

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            raise InvalidModelError(f"the subgraph takes {len(self.graph.inputs)} inputs, not {len(inputs)}")
        scope = {
            **self.captured,
            **{x: constant(data) for x, data in zip(self.graph.inputs, inputs, strict=True)},
        }
        with no_record():
            return [y.data for y in replay(self.graph, scope)]


def read(value: ir.Value, scope: Mapping[ir.Value, Tensor]) -> Tensor:
    if value in scope:
        return scope[value]
    if value.const_value is None:
        raise InvalidModelError(f"value {value.name!r} is not defined")
    return constant(constant_of(value))


def _bound(node: ir.Node) -> tuple[Operator, dict[str, Any], dict[str, list[ir.Value]]]:
    """What a node needs at each call, worked out once: a loop body is replayed many times."""
    if "bound" not in node.meta:
        attributes = attributes_of(node)
        captures = {name: captured_by(a) for name, a in attributes.items() if isinstance(a, ir.Graph)}
        node.meta["bound"] = find(node.op_type, node.domain), attributes, captures
    return node.meta["bound"]


def can_fold(node: ir.Node) -> bool:
    """Whether constant inputs are enough to make a node's outputs constant."""
    return not find(node.op_type, node.domain).random and not any(True for _ in subgraphs_of(node))


def replay_node(node: ir.Node, scope: MutableMapping[ir.Value, Tensor]) -> None:
    """Apply one node to the values in `scope`, and add its outputs to them."""
    op, attributes, captures = _bound(node)
    with blaming(node):
        bodies = {n: Subgraph(attributes[n], {x: read(x, scope) for x in xs}) for n, xs in captures.items()}
        inputs = [None if x is None else read(x, scope) for x in node.inputs]
        scope.update(
            zip(node.outputs, apply(op, inputs, attributes | bodies, len(node.outputs)), strict=True)
        )


def replay(graph: ir.Graph, scope: MutableMapping[ir.Value, Tensor]) -> list[Tensor]:
    """The graph's outputs. `scope` holds its inputs and any overridden constants, and gains every value."""
    for node in graph:
        replay_node(node, scope)
    return [read(value, scope) for value in graph.outputs]
