"""`tune`: searches for a list of operators under one budget."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

from tilewright.errors import InputError, TuningError
from tilewright.measure import pool
from tilewright.measure.bench import open_bench, refuse_oversized
from tilewright.measure.conditions import DISTRIBUTIONS, WEIGHTS, Conditions, is_cold
from tilewright.measure.worker import OutOfTime
from tilewright.ops import registry
from tilewright.records import Record, limits
from tilewright.records.store import Store
from tilewright.runtime import cache, toolchain
from tilewright.search import display
from tilewright.search_space.hardware import detect
from tilewright.search_space.operators.base import Operator, one_of, whole_number
from tilewright.search_space.space import Space, Workload

DEFAULT_TRIALS = 64
# The share of a search's time that is kept for its final round.
_FINAL_SHARE = 0.25
_FINAL_SECONDS = 6.0
_SHORTEST_FINAL = 0.2
_LONGEST_TIMEOUT = 86400
_FAILURES_SHOWN = 10


@dataclass(frozen=True)
class Result:
    """`by_size` has the best record of each tuned size, and `records` all that this call added."""

    op: Operator
    by_size: Mapping[int, Record]
    records: tuple[Record, ...]

    @property
    def best(self) -> Record:
        """The best record; for a Dynamic operator, that of its largest size."""
        return self.by_size[max(self.by_size)]


@overload
def tune(ops: Operator, db: str | os.PathLike[str] = ..., **options: Any) -> Result: ...
@overload
def tune(
    ops: Iterable[Operator] | Mapping[str, Operator], db: str | os.PathLike[str] = ..., **options: Any
) -> list[Result]: ...
def tune(  # type: ignore[misc]
    ops: Operator | Iterable[Operator] | Mapping[str, Operator],
    db: str | os.PathLike[str] = "tuning.db",
    *,
    trials: int | None = None,
    time_limit: float | None = None,
    threads: int | None = None,
    seed: int = 0,
    inputs: str | Mapping[str, Any] = "normal",
    weights: str = "auto",
    timeout: float | None = None,
    progress: bool = True,
) -> Result | list[Result]:
    """Find the fastest correct kernels, and commit every trial to `db` as it is measured.

    Args:
        ops: An operator, a list of them, or a dictionary whose keys become their names in the records.
        trials: The total for each operator and size in the database, earlier runs included. Default 64.
        time_limit: Seconds for the whole call.
        threads: Default: torch's current count.
        inputs: What kernels are timed on: normal, uniform, integers, zeros, ones, or a dictionary of
            your own tensors by operand name, which are copied. Checks always use private random data.
        weights: Time on cold or warm weights. auto is cold where fetching them decides the time.
        timeout: Seconds after which a candidate counts as hung. Default: 10, plus more for large work.
        progress: Show a progress bar and a closing table on standard error.

    Raises:
        TuningError: No candidate worked for an operator. The others are tuned first.
    """
    options = Options(trials, time_limit, threads, seed, inputs, weights, timeout, progress)
    results = tune_named(registry.named_operators(ops), db, options)
    if progress:
        display.print_summary(results, stderr=True)
    return results[0] if isinstance(ops, Operator) else results


@dataclass(frozen=True)
class Options:
    trials: int | None
    time_limit: float | None
    threads: int | None
    seed: int
    inputs: str | Mapping[str, Any]
    weights: str
    timeout: float | None
    progress: bool

    def __post_init__(self) -> None:
        whole_number("seed", self.seed)
        one_of("weights", self.weights, WEIGHTS)
        if self.trials is not None:
            whole_number("trials", self.trials)
        if self.threads is not None:
            pool.thread_count(self.threads)
        if not isinstance(self.inputs, Mapping):
            one_of("inputs", self.inputs, DISTRIBUTIONS)
        for name, value in (("time_limit", self.time_limit), ("timeout", self.timeout)):
            if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real) or not value >= 0):
                raise InputError(f"{name} must be a number of seconds, not {value!r}")
        if self.timeout is not None and not 0 < self.timeout < _LONGEST_TIMEOUT:
            raise InputError(f"timeout must be above 0 and under {_LONGEST_TIMEOUT} seconds, not {self.timeout}")


def tune_named(ops: list[tuple[str | None, Operator]], db: str | os.PathLike[str], options: Options) -> list[Result]:
    deadline = time.monotonic() + (math.inf if options.time_limit is None else options.time_limit)
    aliases: dict[Operator, dict[str | None, None]] = {}
    for name, op in ops:
        aliases.setdefault(op, {})[name] = None
    # Layers of one shape are tuned once, under all their names.
    names = {op: ", ".join(filter(None, found))[: limits.NAME_CHARACTERS] or None for op, found in aliases.items()}
    distinct = list(names)
    for op in distinct:
        refuse_oversized(op)
    toolchain.compiler()
    with cache.scratch() as folder:
        given = {op: _save_inputs(op, options.inputs, Path(folder, f"{i}.pt")) for i, op in enumerate(distinct)}
        with open_session(db, options, deadline) as session:
            jobs = [Job(op, size, names[op], options.weights, given[op]) for op in distinct for size in op.sizes]
            for left, job in zip(range(len(jobs), 0, -1), jobs, strict=True):
                session.search(job, session.trials, (deadline - time.monotonic()) / left, left)
    if session.failures:
        shown, rest = list(session.failures.values())[:_FAILURES_SHOWN], len(session.failures) - _FAILURES_SHOWN
        raise TuningError("\n".join(shown) + (f"\nand {rest} more" if rest > 0 else ""))
    return [Result(op, session.best[op], tuple(session.written[op])) for _, op in ops]


@dataclass(frozen=True)
class Job:
    """An operator at one size. `given` is a file of the caller's tensors."""

    op: Operator
    size: int
    name: str | None
    weights: str
    given: str | None = None


@contextlib.contextmanager
def open_session(db: str | os.PathLike[str], options: Options, deadline: float) -> Iterator[Session]:
    with pool.workers() as workers, Store(db, write=True) as database, display.Progress(options.progress) as progress:
        workers.start(len(workers.builders))
        yield Session(workers, database, options, progress, deadline)


class Session:
    def __init__(
        self,
        workers: pool.Pool,
        database: Store,
        options: Options,
        progress: display.Progress,
        deadline: float,
    ) -> None:
        self.workers, self.database, self.options = workers, database, options
        self.progress, self.deadline = progress, deadline
        self.trials = DEFAULT_TRIALS if options.trials is None else int(options.trials)
        self.threads = pool.thread_count(options.threads)
        self.run = secrets.token_hex(6)
        self.best: dict[Operator, dict[int, Record]] = {}
        self.written: dict[Operator, list[Record]] = {}
        self.failures: dict[Operator, str] = {}

    def search(self, job: Job, trials: int, share: float, left: int) -> Record | None:
        """Search for about `share` seconds, up to `trials` in all, and return the best record. `left`
        counts the jobs to come, with this one."""
        op, size = job.op, job.size
        space = registry.space_of(Workload(op, size, detect(), self.threads))
        self.written.setdefault(op, [])
        try:
            tried = self._explore(space, job, trials, share, left) if time.monotonic() < self.deadline else []
        except TuningError as error:
            self.failures.setdefault(op, str(error))
            return None
        standings = self.database.standings(registry.key_of(space.workload))
        if best := next((r for r in standings if space.adopt(r.knobs, r.knobs_version)), None):
            self.best.setdefault(op, {})[size] = best
        else:
            self.failures.setdefault(op, self._why_none(space, tried))
        return best

    def _explore(self, space: Space, job: Job, trials: int, share: float, left: int) -> list[Record]:
        """Returns all the trials so far."""
        from tilewright.search.loop import Search  # XGBoost loads while the workers start

        op, size, name, options, start = job.op, job.size, job.name, self.options, time.monotonic()
        distribution = options.inputs if isinstance(options.inputs, str) else "given"
        conditions = Conditions(distribution, is_cold(op, size, job.weights), int(options.seed), job.given)
        with open_bench(self.workers, space, conditions, self.deadline, options.timeout) as bench:
            search = Search(bench, self.database, self.run, name, conditions.seed, self.progress.advance)
            self.progress.begin(name or str(op), size if op.dynamic else None, len(search.trials), trials, left)
            with contextlib.suppress(OutOfTime):
                search.explore(trials, start + share - min(_FINAL_SHARE * share, _FINAL_SECONDS))
                if not search.settled():
                    search.conclude(max(start + share, time.monotonic() + _SHORTEST_FINAL))
        self.written[op] += search.written
        return search.trials

    def _why_none(self, space: Space, tried: list[Record]) -> str:
        op = space.workload.op
        what = f"no kernel for {op}" + (f" at size {space.workload.size}" if op.dynamic else "")
        if tried and time.monotonic() < self.deadline:
            return f"{what}: all {len(tried)} candidates failed, the last with {tried[-1].status}: {tried[-1].log}"
        if self.trials == 0:
            return f"{what}: trials=0 allows no measurement, and {self.database.path} has no record of it"
        return f"{what}: time_limit={self.options.time_limit} ended before a working one was measured"


def _save_inputs(op: Operator, inputs: str | Mapping[str, Any], path: Path) -> str | None:
    if isinstance(inputs, str):
        return None
    from tilewright.measure.inputs import save

    save(op, inputs, path)
    return str(path)
