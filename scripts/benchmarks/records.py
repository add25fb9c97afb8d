"""The record database at a hundred thousand and a million records. It needs about 4 GB of temporary disk space.

The records are made up, in the form and proportions of real ones: 64 trials and 6 finalists a search, and each operator
tuned by four runs.
"""

import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tilewright as tw
from benchmarks.runner import Benchmark, in_new_process
from tilewright.measure import binaries
from tilewright.ops import registry
from tilewright.records import Record, text
from tilewright.records.record import now
from tilewright.records.store.store import Store
from tilewright.search_space.hardware import detect
from tilewright.search_space.space import Workload
from tilewright.serving.selection import select

TRIALS, FINALISTS, RUNS = 64, 6, 4


def operator(number):
    return tw.ops.linear(128, 1536, 384, alpha=1 + number)


def made_up():
    rng, hardware = random.Random(0), detect()
    space = registry.space_of(Workload(operator(0), 128, hardware, 2))
    candidates = [space.sample(rng) for _ in range(1000)]
    for search in itertools.count():
        op, tried = operator(search // RUNS), rng.sample(candidates, TRIALS)
        run = {
            **registry.workload_to(Workload(op, 128, hardware, 2)),
            **{"run": f"{search:012x}", "name": f"layer {search // RUNS}", "knobs_version": space.version},
            **{"versions": binaries.versions(), "cold": False, "inputs": "normal"},
            **{"flops": op.flops(128), "bytes": op.bytes(128), "peak_flops": 2.3e11, "bandwidth": 3e10},
        }
        for number, knobs in enumerate([*tried, *tried[:FINALISTS]]):
            stage, count = ("trial", 20) if number < TRIALS else ("final", 100)
            samples = tuple(rng.randrange(70_000, 99_000) / 1e8 for _ in range(count))
            timing = {"seconds": samples[0], "samples": samples, "baseline_seconds": 2e-3, "error": 3e-6}
            yield Record(**run, created=now(), stage=stage, status="ok", knobs=knobs, **timing)


def command(*arguments):
    """Run the command line once, and return its seconds and its peak megabytes."""
    start, quiet = time.monotonic(), subprocess.DEVNULL
    process = subprocess.Popen([sys.executable, "-m", "tilewright", *map(str, arguments)], stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments} failed")
    return time.monotonic() - start, usage.ru_maxrss * 1024 / 1e6


def fill(db, count):
    with Store(db, write=True) as store:
        store.add(itertools.islice(made_up(), count))


def operations(count, folder):
    """Yield the name of each operation on a database of `count` records, with its seconds and its peak megabytes."""
    db = folder / "source.db"
    in_new_process(fill, db, count)  # the commands would inherit this process's peak memory
    print(f"{count} records take {db.stat().st_size / 1e6:.0f} MB", file=sys.stderr)
    for name, arguments in (("--help", ["--help"]), ("records list", ["records", "list", "--db", db])):
        yield name, statistics.median_low(command(*arguments) for _ in range(9))

    rng, times = random.Random(1), []
    for _ in range(500):
        op, start = operator(rng.randrange(count // (TRIALS + FINALISTS) // RUNS)), time.perf_counter()
        select(op, db, 2, fallback=False)
        times.append(time.perf_counter() - start)
    yield "best-record look-up, opening included", (statistics.median(times), None)

    yield "export", command("records", "export", "--db", db, "--output", folder / "records.jsonl")
    yield "merge", command("records", "merge", db, "--db", folder / "merged.db")
    (folder / "merged.db").unlink()
    yield "import", command("records", "import", folder / "records.jsonl", "--db", folder / "imported.db")


def measure(count, settings):
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        for name, (seconds, megabytes) in operations(count, Path(folder)):
            yield {
                "operation": name,
                "time": text.duration(seconds),
                "peak memory": megabytes and f"{megabytes:.0f} MB",
            }


BENCHMARKS = {"operations": Benchmark({"100,000 records": 100_000, "a million records": 1_000_000}, measure)}
