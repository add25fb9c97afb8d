"""`export` writes tuned kernels into a bundle."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from tilewright.errors import InputError
from tilewright.measure.pool import thread_count
from tilewright.ops import registry
from tilewright.records.store.connection import path_of
from tilewright.runtime import bundle, cache, targets
from tilewright.search_space.operators.base import Operator
from tilewright.serving import selection
from tilewright.serving.building import entry_for


def export(
    ops: Operator | Iterable[Operator] | Mapping[str, Operator] | Callable[..., object],
    path: str | os.PathLike[str],
    db: str | os.PathLike[str] | None = None,
    *,
    threads: int | None = None,
    target: str | None = None,
) -> Path:
    """Write the kernels that `load` would serve into the folder `path`, for `load(op, bundle=path)`.

    An existing bundle is added to, so one folder can hold several machines and thread counts.

    Args:
        ops: Operators, or a model from `tilewright.compile`.
        db, threads, target: These are the options of `load`. For a compiled model, they default to the model's.
    """
    if tuned_operators := getattr(getattr(ops, "forward", ops), "tuned_operators", None):
        ops, model_db, model_threads, target = tuned_operators(target and targets.checked(target))
        db, threads = model_db if db is None else db, model_threads if threads is None else threads
    elif callable(ops):
        raise InputError("only a model from tilewright.compile can be exported")
    db = "tuning.db" if db is None else db
    target = targets.checked("cpu" if target is None else target)
    folder, threads = path_of("path", path), thread_count(threads, target)
    distinct = dict.fromkeys(op for _, op in registry.named_operators(ops))
    if not distinct:
        raise InputError("there is no operator to export")
    selections = [selection.select(op, path_of("db", db), threads, False, target) for op in distinct]
    bundle.add(folder, [entry_for(selected) for selected in selections], cache.directory())
    return folder
