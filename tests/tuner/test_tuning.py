import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.measure import inputs, timing
from tilewright.measure.bench import Bench, Built, Rejected
from tilewright.measure.conditions import DISTRIBUTIONS, Conditions, is_cold
from tilewright.measure.dense_problem import DenseProblem
from tilewright.measure.process import Failure, Process
from tilewright.ops import registry
from tilewright.records import Database
from tilewright.runtime import cache
from tilewright.search.strategy import Proposal, Strategy
from tilewright.search_space.hardware import detect
from tilewright.search_space.space import Workload

OP = tw.ops.linear(24, 96, 128)

# A kernel for OP that does what the real one does, but for its fault.
FAULTY = """
#include <stdint.h>
#include <string.h>
typedef struct { int64_t type; float **tensor; } Any;
int __tvm_ffi_main(void *module, Any *arguments, int count, void *result) {
  static float copy[24 * 128];
  float *x = *arguments[2].tensor, *out = *arguments[3].tensor;
  %s
  return 0;
}
"""
CALL = "real(module, arguments, count, result);"
FAULTS = {
    "elements are wrong": (
        "wrong",
        "memcpy(copy, x, sizeof copy); for (int i = 0; i < 24; i++) memset(copy + i * 128 + 124, 0, 16);"
        f"*arguments[2].tensor = copy; {CALL}",
    ),
    "signal 11": ("crash", "*(volatile int *)0 = 1;"),
    "no answer": ("timeout", "for (;;);"),
    "gave nan": ("wrong", f"float old = out[7]; {CALL} out[7] = old;"),
    "outside its output": ("wrong", f"{CALL} out[24 * 96] = 0;"),
    "changed an input": ("wrong", f"{CALL} x[0] += 1;"),
}


def tune(op, db, **options):
    return tw.tune(op, db, **{"threads": 1, "progress": False, **options})


def stored(db, stage="trial"):
    with Database(db) as database:
        return [record for record in database.records() if record.stage == stage]


def test_faulty_candidates_are_recorded_and_never_win(db, tmp_path, monkeypatch):
    waiting, build = list(FAULTS.values()), Bench._build

    def sabotage(bench, builder, knobs, library):
        built = build(bench, builder, knobs, library)
        if int(library.stem) >= len(waiting):
            return built
        source, faulty = tmp_path / f"{library.stem}.c", library.with_suffix(".faulty.so")
        entry = f'((int (*)())dlsym(dlopen("{built.library}", RTLD_NOW), "__tvm_ffi_main"))('
        body = waiting[int(library.stem)][1].replace("real(", entry)
        source.write_text("#include <dlfcn.h>\n" + FAULTY % body)
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", faulty], check=True)
        return Built(faulty, "")

    # Candidates that need no scratch memory, since the wrapped kernel is not connected to the launcher.
    space = registry.space_of(Workload(OP, OP.m, detect(), 1))
    plain = [knobs for knobs in space if not knobs["pack_x"] and knobs["block_k"] >= OP.k]
    monkeypatch.setattr(Strategy, "propose", lambda _, count: [Proposal(plain.pop(0), None) for _ in range(count)])
    monkeypatch.setattr(Bench, "_build", sabotage)
    result = tune(OP, db, trials=len(FAULTS) + 2, timeout=3)

    trials = stored(db)
    assert [record.status for record in trials] == [*(status for status, _ in FAULTS.values()), "ok", "ok"]
    assert all(cause in record.log and not record.samples for cause, record in zip(FAULTS, trials, strict=False))
    assert result.best.knobs in [record.knobs for record in trials[-2:]]


def test_when_every_build_fails_the_error_says_why_and_a_later_run_recovers(db, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Bench, "_build", lambda *_: Rejected("build_error", "the linker is broken"))
        with pytest.raises(tw.TuningError, match=r"all 3 candidates failed.*the linker is broken"):
            tune(OP, db, trials=3)
    assert [record.status for record in stored(db)] == ["build_error"] * 3
    with pytest.raises(tw.NotTuned):
        tw.load(OP, db)
    assert tune(OP, db, trials=1).best.status == "ok"


def test_a_missing_compiler_is_named(db, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(tw.Error, match=r"needs a C compiler.*no-such-compiler"):
        tune(OP, db)
    assert not db.exists()


def test_budgets_of_zero_and_one(db):
    with pytest.raises(tw.TuningError, match="trials=0"):
        tune(OP, db, trials=0)
    with pytest.raises(tw.TuningError, match="time_limit=0"):
        tune(OP, db, time_limit=0)
    best = tune(OP, db, trials=1).best
    assert [record.knobs for record in stored(db)] == [best.knobs]
    x, weight = torch.randn(24, 128), torch.randn(96, 128)
    torch.testing.assert_close(tw.load(OP, db)(x, weight), x @ weight.T, atol=1e-4, rtol=1e-4)
    assert tune(OP, db, trials=0).best == best


def test_a_second_run_resumes_and_repeats_nothing(db, capsys):
    first = tune(OP, db, trials=5)
    assert tune(OP, db, trials=5).records == ()
    second = tune(OP, db, trials=12, progress=True)
    trials = stored(db)
    assert len({record.candidate for record in trials}) == len(trials) == 12
    assert all(record.predicted for record in trials[5:])
    finalists = [record for record in second.records if record.stage == "final"]
    assert first.best.knobs in [record.knobs for record in finalists]
    assert second.best in finalists
    assert second.best.seconds == min(record.seconds for record in finalists)
    assert f"{second.best.gain:.2f}×" in capsys.readouterr().err


def test_what_is_no_candidates_fault_is_not_held_against_it(db, monkeypatch):
    call, kills = Process._exchange, ["time"]

    def late(process, request, *limits):
        if request and request["method"] == "check":
            raise Failure("timeout", "no answer")
        return call(process, request, *limits)

    monkeypatch.setattr(Process, "_exchange", late)
    with pytest.raises(tw.TuningError, match="timeout"):
        tune(OP, db, trials=1)

    def killed_once(process, request, *limits):
        if request and request["method"] in kills:
            kills.clear()
            process.interrupt()
        return call(process, request, *limits)

    monkeypatch.setattr(Process, "_exchange", killed_once)
    assert [record.status for record in tune(OP, db, trials=1).records] == ["ok", "ok"]
    assert not kills


def test_asking_for_cold_weights_after_warm_measures_again(db):
    assert not tune(OP, db, trials=1, weights="warm").best.cold
    assert tune(OP, db, trials=1, weights="cold").best.cold
    assert not tune(OP, db, trials=1, weights="warm").best.cold


def test_past_the_time_limit_no_more_operators_are_begun(db, monkeypatch):
    monkeypatch.setattr(Bench, "build", lambda *_: pytest.fail("built after the deadline"))
    with pytest.raises(tw.TuningError, match="and 190 more"):
        tune([tw.ops.linear(8, n, 8) for n in range(200)], db, time_limit=0)


def test_only_the_default_budget_stops_early(db, monkeypatch):
    monkeypatch.setattr("tilewright.search.stopping.reason", lambda _, trials: "stalled" if len(trials) >= 3 else None)
    tune(OP, db)
    assert 3 <= len(stored(db)) <= 8
    assert tune(OP, db).records == ()
    tune(OP, db, trials=10)
    assert len(stored(db)) == 10


def test_identical_binaries_are_timed_once(db, monkeypatch):
    space, timed, time_of = registry.space_of(Workload(OP, OP.m, detect(), 1)), [], Bench.time
    first = space.analytic_best
    twins = [first, *(knobs for knobs in space.neighbours(first) if space.layouts(knobs) == space.layouts(first))][:3]
    build = Bench._build
    monkeypatch.setattr(Bench, "_build", lambda bench, builder, _, library: build(bench, builder, first, library))
    monkeypatch.setattr(Strategy, "propose", lambda _, count: [Proposal(twins.pop(0), None)])
    monkeypatch.setattr(Bench, "time", lambda bench, each, *rest: timed.append(each) or time_of(bench, each, *rest))
    monkeypatch.setattr(Bench, "keep", lambda *_: None)
    tune(OP, db, trials=3)
    original, *copies = stored(db)
    assert timed == [[first, None], [None, first]]
    assert [(copy.samples, original.id in copy.log) for copy in copies] == [(original.samples, True)] * 2


def test_a_hopeless_timing_is_cut_short(monkeypatch):
    monkeypatch.setattr(timing, "rounds", lambda calls: itertools.repeat([call() for call in calls]))
    assert len(timing.interleave([lambda: 3.0, lambda: 1.0], 60, 20, hopeless=1.5)[0]) == 3
    assert len(timing.interleave([lambda: 1.4, lambda: 1.0], 60, 20, hopeless=1.5)[0]) == 20


def test_a_small_space_runs_out(db):
    op = tw.ops.linear(1, 1, 2)
    tune(op, db, trials=1000)
    assert len(stored(db)) == len(registry.space_of(Workload(op, 1, detect(), 1)))


def test_the_time_limit_ends_a_long_budget(db):
    tune(OP, db, trials=1)
    result = tune(OP, db, trials=100_000, time_limit=4)
    assert result.best.status == "ok"
    assert len(stored(db)) < 500


def test_the_callers_tensors_are_timed_on_and_left_alone(db):
    op = tw.ops.linear(tw.Dynamic(2, 9), 16, 8, epilogue="residual")
    given = {"x": torch.randn(2, 3, 8), "weight": torch.randn(16, 8), "residual": torch.randn(2, 3, 16)}
    before = {name: tensor.clone() for name, tensor in given.items()}
    result = tune(op, db, trials=1, inputs=given)
    assert all(torch.equal(given[name], before[name]) for name in given)
    assert [(size, best.size, best.inputs) for size, best in result.by_size.items()] == [
        (2, 2, "given"),
        (9, 9, "given"),
    ]
    with pytest.raises(tw.Error, match="inputs must hold x, weight, residual"):
        tune(op, db, inputs={"x": given["x"]})


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_check_has_random_data_whatever_is_timed(distribution):
    workload, conditions = Workload(OP, OP.m, detect(), 1), Conditions(distribution)
    values = inputs.make(workload, conditions)[1]["x"].unique()
    assert len(values) == {"zeros": 1, "ones": 1, "integers": 7}.get(distribution, max(len(values), 1000))
    assert len(DenseProblem(workload, conditions).cases[0].variables["x"].unique()) > 1000


def test_cold_weights_rotate_through_more_than_the_last_cache(db):
    op = tw.ops.linear(1, 1024, 1024)
    assert is_cold(tw.ops.linear(1, 4096, 4096), 1, "auto")
    assert not is_cold(tw.ops.linear(512, 4096, 4096), 512, "auto")
    best = tune(op, db, trials=1).best
    assert best.cold

    space = registry.space_of(Workload(op, 1, detect(), torch.get_num_threads()))
    kernel, problem = tw.load(op, db=db), DenseProblem(space.workload, Conditions(cold=True))
    packed, turns = problem.copies(kernel)
    assert sum({weight.data_ptr(): weight.nbytes for (weight,) in packed}.values()) > min(2 * detect().l3, 5e8)
    call = problem.call(kernel)
    for _ in range(3):
        call()
    assert next(turns) == 3


def test_ratios_cancel_a_drift_in_the_machines_speed():
    drift = [1, 1, 3, 3, 9, 1.5, 2]
    assert timing.ratio([1.1 * d for d in drift[:-1]] + [50], drift) == pytest.approx(1.1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"trials": -1}, "trials"),
        ({"threads": 0}, "threads"),
        ({"time_limit": "soon"}, "time_limit"),
        ({"timeout": 0}, "timeout"),
        ({"inputs": "poisson"}, "inputs must be one of"),
        ({"weights": "hot"}, "weights must be one of"),
        ({"ray": "local"}, "running cluster's HOST:PORT"),
        ({"ray": "127.0.0.1:99999"}, "running cluster's HOST:PORT"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(db, options, cause):
    with pytest.raises(tw.InputError, match=cause):
        tune(OP, db, **options)
    assert not db.exists()


def test_a_script_with_no_main_guard_may_run_a_kernel_and_then_tune(db, python):
    script = """
import sys, torch, tilewright as tw
print("started")
op = tw.ops.linear(256, 256, 256)
tw.load(op, sys.argv[1], threads=2, fallback=True)(torch.ones(256, 256), torch.ones(256, 256))
print(tw.tune(op, sys.argv[1], trials=2).best.status)
"""
    assert python(script, db).split() == ["started", "ok"]


def command(db, trials):
    arguments = f"tune linear --m 24 --n 96 --k 128 --threads 1 --trials {trials} --db".split()
    # A shell's background jobs ignore Ctrl-C, and pass that on.
    words = ["env", "--default-signal=INT", sys.executable, "-m", "tilewright", *arguments, db]
    return subprocess.Popen(words, stderr=subprocess.PIPE, text=True)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_keeps_its_trials_and_leaves_no_process(db, stop):
    with command(db, 10_000) as process:
        wait_for(lambda: db.exists() and len(stored(db)) >= 3)
        tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
        processes = [pid for file in tasks for pid in file.read_text().split()]
        os.kill(process.pid, stop)
        message = process.communicate(timeout=60)[1]
    assert len(stored(db)) >= 3
    assert stop == signal.SIGKILL or ("interrupted" in message and "Traceback" not in message)
    wait_for(lambda: not any(map(alive, processes)))
    assert any(path.is_dir() for path in cache.directory().iterdir()) == (stop == signal.SIGKILL)
    assert tw.load(OP, db, threads=1).fallback is None
    assert tune(OP, db, trials=1).best.stage == "final"
    assert not any(path.is_dir() for path in cache.directory().iterdir())


def test_two_processes_tune_one_shape_into_one_database(db):
    with command(db, 4) as first, command(db, 4) as second:
        assert (first.wait(), second.wait()) == (0, 0)
    assert len({record.candidate for record in stored(db)}) >= 4
    assert all(record.status == "ok" for record in stored(db))
    assert tw.load(OP, db)(torch.ones(24, 128), torch.ones(96, 128)).eq(128).all()
