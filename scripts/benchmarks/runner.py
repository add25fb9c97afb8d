"""What a benchmark is, and the one loop that measures its cases and prints their table."""

import dataclasses
import multiprocessing
import re
import statistics
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tilewright.records import text
from tilewright.search_space.hardware import detect

THREADS = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of a run. `folder` holds its database, and whatever else a second run can reuse."""

    folder: Path
    trials: int | None = None
    time_limit: float | None = None
    ray: str | None = None
    against: str | None = None

    @property
    def db(self):
        return self.folder / "tuning.db"


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """One row of a suite's table.

    Attributes:
        cases: What is measured, by name.
        measure: Takes a case and the settings, and yields rows as dictionaries. A float in a row is a ratio, and
            the runner prints the geometric mean of its column. Any other value is printed as it is.
        trials, time_limit: The budget for tuning, unless the command line gives one.
    """

    cases: Mapping[str, object]
    measure: Callable
    trials: int | None = None
    time_limit: float | None = None

    def narrowed(self, texts):
        """Return the benchmark with only the cases whose names hold one of the texts, if there are any texts."""
        kept = {name: case for name, case in self.cases.items() if not texts or any(part in name for part in texts)}
        return dataclasses.replace(self, cases=kept)


def run(benchmarks, settings):
    """Measure each benchmark. Its table goes to standard output, and each case's progress to standard error."""
    _set_up_torch()
    print(detect())
    for name, benchmark in benchmarks.items():
        trials = benchmark.trials if settings.trials is None else settings.trials
        time_limit = benchmark.time_limit if settings.time_limit is None else settings.time_limit
        budgeted = dataclasses.replace(settings, trials=trials, time_limit=time_limit)
        rows = []
        for case_name, case in benchmark.cases.items():
            for row in benchmark.measure(case, budgeted):
                rows.append({"case": case_name, **row})
                print(*(cell for cell in _shown(rows[-1]).values() if cell is not None), sep="  ", file=sys.stderr)
        if rows:
            _print_table(name, rows)


def in_new_process(function, *arguments):
    """Return the function's result from a process of its own, which shares no memory and no traces with this one."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, function, arguments).result()


def peak_mebibytes(pid="self"):
    """Return the most memory that a process has had resident, or 0 if it has just ended."""
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) // 1024 if peak else 0


def _call(function, arguments):
    _set_up_torch()
    return function(*arguments)


def _set_up_torch():
    """Set torch's threads and turn its gradients off. A suite that has not imported torch must stay without it."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(THREADS)
        torch.set_grad_enabled(False)


def _print_table(name, rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print(f"\n== {name}")
    text.print_table([_shown(dict.fromkeys(columns) | row) for row in rows])
    for column in columns:
        ratios = [row[column] for row in rows if isinstance(row.get(column), float)]
        if len(ratios) > 1:
            mean = statistics.geometric_mean(ratios)
            print(f"{column}: geometric mean {mean:.3f}×, from {min(ratios):.3f}× to {max(ratios):.3f}×")
    sys.stdout.flush()


def _shown(row):
    return {column: text.times(value) if isinstance(value, float) else value for column, value in row.items()}
