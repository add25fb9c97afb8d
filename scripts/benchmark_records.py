"""The record database at a hundred thousand and a million records. Run nothing else meanwhile.

    python scripts/benchmark_records.py [--records 1000000]

The records are made up, in the form and proportions of real ones: 64 trials and 6 finalists a search,
and each operator tuned by four runs. It needs about 4 GB of temporary disk space.
"""

import argparse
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
    """Seconds and peak megabytes of one run of the command line."""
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


def measure(count, folder):
    db, figures = folder / "source.db", {}
    # In a process of its own, since children inherit this one's peak memory.
    subprocess.run([sys.executable, __file__, "--fill", db, "--records", str(count)], check=True)
    print(f"{count} records take {db.stat().st_size / 1e6:.0f} MB", file=sys.stderr)
    for name, arguments in (("--help", ["--help"]), ("records list", ["records", "list", "--db", db])):
        figures[name] = sorted(command(*arguments) for _ in range(9))[4]

    rng, times = random.Random(1), []
    for _ in range(500):
        op, start = operator(rng.randrange(count // (TRIALS + FINALISTS) // RUNS)), time.perf_counter()
        select(op, db, 2, fallback=False)
        times.append(time.perf_counter() - start)
    figures["best-record look-up, opening included"] = statistics.median(times), None

    figures["export"] = command("records", "export", "--db", db, "--output", folder / "records.jsonl")
    figures["merge"] = command("records", "merge", db, "--db", folder / "merged.db")
    (folder / "merged.db").unlink()
    figures["import"] = command("records", "import", folder / "records.jsonl", "--db", folder / "imported.db")
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--fill", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.fill:
        return fill(arguments.fill, arguments.records)
    results = []
    for count in (arguments.records // 10, arguments.records):
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(count, Path(folder)))
    small, large = results
    text.print_table(
        [
            {
                "operation": name,
                f"{arguments.records // 10} records": text.duration(small[name][0]),
                f"{arguments.records} records": text.duration(seconds),
                "growth": text.times(seconds / small[name][0]),
                "peak memory": memory and f"{memory:.0f} MB",
            }
            for name, (seconds, memory) in large.items()
        ]
    )


if __name__ == "__main__":
    main()
