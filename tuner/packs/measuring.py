"""`measure_pack` compiles, checks and times a pack's candidates. It needs neither TVM nor XGBoost."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
import secrets
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tilewright.errors import InputError, TuningError
from tilewright.measure import binaries, pool
from tilewright.measure.bench import Built, Rejected, open_bench
from tilewright.measure.conditions import Conditions
from tilewright.measure.fleet import Node
from tilewright.measure.remote import PortableJob
from tilewright.measure.worker import Batch, Outcome, Worker, finalists_of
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
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.space import Knobs, Space, Value, identity

DATABASE, RECORDS = "tuning.db", "records.jsonl"
_COMPILING_SHARE = 0.5  # the most of a time limit that compiling may take
_FINAL_SHARE = 0.25  # the part of an operator's time that is kept for its final round

_Identity = tuple[tuple[str, Value], ...]  # the hashable form of a candidate's knobs


def measure_pack(
    path: str | os.PathLike[str], *, time_limit: float | None = None, progress: bool = True
) -> list[Result]:
    """Measure the pack that `write_pack` wrote.

    The records go to tuning.db in its folder, from which kernels load on this machine, and to records.jsonl, for
    `tilewright.records.import_records`. A second run resumes, also on another machine of this kind that has only the
    pack and one of those files.

    Args:
        time_limit: Seconds after which the less promising candidates are left out. Each operator gets one, even so.

    Raises:
        TuningError: No candidate worked for an operator. The others are measured first.
    """
    folder = path_of("path", path)
    return measure(folder, folder / RECORDS, seconds_or_none("time_limit", time_limit), progress)


def measure(folder: Path, exported: Path, limit: float | None, progress: bool) -> list[Result]:
    """Measure the pack in `folder`.

    Args:
        exported: A file of records. Those that it has count as measured, and it is written again after each operator.
    """
    deadline = time.monotonic() + (math.inf if limit is None else limit)
    pack, contents = storage.read_with_files(folder)
    with contextlib.ExitStack() as stack:
        processes = stack.enter_context(pool.processes())
        hardware, scratch = _matching_hardware(processes, pack.isa), stack.enter_context(cache.scratch())
        contests = [
            _Contest(entry, contents, folder, hardware, scratch / str(index))
            for index, entry in enumerate(pack.entries)
        ]
        if exported.exists():
            import_records(exported, folder / DATABASE)
        database = stack.enter_context(Store(folder / DATABASE, write=True))
        stack.callback(export_records, folder / DATABASE, exported)
        bar = stack.enter_context(display.Progress(progress))
        versions = {**binaries.versions(), **pack.versions}
        unfinished = [contest for contest in contests if contest.resume(database)]
        to_compile = [(contest, contest.compilation_order) for contest in unfinished]
        _compile(to_compile, _COMPILING_SHARE * (deadline - time.monotonic()))
        with contextlib.closing(Worker(processes)) as worker:
            for index, contest in enumerate(unfinished):
                remaining = len(unfinished) - index
                bar.begin(contest.key, contest.label, 0, len(contest.trials), remaining - 1)
                for outcomes in contest.measure(worker, (deadline - time.monotonic()) / remaining):
                    records = [outcome.resolved(contest.timed, versions=versions) for outcome in outcomes]
                    database.add(records)
                    contest.new_records += records
                    for record in records:
                        bar.advance(record)
                export_records(folder / DATABASE, exported)
        _restore_winners(contests, processes, database)
        results = _results(contests, database)
    display.warn_if_disturbed(record for contest in contests for record in contest.new_records)
    if progress:
        display.print_summary(results, stderr=True)
    return results


class _Contest:
    """A contest measures the candidates of one entry of a pack against each other.

    Attributes:
        candidates: The candidates that suit this machine, by their identity, the most promising first.
        built: The outcome of compiling each candidate, as far as that was done.
        new_records: The records of this run. The caller of `measure` adds to them.
        timed: This run's record of each binary, by the binary's digest, so that equal ones are timed once.
    """

    def __init__(
        self, entry: PackEntry, contents: Mapping[str, bytes], folder: Path, hardware: Hardware, scratch: Path
    ) -> None:
        """Rebuild the entry's job for this machine, and keep those of its candidates that suit the hardware."""
        scratch.mkdir()
        tensors = {role: contents[name] for role, name in entry.files.items() if role in ("samples", "inputs")}
        conditions, run = Conditions(**entry.conditions), secrets.token_hex(6)
        portable = PortableJob(entry.operator, entry.size, conditions, run, entry.name, entry.timeout, tensors)
        self.job = portable.unpack(Node("this machine", hardware, entry.threads, 0), scratch)
        space, workload = self.job.space, self.job.space.workload
        if entry.knobs_version > space.version:
            raise InputError(f"{folder} has knobs of version {entry.knobs_version}, which need a newer Tilewright")
        self.key = registry.key_of(workload)
        self.label = (entry.name or str(workload.op)) + (f" at {workload.size}" if workload.op.dynamic else "")
        candidates = _suitable(_migrated(space, entry), space, hardware)
        self.candidates = {identity(candidate.knobs): candidate for candidate in candidates}
        self.built: dict[_Identity, Built | Rejected] = {}
        self.new_records: list[Record] = []
        self.timed: dict[str, Record] = {}
        self._contents, self._scratch = contents, scratch
        self._queue: list[Knobs] = []  # the candidates to try in this run
        self._earlier_trials: list[Record] = []  # the successful trials of earlier runs

    def resume(self, database: Store) -> bool:
        """Plan this run, and tell whether it has work. It has none once all candidates and a final round are done."""
        cold = self.job.conditions.cold
        current = history.current(database, self.job.space)
        records = [record for record in current if record.cold == cold and not record.disturbed]
        tried = {identity(record.knobs) for record in records if not _may_build_elsewhere(record)}
        untried = [candidate.knobs for key, candidate in self.candidates.items() if key not in tried]
        successes = [record for record in records if record.gain]
        self._earlier_trials = [
            record for record in successes if record.stage == "trial" and identity(record.knobs) in self.candidates
        ]
        if leader := self.winner(database) or next(iter(finalists_of(self._earlier_trials)), None):
            # The leader is timed again beside the others, but not first: even the shortest run must get further.
            self._queue = [*untried[:1], leader, *untried[1:]]
        else:  # with no success so far, failures get another chance
            self._queue = [candidate.knobs for candidate in self.candidates.values()]
        return bool(untried) or not successes or successes[-1].stage != "final"

    def winner(self, database: Store) -> Knobs | None:
        """Return the candidate that the database serves, if the pack has its code."""
        strongest = history.standings(database, self.key)[:1]
        best = (record.knobs for record in migrations.current_records(self.job.space, strongest))
        return next((knobs for knobs in best if identity(knobs) in self.candidates), None)

    @property
    def compilation_order(self) -> list[Knobs]:
        """The order of compiling: the first two trials, earlier runs' finalists, and then the other trials."""
        return [*self._queue[:2], *finalists_of(self._earlier_trials), *self._queue]

    @property
    def trials(self) -> list[Knobs]:
        """The queued candidates that can be run."""
        return [knobs for knobs in self._queue if self._is_ready(knobs)]

    def compile(self, key: _Identity) -> None:
        """Compile a candidate's file into a library. Several threads call this at once."""
        name = self.candidates[key].file
        # Two candidates may have the same file, so each gets a folder of its own.
        folder = self._scratch / str(list(self.candidates).index(key))
        folder.mkdir(exist_ok=True)
        (folder / name).write_bytes(self._contents[name])
        library = folder.with_suffix(".so")
        try:
            self.built[key] = Built(library, toolchain.finish(folder / name, library, self.job.space.workload.hardware))
        except TuningError as error:
            self.built[key] = Rejected("build_error", str(error)[:4000])

    def measure(self, worker: Worker, seconds: float) -> Iterator[list[Outcome]]:
        """Run the trials and then a final round, and yield their outcomes as they come."""
        trials = Batch("trial", self.trials, (1 - _FINAL_SHARE) * seconds, built=self.built)
        yield from worker.perform(self.job, trials, math.inf)
        records = (*self._earlier_trials, *self.new_records)
        latest = {identity(record.knobs): record for record in records if self._is_ready(record.knobs)}
        if finalists := finalists_of(list(latest.values())):
            yield from worker.perform(self.job, Batch("final", finalists, max(_FINAL_SHARE * seconds, 0.2)), math.inf)

    def _is_ready(self, knobs: Knobs) -> bool:
        """Tell whether a candidate is compiled, or has no file and so is built from its knobs when its turn comes."""
        return identity(knobs) in self.built or not self.candidates[identity(knobs)].file


def _may_build_elsewhere(record: Record) -> bool:
    """Tell whether a record's build failed for a reason other than ptxas refusing the code, such as a broken tool."""
    return record.status == "build_error" and not record.log.startswith("ptxas:")


def _migrated(space: Space, entry: PackEntry) -> list[Candidate]:
    """Return the entry's candidates under the current knobs. A stale one loses its file, and so is built again."""
    candidates = []
    for stored in entry.candidates:
        knobs = migrations.candidate(space, stored.knobs, entry.knobs_version)
        is_stale = knobs != migrations.exact_candidate(space, stored.knobs, entry.knobs_version)
        candidates.append(Candidate(stored.knobs if knobs is None else knobs, "" if is_stale else stored.file))
    with_files = [candidate for candidate in candidates if candidate.file]
    if len(with_files) < len(candidates) and not importlib.util.find_spec("tvm"):
        lost = f"{len(candidates) - len(with_files)} older candidates of {space.workload.op}"
        advice = "install it, or write the pack again with this release"
        warnings.warn(f"{lost} need TVM to be built again; {advice}", stacklevel=5)
        return with_files
    return candidates


def _suitable(candidates: Sequence[Candidate], space: Space, hardware: Hardware) -> list[Candidate]:
    """Return the candidates that lie in this machine's space and need no instruction that it lacks."""
    suitable = [
        candidate
        for candidate in candidates
        if space.candidate(candidate.knobs) is not None and space.flags(candidate.knobs) <= hardware.flags
    ]
    if left_out := len(candidates) - len(suitable):
        warnings.warn(f"{left_out} candidates of {space.workload.op} do not suit the {hardware.model}", stacklevel=5)
    return suitable


def _matching_hardware(processes: pool.ProcessPool, isa: str) -> Hardware:
    """Return this machine, after checking that it has the pack's instruction set and the tools to compile for it."""
    if isa not in ISAS:
        raise InputError(f"the pack is for {isa!r}, which needs a newer Tilewright")
    hardware = processes.hardware("cuda" if ISAS[isa].gpu else "cpu")
    if hardware.isa != isa:
        raise InputError(f"the pack is for {isa}, but the {hardware.model} here is {hardware.isa}")
    toolchain.require(hardware.gpu)
    toolchain.launcher()
    return hardware


def _compile(queues: Sequence[tuple[_Contest, Sequence[Knobs]]], seconds: float) -> None:
    """Compile on all cores, while nothing is timed. Contests take turns, and each gets its first in any case."""
    deadline = time.monotonic() + seconds

    def compile_in_time(job: tuple[int, _Contest, _Identity]) -> None:
        rank, contest, key = job
        if rank == 0 or time.monotonic() < deadline:
            contest.compile(key)

    jobs = [
        (rank, contest, key)
        for contest, queue in queues
        for rank, key in enumerate(dict.fromkeys(map(identity, queue)))
        if key not in contest.built and contest.candidates[key].file
    ]
    with ThreadPoolExecutor(detect().cores) as executor:
        list(executor.map(compile_in_time, sorted(jobs, key=lambda job: job[0])))


def _restore_winners(contests: Sequence[_Contest], processes: pool.ProcessPool, database: Store) -> None:
    """Build and check each winner that is not in the kernel cache.

    Records travel between machines and binaries do not, and without TVM a kernel loads only from the cache.
    """
    uncached = []
    for contest in contests:
        winner = contest.winner(database)
        if winner and not cache.find(binaries.key(contest.job.space, winner)):
            uncached.append((contest, winner))
    _compile([(contest, [winner]) for contest, winner in uncached], math.inf)
    failures = []
    for contest, winner in uncached:
        with open_bench(processes, contest.job.space, contest.job.conditions, timeout=contest.job.timeout) as bench:
            bench.adopt(contest.built)
            try:
                bench.check(winner)
                bench.keep(winner)
            except Rejected as rejected:
                failures.append(
                    f"the best kernel for {contest.label} fails here, with {rejected.status}: {rejected.log}"
                )
    if failures:
        raise TuningError(failures[0])


def _results(contests: Sequence[_Contest], database: Store) -> list[Result]:
    """Return a result for each operator, which joins the contests of its sizes."""
    results: dict[Operator, Result] = {}
    for contest in contests:
        op, size = contest.job.space.workload.op, contest.job.space.workload.size
        if not (standings := history.standings(database, contest.key)):
            cause = "as none suits it"
            if contest.new_records:
                cause = f"the last with {contest.new_records[-1].status}: {contest.new_records[-1].log}"
            raise TuningError(f"no kernel for {contest.label} on this machine: all candidates failed, {cause}")
        before = results.get(op, Result(op, {}, ()))
        results[op] = Result(op, {**before.by_size, size: standings[0]}, (*before.records, *contest.new_records))
    return list(results.values())
