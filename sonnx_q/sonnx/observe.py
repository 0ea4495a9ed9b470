"""Watch a model's inner values go by, without holding them all."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

import sonnx_q.ops  # noqa: F401 (registers the operators)
from sonnx_q.core.normalize import normalize
from sonnx_q.core.registry import find
from sonnx_q.core.replay import Subgraph, blaming, can_fold, constant, read, replay_node
from sonnx_q.core.tape import no_record
from sonnx_q.core.tensor import Tensor
from sonnx_q.errors import InputError
from sonnx_q.graph.nodes import attributes_of, captured_by, reads_of, subgraphs_of
from sonnx_q.sonnx.feeds import Port, by_name

Callback = Callable[[str, Any], Any]


@dataclass(frozen=True)
class _WatchedSubgraph(Subgraph):
    inner: Callback

    def __call__(self, *inputs: Any) -> list[Any]:
        scope = {**self.captured, **dict(zip(self.graph.inputs, map(constant, inputs), strict=True))}
        self._show(self.graph.inputs, scope)
        for node in self.graph:
            _replay_watched(node, scope, self.inner)
            self._show(node.outputs, scope)
        return [read(y, scope).data for y in self.graph.outputs]

    def _show(self, values: Sequence[ir.Value], scope: dict[ir.Value, Tensor]) -> None:
        for value in values:
            if value.name:
                self.inner(value.name, scope[value].data)


def _replay_watched(node: ir.Node, scope: dict[ir.Value, Tensor], inner: Callback | None) -> None:
    if inner is None or not any(True for _ in subgraphs_of(node)):
        replay_node(node, scope)
        return
    attributes = attributes_of(node)
    for name, body in attributes.items():
        if isinstance(body, ir.Graph):
            attributes[name] = _WatchedSubgraph(body, {x: read(x, scope) for x in captured_by(body)}, inner)
    with blaming(node):
        inputs = [None if x is None else read(x, scope).data for x in node.inputs]
        outputs = find(node.op_type, node.domain).compute(inputs, attributes, len(node.outputs))
    scope.update(zip(node.outputs, map(constant, outputs), strict=True))


class Observer:
    """Takes over a model, such as `Source(path).model()`, and replays its main graph node by node.

    `graph` is the normalized graph. Values keep their names in it; expansions add some of their own.
    """

    def __init__(self, model: ir.Model) -> None:
        self._ports = {str(x.name): Port(x) for x in model.graph.inputs if x.const_value is None}
        self.graph = normalize(model)
        self._fixed_nodes: set[ir.Node] = set()
        self._fixed: dict[ir.Value, Tensor] = {}  # what those nodes gave: a weight is dequantized only once
        last_reader: dict[ir.Value, ir.Node] = {}
        for node in self.graph:
            reads = reads_of(node)
            last_reader |= dict.fromkeys([*reads, *node.outputs], node)
            if can_fold(node) and all(map(self.is_constant, reads)):
                self._fixed_nodes.add(node)
        self._ending_at: dict[ir.Node, list[ir.Value]] = {}
        for value, node in last_reader.items():
            self._ending_at.setdefault(node, []).append(value)

    def is_constant(self, value: ir.Value) -> bool:
        """Whether a value of `graph` is the same for every feed."""
        return value.const_value is not None or value.producer() in self._fixed_nodes

    def accept(self, feed: Any) -> dict[str, Any]:
        """A list, dict or single array as a checked dict of the model's inputs."""
        given = by_name(feed, self._ports, list(self._ports))
        return {
            name: port.accept(x.data if isinstance(x := given[name], Tensor) else x)
            for name, port in self._ports.items()
        }

    def accept_all(self, feeds: Any, what: str) -> Iterator[dict[str, Any]]:
        """Each of an iterable of feeds, of which there must be one. A dict or an array is a single feed."""
        if isinstance(feeds, Mapping | np.ndarray | Tensor):
            feeds = [feeds]
        if isinstance(feeds, str | bytes) or not (
            isinstance(feeds, Iterable) or hasattr(feeds, "__getitem__")
        ):
            raise InputError(f"{what} is a {type(feeds).__name__}; expected an iterable of feeds")
        index = -1
        for index, feed in enumerate(feeds):
            try:
                yield self.accept(feed)
            except InputError as error:
                raise InputError(f"feed {index} of {what}: {error}") from error
        if index < 0:
            raise InputError(f"{what} is empty; expected feeds for {', '.join(map(repr, self._ports))}")

    def values(
        self, feed: Any, swap: Callback | None = None, inner: Callback | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Yield `(name, value)` for the inputs, each node's outputs, and outputs that are initializers.

        Values are read-only. Nothing is computed ahead, so stopping early saves the rest of the work.
        With `swap`, later nodes read `swap(name, value)` in place of the value that was yielded.
        `inner(name, value)` is called for the inputs and node outputs of subgraphs, on every iteration.
        """
        scope: dict[ir.Value, Tensor] = {}

        def show(value: ir.Value) -> Iterator[tuple[str, Any]]:
            if value.name:
                name, data = value.name, read(value, scope).data
                yield name, data
                if swap is not None:
                    scope[value] = constant(swap(name, data))

        accepted = self.accept(feed)
        for value in self.graph.inputs:
            scope[value] = constant(accepted[str(value.name)])
            yield from show(value)
        for node in self.graph:
            self._compute(node, scope, inner)
            for value in node.outputs:
                yield from show(value)
            for value in self._ending_at.get(node, ()):
                scope.pop(value, None)
        for value in self.graph.outputs:
            if value.producer() is None and value.const_value is not None:
                yield from show(value)

    def _compute(self, node: ir.Node, scope: dict[ir.Value, Tensor], inner: Callback | None) -> None:
        with no_record():
            if node not in self._fixed_nodes:
                _replay_watched(node, scope, inner)
                return
            if node.outputs[0] not in self._fixed:
                replay_node(node, self._fixed)
        scope.update({y: self._fixed[y] for y in node.outputs})
