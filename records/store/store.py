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
# Good records of one workload, version and stage (?1 to ?3), within the runs whose ids start with ?4.
# They are the disturbed ones or the others (?5).
_CLAIM = f"""workload = ?1 AND version = ?2 AND stage = ?3 AND status = 'ok' AND (instr(log, '{DISTURBED}') = 1) = ?5
    AND (?4 = '' OR instr(json_extract(data, '$.run'), ?4) = 1)
    AND NOT EXISTS (
        SELECT 1 FROM records AS bad INDEXED BY unsafe JOIN runs AS its ON its.id = bad.run
        WHERE bad.workload = ?1 AND bad.version = ?2 AND bad.knobs = records.knobs
        AND bad.status IN ('wrong', 'crash') AND (?4 = '' OR instr(json_extract(its.data, '$.run'), ?4) = 1))"""
_FINALISTS = f"""SELECT hash, json_extract(data, '$.run'), knobs, CAST(ifnull(seconds, 0) AS REAL)
    FROM records CROSS JOIN runs ON runs.id = run WHERE {_CLAIM} ORDER BY created, hash"""
# The hash breaks ties, so that merging in any order gives the same.
_INSERT_PROFILE = """INSERT INTO model_profiles VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (name, hardware, threads)
    DO UPDATE SET created = excluded.created, hash = excluded.hash, data = excluded.data
    WHERE (excluded.created, excluded.hash) > (created, hash)"""
# A reader holds its lock for one page of rows, so a slow pipe never stops a tuning run.
_PAGE = 2000


class Store:
    """An open database. It is only read unless `write` is set, which also creates it."""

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
        """Commit all or none, and return how many records were not there yet. A profile replaces an older one of its
        name, hardware and thread count."""
        added, seen, parents = 0, None, (0, 0)
        with self.transaction():
            for record in records:
                if isinstance(record, Profile):
                    self._add_profile(record)
                    continue
                validation.check_measurement(record)
                run = {name: getattr(record, name) for name in RUN_FIELDS}
                if seen != (seen := repr(run)):  # by ==, 2.0 would pass for 2
                    validation.check_run(record)
                    parents = self._row("workloads", vars(record.key)), self._row("runs", {"data": canonical_json(run)})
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
        if not connection.has_profiles(self._connection, self.path):
            return []
        found = []
        for *columns, data in self.query("SELECT * FROM model_profiles ORDER BY name, hardware, threads"):
            with self._decoding(f"the model {columns[0]!r}"):
                found.append(validation.profile_from_json(json.loads(data)))
                if columns != _profile_columns(found[-1]):
                    raise ValueError("its content does not match its hash")
        return found

    def records(self, where: Filter = EVERYTHING) -> Iterator[Record]:
        """The matching records, search by search in the order of arrival. They are read as needed."""
        statuses, stages = (", ".join("?" * len(values)) for values in (where.statuses, where.stages))
        condition = f"run = ? AND status IN ({statuses}) AND stage IN ({stages}) AND records.id > ? ORDER BY records.id"
        for number, _ in self.runs(where):
            yield from map(self._record, self._pages(_SELECT + condition, number, *where.statuses, *where.stages))

    def best(self, where: Filter = EVERYTHING) -> Iterator[Record]:
        """The best record of each operator, size, machine and thread count that has a matching run.
        Where the filter names a run, the best within that run."""
        for key in self.keys(where):
            if (
                "ok" in where.statuses
                and (claims := self.standings(key, where.run))
                and claims[0].stage in where.stages
            ):
                yield claims[0]

    def get(self, id: str) -> Record:
        """The record whose id starts with `id`."""
        rows = []
        if re.fullmatch("[0-9a-f]+", prefix := id.lower()):
            rows = self.query(_SELECT + "hash >= ? AND hash < ? LIMIT 2", prefix, prefix + "g")
        if len(rows) != 1:
            raise InputError(f"{self.path} has {'several records' if rows else 'no record'} with the id {id!r}")
        return self._record(rows[0])

    def final_round(self, record: Record) -> list[Record]:
        """The finalists that `record` was timed beside, itself included, fastest first."""
        workload = self._find("workloads", vars(record.key))
        finals = self._select("workload = ? AND version = ? AND stage = 'final'", workload, record.knobs_version)
        rivals = (rival for rival in finals if rival.run == record.run and record.stage == "final")
        return sorted(rivals, key=lambda rival: rival.seconds or math.inf)

    def keys(self, where: Filter) -> list[Key]:
        keys = list(dict.fromkeys(run.key for _, run in self.runs(where)))
        if not all(self._find("workloads", vars(key)) for key in keys):
            raise connection.corrupt(self.path, "a run's operator is missing from the workloads")
        return keys

    def operators(self, hardware: str) -> list[dict[str, Any]]:
        """The identifying fields of each operator that was measured on this hardware."""
        rows = self.query("SELECT DISTINCT operator FROM workloads WHERE hardware = ? ORDER BY operator", hardware)
        with self._decoding("an operator"):
            return [dict(json.loads(operator)) for (operator,) in rows]

    def keys_of(self, operator: str) -> list[Key]:
        rows = self.query("SELECT operator, size, hardware, threads FROM workloads WHERE operator = ?", operator)
        return [Key(*row) for row in rows]

    def keys_on(self, isa: str) -> list[Key]:
        """Those of every machine with this instruction set."""
        rows = self.query("SELECT operator, size, hardware, threads FROM workloads ORDER BY id")
        with self._decoding("a workload"):
            return [Key(str(o), int(size), h, int(threads)) for o, size, h, threads in rows if h.endswith(f", {isa}")]

    def count(self, key: Key) -> int:
        """How many trials it has."""
        statement = "SELECT count(*) FROM records WHERE workload = ? AND stage = 'trial'"
        return int(self.query(statement, self._find("workloads", vars(key)))[0][0])

    def history(self, key: Key) -> list[Record]:
        """All records of one key, oldest first. Those of one search share its fields, since parsing a program's
        definition takes longer than the rest of a record."""
        rows = self.query(_SELECT + "workload = ? ORDER BY created, hash", self._find("workloads", vars(key)))
        shared = functools.cache(_run)
        return [self._record(row, shared) for row in rows]

    def standings(self, key: Key, run: str | None = None) -> list[Record]:
        """The records with a claim to be the best, strongest first. Each version of the knobs has its
        own, the newest first: the winners of final rounds or, if no run finished, the fastest trials.
        A candidate that was ever wrong or crashed has no claim. Disturbed timings have one only in a version
        with no others, and come after all that are not."""
        workload = self._find("workloads", vars(key))
        versions = [
            self._claims(workload, version, run or "", False) or self._claims(workload, version, run or "", True)
            for version in self._versions(workload)
        ]
        return sorted((record for claims in versions for record in claims), key=lambda record: record.disturbed)

    def _claims(self, workload: int | None, version: int, run: str, disturbed: bool) -> list[Record]:
        # Only the winners are decoded and checked, which is what takes the time.
        rows = self.query(_FINALISTS, workload, version, "final", run, disturbed)
        finals = (ranking.Finalist(id, name, (version, knobs), seconds) for id, name, knobs, seconds in rows)
        found = [record for winner in ranking.winners(finals) for record in self._select("hash = ?", winner.id)]
        fastest = f"{_CLAIM} ORDER BY seconds / baseline_seconds LIMIT 16"
        return ranking.strongest_first(found or self._select(fastest, workload, version, "trial", run, disturbed))

    def _versions(self, workload: int | None) -> Iterator[int]:
        newest, version = "SELECT max(version) FROM records WHERE workload = ? AND version < ?", math.inf
        while (version := self.query(newest, workload, version)[0][0]) is not None:
            yield int(version)

    def refuse_orphans(self) -> None:
        """Before copying records out: one whose run is lost would be skipped without a word."""
        if orphans := self.query("SELECT parent FROM pragma_foreign_key_check('records') LIMIT 1"):
            raise connection.corrupt(self.path, f"records point to missing {orphans[0][0]}")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with connection.reporting(self.path), connection.transaction(self._connection):
            yield

    def runs(self, where: Filter) -> Iterator[tuple[int, Run]]:
        for number, data in self._pages("SELECT id, data FROM runs WHERE id > ? ORDER BY id"):
            with self._decoding(f"run {number}"):
                run = _run(data)
            if where.admits(run):
                yield number, run

    def _pages(self, statement: str, *parameters: Any) -> Iterator[Any]:
        """The rows of a statement whose last parameter is the id after which to go on."""
        last = 0
        while True:
            yield from (page := self.query(f"{statement} LIMIT {_PAGE}", *parameters, last))
            if len(page) < _PAGE:
                return
            last = page[-1][0]

    def _find(self, table: str, values: dict[str, Any]) -> int | None:
        condition = " AND ".join(f"{column} = ?" for column in values)
        rows = self.query(f"SELECT id FROM {table} WHERE {condition}", *values.values())
        return rows[0][0] if rows else None

    def _row(self, table: str, values: dict[str, Any]) -> int:
        insert = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
        return self._find(table, values) or self._connection.execute(insert, tuple(values.values())).lastrowid or 0

    def query(self, statement: str, *parameters: Any) -> list[Any]:
        with connection.reporting(self.path):
            return self._connection.execute(statement, parameters).fetchall()

    def _select(self, condition: str, *parameters: Any) -> list[Record]:
        return [self._record(row) for row in self.query(_SELECT + condition, *parameters)]

    def _record(self, row: Sequence[Any], run_of: Callable[[str], Run] | None = None) -> Record:
        own = dict(zip(_COLUMNS.split(", "), row[3:], strict=True))
        with self._decoding(f"record {str(row[1])[:24]}"):
            own.update(knobs=json.loads(own["knobs"]), samples=tuple(json.loads(own["samples"])))
            record = Record(**vars((run_of or _run)(row[2])), **own)
            validation.check_measurement(record)
            if record.id != row[1]:
                raise ValueError("its content does not match its id")
        return record

    @contextlib.contextmanager
    def _decoding(self, what: str) -> Iterator[None]:
        try:
            yield
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            raise connection.corrupt(self.path, f"{what}: {error}") from None


def _profile_columns(profile: Profile) -> list[Any]:
    return [profile.name, profile.hardware, profile.threads, profile.created, profile.id]


def _run(data: str) -> Run:
    _check_run(data)
    return Run(**json.loads(data))  # parsed afresh, so that no two records share a dictionary


@functools.lru_cache(maxsize=256)
def _check_run(data: str) -> None:
    validation.check_run(Run(**json.loads(data)))
