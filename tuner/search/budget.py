"""One time budget over a model's operators. It goes where the most time can be saved."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from tilewright.records import Record
from tilewright.search.session import Session, TuningTask

# What a search may still gain, as a share of the kernel's time: that of its distance from the machine's limit.
_LEAST_GAIN, _MOST_GAIN = 0.05, 0.4
# A search that could save less than this share of the model's time is not made.
_WORTHWHILE = 0.0005
_SHORTEST_SEARCH = 3.0


def spend(session: Session, calls: Mapping[TuningTask, int]) -> None:
    """`calls` says how often a request runs each task, the costliest in torch first. Every task first gets
    one working kernel, so that a short budget still covers the model."""
    session.search(dict.fromkeys(calls, 0))
    best = {task: record for task in calls if (record := session.best[task.op].get(task.size))}
    total = sum(calls[task] * _served(record) for task, record in best.items())
    stakes = {task: calls[task] * _saving(record) for task, record in best.items()}
    todo = sorted(
        (task for task in stakes if stakes[task] >= _WORTHWHILE * total), key=stakes.__getitem__, reverse=True
    )
    # The gain of a search grows ever more slowly with its time, hence the root.
    session.search({task: stakes[task] ** 0.5 for task in todo}, _SHORTEST_SEARCH)


def make_progress(session: Session, tasks: Iterable[TuningTask]) -> None:
    """Pass the deadline for one working kernel, if the run has measured none. Otherwise a limit that is shorter than
    the first measurement would leave every repeated run where it began."""
    deadline, session.deadline = session.deadline, math.inf
    for task in tasks:
        if any(record.status == "ok" for records in session.written.values() for record in records):
            break
        if task.size not in session.best[task.op]:
            session.failures.pop(task.op, None)
            session.search({task: 0})
    session.deadline = deadline


def _served(record: Record) -> float:
    return min(record.seconds or 0, record.baseline_seconds or 0)


def _saving(record: Record) -> float:
    """A kernel that is far behind torch has to catch up before it saves anything."""
    gain = min(max(1 - (record.roofline or 0), _LEAST_GAIN), _MOST_GAIN)
    return max(_served(record) - (record.seconds or 0) * (1 - gain), 0) + 1e-12
