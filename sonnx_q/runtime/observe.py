"""Watch a model's inner values go by, without holding them all."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from sonnx_q.errors import InputError
from sonnx_q.graph.nodes import reads_of
from sonnx_q.ops.interpreter import Interpreter, Scope
from sonnx_q.passes.constants import Constants
from sonnx_q.passes.normalize import normalize
from sonnx_q.runtime.feeds import Port, by_name

Callback = Callable[[str, Any], Any]


class _Watching(Interpreter):
    """Shows the values of subgraphs to `inner`, and keeps in `fixed` what constant nodes give."""

    def __init__(self, is_constant: Callable[[ir.Value], bool], fixed: Scope, inner: Callback | None) -> None:
        self._is_constant, self._fixed, self._inner = is_constant, fixed, inner

    def step(self, node: ir.Node, scope: Scope) -> None:
        if not all(map(self._is_constant, [*reads_of(node), *node.outputs])):
            return super().step(node, scope)
        if node.outputs[0] not in self._fixed:
            self._fixed.update({x: scope[x] for x in reads_of(node) if x in scope and x not in self._fixed})
            super().step(node, self._fixed)
        return scope.update({y: self._fixed[y] for y in node.outputs})

    def run(self, graph: ir.Graph, scope: Scope) -> list[Any]:
        self._show(graph.inputs, scope)
        for node in self.walk(list(graph), scope, graph.outputs):
            self._show(node.outputs, scope)
        return [self.read(y, scope) for y in graph.outputs]

    def _show(self, values: Sequence[ir.Value], scope: Scope) -> None:
        for value in values:
            if value.name and self._inner:
                self._inner(value.name, scope[value])


class Observer:
    """Takes over a model, such as `Source(path).model()`, and replays its main graph node by node.

    `graph` is the normalized graph. Values keep their names in it; expansions add some of their own.
    """

    def __init__(self, model: ir.Model) -> None:
        self._ports = {str(x.name): Port(x) for x in model.graph.inputs if x.const_value is None}
        self.graph = normalize(model)
        self.is_constant = Constants().is_constant
        self._fixed: Scope = {}  # what constant nodes gave: a weight is dequantized only once

    def accept(self, feed: Any) -> dict[str, Any]:
        """A list, dict or single array as a checked dict of the model's inputs."""
        given = by_name(feed, self._ports, list(self._ports))
        return {name: port.accept(given[name]) for name, port in self._ports.items()}

    def accept_all(self, feeds: Any, what: str) -> Iterator[dict[str, Any]]:
        """Each of an iterable of feeds, of which there must be one. A dict or an array is a single feed."""
        if isinstance(feeds, Mapping) or hasattr(feeds, "__array__"):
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

        scope: Scope = {}
        interpreter = _Watching(self.is_constant, self._fixed, inner)

        def show(value: ir.Value) -> Iterator[tuple[str, Any]]:
            if value.name:
                name, data = value.name, interpreter.read(value, scope)
                yield name, data
                if swap is not None:
                    scope[value] = swap(name, data)

        accepted = self.accept(feed)
        for value in self.graph.inputs:
            scope[value] = accepted[str(value.name)]
            yield from show(value)
        for node in interpreter.walk(list(self.graph), scope, ()):
            for value in node.outputs:
                yield from show(value)
        for value in self.graph.outputs:
            if value.producer() is None and value.const_value is not None:
                yield from show(value)
