"""A comparison as one HTML page, which has no script and loads nothing."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

from rich.filesize import decimal

from sonnx_q.report.charts import error_chart, range_chart
from sonnx_q.report.findings import Comparison, RangeFinding, layer_rows, output_rows
from sonnx_q.report.markup import tag

_ROWS_SHOWN = 5
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --faint: #8883; --soft: light-dark(#5b6470, #a0a8b4);
  --bar: #4c86c6; --line: #d9822b; --alarm: #d0453e; }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 24px auto; padding: 0 20px; }
h1 { font-size: 21px; overflow-wrap: anywhere; }
h2 { font-size: 16px; margin: 24px 0 2px; }
p, summary { color: var(--soft); margin: 2px 0 6px; }
p.alarm { color: var(--alarm); font-weight: 600; margin-top: 16px; }
summary { cursor: pointer; margin-top: 6px; }
header { display: flex; flex-wrap: wrap; gap: 12px; }
header div { flex: 1 1 220px; border: 1px solid var(--faint); border-radius: 8px; padding: 8px 14px; }
header strong { font-size: 21px; }
table { font-size: 13px; width: 100%; border-collapse: collapse; table-layout: fixed;
  font-variant-numeric: tabular-nums; }
th, td { padding: 3px 6px; border-bottom: 1px solid var(--faint); text-align: right;
  overflow-wrap: anywhere; }
th:first-child, td:first-child { text-align: left; width: 54%; }
svg text { fill: var(--soft); font-size: 12px; }
svg line { stroke: #8888; }
svg polyline { fill: none; stroke: var(--line); stroke-width: 2; pointer-events: none; }
.zone { fill: transparent; }
g:hover .zone { fill: var(--faint); }
.bar { fill: var(--bar); }
.bar.alarm { fill: var(--alarm); }
"""


class Cost(NamedTuple):
    name: str
    weight_bytes: int
    seconds: float


def page(found: Comparison, before: Cost, after: Cost, conditions: str) -> str:
    """`conditions` says how the models were timed."""
    title = f"{after.name} against {before.name}"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", " ".join(_STYLE.split())),
    )
    sizes = f"{decimal(before.weight_bytes)} → {decimal(after.weight_bytes)}"
    times = f"{_duration(before.seconds)} → {_duration(after.seconds)}"
    cards = tag(
        "header",
        _card("Error", f"{found.error:.3g}", "relative L2, at the worst output"),
        _card("Size", sizes, "of the weights"),
        _card("Time", times, f"first feed, {conditions}"),
    )
    alarm = [tag("p", str(found.first_non_finite), class_="alarm")] if found.first_non_finite else []
    remarks = [tag("p", remark) for remark in found.remarks()]
    body = tag(
        "body", tag("h1", title), cards, *remarks, *alarm, *_layers(found), *_ranges(found), *_outputs(found)
    )
    return "<!DOCTYPE html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html") + "\n"


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _card(label: str, figure: str, remark: str) -> Element:
    return tag("div", tag("p", label), tag("strong", figure), tag("p", remark))


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[Element]:
    """The first rows, and the rest folded away."""

    def grid(part: Sequence[Sequence[str]]) -> Element:
        lines = (tag("tr", *(tag("td", cell) for cell in row)) for row in part)
        return tag("table", tag("tr", *(tag("th", heading) for heading in headings)), *lines)

    shown, rest = rows[:_ROWS_SHOWN], rows[_ROWS_SHOWN:]
    return [grid(shown), *([tag("details", tag("summary", f"{len(rest)} more"), grid(rest))] if rest else [])]


def _layers(found: Comparison) -> list[Element]:
    heading = tag("h2", "Error along the layers")
    if not found.layers:
        return [heading, tag("p", "The models have no float value of the same name, so no layers match.")]
    legend = (
        "Bars: a layer's own error, when it is fed the original's values. "
        "Line: the error that has built up when the changed model runs by itself."
    )
    blamed = _table(["Layer", "Operator", "Effect", "Own error", "Accumulated", "Clipped"], layer_rows(found))
    return [heading, tag("p", legend), error_chart(found.layers), tag("h2", "Layers to blame"), *blamed]


def _span(low: float, high: float, digits: int) -> str:
    return f"±{high:.{digits}g}" if -low == high > 0 else f"{low:.{digits}g}…{high:.{digits}g}"


def _tightness(x: RangeFinding) -> tuple[float, float]:
    return x.clipped, (x.highest - x.lowest) / (x.format_highest - x.format_lowest)


def _ranges(found: Comparison) -> list[Element]:
    heading = tag("h2", "Value ranges against the format's")
    if not found.ranges:
        return [heading, tag("p", "No activation is newly 16-bit, or passes through QuantizeLinear.")]
    legend = (
        "What each narrow tensor was asked to hold, after its scale and zero point. "
        "Red is clipped. Floats are on a log scale."
    )
    rows = [
        (
            x.value,
            x.format,
            _span(x.lowest, x.highest, 4),
            _span(x.format_lowest, x.format_highest, 5),
            f"{x.clipped:.3%}",
        )
        for x in sorted(found.ranges, key=_tightness, reverse=True)
    ]
    tightest = _table(["Tensor", "Format", "Values", "Limits", "Clipped"], rows)
    return [heading, tag("p", legend), range_chart(found.ranges), *tightest]


def _outputs(found: Comparison) -> list[Element]:
    return [tag("h2", "Outputs"), *_table(["Output", "Error", "Largest difference"], output_rows(found))]
