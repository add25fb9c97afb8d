"""`tune_model`: finds a model's distinct operators, and tunes them under one budget."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.capture import requests
from tilewright.capture.model_state import State
from tilewright.dynamo import compiled, twins
from tilewright.errors import Error, InputError, TuningError
from tilewright.measure.bench import refuse_oversized
from tilewright.measure.conditions import SMALLEST_COLD_BYTES, constant_bytes
from tilewright.models.tuning import profiles, shortening
from tilewright.models.tuning.profiling import Profiler, Site
from tilewright.records import limits
from tilewright.records.profile import Profile
from tilewright.records.store.connection import path_of
from tilewright.search import budget, display
from tilewright.search.options import Options, Result
from tilewright.search.session import TuningTask
from tilewright.search.tuning import open_session, refuse_unsupported
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.specs import Dynamic

# The share of a time limit that is left for tuning, however long tracing took.
_LEAST_SHARE = 0.5


@dataclass(frozen=True)
class ModelResult:
    """Attributes:
    results: One for each operator that has a kernel, the dearest first.
    skipped: The other operators, each with the reason.
    coverage: The share of torch's time, step by step, that lay in operators that now have a faster kernel.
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
    """Tune the operators of `model(*args, **kwargs)` for `tilewright.compile`. A second run resumes. A model
    on a GPU is tuned for that.

    Args:
        time_limit: Seconds for the whole call. Tracing counts, but is not cut short, and tuning always gets half.
        batch, length: The sizes of the inputs' axes 0 and 1 to tune at. Default: the example's. The
            kernels run at any.
        generate: Also cover the prefill and the steps of `model.generate`. Default: if it has that.
        trials: The most for each operator and size.
        ray: A Ray cluster's address, as for `tune`. The model is traced here.
        run: A function that takes the model and uses it, in place of an example. All that it calls the model
            with is tuned. It is called three times.
    """
    options = Options(
        trials,
        time_limit,
        threads,
        seed,
        "normal",
        "auto",
        None,
        progress,
        ray,
        requests.target_of(model, args, kwargs),
    )
    todo = list(requests.requests(model, args, kwargs, batch, length, generate, run))
    result, _ = tuned(model, None, functools.partial(profiled, model, todo, shorten=run is None), db, options)
    if progress:
        print_summary(result, stderr=True)
    return result


def tuned(
    model: Any,
    name: str | None,
    sites_at: Callable[[int], list[Site]],
    db: str | os.PathLike[str],
    options: Options,
    *,
    may_be_empty: bool = False,
) -> tuple[ModelResult, Profile | None]:
    """Tune a model's operators. Return the result, and the profile that the records remember of the model.

    Args:
        sites_at: Takes a thread count, and runs the model in torch.
        may_be_empty: Whether a result with no kernel is returned. Otherwise it is an error.
    """
    start, deadline, db = time.monotonic(), options.deadline(), path_of("db", db)
    with open_session(db, options, deadline) as session:
        sites = sites_at(torch.get_num_threads() if options.ray or session.hardware.gpu else session.threads)
        skipped = {site.text: site.make for site in sites if isinstance(site.make, str)}
        ops = dict(_operators(sites, skipped, options.target))
        # Beyond the caches, each layer finds its weights evicted by the others.
        cold = sum(constant_bytes(op) * len(site.modules) for op, site in ops.items()) > session.hardware.l3 // 2
        calls: Counter[TuningTask] = Counter()
        for op, site in ops.items():
            weights = "cold" if cold and constant_bytes(op) >= SMALLEST_COLD_BYTES else "warm"
            weights = "auto" if session.hardware.gpu else weights
            for point, count in site.points().items():
                size = next((size for size in op.sizes if size >= math.prod(point)), op.sizes[-1])
                calls[TuningTask(op, size, _name(model, site), weights)] += count
        name = profiles.name_of(compiled.module_in(model), name)
        profile = profiles.remember(session, name, ops, sites, calls, skipped)
        traced = time.monotonic() - start
        session.deadline += _extension(options.time_limit, traced)
        with torch.autocast("cpu", enabled=False):
            budget.spend(session, calls)
            out_of_time = time.monotonic() >= session.deadline
            if out_of_time and options.time_limit:
                budget.make_progress(session, calls)

    done = [op for op in ops if set(session.best[op]) == set(op.sizes)]
    skipped |= {ops[op].text: session.failures[op] for op in ops if op in session.failures}
    shortage = f"; tracing took {traced:.0f} s. Run it again to resume, or allow more time" * out_of_time
    if not (done or may_be_empty):
        reason = next(reversed(skipped.values()), "it has no operator")
        raise TuningError(f"nothing in the model was tuned: {reason}{shortage if ops else ''}")
    if out_of_time and len(done) < len(ops):
        lacking = f"{len(ops) - len(done)} of {len(ops)} operators"
        warnings.warn(f"time_limit={options.time_limit:g} left {lacking} without a kernel{shortage}", stacklevel=3)
    results = tuple(map(session.result, done))
    faster = sum(ops[r.op].seconds for r in results if (r.best.gain or 0) >= 1)
    return ModelResult(results, skipped, faster / (sum(site.seconds for site in sites) or 1)), profile


def operators_of(model: Any, args: Any) -> list[Operator]:
    """Those that `tune_model` would tune for one call."""
    todo = list(requests.requests(model, args, None, None, None, generate=False))
    return [
        op
        for op, _ in _operators(
            profiled(model, todo, torch.get_num_threads()), {}, requests.target_of(model, args, None)
        )
    ]


def print_summary(result: ModelResult, *, stderr: bool) -> None:
    display.print_summary(result.results, stderr=stderr, skipped=result.skipped)
    line = f"operators with {result.coverage:.1%} of torch's time now have a faster kernel"
    print(line, file=sys.stderr if stderr else sys.stdout)


def _extension(time_limit: float | None, traced: float) -> float:
    """The seconds by which the limit is passed, so that tuning gets its share."""
    if not time_limit or (extra := traced - (1 - _LEAST_SHARE) * time_limit) <= 0:
        return 0
    warnings.warn(
        f"tracing the model took {traced:.0f} s of time_limit={time_limit:g}, so the limit is passed by up to "
        f"{math.ceil(extra)} s, to leave {_LEAST_SHARE * time_limit:g} s for tuning",
        stacklevel=4,
    )
    return extra


def profiled(model: Any, todo: Sequence[requests.Request], threads: int, shorten: bool = True) -> list[Site]:
    """With `shorten`, the requests may get a model whose results mean nothing."""
    original = twins.original_of(torch_compat.uncompiled(model))
    module = compiled.module_in(original)
    with at_threads(threads), requests.evaluating(module):
        state = State(module)
        # Writes to large weights can be watched only in eager. The traced calls then repeat them.
        for request in todo:
            with state.watching(), warnings.catch_warnings(action="ignore"):
                _make(request, original)
        with requests.evaluating(module, state.modules):
            try:
                short = shortening.shortened(original, todo) if shorten else None
                return _traced(
                    short.model if short else model, todo, Profiler(short.real_paths) if short else Profiler()
                )
            finally:
                state.restore()


def _traced(model: Any, todo: Sequence[requests.Request], profiler: Profiler) -> list[Site]:
    with compiled.redirected(model, profiler) as twin:
        state = State(compiled.module_in(model))
        for request in todo:
            for profiler.counting in (0, 1):  # the first run traces, and warms torch up
                _make(request, twin)
                state.restore()
    if not profiler.sites:
        raise InputError(f"the model cannot be tuned: {_why_no_site(profiler, compiled.module_in(twin))}")
    return profiler.dearest_first()


def _make(request: requests.Request, model: Any) -> None:
    try:
        request(model)
    except (Error, torch_compat.BackendCompilerFailed):
        raise
    except Exception as error:
        raise InputError(f"the model fails on its example inputs: {error!r}"[:2000]) from error


def _why_no_site(profiler: Profiler, twin: Any) -> str:
    if not getattr(twin, "forward", twin).called:
        return (
            "run never called it, or only in the first of its three runs; "
            "if run calls only a submodule, tune and compile that one"
        )
    if refusal := next(filter(None, (*(g.refusal for g in profiler.graphs), *(r for r, _ in profiler.refusals))), None):
        return refusal
    if any(step for graph in profiler.graphs for step in graph.steps()):
        return "it is run three times, and computed nothing the last time"
    return "torch.compile captured no graph"


def _operators(sites: Sequence[Site], skipped: dict[str, str], target: str) -> Iterator[tuple[Operator, Site]]:
    for site in sites:
        if site.target != target:
            skipped.setdefault(site.text, f"it runs on {site.target}, and the model is tuned for {target}")
        elif not isinstance(site.make, str):
            try:
                refuse_oversized(op := site.make(list(site.points())))
                refuse_unsupported(op, target)
                yield op, site
            except InputError as error:
                skipped[site.text] = str(error)


def _name(model: Any, site: Site) -> str:
    first, *others = site.modules
    return f"{type(compiled.module_in(model)).__name__}.{first}".rstrip(".")[
        : limits.NAME_CHARACTERS // 2
    ] + f" +{len(others)}" * bool(others)


@contextlib.contextmanager
def at_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
