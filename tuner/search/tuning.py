"""The `tune` function, which searches for the kernels of a list of operators under one budget."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import overload

from tilewright import temporary
from tilewright.errors import TuningError
from tilewright.measure import fleet, ray_fleet
from tilewright.measure.bench import refuse_oversized
from tilewright.ops import registry
from tilewright.records import limits
from tilewright.records.store.store import Store
from tilewright.runtime import cache, targets
from tilewright.search import display
from tilewright.search.options import Options, Result
from tilewright.search.session import Session, TuningTask
from tilewright.search_space.hardware import typical
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.space import Workload

_FAILURES_SHOWN = 10


@overload
def tune(ops: Operator, db: str | os.PathLike[str] = ..., **options: object) -> Result: ...
@overload
def tune(
    ops: Iterable[Operator] | Mapping[str, Operator], db: str | os.PathLike[str] = ..., **options: object
) -> list[Result]: ...
def tune(  # type: ignore[misc]
    ops: Operator | Iterable[Operator] | Mapping[str, Operator],
    db: str | os.PathLike[str] = "tuning.db",
    *,
    trials: int | None = None,
    time_limit: float | None = None,
    threads: int | None = None,
    seed: int = 0,
    inputs: str | Mapping[str, object] = "normal",
    weights: str = "auto",
    timeout: float | None = None,
    progress: bool = True,
    ray: str | None = None,
    target: str = "cpu",
) -> Result | list[Result]:
    """Find the fastest correct kernels, and commit every trial to `db` as it is measured.

    Args:
        ops: An operator, a list of them, or a dictionary whose keys become their names in the records.
        trials: The number of trials for each operator and size, including earlier runs'. Default: 64,
            or fewer if the search stalls or nears the roofline.
        time_limit: The seconds that the whole call may take.
        threads: The number of threads that the kernels use. Default: torch's current count.
        inputs: What kernels are timed on: normal, uniform, integers, zeros, ones, or a dictionary of
            your own tensors by operand name, which are copied. Checks always use private random data.
        weights: Time on cold or warm weights. auto means cold where fetching them decides the time.
        timeout: Seconds after which a candidate counts as hung. Default: 10, plus more for large work.
        progress: Show a progress bar and a closing table on standard error.
        ray: The address of a Ray cluster, or auto. Its nodes then build and measure, each kind of machine for itself.
        target: The target is cpu, or cuda for the first GPU that CUDA shows.

    Raises:
        TuningError: No candidate worked for an operator. The others are tuned first.
    """
    options = Options(trials, time_limit, threads, seed, inputs, weights, timeout, progress, ray, target)
    results = tune_named(registry.named_operators(ops), db, options)
    if progress:
        display.print_summary(results, stderr=True)
    return results[0] if isinstance(ops, Operator) else results


def tune_named(ops: list[tuple[str | None, Operator]], db: str | os.PathLike[str], options: Options) -> list[Result]:
    """Tune operators, each with its name or None, and return a result for each."""
    deadline = options.deadline()
    with tasks_for(ops, options) as tasks:
        if options.ray is None:
            for task in tasks:
                refuse_oversized(task.op)
        with open_session(db, options, deadline) as session:
            session.search(dict.fromkeys(tasks, 1))
    if session.failures:
        shown, rest = list(session.failures.values())[:_FAILURES_SHOWN], len(session.failures) - _FAILURES_SHOWN
        raise TuningError("\n".join(shown) + (f"\nand {rest} more" if rest > 0 else ""))
    return [session.result(op) for _, op in ops]


@contextlib.contextmanager
def tasks_for(ops: list[tuple[str | None, Operator]], options: Options) -> Iterator[list[TuningTask]]:
    """Provide a task for each size of each distinct operator. Equal operators are tuned once, under all their names."""
    aliases: dict[Operator, dict[str | None, None]] = {}
    for name, op in ops:
        refuse_unsupported(op, options.target)
        aliases.setdefault(op, {})[name] = None
    names = {
        op: ", ".join(filter(None, op_names))[: limits.NAME_CHARACTERS] or None for op, op_names in aliases.items()
    }
    with cache.scratch() as folder:
        files = {op: _save_inputs(op, options.inputs, Path(folder, f"{i}.pt")) for i, op in enumerate(names)}
        yield [
            TuningTask(op, size, name, options.weights, files[op]) for op, name in names.items() for size in op.sizes
        ]


def refuse_unsupported(op: Operator, target: str) -> None:
    """Raise if the target is a GPU and the operator has no CUDA schedule."""
    if targets.is_gpu(target):
        registry.space_of(Workload(op, op.sizes[0], typical("sm_80"), 1))


@contextlib.contextmanager
def open_session(db: str | os.PathLike[str], options: Options, deadline: float) -> Iterator[Session]:
    """Open the machines, the database and the progress bar of a run. Warn at the end if timings were disturbed."""
    temporary.sweep()  # The cache's own leftovers are removed whenever it is written.
    if options.ray:
        opened: contextlib.AbstractContextManager[fleet.Fleet]
        opened = ray_fleet.connect(options.ray, options.threads, options.target, deadline)
    else:
        opened = fleet.local(options.threads, options.target)
    with opened as machines, Store(db, write=True) as database, display.Progress(options.progress) as progress:
        session = Session(machines, database, options, progress, deadline)
        yield session
    display.warn_if_disturbed(record for records in session.written.values() for record in records)


def _save_inputs(op: Operator, inputs: str | Mapping[str, object], path: Path) -> str | None:
    """Save the caller's tensors and return the file's path, or return None if `inputs` names a distribution."""
    if isinstance(inputs, str):
        return None
    from tilewright.measure.inputs import save

    save(op, inputs, path)
    return str(path)
