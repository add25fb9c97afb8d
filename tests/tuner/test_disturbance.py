"""Timing on a busy machine."""

import contextlib
import itertools
import os
import subprocess
import sys

import pytest

import tilewright as tw
from tilewright.measure import disturbance, timing
from tilewright.measure.bench import Bench
from tilewright.measure.disturbance import Reading, Watch
from tilewright.measure.timing import Goal, Timing
from tilewright.records import Database

OP = tw.ops.linear(24, 96, 128)
QUIET, BUSY = ([1.0, 2.0], 0.1, None), ([16.0, 640.0], 1.0, "busy")


@pytest.fixture
def watch(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_BUSY")
    return Watch()


def causes(waits, steals=None, references=None):
    """Of rounds that take a second each."""
    steals, references = steals or [0] * len(waits), references or [1] * len(waits)
    totals = zip(itertools.accumulate([0, *waits]), itertools.accumulate([0, *steals]), strict=True)
    readings = [Reading(moment, {"1": 5.0, "2": waited}, stolen) for moment, (waited, stolen) in enumerate(totals)]
    each_twice = itertools.chain.from_iterable(itertools.pairwise(readings))
    rounds = disturbance.judged(itertools.repeat([1.0]), each_twice.__next__, iter(references).__next__)
    return [cause for _, _, cause in itertools.islice(rounds, len(waits))]


def test_each_sign_spoils_a_round():
    assert causes([0, 0.3, 0.01]) == [None, "its threads had to wait for a CPU", None]
    assert causes([0] * 3, steals=[0.02, 0.3, 0]) == [None, "the hypervisor took its CPUs away", None]
    assert causes([0] * 3, references=[1.4, 9, 1]) == [None, "its threads did not run at once", None]


def test_signs_that_are_only_sampled_spoil_the_rounds_between_them():
    spoiled = list(map(bool, causes([0] * 12, references=[9, 1, 1, 9, 1, 1, 9, 1, 1, 1, 1, 1])))
    assert spoiled == [True, False, False, *[True] * 6, False, False, False]


def test_the_counts_are_those_of_this_process_and_its_cpus(tmp_path):
    for thread, text in {"7": "900 2000000000 4\n", "8": None}.items():
        (tmp_path / "self/task" / thread).mkdir(parents=True)
        if text:
            (tmp_path / "self/task" / thread / "schedstat").write_text(text)
    assert disturbance.read(frozenset({0}), tmp_path).stolen == 0
    lines = (f"cpu{name} 1 2 3 4 5 6 7 {steal} 0 0" for name, steal in (("", 1400), (0, 100), (1, 1000), (2, 300)))
    (tmp_path / "stat").write_text("\n".join([*lines, "ctxt 5"]))
    reading = disturbance.read(frozenset({0, 2}), tmp_path)
    assert (reading.waited, reading.stolen) == ({"7": 2}, 200 / os.sysconf("SC_CLK_TCK"))


def test_a_passing_disturbance_is_waited_out_and_leaves_no_sample(watch):
    rounds = itertools.chain([QUIET, *[BUSY] * 8], itertools.repeat(QUIET))
    assert watch.collect(rounds, Goal(60, 5), patience=10) == Timing([[1.0] * 5, [2.0] * 5])


def test_one_that_lasts_is_waited_for_once_and_again_after_quiet(watch):
    def taken():
        counter = itertools.count()
        assert watch.collect((BUSY for _ in counter), Goal(0.1, 20), patience=60).disturbance == "busy"
        return next(counter)

    assert [taken(), taken()] == [10, 3]
    assert watch.collect(itertools.repeat(QUIET), Goal(600, 200), patience=60).disturbance is None
    assert taken() == 10


def test_with_no_time_to_wait_most_rounds_must_be_quiet(watch):
    assert watch.collect(itertools.cycle([QUIET, QUIET, BUSY]), Goal(60, 9), 0) == Timing([[1.0] * 6, [2.0] * 6])
    assert watch.collect(itertools.cycle([QUIET, BUSY, BUSY]), Goal(60, 9), 0) == Timing([[1.0] * 3, [2.0] * 3], "busy")


def test_samples_grow_to_their_length_once_the_machine_is_quiet(monkeypatch):
    seconds, lengths = iter([0.008, 1e-5, 1e-5]), []
    monkeypatch.setattr(timing, "_sample", lambda _, repeats: lengths.append(repeats) or next(seconds))
    list(itertools.islice(timing.rounds([lambda: None], sample_seconds=1e-3), 2))
    assert lengths == [1, 1, 100]


@pytest.fixture
def machine(monkeypatch):
    """While `busy` is set, each timing is disturbed, and flatters the kernels 39 times."""

    class Machine:
        busy = False

    def time(bench, contestants, goal):
        samples = real(bench, contestants, Goal(0, 3)).samples
        if not Machine.busy:
            return Timing(samples)
        pairs = zip(contestants, samples, strict=True)
        return Timing([[seconds * (1 if knobs else 39) for seconds in each] for knobs, each in pairs], "a test")

    real = Bench.time
    monkeypatch.setattr(Bench, "time", time)
    return Machine


def tune(db, trials):
    return tw.tune(OP, db, trials=trials, threads=1, progress=False)


def test_a_disturbed_run_warns_serves_and_is_repeated(db, machine, cli):
    machine.busy = True
    with pytest.warns(UserWarning, match=r"(\d) of \1 timings were disturbed .*a test"):
        first = tune(db, 2)
    assert first.best.disturbed and first.best.stage == "final" and tw.load(OP, db, threads=1).fallback is None
    assert "ok (disturbed)" in cli("records", "best", "--db", db)[1]
    tw.records.report(db, page := db.with_suffix(".html"))
    assert "(disturbed)" in page.read_text()
    shown = [cli("records", command, "--db", db)[1] for command in ("best", "list", "show")]
    assert not any(f"{first.best.gain:.2f}×" in out for out in (*shown, page.read_text()))
    assert '"gain": null' in cli("records", "best", "--db", db, "--format", "json")[1]

    machine.busy = False
    second = tune(db, 2)
    assert sum(record.stage == "trial" for record in second.records) == 2
    assert not second.best.disturbed and second.best.stage == "final" and tune(db, 2).records == ()
    (difference,) = tw.records.diff(db, db, old_run=first.best.run, new_run=second.best.run)
    assert difference.verdict == "incomparable"


def test_a_disturbed_run_never_displaces_a_clean_winner(db, machine):
    clean = tune(db, 2).best
    machine.busy = True
    with pytest.warns(UserWarning, match="disturbed"):
        later = tune(db, 4)
    assert later.best == clean and later.records and all(record.disturbed for record in later.records)
    tw.records.prune(db, keep=0)
    with Database(db) as database:
        assert list(database.best()) == [clean]


def test_a_disturbed_trial_is_no_yardstick_for_later_ones(db, machine, monkeypatch):
    beside, time, machine.busy = [], Bench.time, True

    def first_is_disturbed(bench, contestants, goal):
        beside.append(contestants[1])
        timed, machine.busy = time(bench, contestants, goal), False
        return timed

    monkeypatch.setattr(Bench, "time", first_is_disturbed)
    with pytest.warns(UserWarning, match="1 of . timings"):
        records = tune(db, 3).records
    assert beside[:3] == [None, None, records[1].knobs]


@contextlib.contextmanager
def spinning(count):
    processes = [subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_the_command_notices_real_rivals_for_its_cpu(db):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])  # two threads cannot run at once there, whatever else happens
    arguments = f"tune linear --m 128 --n 1536 --k 384 --threads 2 --trials 1 --db {db}".split()
    try:
        with spinning(1):
            environment = {**os.environ, "TILEWRIGHT_BUSY": "mark"}
            done = subprocess.run(
                [sys.executable, "-m", "tilewright", *arguments], env=environment, capture_output=True, text=True
            )
    finally:
        os.sched_setaffinity(0, before)
    assert done.returncode == 0 and "2 of 2 timings were disturbed" in done.stderr and "disturbed" in done.stdout
    with Database(db) as database:
        assert [(record.disturbed, record.peak_flops) for record in database.records()] == [(True, None)] * 2


def test_an_unknown_policy_is_refused(db, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BUSY", "maybe")
    with pytest.raises(tw.InputError, match="TILEWRIGHT_BUSY must be one of wait, mark, ignore"):
        tune(db, 1)
