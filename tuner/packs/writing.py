"""`write_pack` generates the code of the best-ranked candidates that a database has not yet measured."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tilewright.cost_model.neighbourhood import Neighbourhood
from tilewright.errors import InputError, TuningError
from tilewright.measure import binaries, pool
from tilewright.measure.bench import BUILD_SECONDS, Rejected, confirm, scheduled_source
from tilewright.measure.process import Failure, Process
from tilewright.measure.remote import PortableJob
from tilewright.measure.worker import Job
from tilewright.ops import history, registry
from tilewright.packs import storage
from tilewright.packs.storage import Candidate, PackEntry
from tilewright.records import Filter
from tilewright.records.store.connection import path_of
from tilewright.records.store.store import Store
from tilewright.runtime import cache, nvcc, targets, toolchain
from tilewright.search.loop import strategy_for, trials_of
from tilewright.search.options import DEFAULT_TRIALS, Options
from tilewright.search.session import TuningTask
from tilewright.search.tuning import tasks_for
from tilewright.search_space.arguments import whole_number
from tilewright.search_space.hardware import WGMMA, Hardware, typical
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.space import Knobs, Space, Workload, identity

_BATCH = 8  # candidates are generated this many at a time
_PORTABLE_DRAWS = 1000
# A builder stops filling an entry once this many times its trials have been ruled out.
_PATIENCE = 3


def write_pack(
    ops: Operator | Iterable[Operator] | Mapping[str, Operator],
    path: str | os.PathLike[str],
    db: str | os.PathLike[str] = "tuning.db",
    *,
    target: str = "cpu",
    trials: int = DEFAULT_TRIALS,
    threads: int | None = None,
    seed: int = 0,
    inputs: str | Mapping[str, object] = "normal",
    weights: str = "auto",
    timeout: float | None = None,
) -> Path:
    """Write candidates into the folder `path`, for `measure_pack`. Nothing is measured, and `db` is only read.

    Args:
        target: The target is cuda:sm_80 or cuda:sm_90; or cpu or cuda, for machines like this one.
        trials: The number of candidates for each operator and size. The best that `db` has is among them.
        threads, seed, inputs, weights, timeout: These are the options of `tune`.
    """
    options = Options(trials, None, threads, seed, inputs, weights, timeout, progress=False, target=target)
    folder = path_of("path", path)
    write_named(registry.named_operators(ops), folder, path_of("db", db), options)
    return folder


def write_named(ops: list[tuple[str | None, Operator]], folder: Path, db: Path, options: Options) -> storage.Pack:
    """Write a pack of operators that come with their names, and return it."""
    trials = whole_number("a pack's trials", DEFAULT_TRIALS if options.trials is None else options.trials, lowest=1)
    storage.check_writable(folder)
    with pack_builder(db, options) as builder, tasks_for(ops, options) as tasks:
        for task in tasks:
            builder.add(task, trials)
    return builder.write(folder)


@contextlib.contextmanager
def pack_builder(db: Path, options: Options) -> Iterator[PackBuilder]:
    """Yield an empty builder that ranks candidates by the records in `db`, which need not exist."""
    with cache.scratch() as scratch, pool.processes() as processes:
        exists = db.exists()
        with Store(db if exists else scratch / "empty.db", write=not exists) as database:
            yield PackBuilder(processes, database, options, scratch)


class _Generated(NamedTuple):
    """The name of a candidate's file, which is None if the candidate is ruled out, and the compiler's report."""

    file: str | None
    log: str


class PackBuilder:
    """A builder collects a pack in memory, one tuning task at a time."""

    def __init__(self, processes: pool.ProcessPool, database: Store, options: Options, scratch: Path) -> None:
        self._processes, self._database, self._options, self._scratch = processes, database, options, scratch
        self._neighbourhood, self._hardware = Neighbourhood(database), _target_hardware(options.target, database)
        self._entries: list[PackEntry] = []
        self._contents: dict[str, bytes] = {}

    def __len__(self) -> int:
        """Return the number of tasks that were added."""
        return len(self._entries)

    def take_over(self, folder: Path) -> None:
        """Add the entries of the pack in `folder`, to go on from there."""
        pack, contents = storage.read_with_files(folder)
        self._entries += pack.entries
        self._contents |= contents

    def add(self, task: TuningTask, trials: int, required: Callable[[Space], list[Knobs]] = lambda _: []) -> None:
        """Generate `trials` candidates for a task. They include those that `required` returns, of any rank."""
        options = self._options
        workload = Workload(task.op, task.size, self._hardware, pool.thread_count(options.threads, options.target))
        space = registry.space_of(workload)
        conditions = options.conditions(task.op, task.size, task.weights, task.inputs_file)
        confirm(workload)
        portable = PortableJob.of(Job(space, conditions, "", task.name, options.timeout))
        first_choices = [*required(space), *self._portable_candidates(space, trials)]
        entry = PackEntry(
            operator={name: value for name, value in portable.operator.items() if name != "samples"},
            size=task.size,
            threads=workload.threads,
            name=task.name,
            conditions=dataclasses.asdict(dataclasses.replace(conditions, file=None)),
            timeout=options.timeout,
            knobs_version=space.version,
            files={role: self._add_file(content, ".pt") for role, content in portable.files.items()},
            candidates=self._candidates(space, conditions.cold, trials, first_choices),
        )
        self._entries.append(entry)

    def write(self, folder: Path) -> storage.Pack:
        """Replace the pack in `folder` by the one collected so far, and return that."""
        if not self._entries:
            raise InputError("there is no operator to pack")
        versions = {name: binaries.versions()[name] for name in ("apache-tvm", "xgboost", "generator")}
        pack = storage.Pack(self._hardware.isa, versions, self._entries)
        storage.write(folder, pack, self._contents)
        return pack

    def _portable_candidates(self, space: Space, trials: int) -> list[Knobs]:
        """Return a quarter of the trials without wgmma, which cards after Hopper lack, if the card is only a guess."""
        hardware, rng = self._hardware, random.Random(0)
        if not (hardware.gpu and hardware == typical(hardware.isa) and WGMMA in space.flags(space.analytic_best)):
            return []
        drawn = _distinct(space.sample(rng) for _ in range(_PORTABLE_DRAWS))
        portable = (knobs for knobs in drawn if WGMMA not in space.flags(knobs))
        return sorted(portable, key=space.estimate)[: ceil_div(trials, 4)]

    def _candidates(self, space: Space, cold: bool, trials: int, first_choices: list[Knobs]) -> list[Candidate]:
        """Generate the database's best candidate, the `first_choices`, and then those that the search ranks highest."""
        comparable = [record for record in history.current(self._database, space) if record.cold == cold]
        strategy = strategy_for(space, cold, int(self._options.seed), self._neighbourhood)
        strategy.review([record for record in trials_of(comparable) if record.knobs in space])
        # The best so far goes first, so that the others are timed beside it.
        best = [knobs for _, knobs in itertools.islice(history.claims(self._database, space), 1)]
        batch = _distinct([*best, *first_choices])[:trials]
        strategy.exclude(batch)
        candidates: list[Candidate] = []
        failures: list[str] = []
        while len(candidates) < trials and len(failures) < _PATIENCE * trials:
            room = min(trials - len(candidates), _BATCH) - len(batch)
            batch += [proposal.knobs for proposal in strategy.propose(max(room, 0))]
            if not batch:
                break
            results = self._processes.on_builders(functools.partial(self._generate, space), batch)
            strategy.pool.note((knobs, result.log) for knobs, result in zip(batch, results, strict=True))
            for knobs, result in zip(batch, results, strict=True):
                if result.file:
                    candidates.append(Candidate(knobs, result.file))
                else:
                    failures.append(result.log)
            batch = []
        if not candidates:
            cause = failures[-1] if failures else "all have failed"
            raise TuningError(f"no candidate of {space.workload.op} can be packed: {cause}")
        return candidates

    def _generate(self, space: Space, builder: Process, knobs: Knobs) -> _Generated:
        """Generate a candidate's code. If nvcc is here, CUDA is also compiled, to rule out what it refuses."""
        workload = space.workload
        code = self._scratch / f"{id(builder)}{toolchain.code_suffix(workload.hardware)}"
        scheduled = scheduled_source(workload.op, knobs)
        if isinstance(scheduled, Rejected):
            return _Generated(None, scheduled.log)
        try:
            builder.call(
                "emit",
                timeout=BUILD_SECONDS,
                path=str(code),
                workload=registry.workload_to(workload),
                knobs=knobs,
                scheduled=scheduled,
            )
            can_compile = workload.hardware.gpu and nvcc.find()
            report = nvcc.build(code, code.with_suffix(".cubin"), workload.hardware.isa) if can_compile else ""
        except (Failure, TuningError) as error:
            return _Generated(None, str(error))
        return _Generated(self._add_file(code.read_bytes(), code.suffix), report)

    def _add_file(self, content: bytes, suffix: str) -> str:
        """Keep a file for the pack, and return its name. Several threads call this at once."""
        name = storage.file_name(content, suffix)
        self._contents[name] = content
        storage.refuse_oversized(sum(map(len, list(self._contents.values()))))
        return name


def _distinct(candidates: Iterable[Knobs]) -> list[Knobs]:
    return list({identity(knobs): knobs for knobs in candidates}.values())


def _target_hardware(target: str, database: Store) -> Hardware:
    """Return this machine, or for a target such as cuda:sm_90 the last such card in the database or a typical one."""
    if not (isa := target.partition(":")[2]):
        return targets.here(target)
    cards = [run.hardware for _, run in database.runs(Filter()) if run.hardware["isa"] == isa]
    return Hardware.from_dict(cards[-1]) if cards else typical(isa)
