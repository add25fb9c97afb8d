"""`tune`: searches for a list of operators under one budget."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, overload

from tilewright.errors import TuningError
from tilewright.measure import fleet, ray_fleet
from tilewright.measure.bench import refuse_oversized
from tilewright.ops import registry
from tilewright.records import limits
from tilewright.records.store import Store
from tilewright.runtime import cache, toolchain
from tilewright.search import display
from tilewright.search.options import Options, Result
from tilewright.search.session import Job, Session
from tilewright.search_space.operators.base import Operator

_FAILURES_SHOWN = 10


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
    ray: str | None = None,
) -> Result | list[Result]:
    """Find the fastest correct kernels, and commit every trial to `db` as it is measured.

    Args:
        ops: An operator, a list of them, or a dictionary whose keys become their names in the records.
        trials: The total for each operator and size in the database, earlier runs included. Default: 64,
            or fewer if the search stalls or nears the roofline.
        time_limit: Seconds for the whole call.
        threads: Default: torch's current count.
        inputs: What kernels are timed on: normal, uniform, integers, zeros, ones, or a dictionary of
            your own tensors by operand name, which are copied. Checks always use private random data.
        weights: Time on cold or warm weights. auto is cold where fetching them decides the time.
        timeout: Seconds after which a candidate counts as hung. Default: 10, plus more for large work.
        progress: Show a progress bar and a closing table on standard error.
        ray: The address of a Ray cluster, or auto. Its nodes then build and measure, each kind of machine for itself.

    Raises:
        TuningError: No candidate worked for an operator. The others are tuned first.
    """
    options = Options(trials, time_limit, threads, seed, inputs, weights, timeout, progress, ray)
    results = tune_named(registry.named_operators(ops), db, options)
    if progress:
        display.print_summary(results, stderr=True)
    return results[0] if isinstance(ops, Operator) else results


def tune_named(ops: list[tuple[str | None, Operator]], db: str | os.PathLike[str], options: Options) -> list[Result]:
    deadline = options.deadline()
    aliases: dict[Operator, dict[str | None, None]] = {}
    for name, op in ops:
        aliases.setdefault(op, {})[name] = None
    # Layers of one shape are tuned once, under all their names.
    names = {op: ", ".join(filter(None, found))[: limits.NAME_CHARACTERS] or None for op, found in aliases.items()}
    distinct = list(names)
    if options.ray is None:
        for op in distinct:
            refuse_oversized(op)
    with cache.scratch() as folder:
        given = {op: _save_inputs(op, options.inputs, Path(folder, f"{i}.pt")) for i, op in enumerate(distinct)}
        with open_session(db, options, deadline) as session:
            jobs = (Job(op, size, names[op], options.weights, given[op]) for op in distinct for size in op.sizes)
            session.search(dict.fromkeys(jobs, 1))
    if session.failures:
        shown, rest = list(session.failures.values())[:_FAILURES_SHOWN], len(session.failures) - _FAILURES_SHOWN
        raise TuningError("\n".join(shown) + (f"\nand {rest} more" if rest > 0 else ""))
    return [session.result(op) for _, op in ops]


@contextlib.contextmanager
def open_session(db: str | os.PathLike[str], options: Options, deadline: float) -> Iterator[Session]:
    if options.ray is None:
        toolchain.compiler()
    opened = ray_fleet.connect(options.ray, options.threads, deadline) if options.ray else fleet.local(options.threads)
    with opened as machines, Store(db, write=True) as database, display.Progress(options.progress) as progress:
        yield Session(machines, database, options, progress, deadline)


def _save_inputs(op: Operator, inputs: str | Mapping[str, Any], path: Path) -> str | None:
    if isinstance(inputs, str):
        return None
    from tilewright.measure.inputs import save

    save(op, inputs, path)
    return str(path)
