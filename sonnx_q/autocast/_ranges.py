"""Run a model, and keep of each float32 value only its largest magnitude and its shape."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.autocast._prepare import is_unknown
from sonnx_q.autocast._types import absmax_of, log
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32
from sonnx_q.graph.nodes import describe, nodes_of, reads_of, subgraphs_of
from sonnx_q.runtime.observe import Observer
from sonnx_q.runtime.random_feeds import random_feeds

_OPEN_SIZES = (16, 1, 224)  # tried in turn: a sequence, a size that broadcasts, the side of an image


@dataclass(frozen=True)
class Range:
    absmax: float
    shape: tuple[int, ...]


def measure(model: ir.Model, feeds: Iterable[Any] | None) -> dict[str, Range]:
    """By value name. What no feed reaches, or what follows a custom operator, has no entry."""
    observer = Observer(_runnable_part(model))
    if feeds is not None:
        return _ranges(observer, feeds)
    inputs = [x for x in model.graph.inputs if not x.is_initializer()]
    errors = []
    for size in _OPEN_SIZES:
        try:
            return _ranges(observer, list(random_feeds(inputs, size)))
        except InputError as error:
            errors.append(error)
    raise InputError(
        f"the model does not run on random inputs; give calibration_data, or data_max=None: {errors[0]}"
    ) from errors[0]


def _ranges(observer: Observer, feeds: Iterable[Any]) -> dict[str, Range]:
    ranges: dict[str, Range] = {}

    def note(name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype == FLOAT32:
            old = ranges.get(name, Range(0, value.shape))
            shape = tuple(map(max, old.shape, value.shape)) if len(old.shape) == value.ndim else value.shape
            ranges[name] = Range(max(old.absmax, absmax_of(value)), shape)
        return value

    for feed in feeds:
        observer.watch(feed, note)
    return ranges


def _runnable_part(model: ir.Model) -> ir.Model:
    model = model.clone()
    graph, lost, dropped = model.graph, set[ir.Value](), []
    for node in graph:
        parts = [node, *(inner for body in subgraphs_of(node) for inner in nodes_of(body))]
        if lost.intersection(reads_of(node)) or any(is_unknown(n, model.opset_imports) for n in parts):
            lost.update(node.outputs)
            dropped.append(node)
    if dropped:
        log.warning("%s cannot be run here, so no range is measured from it on", describe(dropped[0]))
        graph.outputs[:] = [y for y in graph.outputs if y not in lost]
        graph.remove(dropped, safe=False)
    return model
