import json

import pytest

from tilewright.records import Database
from tilewright.records.store.store import Store


@pytest.fixture
def save(tmp_path):
    """Add records to a database of that name, and return its path."""

    def add(name, records):
        with Store(tmp_path / name, write=True) as store:
            store.add(records)
        return tmp_path / name

    return add


@pytest.fixture(scope="session")
def contents():
    def read(path):
        with Database(path) as database:
            return list(database.records())

    return read


@pytest.fixture
def rows(cli):
    """What a `records` command prints as JSON."""

    def run(*arguments):
        status, out, message = cli("records", *arguments, "--format", "json")
        assert status == 0, message
        return json.loads(out)

    return run


@pytest.fixture
def search(record):
    """One finished run: twelve trials, a crash, and a final round that rows=1 wins."""

    def make(scale=1.0, **fields):
        trials = [
            record(knobs={"rows": n, "unroll": n % 2}, seconds=scale * n * 1e-3, predicted=n * 1e-3, **fields)
            for n in range(12, 0, -1)
        ]
        crash = record(knobs={"rows": 13, "unroll": 1}, status="crash", log="signal 11", **fields)
        finals = [record(stage="final", knobs=t.knobs, seconds=t.seconds, **fields) for t in trials[-3:]]
        return [*trials, crash, *finals]

    return make
