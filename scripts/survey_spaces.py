"""Measure samples of search spaces, for the prior and for replays. Run nothing else meanwhile.

    python scripts/survey_spaces.py DB large            # the operators that are replayed
    python scripts/survey_spaces.py DB drawn FIRST STOP # random shapes, by their numbers

A second run goes on where the first stopped. Set TILEWRIGHT_ISA=avx2 to survey that instruction set.
"""

import argparse
import itertools
import random
import secrets
import time

import numpy as np
import surveyed
import torch

from tilewright.measure import pool, timing
from tilewright.measure.bench import Rejected, open_bench
from tilewright.measure.conditions import Conditions, is_cold
from tilewright.measure.recording import Recorder
from tilewright.ops import registry
from tilewright.records.store.store import Store
from tilewright.search_space.hardware import detect
from tilewright.search_space.space import Workload, identity

LARGE, SMALL = 256, 48
LISTED = 200_000
GROUP = 7
SAMPLES_KEPT = 5


def uniform(space, count, rng):
    """Choose the analytic best and a uniform sample of the other candidates, or all of a small space."""
    everything = list(itertools.islice(space, LISTED))
    if len(everything) == LISTED:  # it is too large to list, and its start is not typical
        everything = list({identity(knobs): knobs for knobs in (space.sample(rng) for _ in range(2 * count))}.values())
    others = [knobs for knobs in everything if knobs != space.analytic_best]
    return [space.analytic_best, *rng.sample(others, min(count - 1, len(others)))]


def promising(space, count, rng):
    """Choose half the candidates from the best quarter by the analytic estimate, and the rest at random.

    The prior matters most among good candidates.
    """
    sampled = list({identity(knobs): knobs for knobs in (space.sample(rng) for _ in range(600))}.values())
    good = sorted(sampled, key=space.estimate)[: max(len(sampled) // 4, count // 2)]
    chosen = [space.analytic_best, *rng.sample(good, min(count // 2, len(good))), *sampled]
    return list({identity(knobs): knobs for knobs in chosen}.values())[:count]


def levelled(rounds, count):
    """Return each candidate's time in a typical round, and all samples corrected to such a round.

    Each of the `rounds` holds the indices of its candidates and the logarithms of their times. A median polish takes
    out how fast the machine was in each round.
    """
    table = np.full((len(rounds), count), np.nan)
    for row, (members, logs) in zip(table, rounds, strict=True):
        row[members] = logs
    speeds = table[:, 0] - np.median(table[:, 0])
    for _ in range(4):
        levels = np.nanmedian(table - speeds[:, None], axis=0)
        speeds = np.nanmedian(table - levels, axis=1)
    return np.exp(levels), np.exp(table - speeds[:, None])


def samples_of(bench, candidates, seconds, most):
    taken = bench.time(candidates, timing.Goal(seconds, most))
    if taken.disturbance:
        raise SystemExit(f"a timing was disturbed ({taken.disturbance}); the same command resumes")
    return taken.samples


def timed(bench, good, rng):
    """Time the working candidates, and return what `levelled` does.

    All are timed twice, in shuffled groups beside the first candidate. Then the fastest quarter is timed twice more.
    """
    rounds, members = [], list(range(1, len(good)))
    for stage, count in enumerate((12, 12, 24, 24)):
        if stage == 2:
            seconds = levelled(rounds, len(good))[0]
            members = sorted(members, key=seconds.__getitem__)[: max(len(members) // 4, GROUP)]
        rng.shuffle(members)
        for start in range(0, max(len(members), 1), GROUP):
            group = [0, *members[start : start + GROUP]]
            samples = samples_of(bench, [good[i] for i in group], 0.03 * count, count)
            rounds += [(group, logs) for logs in np.log(samples).T]
    return levelled(rounds, len(good))


def survey(processes, database, name, op, threads, choose, count):
    """Build, check and time the candidates that `choose` picks, and record them. Skip an operator that has records."""
    space, rng = registry.space_of(Workload(op, op.sizes[0], detect(), threads)), random.Random(0)
    if database.history(registry.key_of(space.workload)):
        return
    start, candidates = time.monotonic(), choose(space, count, rng)
    with open_bench(processes, space, Conditions(cold=is_cold(op, op.sizes[0], "auto"))) as bench:
        recorder, records, good, errors = Recorder(bench, secrets.token_hex(6), name), [], [], []
        bench.build(candidates)
        built = time.monotonic()
        for knobs in candidates:
            try:
                errors.append(bench.check(knobs))
                good.append(knobs)
            except Rejected as rejected:
                records.append(recorder.failed("trial", knobs, rejected))
        checked = time.monotonic()
        seconds, samples = timed(bench, good, rng)
        baseline = seconds[0] * np.median(np.divide(*samples_of(bench, [None, good[0]], 0.2, 20)))
        for knobs, time_taken, taken, error in zip(good, seconds, samples.T, errors, strict=True):
            kept = np.nanquantile(taken, np.linspace(0.1, 0.9, SAMPLES_KEPT))
            records.append(recorder.timed("trial", knobs, time_taken, kept, baseline, error, None))
    database.add(records)
    spent = f"{built - start:.0f}+{checked - built:.0f}+{time.monotonic() - checked:.0f} s"
    spread = f"analytic best {seconds[0] / seconds.min():.2f}×, median {np.median(seconds) / seconds.min():.2f}×"
    print(f"{name or str(op)[:110]}: {len(good)} of {len(candidates)} in {spent}; {spread}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("db")
    parser.add_argument("which", choices=["large", "drawn"])
    parser.add_argument("numbers", nargs="*", type=int)
    parser.add_argument("--candidates", type=int, default=SMALL, help="the candidates of each drawn operator")
    arguments = parser.parse_args()
    with pool.processes() as processes, Store(arguments.db, write=True) as database:
        if arguments.which == "large":
            for name, make in surveyed.LARGE.items():
                torch.manual_seed(0)
                survey(processes, database, name, make(), 2, uniform, LARGE)
        else:
            for number in range(*arguments.numbers):
                survey(processes, database, None, *surveyed.drawn(number), promising, arguments.candidates)


if __name__ == "__main__":
    main()
