"""What `compare` returns."""

import dataclasses
import io
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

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
    """The share of values out of range, at the worst of the layer's QuantizeLinear nodes."""


@dataclass(frozen=True)
class NonFinite:
    """The first value that is NaN or infinite only in the changed model."""

    kind: str
    """"nan" or "overflow"."""
    value: str
    node: str
    feed: int


@dataclass(frozen=True, repr=False)
class Comparison:
    outputs: Mapping[str, OutputFinding]
    layers: Sequence[LayerFinding]
    """In the order in which they run."""
    first_non_finite: NonFinite | None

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
        outputs = _table(["output"], ["error", "largest difference"], len(self.outputs), rows)
        for name, y in sorted(self.outputs.items(), key=lambda item: -item[1].error)[:rows]:
            outputs.add_row(name, f"{y.error:.3g}", f"{y.largest_difference:.3g}")
        layers = _table(
            ["layer", "operator"], ["own error", "accumulated", "clipped"], len(self.layers), rows
        )
        for x in self.ranked[:rows]:
            layers.add_row(
                x.name, x.op_type, f"{x.own_error:.3g}", f"{x.accumulated_error:.3g}", f"{x.clipped:.2%}"
            )
        console = Console(
            file=(text := io.StringIO()),
            width=1000,
            markup=False,
            emoji=False,
            color_system=None,
            force_jupyter=False,
        )
        console.print(outputs, "", layers, sep="\n")
        if (bad := self.first_non_finite) is not None:
            kind = "NaN" if bad.kind == "nan" else bad.kind
            console.print(f"\nFirst {kind}: {bad.value!r}, from {bad.node}, in feed {bad.feed}")
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __repr__(self) -> str:
        return self.table()


def _table(labels: Sequence[str], figures: Sequence[str], total: int, rows: int | None) -> Table:
    columns = [*map(Column, labels), *(Column(name, justify="right") for name in figures)]
    rest = f"and {total - rows} more" if rows is not None and total > rows else None
    return Table(
        *columns, box=box.ASCII, show_edge=False, pad_edge=False, caption=rest, caption_justify="left"
    )


def _plain(x: Any) -> Any:
    return None if isinstance(x, float) and not math.isfinite(x) else x
