"""SDPA on arrays, with its gradient, so that attention is one node of the tape and stores no weights.

These are the forms that operators expand to: masks are added, and no stage is rounded.
"""

from functools import cache, partial
from typing import Any

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.kernels import attention
from sonnx_q.kernels.dispatch import dispatches_to
from sonnx_q.ops.arguments import wide
from sonnx_q.ops.elementwise import unbroadcast
from sonnx_q.ops.registry import Gradients
from sonnx_q.ops.sdpa import sdpa

Bounds = tuple[Array | None, Array | None]


def _repeated(x: Array, query: Array, grouped: int) -> Array:
    return np.repeat(x, query.shape[1] // x.shape[1], 1) if grouped and x.shape[1] != query.shape[1] else x


def _scale(query: Array, scale: float | None) -> float:
    return max(query.shape[-1], 1) ** -0.5 if scale is None else scale


class _Weights:
    """softmax(logits), and what its gradient needs. A query that sees no key has weights of 0."""

    def __init__(
        self,
        query: Array,
        key: Array,
        sink: Array | None,
        *masks: Array,
        bounds: Bounds,
        scale: float,
        softcap: float,
    ) -> None:
        logits = query @ key.mT * scale
        self.slope: Array | float = scale
        if softcap:
            bounded = np.tanh(logits / softcap)
            logits, self.slope = bounded * softcap, scale * (1 - bounded * bounded)
        logits = sum(masks, logits)
        for excludes, bound in zip((np.less, np.greater_equal), bounds, strict=True):
            if bound is not None:
                logits = np.where(excludes(np.arange(key.shape[-2]), bound), logits - np.inf, logits)
        sink = np.array(-np.inf, logits.dtype) if sink is None else sink
        largest = np.maximum(logits.max(-1, keepdims=True, initial=-np.inf), sink)
        self.is_empty = (largest == -np.inf) & (key.shape[-2] > 0)
        shift = np.where(largest == -np.inf, 0, largest)
        of_keys, of_sink = np.exp(logits - shift), np.exp(sink - shift)
        total = np.where(largest == -np.inf, 1, of_keys.sum(-1, keepdims=True) + of_sink)
        self.of_keys, self.of_sink = of_keys / total, of_sink / total


def _native_output(
    query: Array, key: Array, value: Array, sink: Array | None, *masks: Array, bounds: Bounds, **options: Any
) -> Array:
    kernel = attention.attention(masks=["add"] * len(masks), fills=(), rounded=FLOAT32, rounds=(), **options)
    return kernel(query, key, value, *bounds, sink, *masks)


@dispatches_to(_native_output)
def _output(
    query: Array, key: Array, value: Array, *others: Any, grouped: int, empty_rows: str, **options: Any
) -> Array:
    weights = _Weights(query, _repeated(key, query, grouped), *others, **options)
    y = weights.of_keys @ _repeated(value, query, grouped)
    return np.where(weights.is_empty, np.nan if empty_rows == "nan" else 0, y)


@sdpa.on_arrays
def _(
    query: Array,
    key: Array,
    value: Array,
    first: Array | None = None,
    end: Array | None = None,
    sink: Array | None = None,
    *masks: Array,
    scale: float | None = None,
    softcap: float = 0.0,
    grouped: int = 0,
    empty_rows: str = "nan",
) -> Array:
    options = {"scale": _scale(query, scale), "softcap": softcap, "grouped": grouped}
    floats = _in_one_type(query, key, value, sink, *masks)
    y = _output(*floats, bounds=(first, end), empty_rows=empty_rows, **options)
    return y.astype(value.dtype, copy=False)


def _in_one_type(query: Array, *others: Array | None) -> list[Any]:
    query = wide(query)
    return [query, *(None if x is None else x.astype(query.dtype, copy=False) for x in others)]


def _by_definition(
    dy: Array, query: Array, key: Array, value: Array, *others: Any, grouped: int, **options: Any
) -> tuple[Array, ...]:
    """For each head of the queries: the gradients of the query, key, value and sink, and then the logits'."""
    key, value = _repeated(key, query, grouped), _repeated(value, query, grouped)
    weights = _Weights(query, key, *others, **options)
    of_weights = dy @ value.mT
    mean = (weights.of_keys * of_weights).sum(-1, keepdims=True)
    of_logits = weights.of_keys * (of_weights - mean)
    of_scores = of_logits * weights.slope
    return of_scores @ key, of_scores.mT @ query, weights.of_keys.mT @ dy, -weights.of_sink * mean, of_logits


def _native_gradients(
    *operands: Array, bounds: Bounds, grouped: int, scale: float, softcap: float
) -> list[Array]:
    return attention.attention_gradient(scale, softcap).many(4, *operands[:4], *bounds, *operands[4:])


_gradients = dispatches_to(_native_gradients)(_by_definition)


def _over_groups(gradient: Array, x: Array, grouped: int) -> Array:
    if grouped and gradient.shape[1] != x.shape[1]:
        gradient = np.stack([group.sum(1) for group in np.split(gradient, x.shape[1], 1)], 1)
    return unbroadcast(gradient, x.shape)


@sdpa.gradient
def _(
    dy: Array,
    y: Array,
    query: Array,
    key: Array,
    value: Array,
    first: Array | None = None,
    end: Array | None = None,
    sink: Array | None = None,
    *masks: Array,
    scale: float | None = None,
    softcap: float = 0.0,
    grouped: int = 0,
    empty_rows: str = "nan",
) -> Gradients:
    operands = _in_one_type(dy, query, key, value, sink, *masks)
    options: dict[str, Any] = {
        "bounds": (first, end),
        "scale": _scale(query, scale),
        "softcap": softcap,
        "grouped": grouped,
    }
    of_query, of_key, of_value, of_sink, *rest = _gradients(*operands, **options)

    @cache
    def of_logits() -> Array:
        """The kernel does not store them, since few masks train."""
        return (rest or _by_definition(*operands, **options))[-1]

    def of_mask(shape: tuple[int, ...]) -> Array:
        return unbroadcast(of_logits(), shape)

    return [
        unbroadcast(of_query, query.shape),
        lambda: _over_groups(of_key, key, grouped),
        lambda: _over_groups(of_value, value, grouped),
        None,
        None,
        None if sink is None else lambda: unbroadcast(of_sink, sink.shape),
        *(partial(of_mask, mask.shape) for mask in masks),
    ]
