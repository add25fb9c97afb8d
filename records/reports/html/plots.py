"""Draws the three plots of one operator. They hold only numbers and fixed labels, never text from a record."""

from __future__ import annotations

import base64
from collections.abc import Sequence

from tilewright.records.record import Record
from tilewright.records.reports.html.chart import HEIGHT, WIDTH, Point, Series, chart, empty

_TRIAL, _BEST, _GUIDE = "#8aa4c8", "#c2410c", "#555555"
# More points than this only make the page heavy.
_MAX_POINTS = 1000


def draw(trials: Sequence[Record], best: Record) -> str:
    """Return the plots as the data URL of an SVG image.

    The machine's speed drifts, so each trial's time is computed from its gain and from torch's time in the best
    record's round.
    """
    assert best.seconds and best.baseline_seconds
    scale, unit = (1e3, "ms") if best.seconds >= 1e-3 else (1e6, "µs")
    timed = [
        (number, trial, best.baseline_seconds / trial.gain * scale)
        for number, trial in enumerate(trials, 1)
        if trial.gain
    ]
    stride = len(timed) // _MAX_POINTS + 1
    predictions = [
        (time, time * trial.predicted / trial.seconds) for _, trial, time in timed if trial.predicted and trial.seconds
    ]
    charts = [
        _progress([(number, time) for number, _, time in timed], stride, unit),
        _roofline(best, [best.flops / time * scale for _, _, time in timed[::stride]]),
        _prediction(predictions[::stride], unit),
    ]
    image = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH * len(charts)} {HEIGHT}" '
        'font-family="system-ui, sans-serif" font-size="12" text-anchor="middle">'
        + "".join(f'<g transform="translate({WIDTH * index})">{elements}</g>' for index, elements in enumerate(charts))
        + "</svg>"
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(image.encode()).decode()}"


def _progress(points: Sequence[Point], stride: int, unit: str) -> str:
    """Plot every `stride`-th trial's time, and the best time so far as a staircase."""
    title, labels = "Best time against trials", ("trial", f"time ({unit})")
    if not points:
        return empty(title, labels, "the trials were pruned")
    stairs = [points[0]]
    for number, time in points:
        if time < (best_so_far := stairs[-1][1]):
            stairs += [(number, best_so_far), (number, time)]
    stairs.append((points[-1][0], stairs[-1][1]))
    series = [Series(points[::stride], "dot", _TRIAL, "trial"), Series(stairs, "line", _BEST, "best so far")]
    return chart(title, labels, series)


def _roofline(best: Record, speeds: Sequence[float]) -> str:
    """Plot the trials' speeds and torch's against the machine's limits of arithmetic and of memory bandwidth."""
    title, labels = "Roofline", ("FLOP per byte of operands", "GFLOP/s")
    if not (best.peak_flops and best.bandwidth and best.flops and best.bytes and best.seconds):
        return empty(title, labels, "no limits or no arithmetic were recorded")
    intensity, ridge = best.flops / best.bytes, best.peak_flops / best.bandwidth
    span = [min(intensity, ridge) / 6, ridge, max(intensity, ridge) * 6]
    series = [
        Series([(x, min(best.peak_flops, best.bandwidth * x) / 1e9) for x in span], "line", _GUIDE, "limits"),
        Series([(intensity, speed / 1e9) for speed in speeds], "dot", _TRIAL),
        Series([(intensity, best.flops / (best.baseline_seconds or 1) / 1e9)], "cross", _GUIDE, "torch"),
        Series([(intensity, best.flops / best.seconds / 1e9)], "disc", _BEST, "best"),
    ]
    return chart(title, labels, series, log=True)


def _prediction(points: Sequence[Point], unit: str) -> str:
    title, labels = "Predicted against measured", (f"measured ({unit})", f"predicted ({unit})")
    if not points:
        return empty(title, labels, "too few trials for the model to predict")
    diagonal = [(end, end) for end in (min(map(min, points)), max(map(max, points)))]
    return chart(title, labels, [Series(diagonal, "line", _GUIDE), Series(points, "dot", _TRIAL)])
