"""Keeping a database small and sound."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from tilewright.errors import DatabaseError, InputError
from tilewright.records.filters import EVERYTHING, Filter
from tilewright.records.record import Key, Record
from tilewright.records.store.store import Store

DEFAULT_KEEP = 8


@dataclass(frozen=True)
class Pruned:
    key: Key
    dropped: int
    kept: int


def prune(
    db: str | os.PathLike[str],
    where: Filter = EVERYTHING,
    *,
    keep: int = DEFAULT_KEEP,
    older_than: float = 0,
    dry_run: bool = False,
) -> list[Pruned]:
    """Drop the matching records that are more than `older_than` days old, but for each key's `keep`
    fastest trials. No best record is dropped, and none changes."""
    if type(keep) is not int or keep < 0:
        raise InputError(f"keep must be an integer from 0, not {keep!r}")
    if not 0 <= older_than < 365_000:
        raise InputError(f"older_than must be a number of days, not {older_than!r}")
    cutoff = (datetime.now(UTC) - timedelta(older_than)).isoformat() if older_than else "9999"
    Store(db).close()  # a database that is not there must not be created
    results = []
    with Store(db, write=not dry_run) as database:
        with contextlib.nullcontext() if dry_run else database.transaction():
            for key in database.keys(where):
                history = database.history(key)
                matching = {r.id for r in history if where.matches(r) and r.created < cutoff}
                dropped = matching - _needed(history, database.standings(key), matching, keep)
                results += [Pruned(key, len(dropped), len(history) - len(dropped))] if dropped else []
                for record in () if dry_run else dropped:
                    database.query("DELETE FROM records WHERE hash = ?", record)
            if results and not dry_run:
                database.query("DELETE FROM runs WHERE id NOT IN (SELECT run FROM records)")
                database.query("DELETE FROM workloads WHERE id NOT IN (SELECT workload FROM records)")
        if results and not dry_run:
            with contextlib.suppress(DatabaseError):  # with no room for a copy, the free pages are reused later
                database.query("VACUUM")
    return results


def _needed(history: Sequence[Record], standings: Sequence[Record], matching: set[str], keep: int) -> set[str]:
    """The ids that must stay, for the best to remain the best and to show why it won."""
    timed = [record for record in history if record.status == "ok"]
    trials = sorted((r for r in timed if r.stage == "trial"), key=lambda r: (-r.knobs_version, -(r.trusted_gain or 0)))
    rounds = {(record.run, record.knobs_version) for record in standings if record.stage == "final"}
    finals = [record for record in timed if record.stage == "final"]
    beaten = [record for record in finals if (record.run, record.knobs_version) not in rounds]
    needed = [
        *(r for _, same in itertools.groupby(trials, lambda r: r.knobs_version) for r in list(same)[:keep]),
        *{record.knobs_version: record for record in reversed(standings)}.values(),
        *(record for record in finals if (record.run, record.knobs_version) in rounds),
        # Old rounds go together or not at all: a part of them could bring back a beaten winner.
        *(beaten if any(record.id not in matching for record in beaten) else ()),
    ]
    # So could forgetting that a candidate which was once timed has also been wrong.
    once_good = {record.candidate for record in timed}
    return {r.id for r in (*needed, *(r for r in history if r.status != "ok" and r.candidate in once_good))}


def damage(database: Store) -> Iterator[str]:
    """What is wrong with the file's structure. Reading a record checks its content."""
    yield from (line for (line,) in database.query("PRAGMA integrity_check") if line != "ok")
    orphans = Counter(parent for _, _, parent, _ in database.query("PRAGMA foreign_key_check"))
    yield from (f"{count} records point to missing {parent}" for parent, count in orphans.items())
    filed = (
        "SELECT DISTINCT version, operator, size, hardware, threads FROM records "
        "JOIN workloads ON workloads.id = workload WHERE run = ?"
    )
    for number, run in database.runs(EVERYTHING):
        if any((row[0], Key(*row[1:])) != (run.knobs_version, run.key) for row in database.query(filed, number)):
            yield f"records of run {run.run} are filed under another operator"
    try:
        database.profiles()
    except InputError as error:
        yield str(error)
