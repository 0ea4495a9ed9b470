"""`compare`: run two versions of a model side by side, and find where they part."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from sonnx_q.formats.dtypes import Array, is_float, is_float_tensor
from sonnx_q.generation.feeds import decoder_file, with_text_as_feeds
from sonnx_q.graph.nodes import constant_of, describe, dtype_of, subgraphs_of
from sonnx_q.graph.source import ModelOrPath, Source
from sonnx_q.graph.spool import Spool
from sonnx_q.ops.interpreter import Scope
from sonnx_q.passes.seeds import Seeds
from sonnx_q.report.clipping import ClipCounter
from sonnx_q.report.distance import Distance
from sonnx_q.report.effects import Effects
from sonnx_q.report.findings import Comparison, LayerFinding, NonFinite, RangeFinding
from sonnx_q.report.matching import (
    EQUALIZED,
    before_biases,
    channel_factors,
    has_corrected_biases,
    layer_behind,
    match_bodies,
    match_ports,
    match_values,
    next_matched,
)
from sonnx_q.report.outputs import Outputs
from sonnx_q.report.progress import Tracker
from sonnx_q.runtime.feed_files import read_feeds
from sonnx_q.runtime.observe import Observer

_Sink = Callable[[str, Any, Any], None]
"""Is given an output's name, the original's value and the changed model's."""


def compare(
    original: ModelOrPath, changed: ModelOrPath, inputs: Any, *, progress: bool | None = None
) -> Comparison:
    """The error of a changed model at its outputs and at each layer. See docs/compare.md.

    Layers are matched by the names of their outputs, in subgraphs too. A layer's own error is measured with
    the original's values fed into it, so it does not include what came from upstream.

    Args:
        original: The model to measure against. A language model may be a folder.
        changed: What any tool made of it.
        inputs: A feed, an iterable of feeds, or a path. For language models, also strings or text files.
        progress: Show bars: by default if stderr is a terminal.

    Returns:
        A `Comparison`, which prints as a table.

    Raises:
        InputError: If the models' inputs or outputs cannot be paired, or a feed does not fit.

    Example:
        >>> small = sonnx_q.quantize("model.onnx", "int4", exclude=["scores.W"])
        >>> sonnx_q.compare("model.onnx", small, feeds).ranked[0].op_type
        'MatMul'
    """
    source, new = Source(decoder_file(original)), Source(decoder_file(changed)).model()
    as_written = source.model()
    feeds = read_feeds(with_text_as_feeds(original, as_written, inputs), as_written, "inputs")
    with Spool() as spool, Tracker(progress) as tracker:
        models = _Models(source.model(), new, Effects(spool))
        before, after = models.original.graph, models.changed.graph
        input_names = match_ports(_names(before.inputs), _names(after.inputs), "inputs")
        output_names = match_ports(_names(before.outputs), _names(after.outputs), "outputs")
        outputs = Outputs(list(output_names.values()), _names(before.inputs))
        study = _Study(models, as_written.graph, before, after, input_names, output_names)
        types = {x.name: dtype_of(x) for x in after.inputs}
        for index, feed in enumerate(tracker.track(feeds, "comparing")):
            models.start(index)
            scope = models.changed.scope(
                {name: in_float_type(feed[old], types[name]) for name, old in input_names.items()}
            )
            study.run(models.original.scope(feed), scope, scope, partial(outputs.add, feed))
            if not index:
                models.effects.measure(models.original, feed, outputs.judged(), tracker)
    layers = _merged(study.layers(), lambda name, error: models.effects.of(name, error / (models.feed + 1)))
    return Comparison(outputs.findings(), layers, models.first_non_finite, list(study.ranges()))


class _Truth:
    """The original's values, computed when they are first asked for and dropped after their last use."""

    def __init__(
        self, values: Iterator[tuple[ir.Value | ir.Graph, Any]], uses: Iterable[str | ir.Graph]
    ) -> None:
        self._values, self._uses = values, Counter(uses)
        self._held: dict[str | ir.Graph, Any] = {}

    def take(self, key: str | ir.Graph) -> Any:
        """A value by its name, or the runs of a subgraph."""
        while key not in self._held:
            part, data = next(self._values)
            if self._uses[found := part if isinstance(part, ir.Graph) else str(part.name)]:
                self._held[found] = data
        self._uses[key] -= 1
        return self._held[key] if self._uses[key] else self._held.pop(key)


class _Models:
    """What the studies of all graphs share."""

    def __init__(self, original: ir.Model, changed: ir.Model, effects: Effects) -> None:
        self.has_corrected_biases, self.factors = has_corrected_biases(changed), channel_factors(changed)
        self.original, self.changed = Observer(original, frugal=True), Observer(changed, frugal=True)
        self.effects, self.feed = effects, 0
        self.first_non_finite: NonFinite | None = None
        self.infinite: set[ir.Value] = set()
        self._seeds = Seeds(self.original.graph), Seeds(self.changed.graph)

    def start(self, feed: int) -> None:
        self.feed = feed
        for seeds in self._seeds:
            seeds.set(feed)

    def watch(self, value: ir.Value, x: Any, expected: Any) -> None:
        if self.first_non_finite is not None or not is_float_tensor(x) or np.isfinite(x).all():
            return
        new, node = ~np.isfinite(x), value.producer()
        if is_float_tensor(expected) and expected.shape == x.shape:
            new &= np.isfinite(expected) | (np.isnan(x) & ~np.isnan(expected))
        elif node is not None and (not node.inputs or any(map(self._was_infinite, node.inputs))):  # a mask
            new = np.isnan(x)
        self.infinite.add(value)
        if new.any():
            kind = "nan" if np.isnan(x[new]).any() else "overflow"
            self.first_non_finite = NonFinite(
                kind, str(value.name), describe(node) if node else "the input", self.feed
            )

    def _was_infinite(self, value: ir.Value | None) -> bool:
        stored = constant_of(value)
        return value in self.infinite or (is_float_tensor(stored) and bool(np.isinf(stored).any()))


class _Measured(NamedTuple):
    layer: tuple[str, str, str]
    """Its name, operator and output."""
    own: Distance
    accumulated: Distance
    clipped: float


class _Study:
    """Of one graph of the original, `before`, and the one that stands for it. Subgraphs have their own."""

    def __init__(
        self,
        models: _Models,
        as_written: ir.Graph,
        before: ir.Graph,
        after: ir.Graph,
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
    ) -> None:
        self._models, self._before, self._after, self._outputs = models, before, after, outputs
        is_constant, constants = models.original.constants.is_constant, models.changed.constants
        varying = {y.name for node in before for y in node.outputs if y.name and not is_constant(y)}
        self._producers = {
            str(y.name): node for node in as_written for y in node.outputs if y.name in varying
        }
        self._matched, self._coded = match_values(self._producers, after, constants)
        if models.has_corrected_biases:  # a bias makes up for these errors: judged apart, it would look wrong
            for value in before_biases(after, constants):
                self._matched.pop(value, None)
        self._factors = {
            y: models.factors[y.name] for node in after for y in node.outputs if y.name in models.factors
        }
        for value in self._factors:
            if (name := str(value.name).rpartition(EQUALIZED)[0]) in self._producers:
                self._matched[value] = name
        ports = {**inputs, **outputs}
        self._matched |= {x: ports[x.name] for x in (*after.inputs, *after.outputs) if x.name in ports}
        self._clips = ClipCounter(after, self._coded)
        self._own: dict[str, Distance] = defaultdict(Distance)
        self._accumulated: dict[str, Distance] = defaultdict(Distance)
        self._bodies: dict[ir.Graph, _Study] = {}
        self._inside: dict[ir.Node, list[_Study]] = defaultdict(list)
        for node, written, old, new in match_bodies(as_written, before, after):
            body_inputs = dict(zip(_names(new.inputs), _names(old.inputs), strict=True))
            self._bodies[new] = _Study(models, written, old, new, body_inputs, {})
            self._inside[node].append(self._bodies[new])

    def run(self, original: Scope, free: Scope, alone: Scope, at_output: _Sink | None = None) -> None:
        """From the scopes of the original, of the changed model, and of the changed model on true values."""
        models, old_bodies = self._models, [study._before for study in self._bodies.values()]
        truth = _Truth(
            models.original.walk(self._before, original, None, old_bodies),
            [*self._matched.values(), *old_bodies],
        )
        for x, data in free.items():
            self._clips.hold(x, data)
        forced: dict[str, Any] = {}
        runs = (
            models.changed.walk(self._after, free, None, self._bodies),
            models.changed.walk(self._after, alone, forced.pop, self._bodies),
        )
        for (value, found), (_, found_alone) in zip(*runs, strict=True):
            if isinstance(value, ir.Graph):
                study = self._bodies[value]
                # Where the models take different branches or trip counts, only the runs they share compare.
                for scopes in zip(truth.take(study._before), found, found_alone, strict=False):
                    study.run(*scopes)
                continue
            expected = truth.take(self._matched[value]) if value in self._matched else None
            self._clips.see(value, found, expected)
            models.watch(value, found, expected)
            if at_output and value.name in self._outputs:
                at_output(self._outputs[str(value.name)], expected, found)
            if is_float_tensor(expected) and np.shape(found_alone) == expected.shape:
                forced[str(value.name)] = self._measure(value, expected, found, found_alone)

    def _measure(self, value: ir.Value, expected: Array, free: Array, alone: Array) -> Array:
        """Add up a layer's errors, and give what later layers are to read in place of `alone`."""
        name, codes = self._matched[value], self._coded.get(value)
        if codes is None and not is_float_tensor(alone):
            return alone
        if (factors := self._factors.get(value)) is not None:
            factors = factors.reshape(-1, *[1] * (expected.ndim - 2))

        def decoded(x: Array) -> Array:
            return codes.decode(x) if codes else x if factors is None else x / factors

        self._accumulated[name] += Distance.between(expected, decoded(free))
        self._own[name] += (own := Distance.between(expected, found := decoded(alone)))
        if not self._models.feed and 0 < own.largest < math.inf:
            self._models.effects.note(name, expected, found)
        if codes:
            return codes.encode(expected, alone.dtype)
        return in_float_type(expected if factors is None else expected * factors, alone.dtype)

    def layers(self) -> Iterator[_Measured]:
        """In running order. A node whose subgraphs have layers gives way to those."""
        clipped: dict[str, float] = defaultdict(float)
        for codes, held in self._clips.ranges().items():
            for name in next_matched(codes, self._matched):
                clipped[name] = max(clipped[name], held.clipped)
        matched = {*self._matched.values()}
        for producer in dict.fromkeys(self._producers.values()):
            if inner := [layer for study in self._inside.get(producer, ()) for layer in study.layers()]:
                yield from inner
                continue
            for name in (name for name in _names(producer.outputs) if name in self._own):
                node = layer_behind(producer, matched)
                yield _Measured(
                    (str(node.name), node.op_type, name),
                    self._own[name],
                    self._accumulated[name],
                    clipped[name],
                )

    def ranges(self) -> Iterator[RangeFinding]:
        own = self._clips.ranges()
        yield from (own[x] for x in self._after.inputs if x in own)
        for node in self._after:
            for body in subgraphs_of(node):
                yield from self._bodies[body].ranges() if body in self._bodies else ()
            yield from (own[y] for y in node.outputs if y in own)


def _merged(
    layers: Iterable[_Measured], effect_of: Callable[[str, float], float | None]
) -> list[LayerFinding]:
    """A layer that both branches of an If have, as in a merged decoder, is one."""
    parts: dict[tuple[str, str, str], list[_Measured]] = defaultdict(list)
    for measured in layers:
        parts[measured.layer].append(measured)
    return [
        LayerFinding(
            *layer,
            sum((x.own for x in same), Distance()).relative,
            sum((x.accumulated for x in same), Distance()).relative,
            max(x.clipped for x in same),
            effect_of(layer[2], sum(x.own.squared_error for x in same)),
        )
        for layer, same in parts.items()
    ]


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]


def in_float_type(x: Any, dtype: np.dtype[Any] | None) -> Any:
    """A float tensor in the float type that the changed model has in its place."""
    if dtype is None or not is_float(dtype) or not is_float_tensor(x):
        return x
    with np.errstate(over="ignore"):
        return x.astype(dtype, copy=False)
