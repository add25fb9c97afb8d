import contextlib
import sqlite3

from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.records import Database, Filter, prune
from tilewright.records.store.store import Store
from tilewright.search_space.cpu.program import ProgramSpace


def test_prune_has_a_dry_run_and_keeps_the_best(cli, rows, save, search, contents):
    db = save("t.db", [*search(run="old"), *search(run="new")])
    best, before = rows("best", "--db", db), db.read_bytes()
    planned = rows("prune", "--db", db, "--keep", 2, "--dry-run")
    assert [(row["dropped"], row["kept"]) for row in planned] == [(27, 5)]
    assert rows("prune", "--db", db, "--older-than", 30) == []
    assert db.read_bytes() == before
    assert rows("prune", "--db", db, "--keep", 2) == planned
    assert (len(contents(db)), rows("best", "--db", db)) == (5, best)
    assert rows("prune", "--db", db, "--keep", 2) == []


EVENTS = st.tuples(
    st.sampled_from("abc"),
    st.sampled_from(["trial", "final"]),
    st.sampled_from(["ok", "ok", "ok", "wrong", "timeout"]),
    st.integers(1, 4),
    st.integers(1, 1000),
    st.sampled_from([1, 1, 2]),
)
FILTERS = [
    Filter(),
    Filter(status="failed"),
    Filter(stage="final"),
    Filter(stage="trial"),
    *(Filter(run=r) for r in "abc"),
]


@settings(max_examples=150)
@given(st.lists(EVENTS, min_size=1, max_size=14), st.sampled_from(FILTERS), st.integers(0, 2))
def test_no_prune_changes_the_best(tmp_path_factory, record, events, where, keep):
    db = tmp_path_factory.mktemp("prune") / "t.db"
    with Store(db, write=True) as store:
        store.add(
            record(
                run=run, stage=stage, status=status, knobs={"rows": rows}, seconds=time * 1e-6, knobs_version=version
            )
            for run, stage, status, rows, time, version in sorted(events, key=lambda event: event[0])
        )
        before = list(store.best())
    prune(db, where, keep=keep)
    with Database(db) as database:
        assert list(database.best()) == before


def test_check_finds_what_an_upgrade_made_stale(cli, rows, db, monkeypatch):
    tw.tune(tw.ops.linear(2, 8, 8), db, trials=1, progress=False)
    assert "intact" in cli("records", "check", "--db", db)[1]
    monkeypatch.setattr(ProgramSpace, "version", ProgramSpace.version + 1)
    assert [(row["kind"], row["records"]) for row in rows("check", "--db", db)] == [("stale", 2)]
    assert rows("best", "--db", db)[0]["stale"]


def test_check_finds_a_changed_value_and_an_unknown_operator(cli, save, record):
    db = save("t.db", [record(operator={"family": "future"})])
    assert [(f.kind, "unknown operator" in f.reason) for f in tw.check_records(db)] == [("unusable", True)]
    with contextlib.closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("UPDATE records SET seconds = seconds / 2")
    status, out, _ = cli("records", "check", "--db", db)
    assert status == 1
    assert "does not match its id" in out
