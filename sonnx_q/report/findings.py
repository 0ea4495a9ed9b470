"""What `compare` returns."""

import bisect
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sonnx_q.report.text import printable, table

_ROWS_SHOWN = 15


@dataclass(frozen=True)
class OutputFinding:
    """How far one output is from the original's.

    Attributes:
        error: The L2 norm of the difference over that of the original.
        largest_difference: That of any one element.
        kl_divergence: For logits: the mean over positions, in nats.
        top1_agreement: For logits: the share of positions with the same likeliest entry.
        perplexity: For a decoder's logits: the original's and the changed model's, on the feeds' tokens.
        shapes: The original's and the changed model's, in the first feed in which they differ.
        is_cache: Whether it is a state that comes back as an input, such as a KV cache.

    Example:
        >>> sonnx_q.compare("model.onnx", "model.onnx", feeds).outputs["y"].error
        0.0
    """

    error: float
    largest_difference: float
    kl_divergence: float | None = None
    top1_agreement: float | None = None
    perplexity: tuple[float, float] | None = None
    shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    is_cache: bool = False

    def remarks(self) -> list[str]:
        """The shapes and the measures of logits in words, where there are any."""
        found = (
            []
            if self.shapes is None
            else ["the shapes differ, {} against {}".format(*map(list, self.shapes))]
        )
        if self.kl_divergence is not None:
            found.append(f"KL divergence {self.kl_divergence:.3g}, top-1 agreement {self.top1_agreement:.1%}")
        return found + (
            [] if self.perplexity is None else ["perplexity {:.4g} to {:.4g}".format(*self.perplexity)]
        )


@dataclass(frozen=True)
class LayerFinding:
    """What one layer adds to the error.

    Attributes:
        name: That of its node. `quantize` takes it in `exclude`.
        op_type: Its operator.
        output: The value at which it is measured.
        own_error: The relative L2 error of `output` when the layer reads the original model's values.
        accumulated_error: The same when the changed model runs by itself.
        clipped: The share of values out of range, at the worst of the layer's narrow tensors.
        effect: An estimate of what its own error alone does to the outputs: the KL divergence of logits if
            there are any, else the relative error. None where no gradient reaches it.

    Example:
        >>> found = sonnx_q.compare("model.onnx", sonnx_q.quantize("model.onnx", "int4"), feeds)
        >>> [each.op_type for each in found.layers if each.own_error > 0.01]
        ['MatMul', 'MatMul']
    """

    name: str
    op_type: str
    output: str
    own_error: float
    accumulated_error: float
    clipped: float
    effect: float | None = None


@dataclass(frozen=True)
class RangeFinding:
    """What a narrow tensor was asked to hold: its values after any scale and zero point, before rounding.

    Attributes:
        value: The tensor's name.
        format: Its narrow type.
        lowest: The least of those values.
        highest: The greatest.
        format_lowest: The least that the type holds.
        format_highest: The greatest that it holds.
        clipped: The share of values out of range.

    Example:
        >>> small = sonnx_q.quantize("model.onnx", "int8", feeds)
        >>> first = sonnx_q.compare("model.onnx", small, {"x": 100 * x}).ranges[0]
        >>> first.format, first.clipped > 0.5
        ('uint8', True)
    """

    value: str
    format: str
    lowest: float
    highest: float
    format_lowest: float
    format_highest: float
    clipped: float


@dataclass(frozen=True)
class NonFinite:
    """The first value that is NaN or infinite only in the changed model.

    Attributes:
        kind: "nan" or "overflow".
        value: Its name.
        node: What computed it.
        feed: The position of the feed, from 0.

    Example:
        >>> half = autocast.convert_to_mixed_precision("model.onnx", keep_io_types=True)
        >>> sonnx_q.compare("model.onnx", half, {"x": 1e6 * x}).first_non_finite.kind
        'overflow'
    """

    kind: str
    value: str
    node: str
    feed: int

    def __str__(self) -> str:
        kind = "NaN" if self.kind == "nan" else self.kind
        return f"First {kind}: {self.value!r}, from {self.node}, in feed {self.feed}"


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as its `table`.

    Attributes:
        outputs: An `OutputFinding` for each output's name.
        layers: A `LayerFinding` for each layer, in the order in which they run.
        first_non_finite: A `NonFinite`, if there is one.
        ranges: A `RangeFinding` for each QuantizeLinear, and for each layer that became float16 or bfloat16,
            in running order.

    Example:
        >>> found = sonnx_q.compare("model.onnx", sonnx_q.quantize("model.onnx", "int4"), feeds)
        >>> print(found)
        output | error | largest difference
        ...
    """

    outputs: Mapping[str, OutputFinding]
    layers: Sequence[LayerFinding]
    first_non_finite: NonFinite | None
    ranges: Sequence[RangeFinding]

    @property
    def error(self) -> float:
        """That of the worst output. Caches count only if there is no other."""
        outputs = [y for y in self.outputs.values() if not y.is_cache] or self.outputs.values()
        return max((output.error for output in outputs), default=0.0)

    @property
    def ranked(self) -> list[LayerFinding]:
        """The most to blame first, by effect. A layer without one comes where its own error would put it."""
        known = [x for x in self.layers if x.effect is not None]
        effects, errors = [0, *sorted(x.effect or 0 for x in known)], sorted(x.own_error for x in known)

        def effect(x: LayerFinding) -> float:
            return effects[bisect.bisect_left(errors, x.own_error)] if x.effect is None else x.effect

        return sorted(self.layers, key=lambda layer: (-effect(layer), -layer.own_error))

    def remarks(self) -> list[str]:
        """What the table of outputs has no column for."""
        return [
            f"{name}: {'; '.join(y.remarks())}"
            for name, y in self.outputs.items()
            if y.remarks() and not y.is_cache
        ]

    def to_json(self) -> str:
        """All of it as JSON. Layers are ranked, and an infinite error is null."""
        found = dataclasses.replace(self, layers=self.ranked)
        fields = dataclasses.asdict(found, dict_factory=lambda items: {k: _plain(v) for k, v in items})
        return json.dumps({"error": _plain(self.error), **fields}, indent=2, allow_nan=False)

    def table(self, rows: int | None = _ROWS_SHOWN) -> str:
        """The worst outputs and layers as text: `rows` of each, or with None all of them."""
        parts = [
            table(["output"], ["error", "largest difference"], output_rows(self), rows),
            *map(printable, self.remarks()),
            table(
                ["layer", "operator"],
                ["effect", "own error", "accumulated", "clipped"],
                layer_rows(self),
                rows,
            ),
        ]
        if self.first_non_finite is not None:
            parts.append(printable(str(self.first_non_finite)))
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return self.table()


def output_rows(found: Comparison) -> list[tuple[str, str, str]]:
    """Each output's name, error and largest difference, the worst first. The caches are one, and last."""
    worst = sorted(found.outputs.items(), key=lambda item: -item[1].error)
    caches = [(name, y) for name, y in worst if y.is_cache]
    shown = [(name, y) for name, y in worst if not y.is_cache]
    shown += [
        (f"{name} (the worst of {len(caches)} caches)" if caches[1:] else name, y) for name, y in caches[:1]
    ]
    return [(name, f"{y.error:.3g}", f"{y.largest_difference:.3g}") for name, y in shown]


def layer_rows(found: Comparison) -> list[tuple[str, ...]]:
    """Each layer's name, operator, effect, own and accumulated errors and clipped share, as they rank."""
    return [
        (
            x.name,
            x.op_type,
            "?" if x.effect is None else f"{x.effect:.2g}",
            f"{x.own_error:.3g}",
            f"{x.accumulated_error:.3g}",
            f"{x.clipped:.2%}",
        )
        for x in found.ranked
    ]


def _plain(x: Any) -> Any:
    if isinstance(x, tuple):
        return [*map(_plain, x)]
    return None if isinstance(x, float) and not math.isfinite(x) else x
