import pytest

from tilewright.records.store.store import Store


@pytest.fixture
def database(db):
    with Store(db, write=True) as database:
        yield database


def standing(database):
    return [record.knobs["rows"] for record in database.standings(next(database.records()).key)]


def test_records_come_back_whole_and_once(database, db, record):
    records = [record(name="naïve ☃", predicted=2e-3), record(status="crash", log="signal 11\n")]
    assert database.add(records) == 2
    assert database.add(records) == 0
    with Store(db) as reader:
        assert list(reader.records()) == records
        assert [found.id for found in reader.records()] == [each.id for each in records]


def test_a_trial_stands_only_until_a_final_round_names_a_winner(database, record):
    database.add([record(knobs={"rows": 1}, seconds=1e-6), record(knobs={"rows": 2}, seconds=2e-6)])
    assert standing(database) == [1, 2]
    database.add([record(stage="final", knobs={"rows": rows}, seconds=1e-3 / rows) for rows in (1, 2)])
    assert standing(database) == [2]


@pytest.mark.parametrize(("first", "second"), [("quiet", "noisy"), ("one run", "one run")])
def test_a_lucky_old_time_does_not_outrank_the_kernel_that_beat_it(database, record, first, second):
    for run, times in ((first, {1: 1e-4, 2: 1.1e-4}), (second, {1: 9e-4, 2: 9.5e-4, 3: 8e-4})):
        database.add([record(run=run, stage="final", knobs={"rows": r}, seconds=s) for r, s in times.items()])
    assert standing(database) == [3]


def test_winners_that_never_met_are_ranked_by_their_own_baseline(database, record):
    database.add([record(run="quiet", stage="final", knobs={"rows": 1}, seconds=1e-3, baseline_seconds=2e-3)])
    database.add([record(run="noisy", stage="final", knobs={"rows": 2}, seconds=2e-3, baseline_seconds=6e-3)])
    assert standing(database) == [2, 1]


def test_a_candidate_that_was_ever_wrong_has_no_claim(database, record):
    database.add([record(stage="final", knobs={"rows": rows}, seconds=1e-3 * rows) for rows in (1, 2)])
    database.add([record(run="later", status="wrong", knobs={"rows": 1})])
    assert standing(database) == [2]


def test_each_version_of_the_knobs_has_its_own_standings_and_the_newest_goes_first(database, record):
    database.add([record(stage="final", knobs={"rows": 1}, seconds=1e-6)])
    database.add([record(knobs_version=2, knobs={"rows": 2}, seconds=1.0)])
    assert standing(database) == [2, 1]


def test_changing_a_returned_record_changes_no_other(database, record):
    database.add([record()])
    next(database.records()).operator.clear()
    assert next(database.records()).operator["family"] == "linear"


def test_disturbed_records_stand_only_where_there_are_no_others(db, record):
    busy = {"log": "disturbed: a test", "seconds": 1e-6}
    with Store(db, write=True) as store:

        def best_after(**fields):
            store.add([added := record(**fields)])
            return store.standings(added.key)[0] == added

        assert best_after(**busy)
        assert best_after(stage="final", **busy)
        assert best_after(run="quiet", knobs={"rows": 2})
        assert best_after(run="quiet", stage="final", knobs={"rows": 2})
        assert not best_after(run="quiet", stage="final", **busy)
        assert not best_after(run="later", stage="final", knobs={"rows": 2}, **busy)
        assert not best_after(run="upgraded", stage="final", knobs_version=2, **busy)
