"""The report's two charts, as SVG. Each has a column for each item, whose title shows under the pointer."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias
from xml.etree.ElementTree import Element

from sonnx_q.report.findings import LayerFinding, RangeFinding
from sonnx_q.report.markup import tag

_WIDTH, _LEFT, _TOP, _BOTTOM, _HEIGHT = 1000, 84, 10, 190, 216
_MOST_DECADES = 5
_WIDEST_BAR = 28
_MARGIN = 0.3  # of a format's range, drawn beyond each of its ends

_Column: TypeAlias = tuple[str, Sequence[tuple[str, float, float]]]
"""A title, and bars: each with its class, and the heights of its ends from 0 to 1."""


def error_chart(layers: Sequence[LayerFinding]) -> Element:
    """Bars for own errors and a line for the accumulated one, on a log scale."""
    errors = [e for x in layers for e in (x.own_error, x.accumulated_error) if 0 < e < math.inf] or [1]
    top = math.floor(math.log10(max(errors))) + 1
    bottom = max(math.ceil(math.log10(min(errors))) - 1, top - _MOST_DECADES)

    def height(error: float) -> float:
        return (math.log10(error) - bottom) / (top - bottom) if error > 0 else 0

    def column(x: LayerFinding) -> _Column:
        title = f"{x.name} ({x.op_type}): own {x.own_error:.3g}, accumulated {x.accumulated_error:.3g}"
        return title, [("bar alarm" if x.own_error == math.inf else "bar", 0, height(x.own_error))]

    ticks = {height(10.0**power): f"{10.0**power:g}" for power in range(bottom, top + 1)}
    chart = _chart([*map(column, layers)], ticks, "layers, in running order")
    middle = _middles(len(layers))
    points = (f"{middle(i):.1f},{_y(height(x.accumulated_error)):.1f}" for i, x in enumerate(layers))
    chart.append(tag("polyline", points=" ".join(points)))
    return chart


def range_chart(ranges: Sequence[RangeFinding]) -> Element:
    """A bar from each tensor's lowest value to its highest, with the ends of all formats lined up."""

    def height(share: float) -> float:
        return (share + _MARGIN) / (1 + 2 * _MARGIN)

    def column(x: RangeFinding) -> _Column:
        ends = x.lowest, x.highest, x.format_lowest, x.format_highest
        low, high, least, most = map(math.asinh, ends) if "float" in x.format else ends
        low, high = ((end - least) / (most - least) for end in (low, high))
        title = f"{x.value}: {x.lowest:.4g} to {x.highest:.4g} in {x.format}, {x.clipped:.3%} clipped"
        held = "bar", height(min(max(low, 0), 1)), height(min(max(high, 0), 1))
        return title, [("bar alarm", height(low), height(high)), held] if x.clipped else [held]

    ticks = {height(0): "format min", height(1): "format max"}
    return _chart([*map(column, ranges)], ticks, "narrow tensors, in running order")


def _y(height: float) -> float:
    return _BOTTOM - min(max(height, 0), 1) * (_BOTTOM - _TOP)


def _middles(count: int) -> Callable[[int], float]:
    return lambda index: _LEFT + (index + 0.5) * (_WIDTH - _LEFT) / count


def _chart(columns: Sequence[_Column], ticks: Mapping[float, str], axis: str) -> Element:
    chart = tag("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=axis)
    middle, step = _middles(len(columns)), (_WIDTH - _LEFT) / len(columns)
    width = min(0.8 * step, _WIDEST_BAR)
    for index, (title, bars) in enumerate(columns):
        x = middle(index)
        zone = tag("rect", class_="zone", x=x - step / 2, y=_TOP, width=step, height=_BOTTOM - _TOP)
        chart.append(group := tag("g", tag("title", title), zone))
        for kind, low, high in bars:
            length = max(_y(low) - _y(high), 1)
            group.append(tag("rect", class_=kind, x=x - width / 2, y=_y(high), width=width, height=length))
    for height, label in ticks.items():
        chart.append(tag("line", x1=_LEFT, x2=_WIDTH, y1=_y(height), y2=_y(height)))
        chart.append(tag("text", label, x=_LEFT - 8, y=_y(height) + 4, text_anchor="end"))
    chart.append(
        tag("text", f"{len(columns)} {axis}", x=(_LEFT + _WIDTH) / 2, y=_HEIGHT - 6, text_anchor="middle")
    )
    return chart
