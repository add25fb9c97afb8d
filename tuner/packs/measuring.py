"""`measure_pack`: compiles, checks and times a pack's candidates. It needs neither TVM nor XGBoost."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import secrets
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.errors import InputError, TuningError
from tilewright.measure import binaries, pool
from tilewright.measure.bench import Built, Rejected
from tilewright.measure.conditions import Conditions
from tilewright.measure.fleet import Node
from tilewright.measure.remote import Parcel
from tilewright.measure.station import Order, Outcome, Station, Task, finalists_of
from tilewright.ops import registry
from tilewright.packs import manifest
from tilewright.packs.manifest import Candidate, Entry
from tilewright.records import Record, export_records
from tilewright.records.connection import path_of
from tilewright.records.store import Store
from tilewright.runtime import cache, toolchain
from tilewright.search import display
from tilewright.search.options import Result, seconds_or_none
from tilewright.search_space.hardware import ISAS, Hardware, detect
from tilewright.search_space.space import identity

DATABASE, RECORDS = "tuning.db", "records.jsonl"
# Of a time limit: what compiling may take, and of each operator's part what is kept for its final round.
_COMPILING_SHARE, _FINAL_SHARE = 0.5, 0.25


def measure_pack(
    path: str | os.PathLike[str], *, time_limit: float | None = None, progress: bool = True
) -> list[Result]:
    """Measure what `write_pack` wrote. The records go to tuning.db in its folder, from which kernels load on this
    machine, and from there to records.jsonl, for `tilewright.records.import_records`. A second run resumes.

    Args:
        time_limit: Seconds after which the less promising candidates are left out. Each operator gets one, even so.

    Raises:
        TuningError: No candidate worked for an operator. The others are measured first.
    """
    folder, limit = path_of("path", path), seconds_or_none("time_limit", time_limit)
    end = time.monotonic() + (math.inf if limit is None else limit)
    manifest.verify(folder, pack := manifest.read(folder))
    with contextlib.ExitStack() as stack:
        workers = stack.enter_context(pool.workers())
        hardware, scratch = _hardware(workers, pack.isa), Path(stack.enter_context(cache.scratch()))
        jobs = [_Job.of(entry, folder, hardware, scratch / str(number)) for number, entry in enumerate(pack.entries)]
        database = stack.enter_context(Store(folder / DATABASE, write=True))
        stack.callback(export_records, folder / DATABASE, folder / RECORDS)
        station = stack.enter_context(contextlib.closing(Station(workers)))
        bar = stack.enter_context(display.Progress(progress))
        versions = {**binaries.versions(), **pack.versions}
        todo = [job for job in jobs if not job.is_done(database)]
        _compile(todo, folder, hardware, scratch, _COMPILING_SHARE * (end - time.monotonic()))
        for number, job in enumerate(todo):
            bar.begin(job.key, job.label, 0, len(job.built), len(todo) - number - 1)
            for outcomes in job.measure(station, (end - time.monotonic()) / (len(todo) - number)):
                records = [outcome.resolved(job.timed, versions=versions) for outcome in outcomes]
                database.add(records)
                job.written += records
                for record in records:
                    bar.advance(record)
        results = _results(jobs, database)
    if progress:
        display.print_summary(results, stderr=True)
    return results


@dataclass
class _Job:
    order: Order
    candidates: Sequence[Candidate]
    built: dict[Any, Built | Rejected] = dataclasses.field(default_factory=dict)
    written: list[Record] = dataclasses.field(default_factory=list)
    timed: dict[str, Record] = dataclasses.field(default_factory=dict)  # by binary

    def __post_init__(self) -> None:
        workload = self.order.space.workload
        self.key = registry.key_of(workload)
        self.label = (self.order.name or str(workload.op)) + (f" at {workload.size}" if workload.op.dynamic else "")

    @classmethod
    def of(cls, entry: Entry, folder: Path, hardware: Hardware, scratch: Path) -> _Job:
        scratch.mkdir()
        files = {
            name: (folder / file).read_bytes() for name, file in entry.files.items() if name in ("samples", "inputs")
        }
        conditions, run = Conditions(**entry.conditions), secrets.token_hex(6)
        parcel = Parcel(entry.operator, entry.size, conditions, run, entry.name, entry.timeout, files)
        order = parcel.opened(Node("this machine", hardware, entry.threads, 0), scratch)
        space = order.space
        if entry.knobs_version != space.version:
            raise InputError(f"{folder} was written by another release, whose knobs mean other kernels")
        usable = [
            each for each in entry.candidates if each.knobs in space and space.flags(each.knobs) <= hardware.flags
        ]
        if left := len(entry.candidates) - len(usable):
            warnings.warn(f"{left} candidates of {space.workload.op} do not suit the {hardware.model}", stacklevel=3)
        return cls(order, usable)

    def is_done(self, database: Store) -> bool:
        """Whether all its candidates were tried, and a final round came after them."""
        history = [r for r in database.history(self.key) if r.cold == self.order.conditions.cold]
        tried = {identity(r.knobs) for r in history if r.status != "build_error" or r.log.startswith("ptxas:")}
        finished = [record.stage for record in history if record.gain][-1:] == ["final"]
        return finished and all(identity(each.knobs) in tried for each in self.candidates)

    def measure(self, station: Station, seconds: float) -> Iterator[list[Outcome]]:
        """The caller keeps `written` up to date."""
        candidates = [each.knobs for each in self.candidates if identity(each.knobs) in self.built]
        trials = Task("trial", candidates, (1 - _FINAL_SHARE) * seconds, built=self.built)
        yield from station.perform(self.order, trials, math.inf)
        if finalists := finalists_of(self.written):
            yield from station.perform(self.order, Task("final", finalists, max(_FINAL_SHARE * seconds, 0.2)), math.inf)


def _hardware(workers: pool.Pool, isa: str) -> Hardware:
    if isa not in ISAS:
        raise InputError(f"the pack is for {isa!r}, which needs a newer Tilewright")
    found = workers.hardware("cuda" if ISAS[isa].gpu else "cpu")
    if found.isa != isa:
        raise InputError(f"the pack is for {isa}, but the {found.model} here is {found.isa}")
    toolchain.require(found.gpu)
    toolchain.launcher()
    return found


def _compile(jobs: Sequence[_Job], folder: Path, hardware: Hardware, scratch: Path, seconds: float) -> None:
    """On all cores, and before anything is timed. Each job's best go first."""
    end = time.monotonic() + seconds

    def build(number: int, item: tuple[int, _Job, Candidate]) -> None:
        (rank, job, candidate), library = item, scratch / f"{number}.so"
        if rank == 0 or time.monotonic() < end:
            try:
                report = toolchain.finish((folder / candidate.file).absolute(), library, hardware)
                job.built[identity(candidate.knobs)] = Built(library, report)
            except TuningError as error:
                job.built[identity(candidate.knobs)] = Rejected("build_error", str(error)[:4000])

    items = sorted(
        ((rank, job, each) for job in jobs for rank, each in enumerate(job.candidates)), key=lambda item: item[0]
    )
    with ThreadPoolExecutor(detect().cores) as executor:
        list(executor.map(build, range(len(items)), items))


def _results(jobs: Sequence[_Job], database: Store) -> list[Result]:
    results: dict[Any, Result] = {}
    for job in jobs:
        op, size = job.order.space.workload.op, job.order.space.workload.size
        if not (standings := database.standings(job.key)):
            cause = (
                f"the last with {job.written[-1].status}: {job.written[-1].log}" if job.written else "as none suits it"
            )
            raise TuningError(f"no kernel for {job.label} on this machine: all candidates failed, {cause}")
        before = results.get(op, Result(op, {}, ()))
        results[op] = Result(op, {**before.by_size, size: standings[0]}, (*before.records, *job.written))
    return list(results.values())
