"""The append-only store of records, and the rule for which of them is the best."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from tilewright.errors import InputError
from tilewright.records import connection
from tilewright.records.record import RUN_FIELDS, Key, Record, canonical_json

_COLUMNS = "created, stage, status, knobs, seconds, samples, baseline_seconds, error, predicted, log"
# A reader holds its lock for one page of rows, so a slow pipe never stops a tuning run.
_PAGE = 2000


class Database:
    """A record database. It is opened for reading unless `write` is set, which also creates it."""

    def __init__(self, path: str | os.PathLike[str], *, write: bool = False) -> None:
        self.path = connection.path_of("db", path)
        self._connection = connection.connect(self.path, write=write, create=write)
        self._run = functools.lru_cache(maxsize=1024)(json.loads)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, records: Iterable[Record]) -> int:
        """Commit all of `records` or none, and return how many were not there yet."""
        added = 0
        run, parents = None, (0, 0)
        with connection.reporting(self.path), connection.transaction(self._connection):
            for record in records:
                if run != (run := {name: getattr(record, name) for name in RUN_FIELDS}):
                    key = dataclasses.asdict(record.key)
                    parents = self._row("workloads", key), self._row("runs", {"data": canonical_json(run)})
                added += self._connection.execute(
                    f"INSERT OR IGNORE INTO records (hash, workload, run, {_COLUMNS}) VALUES ({', '.join('?' * 13)})",
                    (
                        *(record.id, *parents, record.created, record.stage, record.status),
                        *(canonical_json(record.knobs), record.seconds, canonical_json(record.samples)),
                        *(record.baseline_seconds, record.error, record.predicted, record.log),
                    ),
                ).rowcount
        return added

    def records(self) -> Iterator[Record]:
        """Every record, in the order of arrival."""
        last = 0
        while page := self._select("records.id > ? ORDER BY records.id LIMIT ?", last, _PAGE):
            last = page[-1][0]
            yield from (record for _, record in page)

    def workloads(self, operator: str | None = None) -> list[Key]:
        """What has been tuned: all of it, or for the operator with this canonical JSON."""
        condition, parameters = ("", ()) if operator is None else ("WHERE operator = ?", (operator,))
        rows = self._query(f"SELECT operator, size, hardware, threads FROM workloads {condition}", *parameters)
        return [Key(*row) for row in rows]

    def history(self, key: Key) -> list[Record]:
        """All records of one key, oldest first."""
        return [record for _, record in self._select("workload = ? ORDER BY created", self._workload(key))]

    def standings(self, key: Key) -> list[Record]:
        """The records with a claim to be the best, strongest first.

        Times from different runs are not comparable, so only each run's final round names a winner,
        and the winner stands until a later round times it again. Winners that never met, as after a
        merge, are ranked by their gain over their own run's baseline. Only if no run finished does a
        trial stand. A candidate that was ever wrong or crashed has no claim.
        """
        workload = self._workload(key)
        finals = self._select("workload = ? AND stage = 'final' AND status = 'ok' ORDER BY created", workload)
        rounds: dict[str, list[Record]] = {}
        for _, record in finals:
            if self._safe(workload, record):
                rounds.setdefault(record.run, []).append(record)
        standing: dict[tuple[int, str], Record] = {}
        for contestants in rounds.values():
            for record in contestants:
                standing.pop(record.candidate, None)
            winner = min(contestants, key=lambda record: record.seconds or 0)
            standing[winner.candidate] = winner
        claims = list(standing.values())
        if not claims:
            fastest = "workload = ? AND stage = 'trial' AND status = 'ok' ORDER BY seconds / baseline_seconds LIMIT 16"
            claims = [record for _, record in self._select(fastest, workload) if self._safe(workload, record)]
        return sorted(claims, key=lambda record: (-record.knobs_version, -(record.gain or 0), record.created))

    def _safe(self, workload: int | None, record: Record) -> bool:
        failed = self._select(
            "workload = ? AND knobs = ? AND status IN ('wrong', 'crash')",
            workload,
            canonical_json(record.knobs),
        )
        return all(failure.knobs_version != record.knobs_version for _, failure in failed)

    def _workload(self, key: Key) -> int | None:
        return self._find("workloads", dataclasses.asdict(key))

    def _find(self, table: str, values: dict[str, Any]) -> int | None:
        condition = " AND ".join(f"{column} = ?" for column in values)
        rows = self._query(f"SELECT id FROM {table} WHERE {condition}", *values.values())
        return rows[0][0] if rows else None

    def _row(self, table: str, values: dict[str, Any]) -> int:
        insert = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({', '.join('?' * len(values))}) RETURNING id"
        return self._find(table, values) or self._query(insert, *values.values())[0][0]

    def _query(self, statement: str, *parameters: Any) -> list[Any]:
        with connection.reporting(self.path):
            return self._connection.execute(statement, parameters).fetchall()

    def _select(self, condition: str, *parameters: Any) -> list[tuple[int, Record]]:
        statement = f"SELECT records.id, data, {_COLUMNS} FROM records JOIN runs ON runs.id = run WHERE {condition}"
        return [(row[0], self._record(row)) for row in self._query(statement, *parameters)]

    def _record(self, row: Sequence[Any]) -> Record:
        own = dict(zip(_COLUMNS.split(", "), row[2:], strict=True))
        try:
            own.update(knobs=json.loads(own["knobs"]), samples=tuple(json.loads(own["samples"])))
            return Record(**self._run(row[1]), **own)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.path} is corrupt (row {row[0]}: {error}); it was left as it is") from None
