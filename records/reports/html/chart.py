"""Draws a small x-y chart in SVG. It takes a millisecond, where a plotting library takes a fifth of a second."""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

WIDTH, HEIGHT = 380, 310
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, WIDTH - 14, 30, HEIGHT - 68
_MARGIN = 0.05  # This share of the data's range is left free at each end of an axis.
_MOST_TICKS = 6

Point = tuple[float, float]
Mark = Literal["line", "dot", "disc", "cross"]
# Each mark is an SVG path that starts at its point, and a stroke width. A line of no length with round ends is a dot.
_MARKS: dict[Mark, tuple[str, float]] = {"dot": ("h0", 4.5), "disc": ("h0", 9), "cross": ("m-4-4l8 8m0-8l-8 8", 1.5)}


@dataclass(frozen=True)
class Series:
    """A set of points that are drawn with one mark. A series with a label appears in the legend."""

    points: Sequence[Point]
    mark: Mark
    color: str
    label: str = ""


def chart(title: str, labels: tuple[str, str], all_series: Sequence[Series], *, log: bool = False) -> str:
    """Return the SVG elements of a chart of `WIDTH` by `HEIGHT`. `labels` name the x axis and the y axis."""
    xs, ys = zip(*(point for series in all_series for point in series.points), strict=True)
    (x_of, x_ticks), (y_of, y_ticks) = _axis(xs, _LEFT, _RIGHT, log), _axis(ys, _BOTTOM, _TOP, log)
    ticks = [f"M{x_of(x):.1f} {_BOTTOM}v4" for x in x_ticks] + [f"M{_LEFT} {y_of(y):.1f}h-4" for y in y_ticks]
    labelled = [series for series in all_series if series.label]
    legend_xs = [(_LEFT + _RIGHT) / 2 + 100 * (index - len(labelled) / 2) + 20 for index in range(len(labelled))]
    return "".join(
        [
            _frame(title, labels, "".join(ticks)),
            *(_text(x_of(x), _BOTTOM + 17, f"{x:g}") for x in x_ticks),
            *(_text(_LEFT - 7, y_of(y) + 4, f"{y:g}", 'text-anchor="end"') for y in y_ticks),
            *(_path(series, [(x_of(x), y_of(y)) for x, y in series.points]) for series in all_series),
            *map(_legend, labelled, legend_xs),
        ]
    )


def empty(title: str, labels: tuple[str, str], message: str) -> str:
    """Return the SVG elements of a chart that shows a message instead of data."""
    return _frame(title, labels, "") + _text((_LEFT + _RIGHT) / 2, (_TOP + _BOTTOM) / 2, message, 'fill="#555"')


def _axis(values: Sequence[float], start: int, end: int, log: bool) -> tuple[Callable[[float], float], list[float]]:
    """Return a function from values to positions between `start` and `end`, and the round values to put ticks at."""
    scale: Callable[[float], float] = math.log10 if log else float
    low, high = scale(min(values)), scale(max(values))
    margin = max((high - low) * _MARGIN, abs(high) * 1e-3)
    if high == low:
        margin = abs(high) / 2 or 1
    low, high = low - margin, high + margin
    ticks = _log_ticks(low, high) if log else _linear_ticks(low, high, all(type(value) is int for value in values))
    return lambda value: start + (end - start) * (scale(value) - low) / (high - low), ticks


def _linear_ticks(low: float, high: float, whole: bool) -> list[float]:
    """Return ticks whose step is 1, 2 or 5 times a power of ten. With `whole`, the step is at least 1."""
    least = max((high - low) / _MOST_TICKS, 1 if whole else 0)
    magnitude = 10.0 ** math.floor(math.log10(least))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= least)
    return [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    factors = (1, 2, 5) if high - low < 2.5 else (1,)
    powers = range(math.floor(low), math.ceil(high), math.ceil((high - low) / _MOST_TICKS))
    ticks = (factor * 10.0**power for power in powers for factor in factors)
    return [tick for tick in ticks if low <= math.log10(tick) <= high]


def _frame(title: str, labels: tuple[str, str], ticks: str) -> str:
    return (
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}{ticks}" fill="none" stroke="#1c1c1c"/>'
        + _text((_LEFT + _RIGHT) / 2, 18, title, 'font-size="14"')
        + _text((_LEFT + _RIGHT) / 2, _BOTTOM + 35, labels[0])
        + _text(-(_TOP + _BOTTOM) / 2, 16, labels[1], 'transform="rotate(-90)"')
    )


def _path(series: Series, points: Sequence[Point]) -> str:
    positions = [f"{x:.1f} {y:.1f}" for x, y in points]
    if series.mark == "line":
        steps, width = "M" + "L".join(positions), 1.5
    else:
        shape, width = _MARKS[series.mark]
        steps = "".join(f"M{position}{shape}" for position in positions)
    return f'<path d="{steps}" fill="none" stroke="{series.color}" stroke-width="{width}" stroke-linecap="round"/>'


def _legend(series: Series, x: float) -> str:
    y = HEIGHT - 12
    sample = _path(series, [(x - 8, y), (x + 8, y)] if series.mark == "line" else [(x, y)])
    return sample + _text(x + 14, y + 4, series.label, 'text-anchor="start"')


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{html.escape(words)}</text>'
