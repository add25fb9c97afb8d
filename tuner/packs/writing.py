"""`write_pack`: the best-ranked candidates that a database has not yet measured, as code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tilewright.cost_model.neighbourhood import Neighbourhood
from tilewright.errors import InputError, TuningError
from tilewright.measure import binaries, pool
from tilewright.measure.bench import BUILD_SECONDS, Rejected, confirm, scheduled_source
from tilewright.measure.process import Failure, Process
from tilewright.measure.remote import Parcel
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

_BATCH, _DRAWS = 8, 1000
# It gives up on filling the pack once this many times its trials have been ruled out.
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
    inputs: str | Mapping[str, Any] = "normal",
    weights: str = "auto",
    timeout: float | None = None,
) -> Path:
    """Write candidates into the folder `path`, for `measure_pack`. Nothing is measured, and `db` is only read.

    Args:
        target: cuda:sm_80 or cuda:sm_90; or cpu or cuda, for machines like this one.
        trials: The candidates for each operator and size. The best that `db` has is among them.
        threads, seed, inputs, weights, timeout: As for `tune`.
    """
    options = Options(trials, None, threads, seed, inputs, weights, timeout, progress=False, target=target)
    write_named(registry.named_operators(ops), folder := path_of("path", path), path_of("db", db), options)
    return folder


def write_named(ops: list[tuple[str | None, Operator]], folder: Path, db: Path, options: Options) -> storage.Pack:
    trials = whole_number("a pack's trials", DEFAULT_TRIALS if options.trials is None else options.trials, lowest=1)
    storage.check_writable(folder)
    with drafting(db, options) as draft, tasks_for(ops, options) as tasks:
        for task in tasks:
            draft.add(task, trials)
    return draft.write(folder)


@contextlib.contextmanager
def drafting(db: Path, options: Options) -> Iterator[Draft]:
    with cache.scratch() as name, pool.processes() as processes:
        known = db.exists()
        with Store(db if known else Path(name, "empty.db"), write=not known) as database:
            yield Draft(processes, database, options, Path(name))


class Draft:
    def __init__(self, processes: pool.ProcessPool, database: Store, options: Options, scratch: Path) -> None:
        self._processes, self._database, self._options, self._scratch = processes, database, options, scratch
        self._neighbourhood, self._hardware = Neighbourhood(database), _hardware(options.target, database)
        self._entries: list[PackEntry] = []
        self._contents: dict[str, bytes] = {}

    def __len__(self) -> int:
        """The tasks that it has."""
        return len(self._entries)

    def take_over(self, folder: Path) -> None:
        """Go on from what an earlier draft wrote."""
        pack, contents = storage.read_with_files(folder)
        self._entries += pack.entries
        self._contents |= contents

    def add(self, task: TuningTask, trials: int, given: Callable[[Space], list[Knobs]] = lambda _: []) -> None:
        """The `given` candidates are among its trials, whatever their rank."""
        options = self._options
        workload = Workload(task.op, task.size, self._hardware, pool.thread_count(options.threads, options.target))
        space, conditions = (
            registry.space_of(workload),
            options.conditions(task.op, task.size, task.weights, task.given),
        )
        confirm(workload)
        parcel = Parcel.of(Job(space, conditions, "", task.name, options.timeout))
        operator = {name: value for name, value in parcel.operator.items() if name != "samples"}
        files = {name: self._kept(content, ".pt") for name, content in parcel.files.items()}
        timed_on = dataclasses.asdict(dataclasses.replace(conditions, file=None))
        candidates = self._candidates(space, conditions.cold, trials, [*given(space), *self._portable(space, trials)])
        self._entries.append(
            PackEntry(
                operator,
                task.size,
                workload.threads,
                task.name,
                timed_on,
                options.timeout,
                space.version,
                files,
                candidates,
            )
        )

    def write(self, folder: Path) -> storage.Pack:
        if not self._entries:
            raise InputError("there is no operator to pack")
        versions = {name: binaries.versions()[name] for name in ("apache-tvm", "xgboost", "generator")}
        storage.write(folder, pack := storage.Pack(self._hardware.isa, versions, self._entries), self._contents)
        return pack

    def _portable(self, space: Space, trials: int) -> list[Knobs]:
        """While the card is a guess, a quarter of the trials do without wgmma, which cards after Hopper lack."""
        hardware, rng = self._hardware, random.Random(0)
        if not (hardware.gpu and hardware == typical(hardware.isa) and WGMMA in space.flags(space.analytic_best)):
            return []
        drawn = {identity(knobs): knobs for knobs in (space.sample(rng) for _ in range(_DRAWS))}.values()
        portable = (knobs for knobs in drawn if WGMMA not in space.flags(knobs))
        return sorted(portable, key=space.estimate)[: ceil_div(trials, 4)]

    def _candidates(self, space: Space, cold: bool, trials: int, given: list[Knobs]) -> list[Candidate]:
        comparable = [record for record in history.current(self._database, space) if record.cold == cold]
        strategy = strategy_for(space, cold, int(self._options.seed), self._neighbourhood)
        strategy.review([record for record in trials_of(comparable) if record.knobs in space])
        # The reigning best goes first, so that the others are timed beside it.
        batch = [knobs for _, knobs in itertools.islice(history.claims(self._database, space), 1)]
        batch = list({identity(knobs): knobs for knobs in (*batch, *given)}.values())[:trials]
        strategy.exclude(batch)
        found, failures = list[Candidate](), list[str]()
        while len(found) < trials and len(failures) < _PATIENCE * trials:
            batch += [each.knobs for each in strategy.propose(max(min(trials - len(found), _BATCH) - len(batch), 0))]
            if not batch:
                break
            made = self._processes.on_builders(functools.partial(self._generate, space), batch)
            strategy.pool.note((knobs, log) for knobs, (_, log) in zip(batch, made, strict=True))
            found += [Candidate(knobs, file) for knobs, (file, _) in zip(batch, made, strict=True) if file]
            failures += [log for file, log in made if not file]
            batch = []
        if not found:
            raise TuningError(
                f"no candidate of {space.workload.op} can be packed: {(failures or ['all have failed'])[-1]}"
            )
        return found

    def _generate(self, space: Space, builder: Process, knobs: Knobs) -> tuple[str | None, str]:
        """Its file, unless it is ruled out, and the compiler's report. nvcc is asked if it is here."""
        workload = space.workload
        code = self._scratch / f"{id(builder)}{toolchain.code_suffix(workload.hardware)}"
        if isinstance(scheduled := scheduled_source(workload.op, knobs), Rejected):
            return None, scheduled.log
        arguments: dict[str, Any] = {"workload": registry.workload_to(workload), "knobs": knobs, "scheduled": scheduled}
        try:
            builder.call("emit", timeout=BUILD_SECONDS, path=str(code), **arguments)
            asked = workload.hardware.gpu and nvcc.find()
            report = nvcc.build(code, code.with_suffix(".cubin"), workload.hardware.isa) if asked else ""
        except (Failure, TuningError) as error:
            return None, str(error)
        return self._kept(code.read_bytes(), code.suffix), report

    def _kept(self, content: bytes, suffix: str) -> str:
        self._contents[name := storage.file_name(content, suffix)] = content
        storage.refuse_oversized(sum(map(len, list(self._contents.values()))))
        return name


def _hardware(target: str, database: Store) -> Hardware:
    """For an architecture, the card that the database has heard of last."""
    if not (isa := target.partition(":")[2]):
        return targets.here(target)
    cards = [run.hardware for _, run in database.runs(Filter()) if run.hardware["isa"] == isa]
    return Hardware.from_dict(cards[-1]) if cards else typical(isa)
