"""Which values are the same in every run, and what they hold."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array, is_float, is_integer
from sonnx_q.graph.nodes import ancestors, constant_value, subgraphs_of
from sonnx_q.graph.shapes import known_entries, rank_of, sizes_of
from sonnx_q.kernels.dispatch import dispatch_threshold
from sonnx_q.ops.interpreter import Interpreter
from sonnx_q.ops.registry import OPERATORS, Operator
from sonnx_q.passes.decompose import decomposed

NOT_FOLDED = "not_folded"
"""In a node's `meta`: run it each time, because its result is much larger than what it reads."""
_MOST_BYTES_CACHED = 1 << 14


def _can_fold(node: ir.Node) -> bool:
    """Whether constant inputs are enough to make a node's outputs constant."""
    op = OPERATORS.get((node.domain, node.op_type))
    return op is not None and not op.random and NOT_FOLDED not in node.meta and not subgraphs_of(node)


class Constants(Interpreter):
    """Answers for any value, of a subgraph too, when it is first asked. Later edits change no answer.

    For a graph that is not normalized, give its `opsets`.
    """

    def __init__(self, opsets: Mapping[str, int] | None = None) -> None:
        self._opsets = opsets
        self._is_constant: dict[ir.Value, bool] = {}
        self._cache: dict[ir.Value, Any] = {}

    def is_constant(self, value: ir.Value | None) -> bool:
        if value is None:
            return False
        if (answer := self._is_constant.get(value)) is None:
            answer = self._decide(value)
        return answer

    def _decide(self, value: ir.Value) -> bool:
        known, stack = self._is_constant, [value]  # no recursion: graphs are deep
        while stack:
            top = stack[-1]
            node = top.producer()
            if node is None:
                known[top] = top.const_value is not None
            elif (sizes := known_entries(top)) is not None:
                known[top], self._cache[top] = True, sizes
            else:
                doubtful = next((x for x in node.inputs if x is not None and not known.get(x)), None)
                if doubtful is not None and doubtful not in known:
                    stack.append(doubtful)
                    continue
                known[top] = doubtful is None and _can_fold(node)
            stack.pop()
        return known[value]

    def constant(self, value: ir.Value) -> Any:
        return self._cache[value] if value in self._cache else super().constant(value)

    def compute(
        self, node: ir.Node, op: Operator, inputs: list[Any], attributes: Mapping[str, Any]
    ) -> Sequence[Any]:
        """A composite, or an operator in an old form, is computed by its decomposition."""
        if self._opsets is not None:
            known = [None if x is None else constant_value(x, f"input {i}") for i, x in enumerate(inputs)]
            graph = decomposed(node, known, self._opsets.get(node.domain))
            for x in filter(None, known):  # a graph has cycles, so it would keep them until a collection
                x.const_value = None
        elif op.expands:
            if "decomposed" not in node.meta:
                typed = [
                    x and ir.val(f"input {i}", shape=x.shape, type=x.type) for i, x in enumerate(node.inputs)
                ]
                node.meta["decomposed"] = decomposed(node, typed)
            graph = node.meta["decomposed"]
        else:
            return super().compute(node, op, inputs, attributes)
        scope = dict(zip(graph.inputs, (x for x in inputs if x is not None), strict=True))
        results = iter(Interpreter().run(graph, scope))
        return [next(results) if y.name else None for y in node.outputs]

    def array(self, value: ir.Value) -> Array:
        """A constant's value. It must not be changed."""
        if value in self._cache:
            return self._cache[value]
        stored = value.producer() is None and value.const_value is not None
        [array] = [self.constant(value)] if stored else self.computed([value], {})
        if isinstance(array, np.ndarray) and array.nbytes <= _MOST_BYTES_CACHED:
            array = self._cache[value] = array.copy()
        return array

    def computed(self, wanted: Sequence[ir.Value], given: Mapping[ir.Value, Any]) -> list[Any]:
        """From `given` and from constants, by the definitions alone."""
        nodes = ancestors(wanted, lambda x: x in given or (self.is_constant(x) and x in self._cache))
        with dispatch_threshold(math.inf):
            return self.evaluate(nodes, dict(given), wanted)

    def scalar(self, value: ir.Value | None, beside: ir.Value | None = None) -> float | None:
        """A constant of one element, unless broadcasting it would raise the rank of `beside`."""
        if value is None or not self.is_constant(value):
            return None
        sizes = sizes_of(value)
        if sizes is None or any(n != 1 for n in sizes):
            return None
        if beside is not None and len(sizes) > (rank_of(beside) or 0):
            return None
        array = self.array(value)
        return float(array.reshape(())) if is_float(array.dtype) or is_integer(array.dtype) else None

    def integers(self, value: ir.Value | None) -> list[int] | None:
        if value is None or not self.is_constant(value) or (array := self.array(value)).ndim > 1:
            return None
        return array.reshape(-1).tolist()
