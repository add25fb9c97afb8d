"""One self-contained page about a database."""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tilewright.records import text, views
from tilewright.records.filters import EVERYTHING, Filter
from tilewright.records.html import analysis
from tilewright.records.output import replacing
from tilewright.records.record import Key, Record, describe
from tilewright.records.store import Store

# Plots take a fifth of a second and 80 kB for each operator.
MAX_SECTIONS = 200


def report(db: str | os.PathLike[str], output: str | os.PathLike[str], where: Filter = EVERYTHING) -> None:
    """Write an HTML page that works offline: an overview, and a section for each operator."""
    import jinja2

    folder = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters.update(duration=text.duration, times=text.times, share=text.share)
    script = (folder / "sort.js").read_text()
    with Store(db) as database, replacing(output) as stream:
        keys = database.keys(where)
        page = environment.get_template("report.html").generate(
            title=text.printable(database.path.name),
            overview=[_summary(database, key, where) for key in keys],
            sections=_sections(database, keys[:MAX_SECTIONS], where),
            max_sections=MAX_SECTIONS,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        stream.writelines(page)


def _matching(database: Store, key: Key, where: Filter) -> tuple[list[Record], Record | None]:
    history = [record for record in database.history(key) if where.matches(record)]
    return history, next(iter(database.standings(key, where.run)), None)


def _summary(database: Store, key: Key, where: Filter) -> dict[str, Any]:
    return _heading(key, *_matching(database, key, where))


def _heading(key: Key, history: Sequence[Record], best: Record | None) -> dict[str, Any]:
    return {
        "name": next((record.name for record in reversed(history) if record.name), ""),
        "operator": describe(views.key_row(key)["operator"], key.size),
        "key": key,
        "best": best,
        "trials": sum(record.stage == "trial" for record in history),
        "failed": sum(record.status != "ok" for record in history),
    }


def _sections(database: Store, keys: Sequence[Key], where: Filter) -> Iterator[dict[str, Any]]:
    from tilewright.records.html import plots

    for key in keys:
        history, best = _matching(database, key, where)
        # Only trials of the best's own knobs and conditions can be set beside it.
        alike = (best.knobs_version, best.cold) if best else None
        trials = [r for r in history if r.stage == "trial" and (r.knobs_version, r.cold) == alike]
        trials = [r for r in trials if not r.disturbed or (best and best.disturbed)]
        details = views.details(best) if best else {}
        yield {
            **_heading(key, history, best),
            "details": {name: details[name] for name in ("id", "status", "time", "gain", "knobs") if name in details},
            "plots": plots.draw(trials, best) if best else None,
            "influences": analysis.influences(trials),
            "failures": analysis.failures(history),
        }
