"""`export`: tuned kernels as a bundle."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tilewright.errors import InputError
from tilewright.measure.pool import thread_count
from tilewright.ops import registry
from tilewright.records.connection import path_of
from tilewright.runtime import bundle, cache
from tilewright.search_space.operators.base import Operator
from tilewright.serving import selection
from tilewright.serving.building import entry_for


def export(
    ops: Operator | Iterable[Operator] | Mapping[str, Operator],
    path: str | os.PathLike[str],
    db: str | os.PathLike[str] = "tuning.db",
    *,
    threads: int | None = None,
) -> Path:
    """Write the kernels that `load` would serve into the folder `path`, for `load(op, bundle=path)`.

    An existing bundle is added to, so one folder can hold several machines and thread counts.
    """
    folder, threads = path_of("path", path), thread_count(threads)
    distinct = dict.fromkeys(op for _, op in registry.named_operators(ops))
    if not distinct:
        raise InputError("there is no operator to export")
    chosen = [selection.select(op, path_of("db", db), threads, fallback=False) for op in distinct]
    bundle.write(folder, [entry_for(each) for each in chosen], cache.directory())
    return folder
