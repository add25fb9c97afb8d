"""The three plots of one operator. They hold numbers and our own labels, and no text from a record."""

from __future__ import annotations

import base64
import io
import itertools
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

from tilewright.records.record import Record

_TRIAL, _BEST, _GUIDE = "#8aa4c8", "#c2410c", "#555555"
# More points than this only make the page heavy.
_MAX_POINTS = 1000
_LEGEND: dict[str, Any] = {"frameon": False, "loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "ncols": 3}
_STYLE = {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


def draw(trials: Sequence[Record], best: Record) -> str:
    """An SVG image as a data URL. Every trial's time is rescaled, through torch's time beside it, to the
    machine's speed in the best record's round."""
    assert best.seconds and best.baseline_seconds
    scale, unit = (1e3, "ms") if best.seconds >= 1e-3 else (1e6, "µs")
    timed = [(number, record) for number, record in enumerate(trials, 1) if record.gain]
    times = [best.baseline_seconds / (record.gain or 1) * scale for _, record in timed]
    stride = len(timed) // _MAX_POINTS + 1
    guesses = [
        (t, t * r.predicted / r.seconds) for (_, r), t in zip(timed, times, strict=True) if r.predicted and r.seconds
    ]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(11.5, 3.4))
        figure.subplots_adjust(left=0.06, right=0.99, bottom=0.24, top=0.9, wspace=0.27)
        progress, roofline, prediction = figure.subplots(1, 3)
        _progress(progress, [number for number, _ in timed], times, stride, unit)
        _roofline(roofline, best, [best.flops / time * scale for time in times[::stride]])
        _prediction(prediction, guesses[::stride], unit)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def _progress(axes: Axes, numbers: Sequence[int], times: Sequence[float], stride: int, unit: str) -> None:
    axes.set(title="Best time against trials", xlabel="trial", ylabel=f"time ({unit})")
    if not times:
        return _say(axes, "the trials were pruned")
    axes.plot(numbers[::stride], times[::stride], ".", color=_TRIAL, label="trial")
    axes.step(numbers, list(itertools.accumulate(times, min)), where="post", color=_BEST, label="best so far")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(**_LEGEND)


def _roofline(axes: Axes, best: Record, speeds: Sequence[float]) -> None:
    axes.set(title="Roofline", xlabel="FLOP per byte of operands", ylabel="GFLOP/s")
    if not (best.peak_flops and best.bandwidth and best.flops and best.bytes and best.seconds):
        return _say(axes, "no limits or no arithmetic were recorded")
    intensity, ridge = best.flops / best.bytes, best.peak_flops / best.bandwidth
    span = [min(intensity, ridge) / 6, ridge, max(intensity, ridge) * 6]
    roof = [min(best.peak_flops, best.bandwidth * x) / 1e9 for x in span]
    axes.loglog(span, roof, color=_GUIDE, label="limits")
    axes.plot([intensity] * len(speeds), [speed / 1e9 for speed in speeds], ".", color=_TRIAL)
    axes.plot(intensity, best.flops / (best.baseline_seconds or 1) / 1e9, "x", color=_GUIDE, label="torch")
    axes.plot(intensity, best.flops / best.seconds / 1e9, "o", color=_BEST, label="best")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FormatStrFormatter("%g"))
        axis.set_minor_formatter(NullFormatter())
    axes.legend(**_LEGEND)


def _prediction(axes: Axes, points: Sequence[tuple[float, float]], unit: str) -> None:
    axes.set(title="Predicted against measured", xlabel=f"measured ({unit})", ylabel=f"predicted ({unit})")
    if not points:
        return _say(axes, "too few trials for the model to predict")
    ends = [min(map(min, points)), max(map(max, points))]
    axes.plot(ends, ends, color=_GUIDE, linewidth=0.8)
    axes.plot(*zip(*points, strict=True), ".", color=_TRIAL)


def _say(axes: Axes, message: str) -> None:
    axes.set(xticks=[], yticks=[])
    axes.text(0.5, 0.5, message, color=_GUIDE, ha="center", transform=axes.transAxes)
