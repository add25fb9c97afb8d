"""Turns records into rows: exact rows for JSON and CSV, and short ones for tables."""

from __future__ import annotations

import json
from collections.abc import Mapping

from tilewright.records import text
from tilewright.records.output import Row
from tilewright.records.record import Key, Record, describe, hardware_key
from tilewright.records.reports.comparison import Difference

SHORT_ID = 10


def record_row(record: Record) -> dict[str, object]:
    """Return the exact row for a record: its fields, and the figures that are derived from them."""
    derived = {"spread": record.spread, "gain": record.trusted_gain, "roofline": record.roofline}
    return {"id": record.id, **record.to_dict(), **derived, "disturbed": record.disturbed}


def key_row(key: Key) -> dict[str, object]:
    """Return the exact row for a key."""
    return {**vars(key), "operator": json.loads(key.operator)}


def marks(row: Row) -> list[str]:
    """Return the warnings that apply to a row's record."""
    return [mark for mark in ("disturbed", "stale", "newer") if row.get(mark)]


def short_key(row: Row) -> dict[str, object]:
    """Return the table columns that name the workload of a row."""
    hardware = row["hardware"]
    return {
        "name": row.get("name"),
        "operator": describe(row["operator"], row["size"]),
        "hardware": hardware_key(hardware) if isinstance(hardware, Mapping) else hardware,
        "threads": row["threads"],
    }


def short_record(row: Row) -> dict[str, object]:
    """Shorten a row of `record_row` for a table."""
    return {
        "id": row["id"][:SHORT_ID],
        "run": row["run"],
        **short_key(row),
        "stage": row["stage"],
        "status": row["status"] + "".join(f" ({mark})" for mark in marks(row)),
        "time": text.duration(row["seconds"]),
        "spread": text.share(row["spread"]),
        "gain": text.times(row["gain"]),
        "roofline": text.share(row["roofline"]),
    }


def difference_row(difference: Difference) -> dict[str, object]:
    """Return the exact row for one difference between two databases or runs."""
    old, new = difference.old, difference.new
    return {
        "name": (new and new.name) or (old and old.name),
        **key_row(difference.key),
        "old_id": old and old.id,
        "new_id": new and new.id,
        "old_seconds": old and old.seconds,
        "new_seconds": new and new.seconds,
        **{name: getattr(difference, name) for name in ("ratio", "relative", "margin", "verdict")},
    }


def short_difference(row: Row) -> dict[str, object]:
    """Shorten a row of `difference_row` for a table."""
    return {
        **short_key(row),
        "old": text.duration(row["old_seconds"]),
        "new": text.duration(row["new_seconds"]),
        "change": row["ratio"] and f"{row['ratio'] - 1:+.1%}",
        "against torch": row["relative"] and f"{row['relative'] - 1:+.1%}",
        "noise": text.share(row["margin"]),
        "verdict": row["verdict"],
    }


def details(record: Record) -> dict[str, str | None]:
    """Return everything about one record as labelled lines of text. A line that does not apply is None."""
    seconds, gain, limits = record.seconds, record.trusted_gain, None
    if record.peak_flops and record.bandwidth:
        limits = f"{record.peak_flops / 1e9:.0f} GFLOP/s, {record.bandwidth / 1e9:.0f} GB/s"
    return {
        "id": record.id,
        "name": record.name,
        "operator": describe(record.operator, record.size),
        "hardware": text.machine(hardware_key(record.hardware), record.threads),
        "run": f"{record.run}, {record.stage} at {record.created[:19].replace('T', ' ')} UTC",
        "status": f"{record.status} (disturbed)" if record.disturbed else record.status,
        "knobs": f"{pairs(record.knobs)} (version {record.knobs_version})",
        "timed on": f"{record.inputs} inputs, {'cold' if record.cold else 'warm'} weights" if seconds else None,
        "time": f"{text.duration(seconds)}, {record.flops / seconds / 1e9:.1f} GFLOP/s" if seconds else None,
        "spread": f"{text.share(record.spread)} between quartiles" if seconds else None,
        "samples": ", ".join(str(text.duration(sample)) for sample in record.samples) or None,
        "predicted": text.duration(record.predicted),
        "gain": f"{text.times(gain)} over torch's {text.duration(record.baseline_seconds)}" if gain else None,
        "roofline": f"{text.share(record.roofline)} of {limits}" if record.roofline is not None else None,
        "error": None if record.error is None else f"{record.error:.2g} at most",
        "versions": pairs(record.versions),
    }


def pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def rival_row(rival: Record, record: Record) -> dict[str, object]:
    """Return the table row for another candidate in the final round of `record`, with the knobs that differ."""
    changed = {name: value for name, value in rival.knobs.items() if record.knobs.get(name) != value}
    return {
        "id": rival.id[:SHORT_ID],
        "time": text.duration(rival.seconds) or rival.status,
        "against this": f"{rival.seconds / record.seconds - 1:+.1%}" if rival.seconds and record.seconds else None,
        "differs in": pairs(changed) or "(this one)",
    }
