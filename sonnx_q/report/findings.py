"""What `compare` returns."""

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
    error: float
    """The L2 norm of the difference over that of the original."""
    largest_difference: float


@dataclass(frozen=True)
class LayerFinding:
    name: str
    op_type: str
    output: str
    own_error: float
    """The relative L2 error of `output` when the layer reads the original model's values."""
    accumulated_error: float
    """The same when the changed model runs by itself."""
    clipped: float
    """The share of values out of range, at the worst of the layer's narrow tensors."""


@dataclass(frozen=True)
class RangeFinding:
    """What a narrow tensor was asked to hold: its values after any scale and zero point, before rounding."""

    value: str
    format: str
    lowest: float
    highest: float
    format_lowest: float
    format_highest: float
    clipped: float
    """The share of values out of range."""


@dataclass(frozen=True)
class NonFinite:
    """The first value that is NaN or infinite only in the changed model."""

    kind: str
    """"nan" or "overflow"."""
    value: str
    node: str
    feed: int

    def __str__(self) -> str:
        kind = "NaN" if self.kind == "nan" else self.kind
        return f"First {kind}: {self.value!r}, from {self.node}, in feed {self.feed}"


@dataclass(frozen=True, repr=False)
class Comparison:
    outputs: Mapping[str, OutputFinding]
    layers: Sequence[LayerFinding]
    """In the order in which they run."""
    first_non_finite: NonFinite | None
    ranges: Sequence[RangeFinding]
    """Of each QuantizeLinear, and of each layer that became float16 or bfloat16, in running order."""

    @property
    def error(self) -> float:
        """That of the worst output."""
        return max((output.error for output in self.outputs.values()), default=0.0)

    @property
    def ranked(self) -> list[LayerFinding]:
        """The layers by their own error, the most to blame first."""
        return sorted(self.layers, key=lambda layer: -layer.own_error)

    def to_json(self) -> str:
        """Layers are ranked, and an infinite error is null."""
        found = dataclasses.replace(self, layers=self.ranked)
        fields = dataclasses.asdict(found, dict_factory=lambda items: {k: _plain(v) for k, v in items})
        return json.dumps({"error": _plain(self.error), **fields}, indent=2, allow_nan=False)

    def table(self, rows: int | None = _ROWS_SHOWN) -> str:
        """The worst outputs and layers, or with None all of them."""
        layers = [
            (x.name, x.op_type, f"{x.own_error:.3g}", f"{x.accumulated_error:.3g}", f"{x.clipped:.2%}")
            for x in self.ranked
        ]
        parts = [
            table(["output"], ["error", "largest difference"], output_rows(self), rows),
            table(["layer", "operator"], ["own error", "accumulated", "clipped"], layers, rows),
        ]
        if self.first_non_finite is not None:
            parts.append(printable(str(self.first_non_finite)))
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return self.table()


def output_rows(found: Comparison) -> list[tuple[str, str, str]]:
    """Each output's name, error and largest difference, the worst first."""
    worst = sorted(found.outputs.items(), key=lambda item: -item[1].error)
    return [(name, f"{y.error:.3g}", f"{y.largest_difference:.3g}") for name, y in worst]


def _plain(x: Any) -> Any:
    return None if isinstance(x, float) and not math.isfinite(x) else x
