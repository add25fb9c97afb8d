"""The public way to read a record database."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Self

from tilewright.records.filters import EVERYTHING, Filter
from tilewright.records.record import Record
from tilewright.records.reports.breakdown import Breakdown, breakdowns
from tilewright.records.store.store import Store


class Database:
    """A record database, opened for reading. Use it in a `with` statement, from one thread."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._store = Store(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._store.close()

    def records(self, where: Filter = EVERYTHING) -> Iterator[Record]:
        """Yield the matching records, grouped by search. They are read from the file lazily."""
        return self._store.records(where)

    def best(self, where: Filter = EVERYTHING) -> Iterator[Record]:
        """Yield the best record of each matching operator, size, machine and thread count."""
        return self._store.best(where)

    def models(self, model: str | None = None, where: Filter = EVERYTHING) -> list[Breakdown]:
        """Return where a tuned model's time goes, on each matching machine and thread count.

        `model` is the model's name, or a part of it that no other name contains. By default all models are returned.
        """
        return breakdowns(self._store, model, where)

    def get(self, id: str) -> Record:
        """Return the record whose id starts with `id`."""
        return self._store.get(id)
