"""`tune_model`: finds a model's distinct operators, and tunes them under one budget."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import Error, InputError, TuningError
from tilewright.frontend import compiled
from tilewright.frontend.tuning import remembering, requests
from tilewright.frontend.tuning.profiling import Profiler, Site
from tilewright.measure.bench import refuse_oversized
from tilewright.measure.conditions import SMALLEST_COLD_BYTES, constant_bytes
from tilewright.records import limits, text
from tilewright.records.connection import path_of
from tilewright.search import budget, display
from tilewright.search.options import Options, Result
from tilewright.search.session import TuningTask
from tilewright.search.tuning import open_session, refuse_unsupported
from tilewright.search_space.operators.base import Dynamic, Operator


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
) -> ModelResult:
    """Tune the operators of `model(*args, **kwargs)` for `tilewright.compile`. A second run resumes. A model
    on a GPU is tuned for that.

    Args:
        time_limit: Seconds for the whole call. Tracing counts, but is not cut short.
        batch, length: The sizes of the inputs' axes 0 and 1 to tune at. Default: the example's. The
            kernels run at any.
        generate: Also cover the prefill and the steps of `model.generate`. Default: if it has that.
        trials: The most for each operator and size.
        ray: A Ray cluster's address, as for `tune`. The model is traced here.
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
    result = tuned(model, args, kwargs, db, batch, length, generate, options)
    if progress:
        print_summary(result, stderr=True)
    return result


def tuned(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    db: str | os.PathLike[str],
    batch: int | Dynamic | None,
    length: int | Dynamic | None,
    generate: bool | None,
    options: Options,
    name: str | None = None,
) -> ModelResult:
    deadline, db = options.deadline(), path_of("db", db)
    todo = list(requests.requests(model, args, kwargs, batch, length, generate))
    with open_session(db, options, deadline) as session:
        sites = _profiled(
            model, todo, torch.get_num_threads() if options.ray or session.hardware.gpu else session.threads
        )
        skipped = {site.text: site.make for site in sites if isinstance(site.make, str)}
        ops = dict(_operators(sites, skipped, options.target))
        # Beyond the caches, each layer finds its weights evicted by the others.
        cold = sum(constant_bytes(op) * len(site.modules) for op, site in ops.items()) > session.hardware.l3 // 2
        calls = {}
        for op, site in ops.items():
            weights = "cold" if cold and constant_bytes(op) >= SMALLEST_COLD_BYTES else "warm"
            weights = "auto" if session.hardware.gpu else weights
            for point, count in site.points().items():
                calls[TuningTask(op, math.prod(point), _name(model, site), weights)] = count
        remembering.remember(session, remembering.name_of(model, name), ops, sites, calls, skipped)
        budget.spend(session, calls)

    done = [op for op in ops if set(session.best[op]) == set(op.sizes)]
    skipped |= {ops[op].text: session.failures[op] for op in ops if op in session.failures}
    if not done:
        raise TuningError(f"nothing in the model was tuned: {next(reversed(skipped.values()), 'it has no operator')}")
    results = tuple(map(session.result, done))
    faster = sum(ops[r.op].seconds for r in results if (r.best.gain or 0) >= 1)
    return ModelResult(results, skipped, faster / (sum(site.seconds for site in sites) or 1))


def operators_of(model: Any, args: Any) -> list[Operator]:
    """Those that `tune_model` would tune for one call."""
    todo = list(requests.requests(model, args, None, None, None, generate=False))
    return [
        op
        for op, _ in _operators(
            _profiled(model, todo, torch.get_num_threads()), {}, requests.target_of(model, args, None)
        )
    ]


def print_summary(result: ModelResult, *, stderr: bool) -> None:
    display.print_summary(result.results, stderr=stderr)
    rows = [{"left to torch": name, "why": reason.partition("\n")[0]} for name, reason in result.skipped.items()]
    text.print_table(rows, stderr=stderr)
    line = f"operators with {result.coverage:.1%} of torch's time now have a faster kernel"
    print(line, file=sys.stderr if stderr else sys.stdout)


def _profiled(model: Any, todo: Sequence[requests.Request], threads: int) -> list[Site]:
    profiler = Profiler()
    with _threads(threads), requests.evaluating(model):
        twin = compiled.twin(model, profiler)
        for request in todo:
            for profiler.counting in (False, True):  # the first run traces, and warms torch up
                try:
                    request(twin)
                except (Error, torch_compat.BackendCompilerFailed):
                    raise
                except Exception as error:
                    raise InputError(f"the model fails on its example inputs: {error!r}"[:2000]) from error
    if not profiler.sites:
        refusal = next(filter(None, (graph.refusal for graph in profiler.graphs)), "torch.compile captured no graph")
        raise InputError(f"the model cannot be tuned: {refusal}")
    return sorted(profiler.sites.values(), key=lambda site: -site.seconds)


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
    return f"{type(model).__name__}.{first}".rstrip(".")[: limits.NAME_CHARACTERS // 2] + f" +{len(others)}" * bool(
        others
    )


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
