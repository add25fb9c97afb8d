"""Writes one self-contained HTML page about a database."""

from __future__ import annotations

import base64
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from tilewright.records import text
from tilewright.records.filters import EVERYTHING, Filter
from tilewright.records.record import Key, Record
from tilewright.records.reports import model_views, naming, views
from tilewright.records.reports.breakdown import breakdowns
from tilewright.records.reports.html import analysis, picture, plots
from tilewright.records.store.output_file import replacing
from tilewright.records.store.store import Store

# A section takes about 15 kB.
MAX_SECTIONS = 500


def report(
    db: str | os.PathLike[str], output: str | os.PathLike[str], where: Filter = EVERYTHING, *, model: str | None = None
) -> None:
    """Write an HTML page that works offline.

    The page shows where each tuned model's time goes, an overview, and a section for each operator. If `model` is a
    model's name or a part of it, the page covers that model alone.
    """
    import jinja2

    folder = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters.update(
        duration=text.duration,
        times=text.times,
        share=text.share,
        modules=naming.modules_in_words,
        color=picture.color_of,
    )
    environment.globals.update(summary=model_views.summary, bars=picture.bars, legend=picture.legend)
    script = (folder / "sort.js").read_text()
    with Store(db) as database, replacing(output) as stream:
        models = breakdowns(database, model, where)
        matching = dict.fromkeys(database.keys(where))
        in_models = [part.key for breakdown in models for part in breakdown.parts if part.key and part.key in matching]
        keys = list(dict.fromkeys([*in_models, *(matching if model is None else ())]))
        operators = [_operator(database, key, where, index < MAX_SECTIONS) for index, key in enumerate(keys)]
        page = environment.get_template("report.html").generate(
            title=text.printable(database.path.name),
            models=models,
            one_model=len({breakdown.name for breakdown in models}) == 1,
            overview=operators,
            anchors={key: f"s{number}" for number, key in enumerate(keys[:MAX_SECTIONS], 1)},
            max_sections=MAX_SECTIONS,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        stream.writelines(page)


def _operator(database: Store, key: Key, where: Filter, with_section: bool) -> dict[str, object]:
    """Return the values that the template shows about one workload."""
    history = [record for record in database.history(key) if where.matches(record)]
    best = next(iter(database.standings(key, where.run)), None)
    return {
        "name": next((record.name for record in reversed(history) if record.name), ""),
        "operator": naming.in_words(json.loads(key.operator), key.size),
        "key": key,
        "best": best,
        "trials": sum(record.stage == "trial" for record in history),
        "failed": sum(record.status != "ok" for record in history),
        **(_section(history, best) if with_section else {}),
    }


def _section(history: Sequence[Record], best: Record | None) -> dict[str, object]:
    """Return the values that the template shows in a workload's own section."""
    # A trial can be compared with the best record only if it has the same version of the knobs and the same conditions.
    comparable = (best.knobs_version, best.cold) if best else None
    trials = [record for record in history if record.stage == "trial"]
    trials = [trial for trial in trials if (trial.knobs_version, trial.cold) == comparable]
    if not (best and best.disturbed):
        trials = [trial for trial in trials if not trial.disturbed]
    details = views.details(best) if best else {}
    return {
        "details": {name: details[name] for name in ("id", "status", "time", "gain", "knobs") if name in details},
        "plots": plots.draw(trials, best) if best else None,
        "influences": analysis.influences(trials),
        "failures": analysis.failures(history),
    }
