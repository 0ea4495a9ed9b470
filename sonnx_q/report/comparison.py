"""`compare`: run two versions of a model side by side, and find where they part."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array, is_float
from sonnx_q.graph.nodes import constant_of, describe, dtype_of
from sonnx_q.graph.source import ModelOrPath, Source
from sonnx_q.report.clipping import ClipCounter
from sonnx_q.report.distance import Distance, is_float_tensor
from sonnx_q.report.findings import Comparison, LayerFinding, NonFinite, OutputFinding
from sonnx_q.report.matching import corrected_products, layer_behind, match_ports, match_values, next_matched
from sonnx_q.report.progress import Tracker
from sonnx_q.runtime.observe import Observer


def compare(
    original: ModelOrPath, changed: ModelOrPath, inputs: Iterable[Any], *, progress: bool | None = None
) -> Comparison:
    """The error of `changed` at its outputs and at each layer, on one feed or an iterable of them.

    Layers are matched by the names of their outputs. A layer's own error is measured with the original's
    values fed into it, so it does not include what came from upstream.
    """
    study = _Study(Source(original), Source(changed))
    with Tracker(progress) as tracker:
        for index, feed in enumerate(tracker.track(study.original.accept_all(inputs, "inputs"), "comparing")):
            study.run(feed, index)
    return study.findings()


class _Truth:
    """The original's values, computed when they are first asked for and dropped after their last use."""

    def __init__(self, values: Iterator[tuple[str, Any]], uses: Iterable[str]) -> None:
        self._values, self._uses = values, Counter(uses)
        self._held: dict[str, Any] = {}

    def take(self, name: str) -> Any:
        while name not in self._held:
            found, x = next(self._values)
            if self._uses[found]:
                self._held[found] = x
        self._uses[name] -= 1
        return self._held[name] if self._uses[name] else self._held.pop(name)


class _Study:
    def __init__(self, original: Source, changed: Source) -> None:
        self.original, self.changed = Observer(original.model()), Observer(new := changed.model())
        before, after = self.original.graph, self.changed.graph
        self._inputs = match_ports(_names(before.inputs), _names(after.inputs), "inputs")
        self._outputs = match_ports(_names(before.outputs), _names(after.outputs), "outputs")
        self._values = ir.convenience.create_value_mapping(after, include_subgraphs=False)
        varying = {y.name for node in before for y in node.outputs if not self.original.is_constant(y)}
        as_written = original.model().graph
        self._producers = {
            str(y.name): node for node in as_written for y in node.outputs if y.name in varying
        }
        self._matched, self._coded = match_values(self._producers, after)
        for product in corrected_products(new, self.changed.is_constant):
            self._matched.pop(product, None)
        self._matched |= {self._values[name]: old for name, old in (self._inputs | self._outputs).items()}
        self._clips = ClipCounter(after, self._coded)
        self._own: dict[str, Distance] = defaultdict(Distance)
        self._accumulated: dict[str, Distance] = defaultdict(Distance)
        self._at_outputs: dict[str, Distance] = {name: Distance() for name in self._outputs.values()}
        self._first_non_finite: NonFinite | None = None
        self._infinite: set[ir.Value] = set()

    def run(self, feed: Mapping[str, Any], index: int) -> None:
        truth = _Truth(self.original.values(feed), self._matched.values())
        given = {
            name: in_float_type(feed[old], dtype_of(self._values[name])) for name, old in self._inputs.items()
        }
        forced: dict[str, Any] = {}
        runs = self.changed.values(given), self.changed.values(given, forced.pop)
        for (name, free), (_, alone) in zip(*runs, strict=True):
            value = self._values[name]
            expected = truth.take(self._matched[value]) if value in self._matched else None
            self._clips.see(value, free, expected)
            self._watch(value, free, expected, index)
            if name in self._outputs:
                self._at_outputs[self._outputs[name]] += Distance.between(expected, free)
            if is_float_tensor(expected) and np.shape(alone) == expected.shape:
                forced[name] = self._measure(value, expected, free, alone)

    def _measure(self, value: ir.Value, expected: Array, free: Array, alone: Array) -> Array:
        """Add up a layer's errors, and give what later layers are to read in place of `alone`."""
        name, codes = self._matched[value], self._coded.get(value)
        if codes is None and not is_float_tensor(alone):
            return alone
        self._accumulated[name] += Distance.between(expected, codes.decode(free) if codes else free)
        self._own[name] += Distance.between(expected, codes.decode(alone) if codes else alone)
        return codes.encode(expected, alone.dtype) if codes else in_float_type(expected, alone.dtype)

    def _watch(self, value: ir.Value, x: Any, expected: Any, index: int) -> None:
        if self._first_non_finite is not None or not is_float_tensor(x) or np.isfinite(x).all():
            return
        new, node = ~np.isfinite(x), value.producer()
        if is_float_tensor(expected) and expected.shape == x.shape:
            new &= np.isfinite(expected) | (np.isnan(x) & ~np.isnan(expected))
        elif node is not None and (not node.inputs or any(map(self._was_infinite, node.inputs))):  # a mask
            new = np.isnan(x)
        self._infinite.add(value)
        if new.any():
            kind = "nan" if np.isnan(x[new]).any() else "overflow"
            self._first_non_finite = NonFinite(
                kind, str(value.name), describe(node) if node else "the input", index
            )

    def _was_infinite(self, value: ir.Value | None) -> bool:
        stored = constant_of(value)
        return value in self._infinite or (is_float_tensor(stored) and bool(np.isinf(stored).any()))

    def findings(self) -> Comparison:
        clipped: dict[str, float] = defaultdict(float)
        ranges = self._clips.ranges()
        for codes, held in ranges.items():
            for name in next_matched(codes, self._matched):
                clipped[name] = max(clipped[name], held.clipped)
        layers, matched = [], {*self._matched.values()}
        for name, producer in self._producers.items():
            if name in self._own:
                node, errors = layer_behind(producer, matched), (self._own[name], self._accumulated[name])
                own, accumulated = (distance.relative for distance in errors)
                layers.append(
                    LayerFinding(str(node.name), node.op_type, name, own, accumulated, clipped[name])
                )
        outputs = {name: OutputFinding(y.relative, y.largest) for name, y in self._at_outputs.items()}
        return Comparison(outputs, layers, self._first_non_finite, list(ranges.values()))


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]


def in_float_type(x: Any, dtype: np.dtype[Any] | None) -> Any:
    """A float tensor in the float type that the changed model has in its place."""
    if dtype is None or not is_float(dtype) or not is_float_tensor(x):
        return x
    with np.errstate(over="ignore"):
        return x.astype(dtype, copy=False)
