"""Prunes a database, and checks it for damage."""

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
    """The numbers of records that `prune` dropped and kept for one workload."""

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
    """Drop the matching records that are more than `older_than` days old, except each key's `keep` fastest trials.

    No best record is dropped, and pruning never changes which record is the best.
    """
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
                matching = {record.id for record in history if where.matches(record) and record.created < cutoff}
                dropped = matching - _ids_to_keep(history, database.standings(key), matching, keep)
                if dropped:
                    results.append(Pruned(key, len(dropped), len(history) - len(dropped)))
                if not dry_run:
                    for record_id in dropped:
                        database.query("DELETE FROM records WHERE hash = ?", record_id)
            if results and not dry_run:
                database.query("DELETE FROM runs WHERE id NOT IN (SELECT run FROM records)")
                database.query("DELETE FROM workloads WHERE id NOT IN (SELECT workload FROM records)")
        if results and not dry_run:
            with contextlib.suppress(DatabaseError):  # with no room for a copy, the free pages are reused later
                database.query("VACUUM")
    return results


def _ids_to_keep(history: Sequence[Record], standings: Sequence[Record], matching: set[str], keep: int) -> set[str]:
    """Return the ids of the records that must stay, so that the best remains the best and it is clear why it won."""
    timed = [record for record in history if record.status == "ok"]
    trials = [record for record in timed if record.stage == "trial"]
    trials.sort(key=lambda record: (-record.knobs_version, -(record.trusted_gain or 0)))
    kept: list[Record] = []
    for _, same_version in itertools.groupby(trials, lambda record: record.knobs_version):
        kept += list(same_version)[:keep]
    best_by_version = {record.knobs_version: record for record in reversed(standings)}
    kept += best_by_version.values()

    winning_rounds = {(record.run, record.knobs_version) for record in standings if record.stage == "final"}
    finals = [record for record in timed if record.stage == "final"]
    kept += [record for record in finals if (record.run, record.knobs_version) in winning_rounds]
    # Superseded rounds are dropped together or not at all: keeping only some could bring back a beaten winner.
    superseded = [record for record in finals if (record.run, record.knobs_version) not in winning_rounds]
    if any(record.id not in matching for record in superseded):
        kept += superseded
    # A winner could also come back if the failure of a candidate that was once timed were forgotten.
    once_good = {record.candidate for record in timed}
    kept += [record for record in history if record.status != "ok" and record.candidate in once_good]
    return {record.id for record in kept}


def damage(database: Store) -> Iterator[str]:
    """Yield a sentence for each fault in the file's structure. A record's content is checked whenever it is read."""
    yield from (line for (line,) in database.query("PRAGMA integrity_check") if line != "ok")
    orphans = Counter(parent for _, _, parent, _ in database.query("PRAGMA foreign_key_check"))
    yield from (f"{count} records point to missing {parent}" for parent, count in orphans.items())
    workloads_of_run = (
        "SELECT DISTINCT version, operator, size, hardware, threads FROM records "
        "JOIN workloads ON workloads.id = workload WHERE run = ?"
    )
    for row_id, run in database.runs(EVERYTHING):
        if any(
            (row[0], Key(*row[1:])) != (run.knobs_version, run.key) for row in database.query(workloads_of_run, row_id)
        ):
            yield f"records of run {run.run} are filed under another operator"
    try:
        database.profiles()
    except InputError as error:
        yield str(error)
