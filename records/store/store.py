"""The append-only store of records, and every query on it."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from tilewright.errors import InputError
from tilewright.records.filters import EVERYTHING, Filter
from tilewright.records.profile import Profile
from tilewright.records.record import DISTURBED, RUN_FIELDS, Key, Record, Run, canonical_json
from tilewright.records.store import connection, ranking, validation

_COLUMNS = "created, stage, status, knobs, seconds, samples, baseline_seconds, error, predicted, log"
_INSERT = f"INSERT OR IGNORE INTO records (hash, workload, run, version, {_COLUMNS}) VALUES (?{', ?' * 13})"
_SELECT = f"SELECT records.id, hash, data, {_COLUMNS} FROM records CROSS JOIN runs ON runs.id = run WHERE "
# This condition selects the records that may be the best: good records of one workload, version and stage (?1 to ?3)
# whose knobs were never wrong and never crashed. Only runs whose ids start with ?4 count. ?5 chooses between the
# disturbed records and the undisturbed ones.
_CONTENDER = f"""workload = ?1 AND version = ?2 AND stage = ?3 AND status = 'ok'
    AND (instr(log, '{DISTURBED}') = 1) = ?5
    AND (?4 = '' OR instr(json_extract(data, '$.run'), ?4) = 1)
    AND NOT EXISTS (
        SELECT 1 FROM records AS bad INDEXED BY unsafe JOIN runs AS its ON its.id = bad.run
        WHERE bad.workload = ?1 AND bad.version = ?2 AND bad.knobs = records.knobs
        AND bad.status IN ('wrong', 'crash') AND (?4 = '' OR instr(json_extract(its.data, '$.run'), ?4) = 1))"""
_FINALISTS = f"""SELECT hash, json_extract(data, '$.run'), knobs, CAST(ifnull(seconds, 0) AS REAL)
    FROM records CROSS JOIN runs ON runs.id = run WHERE {_CONTENDER} ORDER BY created, hash"""
# The hash breaks ties, so that merging in any order gives the same.
_INSERT_PROFILE = """INSERT INTO model_profiles VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (name, hardware, threads)
    DO UPDATE SET created = excluded.created, hash = excluded.hash, data = excluded.data
    WHERE (excluded.created, excluded.hash) > (created, hash)"""
# A reader holds its lock for one page of rows, so a slow pipe never stops a tuning run.
_PAGE = 2000


class Store:
    """An open record database. It is read-only unless `write` is set, which also creates a missing file."""

    def __init__(self, path: str | os.PathLike[str], *, write: bool = False) -> None:
        self.path = connection.path_of("db", path)
        self._connection = connection.connect(self.path, write=write)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, records: Iterable[Record | Profile]) -> int:
        """Add records and profiles in one transaction, and return how many records were new.

        A profile replaces an older one with the same name, hardware and thread count.
        """
        added, previous_run, parents = 0, None, (0, 0)
        with self.transaction():
            for record in records:
                if isinstance(record, Profile):
                    self._add_profile(record)
                    continue
                validation.check_measurement(record)
                run = {name: getattr(record, name) for name in RUN_FIELDS}
                run_text = repr(run)  # Comparing with == would let 2.0 pass for 2.
                if run_text != previous_run:
                    previous_run = run_text
                    validation.check_run(record)
                    workload_id = self._find_or_insert("workloads", vars(record.key))
                    parents = workload_id, self._find_or_insert("runs", {"data": canonical_json(run)})
                values = (
                    *(record.id, *parents, record.knobs_version, record.created, record.stage, record.status),
                    *(canonical_json(record.knobs), record.seconds, canonical_json(record.samples)),
                    *(record.baseline_seconds, record.error, record.predicted, record.log),
                )
                added += self._connection.execute(_INSERT, values).rowcount
        return added

    def _add_profile(self, profile: Profile) -> None:
        validation.check_profile(profile)
        connection.create_profiles(self._connection, self.path)
        self.query(_INSERT_PROFILE, *_profile_columns(profile), profile.json)

    def profiles(self) -> list[Profile]:
        """Return the profiles of all stored models."""
        if not connection.has_profiles(self._connection, self.path):
            return []
        profiles = []
        for *columns, data in self.query("SELECT * FROM model_profiles ORDER BY name, hardware, threads"):
            with self._decoding(f"the model {columns[0]!r}"):
                profiles.append(validation.profile_from_json(json.loads(data)))
                if columns != _profile_columns(profiles[-1]):
                    raise ValueError("its content does not match its hash")
        return profiles

    def records(self, where: Filter = EVERYTHING) -> Iterator[Record]:
        """Yield the matching records, grouped by search and in the order they were added. They are read lazily."""
        statuses, stages = (", ".join("?" * len(values)) for values in (where.statuses, where.stages))
        condition = f"run = ? AND status IN ({statuses}) AND stage IN ({stages}) AND records.id > ? ORDER BY records.id"
        for row_id, _ in self.runs(where):
            yield from map(self._record, self._pages(_SELECT + condition, row_id, *where.statuses, *where.stages))

    def best(self, where: Filter = EVERYTHING) -> Iterator[Record]:
        """Yield the best record of each operator, size, machine and thread count that has a matching run.

        If the filter names a run, yield the best records within that run.
        """
        for key in self.keys(where):
            standings = self.standings(key, where.run) if "ok" in where.statuses else []
            if standings and standings[0].stage in where.stages:
                yield standings[0]

    def get(self, id: str) -> Record:
        """Return the record whose id starts with `id`."""
        rows = []
        if re.fullmatch("[0-9a-f]+", prefix := id.lower()):
            rows = self.query(_SELECT + "hash >= ? AND hash < ? LIMIT 2", prefix, prefix + "g")
        if len(rows) != 1:
            raise InputError(f"{self.path} has {'several records' if rows else 'no record'} with the id {id!r}")
        return self._record(rows[0])

    def final_round(self, record: Record) -> list[Record]:
        """Return the records of the final round that `record` was in, fastest first. A trial was in none."""
        workload = self._find("workloads", vars(record.key))
        finals = self._select("workload = ? AND version = ? AND stage = 'final'", workload, record.knobs_version)
        rivals = (rival for rival in finals if rival.run == record.run and record.stage == "final")
        return sorted(rivals, key=lambda rival: rival.seconds or math.inf)

    def keys(self, where: Filter) -> list[Key]:
        """Return the key of every workload that has a matching run."""
        keys = list(dict.fromkeys(run.key for _, run in self.runs(where)))
        if not all(self._find("workloads", vars(key)) for key in keys):
            raise connection.corrupt(self.path, "a run's operator is missing from the workloads")
        return keys

    def operators(self, hardware: str) -> list[dict[str, Any]]:
        """Return the identifying fields of each operator that was measured on this hardware."""
        rows = self.query("SELECT DISTINCT operator FROM workloads WHERE hardware = ? ORDER BY operator", hardware)
        with self._decoding("an operator"):
            return [dict(json.loads(operator)) for (operator,) in rows]

    def keys_of(self, operator: str) -> list[Key]:
        """Return the keys of one operator, given as canonical JSON, at all sizes and on all machines."""
        rows = self.query("SELECT operator, size, hardware, threads FROM workloads WHERE operator = ?", operator)
        return [Key(*row) for row in rows]

    def keys_on(self, isa: str) -> list[Key]:
        """Return the keys of all workloads on machines with this instruction set."""
        rows = self.query("SELECT operator, size, hardware, threads FROM workloads ORDER BY id")
        with self._decoding("a workload"):
            return [
                Key(str(operator), int(size), hardware, int(threads))
                for operator, size, hardware, threads in rows
                if hardware.endswith(f", {isa}")
            ]

    def count(self, key: Key) -> int:
        """Return the number of trials that are stored for a key."""
        statement = "SELECT count(*) FROM records WHERE workload = ? AND stage = 'trial'"
        return int(self.query(statement, self._find("workloads", vars(key)))[0][0])

    def history(self, key: Key) -> list[Record]:
        """Return all records of one key, oldest first.

        The records of one search share the objects in their run's fields, because parsing a program's definition takes
        longer than the rest of a record.
        """
        rows = self.query(_SELECT + "workload = ? ORDER BY created, hash", self._find("workloads", vars(key)))
        parse_run_once = functools.cache(_parse_run)
        return [self._record(row, parse_run_once) for row in rows]

    def standings(self, key: Key, run: str | None = None) -> list[Record]:
        """Return the records that are contenders to be the best for a key, with the best first.

        Each version of the knobs has its own contenders, and the newest version comes first. They are the winners of
        final rounds or, if no run finished, the fastest trials. A candidate that was ever wrong or crashed is excluded.
        Disturbed records count only in a version that has no others, and come after all undisturbed ones.
        """
        workload = self._find("workloads", vars(key))
        contenders: list[Record] = []
        for version in self._versions(workload):
            undisturbed = self._contenders(workload, version, run or "", disturbed=False)
            contenders += undisturbed or self._contenders(workload, version, run or "", disturbed=True)
        return sorted(contenders, key=lambda record: record.disturbed)

    def _contenders(self, workload: int | None, version: int, run: str, *, disturbed: bool) -> list[Record]:
        """Return the unbeaten winners of one version of the knobs or, if it has none, its fastest trials."""
        # Decoding and checking a record is slow, so it is done only for the winners.
        rows = self.query(_FINALISTS, workload, version, "final", run, disturbed)
        finals = (ranking.Finalist(id, name, (version, knobs), seconds) for id, name, knobs, seconds in rows)
        winners = [record for winner in ranking.winners(finals) for record in self._select("hash = ?", winner.id)]
        fastest = f"{_CONTENDER} ORDER BY seconds / baseline_seconds LIMIT 16"
        return ranking.strongest_first(winners or self._select(fastest, workload, version, "trial", run, disturbed))

    def _versions(self, workload: int | None) -> Iterator[int]:
        """Yield each version of the knobs that a workload has records of, newest first."""
        newest, version = "SELECT max(version) FROM records WHERE workload = ? AND version < ?", math.inf
        while (version := self.query(newest, workload, version)[0][0]) is not None:
            yield int(version)

    def refuse_orphans(self) -> None:
        """Raise if a record's run or workload is missing. An export or a merge would silently skip such a record."""
        if orphans := self.query("SELECT parent FROM pragma_foreign_key_check('records') LIMIT 1"):
            raise connection.corrupt(self.path, f"records point to missing {orphans[0][0]}")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with connection.reporting(self.path), connection.transaction(self._connection):
            yield

    def runs(self, where: Filter) -> Iterator[tuple[int, Run]]:
        """Yield each matching run with the id of its row."""
        for row_id, data in self._pages("SELECT id, data FROM runs WHERE id > ? ORDER BY id"):
            with self._decoding(f"run {row_id}"):
                run = _parse_run(data)
            if where.admits(run):
                yield row_id, run

    def _pages(self, statement: str, *parameters: object) -> Iterator[tuple[Any, ...]]:
        """Yield a statement's rows a page at a time. Its last placeholder takes the id of the last row read so far."""
        last = 0
        while True:
            yield from (page := self.query(f"{statement} LIMIT {_PAGE}", *parameters, last))
            if len(page) < _PAGE:
                return
            last = page[-1][0]

    def _find(self, table: str, values: dict[str, object]) -> int | None:
        """Return the id of the row that has these values in its columns, or None."""
        condition = " AND ".join(f"{column} = ?" for column in values)
        rows = self.query(f"SELECT id FROM {table} WHERE {condition}", *values.values())
        return rows[0][0] if rows else None

    def _find_or_insert(self, table: str, values: dict[str, object]) -> int:
        insert = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
        return self._find(table, values) or self._connection.execute(insert, tuple(values.values())).lastrowid or 0

    def query(self, statement: str, *parameters: object) -> list[tuple[Any, ...]]:
        """Execute an SQL statement and return all its rows."""
        with connection.reporting(self.path):
            return self._connection.execute(statement, parameters).fetchall()

    def _select(self, condition: str, *parameters: object) -> list[Record]:
        return [self._record(row) for row in self.query(_SELECT + condition, *parameters)]

    def _record(self, row: Sequence[Any], parse_run: Callable[[str], Run] | None = None) -> Record:
        """Decode and check a row that `_SELECT` returned."""
        fields = dict(zip(_COLUMNS.split(", "), row[3:], strict=True))
        with self._decoding(f"record {str(row[1])[:24]}"):
            fields.update(knobs=json.loads(fields["knobs"]), samples=tuple(json.loads(fields["samples"])))
            record = Record(**vars((parse_run or _parse_run)(row[2])), **fields)
            validation.check_measurement(record)
            if record.id != row[1]:
                raise ValueError("its content does not match its id")
        return record

    @contextlib.contextmanager
    def _decoding(self, what: str) -> Iterator[None]:
        """Report a failure to decode `what` as damage to the database."""
        try:
            yield
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            raise connection.corrupt(self.path, f"{what}: {error}") from None


def _profile_columns(profile: Profile) -> list[object]:
    return [profile.name, profile.hardware, profile.threads, profile.created, profile.id]


def _parse_run(data: str) -> Run:
    _check_run(data)
    return Run(**json.loads(data))  # The text is parsed afresh, so that callers share no dictionary.


@functools.lru_cache(maxsize=256)
def _check_run(data: str) -> None:
    validation.check_run(Run(**json.loads(data)))
