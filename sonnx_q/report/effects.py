"""What each layer's own error does to the outputs, from a few backward passes through the original.

For a random direction v of the outputs y, and g the gradient of v'y at a layer with the error e, (g'e)^2 is
on average the squared error of y. For logits, v has the covariance of the softmax, which makes it twice the
KL divergence. Where e is noise, sum(g^2 e^2) has the same mean and far less variance.

It calls the gradient rules itself, since the tape would hold all weights and activations at once.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.eager.record import tuple_length
from sonnx_q.errors import SonnxError
from sonnx_q.formats.dtypes import FLOAT32, Array, is_float_tensor
from sonnx_q.graph.nodes import subgraphs_of
from sonnx_q.graph.spool import Spool
from sonnx_q.ops.registry import attributes, find
from sonnx_q.report.outputs import are_logits, log_softmax
from sonnx_q.report.progress import Tracker
from sonnx_q.runtime.observe import Observer

_PASSES = 4
_BEYOND_CHANCE = 4  # noise takes the mean of four (g'e)^2 to 4 times its expectation once in 300
_SMALLEST_MASK = 1e30


class Effects:
    """Measured on one feed, and scaled to the errors of all."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._are_logits = spool, False
        self._sums: dict[str, Array] = defaultdict(lambda: np.zeros(2))
        """Over the passes, for an error of norm 1: sum(g^2 e^2) and (g'e)^2."""

    def note(self, name: str, expected: Array, found: Array) -> None:
        with np.errstate(all="ignore"):
            error = np.nan_to_num(np.subtract(found, expected, dtype=FLOAT32), posinf=0, neginf=0)
            self._spool[name] = error / np.float32(np.linalg.norm(error.astype(float)) or 1)

    def of(self, name: str, squared_error: float) -> float | None:
        """For a layer's mean squared error a feed."""
        if squared_error in (0, math.inf):
            return squared_error
        as_noise, as_it_is = self._sums[name] / _PASSES
        if not 0 < as_noise < math.inf:
            return None
        square = float(as_it_is if as_it_is > _BEYOND_CHANCE * as_noise else as_noise) * squared_error
        return square / 2 if self._are_logits else math.sqrt(square)

    def measure(
        self, original: Observer, feed: Mapping[str, Any], judged: Sequence[str], tracker: Tracker
    ) -> None:
        self._original = original
        self._record(original.graph, original.scope(feed))
        outputs = {y: self._spool[y] for y in original.graph.outputs if y.name in judged and y in self._spool}
        outputs = {y: x for y, x in outputs.items() if is_float_tensor(x) and x.size}
        self._are_logits = any(are_logits(str(y.name), x) for y, x in outputs.items())
        random = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            passes = [
                {y: random_direction(x, self._are_logits, random) for y, x in outputs.items()}
                for _ in range(_PASSES)
            ]
            self._go_back(original.graph, passes, tracker)

    def _record(self, graph: ir.Graph, scope: Any) -> None:
        branches = [body for node in graph if node.op_type == "If" for body in subgraphs_of(node)]
        for part, data in self._original.walk(graph, scope, bodies=branches):
            if not isinstance(part, ir.Graph):
                self._spool[part] = data
            elif data:
                self._spool[part] = None
                self._record(part, data[0])

    def _go_back(self, graph: ir.Graph, passes: Sequence[dict[ir.Value, Array]], tracker: Tracker) -> None:
        """Each pass holds the gradients of the values that are read later than the node in hand."""
        for node in tracker.track(list(reversed(graph)), "ranking layers", len(graph)):
            received = [[gradients.pop(y, None) for y in node.outputs] for gradients in passes]
            if all(dy is None for dy in received[0]):
                continue
            for y, *dys in zip(node.outputs, *received, strict=True):
                self._add_up(str(y.name), [dy for dy in dys if dy is not None])
            for branch in (body for body in subgraphs_of(node) if body in self._spool):
                for gradients, dys in zip(passes, received, strict=True):
                    _send(gradients, branch.outputs, dys)
                self._go_back(branch, passes, Tracker(False))
            if not any(subgraphs_of(node)):
                self._step_back(node, passes, received)

    def _add_up(self, name: str, gradients: Sequence[Array]) -> None:
        error = self._spool[name] if name in self._spool and gradients else None
        for g in gradients:
            if error is None or error.shape != g.shape:  # its error shows only in other feeds
                self._sums[name][0] += np.vdot(g, g) / max(g.size, 1)
            else:
                self._sums[name] += np.vdot(terms := g * error, terms), np.square(terms.sum(dtype=float))

    def _step_back(
        self, node: ir.Node, passes: Sequence[dict[ir.Value, Array]], received: Sequence[Any]
    ) -> None:
        op, constants = find(node.op_type, node.domain), self._original.constants
        if op.gradient_rule is None or not all(y in self._spool for y in node.outputs if y.name):
            return
        inputs, outputs = (
            [
                _widened(self._spool[x] if x in self._spool else constants.array(x))
                if x is not None and x.name
                else None
                for x in values
            ]
            for values in (node.inputs, node.outputs)
        )
        varying = [
            x if is_float_tensor(data) and not constants.is_constant(x) else None
            for x, data in zip(node.inputs, inputs, strict=True)
        ]
        for gradients, dys in zip(passes, received, strict=True):
            dy, y = (dys[0], outputs[0]) if tuple_length(op) is None else (tuple(dys), tuple(outputs))
            try:
                _send(gradients, varying, op.gradient_rule(dy, y, *inputs, **attributes(node)))
            except SonnxError:  # this form of the operator has no gradient
                return


def _send(gradients: dict[ir.Value, Array], values: Sequence[ir.Value | None], given: Sequence[Any]) -> None:
    for x, gradient in zip(values, given, strict=False):
        if x is not None and not isinstance(g := gradient() if callable(gradient) else gradient, dict | None):
            gradients[x] = gradients[x] + g if x in gradients else np.asarray(g)


def _widened(x: Any) -> Any:
    return x.astype(FLOAT32) if is_float_tensor(x) and x.itemsize < 4 else x


def random_direction(y: Array, are_logits: bool, random: np.random.Generator) -> Array:
    signs = random.integers(2, size=y.shape, dtype=np.int8) * np.float32(2) - 1
    if not are_logits:
        counts = np.abs(y) < _SMALLEST_MASK
        return np.asarray(signs * counts / np.float32(np.linalg.norm(y[counts].astype(float)) or 1))
    p = np.exp(log_softmax(y)).astype(FLOAT32)
    signs *= np.sqrt(p)
    signs -= p * signs.sum(-1, keepdims=True)  # the covariance is now diag(p) - p p'
    return signs / np.float32(math.sqrt(y.size // y.shape[-1]))
