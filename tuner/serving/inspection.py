"""Inspects records with this release's spaces: finds stale ones, prints their code, and runs them again."""

from __future__ import annotations

import itertools
import operator
import os
import statistics
from dataclasses import dataclass

from tilewright.errors import InputError, TuningError
from tilewright.measure import pool
from tilewright.measure.bench import BUILD_SECONDS, Rejected, open_bench
from tilewright.measure.conditions import DISTRIBUTIONS, Conditions
from tilewright.measure.process import Failure
from tilewright.measure.timing import Goal
from tilewright.migrations.knobs import exact_candidate
from tilewright.ops import registry
from tilewright.records import Filter, Record, text
from tilewright.records.filters import EVERYTHING
from tilewright.records.record import DISTURBED, RUN_FIELDS
from tilewright.records.store.maintenance import damage
from tilewright.records.store.store import Store
from tilewright.runtime import targets
from tilewright.search_space.arguments import one_of
from tilewright.serving.selection import Choice, choice_of


@dataclass(frozen=True)
class Finding:
    """A finding is something wrong with a database or with some of its records.

    Attributes:
        kind: "damaged"; "stale" for records that load, but were timed on older code; or "unusable" for records that
            are never loaded.
        record: The first of the `count` records of one search that the finding applies to.
    """

    kind: str
    reason: str
    record: Record | None = None
    count: int | None = None


def check_records(db: str | os.PathLike[str], where: Filter = EVERYTHING) -> list[Finding]:
    """Read the whole file, and report what is damaged and what an upgrade has left behind."""
    findings: list[Finding] = []
    with Store(db) as database:
        try:
            for reason in damage(database):
                findings.append(Finding("damaged", reason))
            for _, search in itertools.groupby(database.records(), operator.attrgetter(*RUN_FIELDS)):
                if matching := list(filter(where.matches, search)):
                    findings += _check_search(matching)
        except InputError as error:
            findings.append(Finding("damaged", str(error)))
    return findings


def _check_search(records: list[Record]) -> list[Finding]:
    """Return what is wrong with the records of one search."""
    first = records[0]
    try:
        space = registry.space_of_record(first)
    except InputError as error:
        return [Finding("unusable", str(error), first, len(records))]
    version = first.knobs_version
    outside = [record for record in records if exact_candidate(space, record.knobs, version) is None]
    if not outside:
        return []
    if version == space.version:
        return [Finding("unusable", "its knobs are outside the space", outside[0], len(outside))]
    reason = f"its knobs are of version {version}, and this release has {space.version}"
    return [Finding("stale" if version < space.version else "unusable", reason, outside[0], len(outside))]


def kernel_source(record: Record, form: str = "tir") -> str:
    """Return the code that this release makes from a record's knobs.

    Args:
        form: "tir"; "asm" for the assembly or the CUDA source; or "definition" for the operator's unscheduled TE.
    """
    one_of("form", form, ("tir", "asm", "definition"))
    choice = _buildable(record)
    workload = registry.workload_to(choice.space.workload)
    with pool.processes() as processes:
        try:
            return str(
                processes.builders[0].call(
                    "source", timeout=BUILD_SECONDS, workload=workload, knobs=choice.knobs, form=form
                )
            )
        except Failure as failure:
            raise TuningError(f"record {record.id} does not build: {failure.log}") from None


def analysis(record: Record) -> str | None:
    """Return the space's description of the record's operator and knobs, or None if the space gives none."""
    choice = choice_of(record)
    if choice is None:
        return None
    return "\n".join(choice.space.describe(choice.knobs)) or None


def reproduce(record: Record) -> str:
    """Build, check and time a record's candidate again, and say how it went. Nothing is stored."""
    choice = _buildable(record)
    here = targets.here(targets.of(choice.space.workload.hardware))
    if lacking := choice.space.flags(choice.knobs) - here.flags:
        raise TuningError(
            f"record {record.id} needs {', '.join(sorted(lacking))}, which this {'GPU' if here.gpu else 'CPU'} lacks"
        )
    conditions = Conditions(record.inputs if record.inputs in DISTRIBUTIONS else "normal", record.cold)
    with pool.processes() as processes, open_bench(processes, choice.space, conditions) as bench:
        processes.start(builders=1)
        try:
            error = bench.check(choice.knobs)
            timed = bench.time([choice.knobs], Goal(seconds=1, most=50))
        except Rejected as rejected:
            raise TuningError(f"{rejected.status}: {rejected.log}") from None
    caveat = f" ({DISTURBED}{timed.disturbance})" if timed.disturbance else ""
    return f"ok: {text.duration(statistics.median(timed.samples[0]))}{caveat}, error {error:.2g} at most"


def _buildable(record: Record) -> Choice:
    registry.space_of_record(record)  # raises with the reason
    if (choice := choice_of(record)) is None:
        raise InputError(f"the knobs of record {record.id} are outside this release's space, so they are not built")
    return choice
