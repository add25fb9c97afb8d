"""The dense linear layer against its targets. Run nothing else meanwhile.

    python scripts/benchmark_dense.py [--db FILE] [SECTION ...]

It needs the `bench` extra, and about 80 minutes on two cores. With --db, a second run skips the tuning.
"""

import argparse
import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import tilewright as tw
from tilewright.benchmark import comparison
from tilewright.benchmark.passes import over
from tilewright.benchmark.peers import PEERS
from tilewright.measure import timing
from tilewright.records import output, text
from tilewright.search_space.hardware import detect
from tilewright.workloads import files

HERE = Path(__file__).parent
TRIALS = 64
THREADS = 2
ROUNDS = 60


def tuned(op, db, name=None):
    tw.tune({name: op} if name else op, db, trials=TRIALS, progress=False)
    return tw.load(op, db)


def drawn(seed, count=60):
    """Layers from tall to wide: each extent is log-uniform, and a call has 10 MFLOP to 10 GFLOP."""
    rng, ops = random.Random(seed), []
    while len(ops) < count:
        m, n, k = (round(2 ** rng.uniform(*powers)) for powers in ((0, 14), (4, 13), (5, 13)))
        if 1e7 <= 2 * m * n * k <= 1e10:
            ops.append(tw.ops.linear(m, n, k))
    return [(f"{op.m}x{op.n}x{op.k}", op) for op in sorted(ops, key=lambda op: op.n / op.m)]


def against_peers(layers, db):
    rows = []
    for name, op in layers:
        figures = comparison.compare(tuned(op, db, name), op.m, list(PEERS), cold=op.m <= 16, rounds=ROUNDS).figures()
        rows.append({"name": name, "operator": op.to_dict(), "size": op.m, **figures})
        print(f"{name}: {figures['speedup']:.2f}×", file=sys.stderr)
    output.write(rows, "table", comparison.for_people)
    speedups = [row["speedup"] for row in rows]
    print(f"geometric mean {statistics.geometric_mean(speedups):.3f}×, lowest {min(speedups):.3f}×")


def ragged(db):
    """Speed per FLOP of a ragged or run-time size, over that of the round static size beside it."""
    linear, dynamic = tw.ops.linear, tw.ops.linear(tw.Dynamic(1, 16, 128), 1536, 384)
    pairs = [
        (linear(127, 768, 768), 127, linear(128, 768, 768)),
        (linear(512, 3073, 768), 512, linear(512, 3072, 768)),
        (linear(512, 65, 768), 512, linear(512, 64, 768)),
        (linear(128, 768, 769), 128, linear(128, 768, 768)),
        *((dynamic, m, linear(even, 1536, 384)) for m, even in ((1, 1), (16, 16), (101, 128), (128, 128), (301, 128))),
    ]
    rows = []
    for op, m, round_op in pairs:
        count = timing.cold_copies(4 * op.n * op.k, detect()) if m <= 16 else 1
        calls = []
        for each, size in ((op, m), (round_op, round_op.m)):
            kernel = tuned(each, db)
            layers = [kernel.bind(torch.randn(each.n, each.k)) for _ in range(count)]
            calls.append(over(layers, torch.randn(size, each.k)))
        ours, theirs = timing.interleave(calls, seconds=4, most=1000)
        speed = timing.ratio(theirs, ours) * op.flops(m) / round_op.flops(round_op.m)
        rows.append({"operator": op, "m": m, "beside": round_op, "speed per FLOP": text.times(speed)})
    text.print_table(rows)


def tuning_cost(_):
    """A first run of the command: empty database, empty cache. Then the spread of three winners."""
    op, layers = tw.ops.linear(128, 1536, 384), []
    weight, x = torch.randn(op.n, op.k), torch.randn(op.m, op.k)
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            arguments = f"tune linear --m {op.m} --n {op.n} --k {op.k} --trials {TRIALS} --threads {THREADS}".split()
            command = [sys.executable, "-m", "tilewright", *arguments, "--seed", str(seed), "--db", f"{folder}/t.db"]
            environment, start, peak = {**os.environ, "TILEWRIGHT_CACHE": folder}, time.monotonic(), 0
            with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
                while process.poll() is None:
                    peak = max(peak, largest_process(process.pid))
                    time.sleep(0.2)
            print(f"{TRIALS} trials: {time.monotonic() - start:.1f} s, largest process {peak / 2**20:.2f} GiB")
            layers.append(tw.load(op, f"{folder}/t.db").bind(weight))
    samples = timing.interleave([functools.partial(layer, x) for layer in layers], seconds=5, most=1000)
    ratios = [timing.ratio(taken, samples[0]) for taken in samples]
    print(f"the slowest of the three winners takes {max(ratios) / min(ratios):.3f}× the fastest's time")


def largest_process(pid):
    """The peak resident KiB of a process or any of its children."""
    try:
        own = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
        children = [int(c) for file in Path(f"/proc/{pid}/task").glob("*/children") for c in file.read_text().split()]
    except (OSError, IndexError):  # it has just ended
        return 0
    return max([int(own), *map(largest_process, children)])


def tiny_call(db):
    rows = []
    for shape, bias in (((1, 16), False), ((1, 16), True), ((2, 2, 16), True)):
        x, constants = torch.randn(shape), [torch.randn(16, 16), *([torch.randn(16)] if bias else [])]
        layer = tuned(tw.ops.linear(x.numel() // 16, 16, 16, bias=bias), db).bind(*constants)
        calls = [functools.partial(layer, x), functools.partial(torch.nn.functional.linear, x, *constants)]
        ours, theirs = timing.interleave(calls, seconds=2, most=1000)
        times = {"bound call": statistics.median(ours), "F.linear": statistics.median(theirs)}
        shown = {name: text.duration(seconds) for name, seconds in times.items()}
        rows.append({"x": shape, "bias": bias, **shown, "gain": text.times(timing.ratio(theirs, ours))})
    text.print_table(rows)


SECTIONS = {
    "tuning": tuning_cost,
    "tiny": tiny_call,
    "listed": functools.partial(against_peers, files.read(HERE / "dense.csv")),
    "more": functools.partial(against_peers, files.read(HERE / "dense_more.csv")),
    "random": functools.partial(against_peers, drawn(seed=0)),
    "ragged": ragged,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default all")
    parser.add_argument("--db")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}")
    torch.set_num_threads(THREADS)
    print(detect())
    with tempfile.TemporaryDirectory() as folder:
        for section in arguments.sections or SECTIONS:
            print(f"\n== {section}", flush=True)
            SECTIONS[section](arguments.db or f"{folder}/tuning.db")


if __name__ == "__main__":
    main()
