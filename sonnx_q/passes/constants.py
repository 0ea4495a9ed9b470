"""Which values are the same in every run, and what they hold."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array, is_float, is_integer
from sonnx_q.graph.nodes import ancestors, subgraphs_of
from sonnx_q.graph.shapes import entries_of, rank_of, sizes_of
from sonnx_q.kernels.dispatch import dispatch_threshold
from sonnx_q.ops.interpreter import Interpreter
from sonnx_q.ops.registry import OPERATORS

NOT_FOLDED = "not_folded"
"""In a node's `meta`: run it each time, because its result is much larger than what it reads."""
_MOST_BYTES_CACHED = 1 << 14


def _can_fold(node: ir.Node) -> bool:
    """Whether constant inputs are enough to make a node's outputs constant."""
    op = OPERATORS.get((node.domain, node.op_type))
    return op is not None and not op.random and NOT_FOLDED not in node.meta and not list(subgraphs_of(node))


def _known_sizes(value: ir.Value) -> Array | None:
    """Inference knows some shapes whole, though the tensors that have them vary."""
    entries = value.meta.get("entries")
    if entries is None or entries_of(value) is None or not all(isinstance(n, int) for n in entries.flat):
        return None
    return entries.astype(np.int64)


class Constants(Interpreter):
    """Answers for any value, of a subgraph too, when it is first asked. Later edits change no answer."""

    def __init__(self) -> None:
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
            elif (sizes := _known_sizes(top)) is not None:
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

    def array(self, value: ir.Value) -> Array:
        """A constant's value. It may be a view of a file."""
        if value in self._cache:
            return self._cache[value]
        [array] = self.computed([value], {})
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
