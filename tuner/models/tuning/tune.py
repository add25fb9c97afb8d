"""`tune_model` finds a model's distinct operators, and tunes them under one budget."""

from __future__ import annotations

import math
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.eager.calls import target_of
from tilewright.eager.references import module_in
from tilewright.errors import InputError, TuningError
from tilewright.measure.bench import refuse_oversized
from tilewright.measure.conditions import SMALLEST_COLD_BYTES, constant_bytes
from tilewright.models.saving.captured_model import CapturedModel
from tilewright.models.tuning import profiles
from tilewright.models.tuning.profiling import Site
from tilewright.models.tuning.requests import Usage, usage_of
from tilewright.models.tuning.sites import find_sites
from tilewright.records import limits
from tilewright.records.profile import Profile
from tilewright.records.store.connection import path_of
from tilewright.search import budget, display
from tilewright.search.options import Options, Result
from tilewright.search.session import TuningTask
from tilewright.search.tuning import open_session, refuse_unsupported
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.specs import Dynamic

# The share of a time limit that is left for tuning, however long tracing took.
_LEAST_SHARE = 0.5


@dataclass(frozen=True)
class ModelResult:
    """The outcome of `tune_model`.

    Attributes:
        results: The result of each operator that has a kernel, the slowest in torch first.
        skipped: The other operators, each with the reason.
        coverage: The share of torch's time, step by step, that lay in operators that have gained a faster kernel.
    """

    results: tuple[Result, ...]
    skipped: Mapping[str, str]
    coverage: float


def tune_model(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    db: str | os.PathLike[str] = "tuning.db",
    time_limit: float | None = 600,
    *,
    batch: int | Dynamic | None = None,
    length: int | Dynamic | None = None,
    generate: bool | None = None,
    trials: int | None = None,
    threads: int | None = None,
    seed: int = 0,
    progress: bool = True,
    ray: str | None = None,
    run: Callable[[Any], Any] | None = None,
) -> ModelResult:
    """Tune the operators of `model(*args, **kwargs)` for `tilewright.compile` and for `save_model`.

    A second run resumes the first. A model on a GPU is tuned for that GPU.

    Args:
        time_limit: Seconds for the whole call. Tracing counts, but is not cut short, and tuning always gets half.
        batch, length: The sizes of the inputs' axes 0 and 1 to tune at. Default: the example's. The
            kernels run at any.
        generate: Also cover the prefill and the steps of `model.generate`. Default: if it has that.
        trials: The most candidates to measure for each operator and size.
        ray: A Ray cluster's address, as for `tune`. The model is traced here.
        run: A function that takes the model and uses it, in place of an example. All that it calls the model
            with is tuned. It is called three times.
    """
    target = target_of(model, (args, kwargs))
    options = Options(trials, time_limit, threads, seed, "normal", "auto", None, progress, ray, target)
    result, _ = tune(model, usage_of(model, args, kwargs, batch, length, generate, run), db, options)
    if progress:
        print_summary(result, stderr=True)
    return result


def tune(
    model: object,
    usage: Usage,
    db: str | os.PathLike[str],
    options: Options,
    *,
    name: str | None = None,
    saved: CapturedModel | None = None,
) -> tuple[ModelResult, Profile | None]:
    """Tune a model's operators. Return the result, and the profile of the model that the records keep.

    Args:
        name: The model's name in the records.
        saved: The model as it is about to be saved. Only the steps of that are tuned, and it may have none.
    """
    start, deadline, db = time.monotonic(), options.deadline(), path_of("db", db)
    with open_session(db, options, deadline) as session:
        threads = torch.get_num_threads() if options.ray or session.hardware.gpu else session.threads
        sites = find_sites(model, usage, threads, saved)
        ops, skipped = _operators(sites, options.target)
        calls = _tasks(model, ops, session.hardware)
        profile = profiles.remember(session, profiles.name_of(module_in(model), name), ops, sites, calls, skipped)
        tracing_seconds = time.monotonic() - start
        session.deadline += _extension(options.time_limit, tracing_seconds)
        with torch.autocast("cpu", enabled=False):
            budget.spend(session, calls)
            is_out_of_time = time.monotonic() >= session.deadline
            if is_out_of_time and options.time_limit:
                budget.make_progress(session, calls)

    done = [op for op in ops if set(session.best[op]) == set(op.sizes)]
    skipped |= {ops[op].text: session.failures[op] for op in ops if op in session.failures}
    advice = ""
    if is_out_of_time and ops:
        advice = f"; tracing took {tracing_seconds:.0f} s. Run it again to resume, or allow more time"
    if not done and saved is None:
        reason = next(reversed(skipped.values()), "it has no operator")
        raise TuningError(f"nothing in the model was tuned: {reason}{advice}")
    if is_out_of_time and len(done) < len(ops):
        lacking = f"{len(ops) - len(done)} of {len(ops)} operators"
        warnings.warn(f"time_limit={options.time_limit:g} left {lacking} without a kernel{advice}", stacklevel=3)
    results = tuple(map(session.result, done))
    faster = sum(ops[result.op].seconds for result in results if (result.best.gain or 0) >= 1)
    return ModelResult(results, skipped, faster / (sum(site.seconds for site in sites) or 1)), profile


def operators_of(model: object, args: object) -> list[Operator]:
    """Return the operators that `tune_model` would tune for one call."""
    sites = find_sites(model, usage_of(model, args, generate=False), torch.get_num_threads())
    return list(_operators(sites, target_of(model, args))[0])


def print_summary(result: ModelResult, *, stderr: bool) -> None:
    """Print a table of the operators, and the coverage."""
    display.print_summary(result.results, stderr=stderr, skipped=result.skipped)
    line = f"operators with {result.coverage:.1%} of torch's time now have a faster kernel"
    print(line, file=sys.stderr if stderr else sys.stdout)


def _extension(time_limit: float | None, traced: float) -> float:
    """Return the seconds by which the limit is passed, so that tuning gets its share."""
    if not time_limit:
        return 0
    extra = traced - (1 - _LEAST_SHARE) * time_limit
    if extra <= 0:
        return 0
    warnings.warn(
        f"tracing the model took {traced:.0f} s of time_limit={time_limit:g}, so the limit is passed by up to "
        f"{math.ceil(extra)} s, to leave {_LEAST_SHARE * time_limit:g} s for tuning",
        stacklevel=4,
    )
    return extra


def _operators(sites: Sequence[Site], target: str) -> tuple[dict[Operator, Site], dict[str, str]]:
    """Return the operators to tune, each with its site, and the texts of the other sites, each with the reason."""
    ops = {}
    skipped = {site.text: site.reason for site in sites if site.reason is not None}
    for site in sites:
        if site.target != target:
            skipped.setdefault(site.text, f"it runs on {site.target}, and the model is tuned for {target}")
        elif site.reason is None:
            try:
                op = site.operator()
                refuse_oversized(op)
                refuse_unsupported(op, target)
            except InputError as error:
                skipped[site.text] = str(error)
            else:
                ops[op] = site
    return ops, skipped


def _tasks(model: object, ops: Mapping[Operator, Site], hardware: Hardware) -> Counter[TuningTask]:
    """Return a task for each operator at each of its sizes, with the number of calls that it will serve."""
    # In a model that is larger than the caches, each layer finds its weights evicted by the others.
    is_large = sum(constant_bytes(op) * len(site.modules) for op, site in ops.items()) > hardware.l3 // 2
    calls: Counter[TuningTask] = Counter()
    for op, site in ops.items():
        if hardware.gpu:
            weights = "auto"
        else:
            weights = "cold" if is_large and constant_bytes(op) >= SMALLEST_COLD_BYTES else "warm"
        for point, count in site.points().items():
            size = next((size for size in op.sizes if size >= math.prod(point)), op.sizes[-1])
            calls[TuningTask(op, size, _task_name(model, site), weights)] += count
    return calls


def _task_name(model: object, site: Site) -> str:
    """Return a site's name: that of its first module, followed by the number of its other modules."""
    first, *others = site.modules
    name = f"{type(module_in(model)).__name__}.{first}".rstrip(".")[: limits.NAME_CHARACTERS // 2]
    return f"{name} +{len(others)}" if others else name
