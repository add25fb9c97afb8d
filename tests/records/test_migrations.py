"""Records of an earlier version of the knobs keep their standing if they time a kernel that is unchanged."""

import dataclasses

import pytest

import tilewright as tw
from tilewright.records.store.store import Store
from tilewright.serving.selection import select

OP = tw.ops.linear(8, 32, 64)


def spelled_as_version_1(record):
    knobs = {name: value for name, value in record.knobs.items() if name != "dot"}
    return dataclasses.replace(record, knobs={**knobs, "pairs": 0}, knobs_version=1)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return tw.tune(OP, tmp_path_factory.mktemp("tuned") / "tuning.db", trials=2, threads=2, progress=False)


@pytest.fixture
def old(result, db):
    with Store(db, write=True) as database:
        database.add(map(spelled_as_version_1, result.records))
    return db


def test_they_are_not_stale_and_count_towards_the_trials(old, result, rows):
    assert not tw.check_records(old)
    assert not any(row["stale"] for row in rows("list", "--db", old))
    resumed = tw.tune(OP, old, trials=2, threads=2, progress=False)
    assert not resumed.records
    assert resumed.best.id == spelled_as_version_1(result.best).id


def test_their_winner_stands_above_a_later_trial_that_met_no_final_round(old, result):
    loser = next(record for record in result.records if record.knobs != result.best.knobs)
    with Store(old, write=True) as database:
        database.add([dataclasses.replace(loser, run="interrupted", stage="trial")])
    assert select(OP, old, 2, fallback=False).choices[8].knobs == result.best.knobs
