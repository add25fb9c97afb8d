"""Turns a model's breakdown into sentences and rows: exact rows for JSON and CSV, and short ones for tables."""

from __future__ import annotations

import json
from collections.abc import Iterable

from tilewright.records import text
from tilewright.records.output import Row
from tilewright.records.reports import naming, views
from tilewright.records.reports.breakdown import Breakdown, Part
from tilewright.records.reports.columns import TableLayout
from tilewright.records.reports.comparison import Difference

LAYOUT = TableLayout(
    wrapped=("operator",),
    clipped=("modules",),
    optional=("id", "modules", "time"),
)


def summary(model: Breakdown) -> list[str]:
    """Return a heading, and lines that say how much time the model gained."""
    return [
        f"{model.name} on {text.machine(model.hardware, model.threads)}",
        f"Sum of its operators: {_gained(model.torch_seconds, model.seconds)}",
        *_measured_gain_line("Measured end to end", model),
    ]


def summary_of_change(old: Breakdown, new: Breakdown) -> list[str]:
    """Return a heading, and lines that say how much time the model gained on each side of a comparison."""
    return [
        summary(new)[0],
        f"Old, sum of its operators: {_gained(old.torch_seconds, old.seconds)}",
        f"New, sum of its operators: {_gained(new.torch_seconds, new.seconds)}",
        *_measured_gain_line("Old, measured end to end", old),
        *_measured_gain_line("New, measured end to end", new),
    ]


def _measured_gain_line(label: str, model: Breakdown) -> list[str]:
    if model.eager_seconds and model.tuned_seconds:
        return [f"{label}: {_gained(model.eager_seconds, model.tuned_seconds)}"]
    return []


def _gained(before: float, after: float) -> str:
    gain = f", {text.times(before / after)}" if after else ""
    return f"{text.duration(before)} in torch, {text.duration(after)} tuned{gain}"


def _figures(part: Part) -> dict[str, object]:
    names = ("description", "modules", "calls", "torch_seconds", "seconds", "share", "gain", "roofline", "left_to_win")
    return {name: getattr(part, name) for name in (*names, "reason")}


def part_row(model: Breakdown, part: Part) -> dict[str, object]:
    """Return the exact row for one part of a model."""
    return {
        "model": model.name,
        "hardware": model.hardware,
        "threads": model.threads,
        "id": part.record and part.record.id,
        "operator": part.key and json.loads(part.key.operator),
        "size": part.key and part.key.size,
        **_figures(part),
        "disturbed": bool(part.record and part.record.disturbed),
        "model_eager_seconds": model.eager_seconds,
        "model_tuned_seconds": model.tuned_seconds,
    }


def short_part(row: Row) -> dict[str, object]:
    """Shorten a row of `part_row` for a table."""
    marks = (["in torch"] if row["reason"] else []) + views.marks(row)
    note = f" ({', '.join(marks)})" if marks else ""
    return {"id": row["id"] and row["id"][: views.SHORT_ID], **_short_figures(row, note)}


def reasons(rows: Iterable[Row]) -> list[str]:
    """Return a sentence for each reason that a part runs in torch."""
    steps: dict[str, list[str]] = {}
    for row in rows:
        if row["reason"]:
            steps.setdefault(row["reason"], []).append(row["description"])
    return [f"In torch ({reason}): {'; '.join(names)}" for reason, names in steps.items()]


def _short_figures(row: Row, note: str = "") -> dict[str, object]:
    return {
        "operator": row["description"] + note,
        "modules": naming.modules_in_words(row["modules"]),
        "calls": row["calls"],
        "time": text.duration(row["seconds"]),
        "share": f"{row['share']:.1%}",
        "gain": text.times(row["gain"]),
        "of limit": text.share(row["roofline"]),
        "to win": text.duration(row["left_to_win"]),
    }


def difference_row(difference: Difference) -> dict[str, object]:
    """Return the exact row for the change in one part of a model."""
    assert difference.part
    return {**views.difference_row(difference), **_figures(difference.part)}


def short_difference(row: Row) -> dict[str, object]:
    """Shorten a row of `difference_row` for a table."""
    change = views.short_difference(row)
    return {**_short_figures(row), "change": change["change"], "verdict": row["verdict"]}
