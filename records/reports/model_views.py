"""A model's breakdown as rows and sentences: exact rows for JSON and CSV, and short ones for tables."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from tilewright.records import text
from tilewright.records.output import Row
from tilewright.records.reports import naming, views
from tilewright.records.reports.breakdown import Breakdown, Part
from tilewright.records.reports.columns import Layout
from tilewright.records.reports.comparison import Difference

LAYOUT = Layout(
    wrapped=("operator",),
    clipped=("modules",),
    optional=("id", "modules", "time"),
)


def summary(model: Breakdown) -> list[str]:
    """A heading, and what the model gained."""
    return [
        f"{model.name} on {text.machine(model.hardware, model.threads)}",
        f"Sum of its operators: {_gained(model.torch_seconds, model.seconds)}",
        *_measured("Measured end to end", model),
    ]


def summary_of_change(old: Breakdown, new: Breakdown) -> list[str]:
    return [
        summary(new)[0],
        f"Old, sum of its operators: {_gained(old.torch_seconds, old.seconds)}",
        f"New, sum of its operators: {_gained(new.torch_seconds, new.seconds)}",
        *_measured("Old, measured end to end", old),
        *_measured("New, measured end to end", new),
    ]


def _measured(label: str, model: Breakdown) -> list[str]:
    if model.eager_seconds and model.tuned_seconds:
        return [f"{label}: {_gained(model.eager_seconds, model.tuned_seconds)}"]
    return []


def _gained(before: float, after: float) -> str:
    gain = f", {text.times(before / after)}" if after else ""
    return f"{text.duration(before)} in torch, {text.duration(after)} tuned{gain}"


def _figures(part: Part) -> dict[str, Any]:
    names = ("description", "modules", "calls", "torch_seconds", "seconds", "share", "gain", "roofline", "left_to_win")
    return {name: getattr(part, name) for name in (*names, "reason")}


def part_row(model: Breakdown, part: Part) -> dict[str, Any]:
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


def short_part(row: Row) -> dict[str, Any]:
    marks = ["in torch"] * bool(row["reason"]) + [mark for mark in ("disturbed", "stale", "newer") if row.get(mark)]
    note = f" ({', '.join(marks)})" if marks else ""
    return {"id": row["id"] and row["id"][: views.SHORT_ID], **_short_figures(row, note)}


def reasons(rows: Iterable[Row]) -> list[str]:
    """A sentence for each reason that something runs in torch."""
    steps: dict[str, list[str]] = {}
    for row in rows:
        if row["reason"]:
            steps.setdefault(row["reason"], []).append(row["description"])
    return [f"In torch ({reason}): {'; '.join(names)}" for reason, names in steps.items()]


def _short_figures(row: Row, note: str = "") -> dict[str, Any]:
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


def difference_row(difference: Difference) -> dict[str, Any]:
    assert difference.part
    return {**views.difference_row(difference), **_figures(difference.part)}


def short_difference(row: Row) -> dict[str, Any]:
    change = views.short_difference(row)
    return {**_short_figures(row), "change": change["change"], "verdict": row["verdict"]}
