"""`measure_pack`: compiles, checks and times a pack's candidates. It needs neither TVM nor XGBoost."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import math
import os
import secrets
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.errors import InputError, TuningError
from tilewright.measure import binaries, pool
from tilewright.measure.bench import Built, Rejected, open_bench
from tilewright.measure.conditions import Conditions
from tilewright.measure.fleet import Node
from tilewright.measure.remote import Parcel
from tilewright.measure.worker import Batch, Job, Outcome, Worker, finalists_of
from tilewright.migrations import knobs as migrations
from tilewright.ops import history, registry
from tilewright.packs import storage
from tilewright.packs.storage import Candidate, PackEntry
from tilewright.records import Record, export_records, import_records
from tilewright.records.store.connection import path_of
from tilewright.records.store.store import Store
from tilewright.runtime import cache, toolchain
from tilewright.search import display
from tilewright.search.options import Result, seconds_or_none
from tilewright.search_space.hardware import ISAS, Hardware, detect
from tilewright.search_space.space import Knobs, Space, identity

DATABASE, RECORDS = "tuning.db", "records.jsonl"
# Of a time limit: what compiling may take, and of each operator's part what is kept for its final round.
_COMPILING_SHARE, _FINAL_SHARE = 0.5, 0.25


def measure_pack(
    path: str | os.PathLike[str], *, time_limit: float | None = None, progress: bool = True
) -> list[Result]:
    """Measure what `write_pack` wrote. The records go to tuning.db in its folder, from which kernels load on this
    machine, and to records.jsonl, for `tilewright.records.import_records`. A second run resumes, also on another
    machine of this kind that has only the pack and one of those files.

    Args:
        time_limit: Seconds after which the less promising candidates are left out. Each operator gets one, even so.

    Raises:
        TuningError: No candidate worked for an operator. The others are measured first.
    """
    folder = path_of("path", path)
    return measure(folder, folder / RECORDS, seconds_or_none("time_limit", time_limit), progress)


def measure(folder: Path, exported: Path, limit: float | None, progress: bool) -> list[Result]:
    """The records in `exported` count as measured, and it is written again after each operator."""
    end = time.monotonic() + (math.inf if limit is None else limit)
    pack, contents = storage.read_with_files(folder)
    with contextlib.ExitStack() as stack:
        processes = stack.enter_context(pool.processes())
        hardware, scratch = _hardware(processes, pack.isa), stack.enter_context(cache.scratch())
        # The candidates are compiled from a copy, since the pack may be written again while this runs.
        for name, content in contents.items():
            (scratch / name).write_bytes(content)
        contests = [
            _Contest.of(entry, folder, contents, hardware, scratch / str(number))
            for number, entry in enumerate(pack.entries)
        ]
        if exported.exists():
            import_records(exported, folder / DATABASE)
        database = stack.enter_context(Store(folder / DATABASE, write=True))
        stack.callback(export_records, folder / DATABASE, exported)
        bar = stack.enter_context(display.Progress(progress))
        versions = {**binaries.versions(), **pack.versions}
        todo = [contest for contest in contests if contest.resume(database)]
        wanted = [(contest, [*contest.queue[:2], *contest.returning, *contest.queue]) for contest in todo]
        _compile(wanted, scratch, _COMPILING_SHARE * (end - time.monotonic()))
        with contextlib.closing(Worker(processes)) as worker:
            for number, contest in enumerate(todo):
                bar.begin(contest.key, contest.label, 0, len(contest.trials), len(todo) - number - 1)
                for outcomes in contest.measure(worker, (end - time.monotonic()) / (len(todo) - number)):
                    records = [outcome.resolved(contest.timed, versions=versions) for outcome in outcomes]
                    database.add(records)
                    contest.written += records
                    for record in records:
                        bar.advance(record)
                export_records(folder / DATABASE, exported)
        _restore_winners(contests, scratch, processes, database)
        results = _results(contests, database)
    display.warn_if_disturbed(record for contest in contests for record in contest.written)
    if progress:
        display.print_summary(results, stderr=True)
    return results


@dataclass
class _Contest:
    """Attributes:
    candidates: By their identity, the most promising first.
    queue: The candidates to try in this run.
    earlier: The good trials of other runs.
    """

    job: Job
    candidates: Mapping[Any, Candidate]
    scratch: Path
    queue: list[Knobs] = dataclasses.field(default_factory=list)
    earlier: list[Record] = dataclasses.field(default_factory=list)
    built: dict[Any, Built | Rejected] = dataclasses.field(default_factory=dict)
    written: list[Record] = dataclasses.field(default_factory=list)
    timed: dict[str, Record] = dataclasses.field(default_factory=dict)  # by binary

    def __post_init__(self) -> None:
        workload = self.job.space.workload
        self.key = registry.key_of(workload)
        self.label = (self.job.name or str(workload.op)) + (f" at {workload.size}" if workload.op.dynamic else "")

    @classmethod
    def of(
        cls, entry: PackEntry, folder: Path, contents: Mapping[str, bytes], hardware: Hardware, scratch: Path
    ) -> _Contest:
        scratch.mkdir()
        files = {name: contents[file] for name, file in entry.files.items() if name in ("samples", "inputs")}
        conditions, run = Conditions(**entry.conditions), secrets.token_hex(6)
        parcel = Parcel(entry.operator, entry.size, conditions, run, entry.name, entry.timeout, files)
        job = parcel.opened(Node("this machine", hardware, entry.threads, 0), scratch)
        space = job.space
        if entry.knobs_version > space.version:
            raise InputError(f"{folder} has knobs of version {entry.knobs_version}, which need a newer Tilewright")
        candidates = _migrated(space, entry)
        known = (each for each in candidates if space.candidate(each.knobs) is not None)
        usable = [each for each in known if space.flags(each.knobs) <= hardware.flags]
        if left := len(candidates) - len(usable):
            warnings.warn(f"{left} candidates of {space.workload.op} do not suit the {hardware.model}", stacklevel=4)
        return cls(job, {identity(each.knobs): each for each in usable}, scratch)

    def resume(self, database: Store) -> bool:
        """Plan this run. It has work unless all candidates were tried, and a final round came after them."""
        cold = self.job.conditions.cold
        records = [r for r in history.current(database, self.job.space) if r.cold == cold and not r.disturbed]
        tried = {identity(r.knobs) for r in records if r.status != "build_error" or r.log.startswith("ptxas:")}
        untried = [each.knobs for name, each in self.candidates.items() if name not in tried]
        self.earlier = [r for r in records if r.gain and r.stage == "trial" and identity(r.knobs) in self.candidates]
        self.queue = [each.knobs for each in self.candidates.values()]  # with no success, failures get another chance
        if reigning := self.winner(database) or next(iter(self.returning), None):
            # It is timed again beside the others, but not first: even the shortest run must get further.
            self.queue = [*untried[:1], reigning, *untried[1:]]
        return bool(untried) or [record.stage for record in records if record.gain][-1:] != ["final"]

    def winner(self, database: Store) -> Knobs | None:
        """The candidate that is served, if the pack has its code."""
        strongest = history.standings(database, self.key)[:1]
        best = (record.knobs for record in migrations.current_records(self.job.space, strongest))
        return next((knobs for knobs in best if identity(knobs) in self.candidates), None)

    @property
    def returning(self) -> list[Knobs]:
        """Those of other runs that may reach this one's final round."""
        return finalists_of(self.earlier)

    @property
    def trials(self) -> list[Knobs]:
        return [knobs for knobs in self.queue if self._ready(identity(knobs))]

    def _ready(self, name: Any) -> bool:
        """A candidate that has no file is built when its turn comes."""
        return name in self.built or not self.candidates[name].file

    def measure(self, worker: Worker, seconds: float) -> Iterator[list[Outcome]]:
        """The caller keeps `written` up to date."""
        trials = Batch("trial", self.trials, (1 - _FINAL_SHARE) * seconds, built=self.built)
        yield from worker.perform(self.job, trials, math.inf)
        latest = {identity(r.knobs): r for r in (*self.earlier, *self.written) if self._ready(identity(r.knobs))}
        if finalists := finalists_of(list(latest.values())):
            yield from worker.perform(self.job, Batch("final", finalists, max(_FINAL_SHARE * seconds, 0.2)), math.inf)


def _migrated(space: Space, entry: PackEntry) -> list[Candidate]:
    """Return the entry's candidates under the current knobs. A stale one loses its file, and so is built again."""
    renewed = []
    for stored in entry.candidates:
        knobs = migrations.candidate(space, stored.knobs, entry.knobs_version)
        stale = knobs != migrations.exact_candidate(space, stored.knobs, entry.knobs_version)
        renewed.append(Candidate(stored.knobs if knobs is None else knobs, "" if stale else stored.file))
    if (lost := sum(not each.file for each in renewed)) and not importlib.util.find_spec("tvm"):
        reason = "need TVM to be built again; install it, or write the pack again with this release"
        warnings.warn(f"{lost} older candidates of {space.workload.op} {reason}", stacklevel=5)
        return [each for each in renewed if each.file]
    return renewed


def _hardware(processes: pool.ProcessPool, isa: str) -> Hardware:
    if isa not in ISAS:
        raise InputError(f"the pack is for {isa!r}, which needs a newer Tilewright")
    found = processes.hardware("cuda" if ISAS[isa].gpu else "cpu")
    if found.isa != isa:
        raise InputError(f"the pack is for {isa}, but the {found.model} here is {found.isa}")
    toolchain.require(found.gpu)
    toolchain.launcher()
    return found


def _compile(wanted: Sequence[tuple[_Contest, Sequence[Knobs]]], folder: Path, seconds: float) -> None:
    """Compile on all cores, while nothing is timed. Contests take turns, and each gets its first in any case."""
    end = time.monotonic() + seconds

    def build(item: tuple[int, _Contest, Any]) -> None:
        rank, contest, name = item
        if rank == 0 or time.monotonic() < end:
            library, code = (
                contest.scratch / f"{list(contest.candidates).index(name)}.so",
                folder / contest.candidates[name].file,
            )
            try:
                report = toolchain.finish(code.absolute(), library, contest.job.space.workload.hardware)
                contest.built[name] = Built(library, report)
            except TuningError as error:
                contest.built[name] = Rejected("build_error", str(error)[:4000])

    items = [
        (rank, contest, name)
        for contest, candidates in wanted
        for rank, name in enumerate(dict.fromkeys(map(identity, candidates)))
        if name not in contest.built and contest.candidates[name].file
    ]
    with ThreadPoolExecutor(detect().cores) as executor:
        list(executor.map(build, sorted(items, key=lambda item: item[0])))


def _restore_winners(contests: Sequence[_Contest], folder: Path, processes: pool.ProcessPool, database: Store) -> None:
    """Records travel and binaries do not, and without TVM a kernel loads only from the cache. So each winner that is
    not there is built from the pack and checked."""
    winners = [(contest, knobs) for contest in contests if (knobs := contest.winner(database))]
    lacking = [(contest, knobs) for contest, knobs in winners if not cache.find(binaries.key(contest.job.space, knobs))]
    _compile([(contest, [knobs]) for contest, knobs in lacking], folder, math.inf)
    failures = []
    for contest, knobs in lacking:
        with open_bench(processes, contest.job.space, contest.job.conditions, timeout=contest.job.timeout) as bench:
            bench.adopt(contest.built)
            try:
                bench.check(knobs)
                bench.keep(knobs)
            except Rejected as rejected:
                failures.append(
                    f"the best kernel for {contest.label} fails here, with {rejected.status}: {rejected.log}"
                )
    if failures:
        raise TuningError(failures[0])


def _results(contests: Sequence[_Contest], database: Store) -> list[Result]:
    results: dict[Any, Result] = {}
    for contest in contests:
        op, size = contest.job.space.workload.op, contest.job.space.workload.size
        if not (standings := history.standings(database, contest.key)):
            cause = (
                f"the last with {contest.written[-1].status}: {contest.written[-1].log}"
                if contest.written
                else "as none suits it"
            )
            raise TuningError(f"no kernel for {contest.label} on this machine: all candidates failed, {cause}")
        before = results.get(op, Result(op, {}, ()))
        results[op] = Result(op, {**before.by_size, size: standings[0]}, (*before.records, *contest.written))
    return list(results.values())
